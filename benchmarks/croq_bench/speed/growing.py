"""Time and peak memory at a usual size and at ten times it, each in a process of its own."""

import os
from collections.abc import Callable, Iterator
from tempfile import TemporaryDirectory

from croq import Croq
from croq_bench.settings import Context, Result, Setting
from croq_bench.speed.clock import seconds
from croq_bench.study.plan import Rows
from croq_bench.study.questions import BASE_OPTIONS, folds_of
from croq_bench.study.sources import items_of
from croq_bench.timing import in_own_process, peak_bytes, synthetic_fit
from croq_bench.tokens.studies import study_of
from ncp_tokens import ConformalSampler

ROWS, OPTIONS, TOOLS, REQUESTS = 60, 10, 1000, 10_000
WRITER = "distilbert/distilgpt2"


def _fit(model: str, context: Context, rows: int, options: int) -> dict[str, float]:
    items, half = items_of("mmlu", context.data_dir), rows // 2
    # Added options come from the split's own answers, so it is built large and then cut.
    sizes = Rows(train=max(half, 300), calibrate=max(half, 300))
    (fold,) = folds_of(items, options, BASE_OPTIONS, sizes, 0, half)
    with TemporaryDirectory() as os.environ["CROQ_CACHE"]:
        croq = Croq(model, **context.hardware)
        # Loading the model would hide some of the growth.
        _ = croq.scorers[0].model_runner  # type: ignore[attr-defined]
        taken = seconds(lambda: croq.fit(fold.train, calibrate=fold.calibrate))
    return {"fit, s": taken, "peak memory, GB": peak_bytes() / 1e9}


def _store(context: Context, lines: int) -> dict[str, float]:
    texts = study_of(Setting("", "wikipedia", WRITER, None, 0, 0, growth), context).fitted.texts
    sampler = ConformalSampler(WRITER, cache=False, **context.hardware)
    _ = sampler.network
    return {
        "fit, s": seconds(lambda: sampler.fit(texts[:lines])),
        "peak memory, GB": peak_bytes() / 1e9,
    }


def growth(setting: Setting, context: Context) -> Iterator[Result]:
    rows = min(ROWS, context.limit or ROWS)
    runs: dict[str, Callable[[int], dict[str, float]]] = {
        "rows": lambda n: in_own_process(_fit, setting.model, context, n * rows, OPTIONS),
        "options": lambda n: in_own_process(_fit, setting.model, context, rows, n * OPTIONS),
        "store": lambda n: in_own_process(_store, context, n * rows),
        "tools": lambda n: synthetic_fit(
            context, REQUESTS * rows // ROWS, n * TOOLS * rows // ROWS
        ),
    }
    for name, run in runs.items():
        usual, large = run(1), run(10)
        for metric in ("fit, s", "peak memory, GB"):
            figures = {"usual": usual[metric], "ten times": large[metric]}
            yield f"{name}: {metric}", figures | {"ratio": large[metric] / usual[metric]}
