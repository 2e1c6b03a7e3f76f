"""Token sets with models that two cores can run."""

from collections.abc import Iterator

from croq_bench.settings import Setting
from croq_bench.tokens import settings_for

MODELS = {
    "wikipedia+openwebtext": ["openai-community/gpt2"],
    "wmt22-en-de": ["google-t5/t5-small"],
}


def settings() -> Iterator[Setting]:
    return settings_for(MODELS)
