"""Run the model over the text a shard at a time. Shards wait in the cache, so a run resumes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.numpy
import xxhash

from croq.cache import Cache
from croq.errors import CroqError
from croq.presentation import digest
from croq.storage import Arrays
from ncp_tokens.encoding import Window
from ncp_tokens.keys import Projection
from ncp_tokens.network import Columns, Progress, read

SHARD_POSITIONS = 2**14
# Raise this when the same windows would give other records.
CACHE_VERSION = 1


def sharded(windows: Iterable[Window]) -> Iterator[list[Window]]:
    shard, positions = [], 0
    for window in windows:
        shard.append(window)
        positions += window.positions
        if positions >= SHARD_POSITIONS:
            yield shard
            shard, positions = [], 0
    if shard:
        yield shard


@dataclass
class Shards:
    """Iterating gives each shard's records: a key, moments and scores for each position.

    The first shard decides the projection, and holds it.
    """

    cache: Cache
    network: Callable[[], Any]
    model_key: str
    dimensions: int
    done: Progress
    projection: Projection | None = None
    _keys: list[bytes] = field(default_factory=list)

    def add(self, windows: Sequence[Window]) -> None:
        axes = b"first" if self.projection is None else self.projection.axes.tobytes()
        named = [CACHE_VERSION, self.dimensions, xxhash.xxh3_64_hexdigest(axes)]
        named += [window.digest for window in windows]
        key = digest("tokens", self.model_key, *map(str, named))
        if (records := self._get(key)) is None:
            records = self._compute(windows)
            self.cache.put({key: safetensors.numpy.save(records)}, 0, False)
        else:
            self.done(windows)
        self.projection = self.projection or Projection(records["centre"], records["axes"])
        self._keys.append(key)

    def _compute(self, windows: Sequence[Window]) -> Arrays:
        records = Columns(windows)
        for chunk in read(self.network(), windows, self.done):
            found = chunk.distributions.moments | chunk.distributions.scores(chunk.tokens)
            records.fill(chunk, found | {"keys": chunk.hidden})
        projection = self.projection or Projection.fit(records["keys"], self.dimensions)
        records["keys"] = projection(records["keys"])
        if self.projection is None:
            records |= {name: np.ascontiguousarray(own) for name, own in vars(projection).items()}
        return records

    def _get(self, key: bytes) -> Arrays | None:
        try:
            return safetensors.numpy.load(self.cache.get([key], 0, False)[key])
        except (KeyError, safetensors.SafetensorError):
            return None

    def __iter__(self) -> Iterator[Arrays]:
        for key in self._keys:
            if (records := self._get(key)) is None:
                raise CroqError(f"The cache in {self.cache.folder} was emptied. Fit again.")
            yield {name: own for name, own in records.items() if name not in ("centre", "axes")}
