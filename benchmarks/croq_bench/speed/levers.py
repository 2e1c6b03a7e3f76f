"""What each way of saving time does to coverage and set size, with real weights."""

import os
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

from torch import Tensor

from cpopt.metrics import coverage_floor
from croq import Croq, quantization
from croq.cache import Cache
from croq.scorers.llm import model_runner
from croq_bench.settings import Context, Result, Setting
from croq_bench.speed.questions import load_questions

ALPHA, QUESTION_COUNT, SPLIT_COUNT = 0.05, 600, 30


@contextmanager
def simulate_fp8() -> Iterator[None]:
    """Let `quantize="fp8"` run on any device: the same rounding, with the product in float32."""

    def multiply(layer: Any, values: Tensor, scales: Tensor) -> Tensor:
        if layer.weight.itemsize == 1:
            layer.weight = layer.weight.float() * layer.scales
        product: Tensor = (values.float() * scales) @ layer.weight.T
        return product.bfloat16()

    with (
        patch.object(quantization, "has_fp8", return_value=True),
        patch.object(quantization.Fp8Linear, "multiply", multiply),
    ):
        yield


@contextmanager
def _disable_levers() -> Iterator[None]:
    """Run padded rows through transformers' own layers."""
    with (
        patch.object(model_runner, "supports_packing", return_value=False),
        patch.object(model_runner, "fuse_elementwise_layers"),
    ):
        yield


# Each lever's quantisation, and the context in which it runs. The first is the reference.
LEVERS: dict[str, tuple[str | None, Callable[[], AbstractContextManager[Any]]]] = {
    "plain layers": (None, _disable_levers),
    "packed": (None, lambda: patch.dict(os.environ, CROQ_COMPILE="never")),
    "compiled": (None, lambda: patch.dict(os.environ, CROQ_COMPILE="always")),
    "fp8, simulated": ("fp8", simulate_fp8),
}


def levers(setting: Setting, context: Context) -> Iterator[Result]:
    """Every lever gets the same random splits, into thirds that train, calibrate and test."""
    data = load_questions(setting, context)
    questions = [*data.train, *data.calibrate][:QUESTION_COUNT]
    third, reference_size = len(questions) // 3, None
    for name, (quantize, open_context) in LEVERS.items():
        with open_context():
            model = Croq(
                setting.model, alpha=ALPHA, quantize=quantize, decide="reask", **context.hardware
            )
            # The cache's key does not tell the levers apart.
            model.runner.cache = Cache(str(Path(context.folder, "levers", name)))
            hits, sizes = [], []
            for seed in range(SPLIT_COUNT):
                rows = random.Random(seed).sample(questions, 3 * third)
                model.fit(rows[:third], calibrate=rows[third:-third])
                for row, shortlist in zip(rows[-third:], model.prune(rows[-third:]), strict=True):
                    hits.append(row.answer[0] in shortlist.indices)
                    sizes.append(len(shortlist))
        reference_size = reference_size or fmean(sizes)
        figures = {
            "coverage": fmean(hits),
            "coverage floor": coverage_floor(third, third, ALPHA),
            "size": fmean(sizes),
            "size ratio": fmean(sizes) / reference_size,
        }
        yield name, figures
