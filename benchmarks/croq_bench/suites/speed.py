"""Each feature's time beside its peer's. Run nothing else meanwhile."""

from collections.abc import Iterator

from croq_bench.settings import Context, Result, Setting, run_part

CAUSAL, T5 = "HuggingFaceTB/SmolLM2-360M-Instruct", "google/flan-t5-base"
SMALL_CAUSAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each part's module, in which its function has its name, and its data, model and options.
PARTS: dict[str, tuple[str, list[tuple[str, str, int | None]]]] = {
    "start": ("starting", [("example", "none", 10)]),
    "calibrate": ("arrays", [("synthetic", "none", 100)]),
    "prune": ("questions", [("metatool", CAUSAL, 10), ("mmlu", CAUSAL, 10), ("metatool", T5, 10)]),
    "command": ("questions", [("metatool", CAUSAL, 10), ("metatool", T5, 10)]),
    "prefix": ("questions", [("mmlu", CAUSAL, 4), ("mmlu", CAUSAL, 10)]),
    "levers": ("levers", [("metatool", SMALL_CAUSAL, 10)]),
    "route": ("routing", [("metatool", "catalogue", 199)]),
    "step": ("steps", [("wikipedia+openwebtext", "openai-community/gpt2", None)]),
    "growth": ("growing", [("mmlu+metatool+wikipedia", "google/flan-t5-small", None)]),
}


def settings() -> Iterator[Setting]:
    for part, (_, places) in PARTS.items():
        yield from (Setting(part, *place, 0, 0, _run) for place in places)


def _run(setting: Setting, context: Context) -> Iterator[Result]:
    return run_part(f"speed.{PARTS[setting.part][0]}", setting.part, setting, context)
