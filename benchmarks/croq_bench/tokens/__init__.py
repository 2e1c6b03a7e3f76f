"""The experiments of Ulmer, Zerva and Martins (2024), with croq's own methods beside theirs."""

from collections.abc import Iterator, Mapping, Sequence

from croq.errors import require_extra
from croq_bench.settings import Context, Result, Setting, run_part

# Each part's module. Its function has its name.
_PARTS = {
    "coverage": "sets",
    "shift": "sets",
    "ablations": "sets",
    "generation": "quality",
    "significance": "quality",
    "comet": "quality",
    "speed": "costs",
    "build": "costs",
}


def settings_for(models: Mapping[str, Sequence[str]]) -> Iterator[Setting]:
    """`models` has each data set's models."""
    for part in _PARTS:
        for dataset, names in models.items():
            if part not in (("speed", "build") if dataset.startswith("wmt22") else ("comet",)):
                yield from (Setting(part, dataset, name, None, 0, 0, _run) for name in names)


def _run(setting: Setting, context: Context) -> Iterator[Result]:
    require_extra("bench", "This suite", "bert_score", "datasets", "deepsig", "mauve", "sacrebleu")
    return run_part(f"tokens.{_PARTS[setting.part]}", setting.part, setting, context)
