"""Run a scorer over many questions: through the cache, in chunks, with a progress bar."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import compress, pairwise
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from cpopt.heads.tensors import TensorFeatures
from croq.cache import Cache
from croq.presentation import Shown, digest
from croq.progress import Bar
from croq.scorers.base import LOGITS_ONLY, BaseScorer, Batch, Reach, Reading, Scorer, as_features
from croq.scorers.embedder import CHUNK_COMPARISONS, Embedder, EmbeddingScorer

Item = TypeVar("Item")

# Hidden states are large, so only about this many options' are held at once.
CHUNK_OPTIONS = 8192
CHUNK_TEXTS = 4096


@dataclass
class Runner:
    """`computed` counts the inputs that ran through a model, and `reused` the cached ones.

    `stand_in` may swap a scorer for something that reads as it would, on other machines.
    """

    cache: Cache | None = None
    show_progress: bool = False
    stand_in: Callable[[Any], Any] = lambda scorer: scorer
    computed: int = 0
    reused: int = 0

    def read(
        self, scorer: Scorer, questions: Sequence[Shown], reach: Reach, title: str
    ) -> list[Reading]:
        return [own for _, chunk in self.chunks(scorer, questions, reach, title) for own in chunk]

    def chunks(
        self, scorer: BaseScorer, questions: Sequence[Shown], reach: Reach, title: str
    ) -> Iterator[tuple[Sequence[Shown], list[Reading]]]:
        """Yield the questions a chunk at a time, in order, with their readings."""
        sizes = [len(question.options) for question in questions]
        with closing(Bar(title, len(questions), self.show_progress)) as bar:
            if isinstance(scorer, EmbeddingScorer):
                embed = partial(self.embed, quiet=True)
                if len(questions) > 1:
                    bar.appear()
                for part in blocks(sizes, CHUNK_COMPARISONS):
                    yield questions[part], scorer.compare(questions[part], embed)
                    bar.advance(len(questions[part]))
                return
            assert isinstance(scorer, Scorer)
            reader = self.stand_in(scorer)
            key = reader.cache_key if questions else None
            for part in blocks(sizes, CHUNK_OPTIONS):
                chunk = questions[part]
                keys = [digest(key, own.text, *own.options) for own in chunk] if key else None
                yield (
                    chunk,
                    self._through_cache(chunk, keys, partial(reader.read, reach=reach), reach, bar),
                )

    def embed(
        self, embedder: Embedder, texts: Sequence[str], *, quiet: bool = False
    ) -> NDArray[np.float16]:
        """Return a vector for each text."""
        vectors = []
        reader = self.stand_in(embedder)
        key, title = reader.cache_key, embedder.model.name.rpartition("/")[2]
        with closing(Bar(title, len(texts), self.show_progress and not quiet)) as bar:
            for start in range(0, len(texts), CHUNK_TEXTS):
                chunk = texts[start : start + CHUNK_TEXTS]
                keys = [digest(key, text) for text in chunk]
                readings = self._through_cache(chunk, keys, reader.read, LOGITS_ONLY, bar)
                vectors.append(np.array([own.context for own in readings], dtype=np.float16))
        return np.concatenate(vectors)

    def _through_cache(
        self,
        items: Sequence[Item],
        keys: Sequence[bytes] | None,
        compute: Callable[[Sequence[Item]], Iterator[Batch]],
        reach: Reach,
        bar: Bar,
    ) -> list[Reading]:
        """Items with one key share a reading. Without keys, nothing is cached."""
        cache = self.cache if keys else None
        keys = keys or [b"%d" % index for index in range(len(items))]
        distinct = dict(zip(keys, items, strict=True))
        readings = _cached(cache, list(distinct), reach) if cache else {}
        missing = [key for key in distinct if key not in readings]
        self.reused += len(readings)
        bar.advance(len(keys) - len(missing))
        if missing:
            bar.appear()
        for batch in compute([distinct[key] for key in missing]) if missing else ():
            fresh = {missing[index]: reading for index, reading in batch.items()}
            if cache:
                _keep(cache, fresh, reach)
            readings |= fresh
            self.computed += len(fresh)
            bar.advance(len(fresh))
        return [readings[key] for key in keys]


def blocks(sizes: Sequence[int], budget: int) -> list[slice]:
    """Cut items into runs whose sizes add up to about the budget."""
    _, starts = np.unique(np.cumsum(sizes, dtype=int) // budget, return_index=True)
    return [slice(start, end) for start, end in pairwise([*starts, len(sizes)])]


def _cached(cache: Cache, keys: list[bytes], reach: Reach) -> dict[bytes, Reading]:
    readings: dict[bytes, Reading] = {}
    for key, data in cache.get(keys, reach.depths, reach.logits).items():
        try:
            arrays = safetensors.numpy.load(data)
        except safetensors.SafetensorError:
            cache.forget(key)
        else:
            readings[key] = Reading(arrays.pop("tokens").item(), **arrays).within(reach)
    if reach.head is None or not reach.can_exit_early:
        return readings
    # An earlier pass may have ended early, and gone as far as this one would.
    for depths in range(reach.depths, 0, -1):
        missing = [key for key in keys if key not in readings]
        if short := _cached(cache, missing, Reach(depths, logits=False)):
            features = TensorFeatures.from_features(as_features([*short.values()]))
            readings |= compress(short.items(), reach.head.is_sure(features).tolist())
    return readings


def _keep(cache: Cache, readings: dict[bytes, Reading], reach: Reach) -> None:
    """File each reading under what it holds, which after an early exit is less than `reach`."""
    entries: dict[Reach, dict[bytes, bytes]] = {}
    for key, reading in readings.items():
        reached = reading.reach if reach.can_exit_early else reach
        entries.setdefault(reached, {})[key] = _to_bytes(reading)
    for reached, own in entries.items():
        cache.put(own, reached.depths, reached.logits)


def _to_bytes(reading: Reading) -> bytes:
    arrays = {name: np.ascontiguousarray(array) for name, array in reading.arrays().items()}
    return bytes(safetensors.numpy.save(arrays | {"tokens": np.array([reading.tokens])}))
