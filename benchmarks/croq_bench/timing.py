"""The time and memory that a catalogue's fit and requests take."""

import multiprocessing
import os
import resource
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from croq import Croq, Request, Tool
from croq.catalogue import words_of
from croq.cli.running import quieten_libraries
from croq.scorers.base import Batch, Reading
from croq.scorers.embedder import Embedder, EmbeddingScorer
from croq.scorers.windows import WHOLE_CHARACTERS
from croq_bench import data
from croq_bench.settings import Context

WARM_UP, REQUESTS = 10, 200
# Puts a request about as far from its tool as real ones are.
SCATTER = 1.5


def embedders_of(model: Croq) -> Sequence[Embedder]:
    assert isinstance(model.scorers[0], EmbeddingScorer)
    return model.scorers[0].embedders


def request_times(model: Croq, texts: Sequence[str]) -> dict[str, float]:
    """Time `prune` and the bare embedders by turns, a request at a time."""

    def bare(text: str) -> None:
        for embedder in embedders_of(model):
            embedder.network.encode(embedder.prefix + text, show_progress_bar=False)

    calls: list[Callable[[str], object]] = [model.prune, bare]
    times: list[list[float]] = [[], []]
    for text in texts[: WARM_UP + REQUESTS]:
        for own, call in zip(times, calls, strict=True):
            began = time.perf_counter()
            call(text)
            own.append(1000 * (time.perf_counter() - began))
    ours, theirs = (median(own[WARM_UP:]) for own in times)
    return {"request, ms": ours, "bare embedders, ms": theirs, "ratio": ours / theirs}


def in_own_process(work: Callable[..., dict[str, float]], *arguments: Any) -> dict[str, float]:
    """So that its peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), quieten_libraries) as pool:
        return pool.submit(work, *arguments).result()


def peak_bytes() -> int:
    # Linux's ru_maxrss starts from the parent's peak.
    if (status := Path("/proc/self/status")).exists():
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def synthetic_fit(context: Context, rows: int, tools: int) -> dict[str, float]:
    with TemporaryDirectory() as cache:
        return in_own_process(_synthetic_fit, context, rows, tools, cache)


class _StandIn(Embedder):
    """Fills the cache with vectors that cluster by tool, in place of hours of embedding."""

    def __init__(self, real: Embedder, tool_of: dict[str, int]) -> None:
        super().__init__(real.model)
        self._tool_of, self._rng = tool_of, np.random.default_rng(0)
        self._centres = self._random(len(set(tool_of.values())), real.network.encode("a").size)

    def _random(self, *shape: int) -> Any:
        return self._rng.standard_normal(shape, dtype=np.float32)

    def read(self, texts: Sequence[str]) -> Iterator[Batch]:
        vectors = self._centres[[self._tool_of[text] for text in texts]]
        vectors += SCATTER * self._random(*vectors.shape)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        yield {index: Reading(context=own) for index, own in enumerate(vectors.astype(np.float16))}


def _synthetic_fit(context: Context, rows: int, count: int, cache: str) -> dict[str, float]:
    os.environ["CROQ_CACHE"] = cache
    real_tools, real_requests = data.metatool(context.data_dir)
    texts = [own.question for own in real_requests if len(own.question) < WHOLE_CHARACTERS - 20]
    tools = [
        Tool(f"tool_{n}", real_tools.tools[n % len(real_tools)].description) for n in range(count)
    ]
    labels = np.random.default_rng(0).integers(count, size=rows).tolist()
    tool_of = {f"{n}: {texts[n % len(texts)]}".strip(): label for n, label in enumerate(labels)}
    requests = [Request(text, tools[label].name) for text, label in tool_of.items()]
    tool_of |= {f"{words_of(own.name)}: {own.description}": n for n, own in enumerate(tools)}
    model = Croq(tools=tools, **context.hardware)
    for embedder in embedders_of(model):
        model.runner.embed(_StandIn(embedder, tool_of), list(tool_of))

    computed, began = model.runner.computed, time.perf_counter()
    model.fit(requests)
    seconds = time.perf_counter() - began
    return {
        "fit, s": seconds,
        "peak memory, GB": peak_bytes() / 1e9,
        "embedded in the fit": model.runner.computed - computed,
        **request_times(model, texts),
    }
