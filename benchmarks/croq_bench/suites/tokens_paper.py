"""Token sets with the models and the data of Ulmer, Zerva and Martins (2024)."""

from collections.abc import Iterator

from croq_bench.settings import Setting
from croq_bench.tokens import settings_for

_TRANSLATORS = ["facebook/m2m100_418M", "facebook/m2m100_1.2B"]
MODELS = {
    "hub-wikipedia+hub-openwebtext": ["facebook/opt-350m", "facebook/opt-1.3b"],
    "wmt22-de-en": _TRANSLATORS,
    "wmt22-ja-en": _TRANSLATORS,
}


def settings() -> Iterator[Setting]:
    return settings_for(MODELS)
