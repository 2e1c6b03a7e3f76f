"""The FAISS index, and the only import of FAISS."""

import math
import threading
from contextlib import nullcontext
from typing import IO, Any, Self

import numpy as np
import torch

from cpopt.arrays import Floats, Ints
from croq.errors import require_extra
from ncp_tokens.settings import Distance, Layout

require_extra("tokens", "Token sampling, with FAISS,", "faiss")

import faiss  # noqa: E402

EXACT_BELOW = 20_000
CLUSTERS, PROBED = 2048, 32
COMPRESSED_ABOVE_BYTES = 2**29
# FAISS asks for this many keys to train each cluster.
KEYS_PER_CLUSTER = 39


class Index:
    """Distances rise as keys get less alike: they are squared lengths, or negated similarities."""

    def __init__(self, index: Any, distance: Distance) -> None:
        self.faiss, self._distance = index, distance
        self._searched: Any = index
        self._lock: Any = nullcontext()

    @classmethod
    def sized(cls, count: int, dimensions: int, layout: Layout) -> Self:
        """Return an empty index that suits `count` keys."""
        kind = layout.index
        if kind == "auto":
            is_large = 4 * count * dimensions > COMPRESSED_ABOVE_BYTES
            kind = "exact" if count < EXACT_BELOW else "compressed" if is_large else "clustered"
        clusters = min(max(CLUSTERS, math.isqrt(count)), max(count // 64, 1))
        codes = "SQ8" if kind == "compressed" else "Flat"
        metric = faiss.METRIC_L2 if layout.distance == "l2" else faiss.METRIC_INNER_PRODUCT
        name = "Flat" if kind == "exact" else f"IVF{clusters},{codes}"
        index: Any = faiss.index_factory(dimensions, name, metric)
        if kind != "exact":
            index.nprobe, index.cp.min_points_per_centroid = PROBED, 1
            index.cp.seed = layout.seed % 2**31
        return cls(index, layout.distance)

    @property
    def training_keys(self) -> int:
        return KEYS_PER_CLUSTER * int(getattr(self.faiss, "nlist", 0))

    @property
    def description(self) -> str:
        if not self.training_keys:
            return "exact"
        is_compressed = isinstance(self.faiss, faiss.IndexIVFScalarQuantizer)
        return f"{self.faiss.nlist:,} clusters" + ", compressed" * is_compressed

    def _prepared(self, keys: Floats) -> Floats:
        if self._distance != "cosine":
            return keys
        return np.asarray(keys / np.linalg.norm(keys, axis=1, keepdims=True).clip(1e-30))

    def train(self, keys: Floats) -> None:
        self.faiss.train(self._prepared(keys))

    def add(self, keys: Floats) -> None:
        self.faiss.add(self._prepared(keys))

    def search_on(self, device: torch.device) -> None:
        """Copy the finished index to the model's GPU, if FAISS was built for one."""
        if device.type == "cuda" and faiss.get_num_gpus():
            resources, number = faiss.StandardGpuResources(), device.index or 0
            self._searched = faiss.index_cpu_to_gpu(resources, number, self.faiss)
            self._lock = threading.Lock()

    def search(self, keys: Floats, count: int) -> tuple[Floats, Ints]:
        """Return distances and rows, nearest first. One that was not found is infinitely far."""
        with self._lock:
            values, rows = self._searched.search(self._prepared(keys), count)
        scale = {"l2": 1, "cosine": -1, "inner-product": -(self.faiss.d**-0.5)}[self._distance]
        return np.where(rows < 0, np.float32(np.inf), scale * values), rows

    def write(self, file: IO[bytes]) -> None:
        faiss.write_index(self.faiss, faiss.PyCallbackIOWriter(file.write))  # type: ignore[attr-defined]

    @classmethod
    def read(cls, file: IO[bytes], distance: Distance) -> Self:
        return cls(faiss.read_index(faiss.PyCallbackIOReader(file.read)), distance)  # type: ignore[attr-defined]
