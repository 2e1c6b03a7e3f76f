"""The paper's three architectures at full size, with random weights. Run nothing else meanwhile."""

from collections.abc import Iterator

from croq_bench.settings import Context, Result, Setting, run_part

MODELS = ("Phi-3-mini", "Llama-3-8B", "Gemma-2-9B")
# The module and the function of each part.
PARTS = {
    "prune": ("speed.gpu_questions", "time_pruning"),
    "fit": ("speed.gpu_questions", "time_fitting"),
    "generate": ("speed.gpu_tokens", "time_generation"),
}


def settings() -> Iterator[Setting]:
    for model in MODELS:
        yield from (Setting(part, "example", model, 10, 0, 0, _run_setting) for part in PARTS)


def _run_setting(setting: Setting, context: Context) -> Iterator[Result]:
    return run_part(*PARTS[setting.part], setting, context)
