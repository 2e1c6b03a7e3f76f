"""Features as tensors on the device where a head runs."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag

from cpopt.arrays import Ints, present
from cpopt.devices import CPU, copy_to_device
from cpopt.features import Features, get_feature


def as_tensor(array: NDArray[Any] | Tensor, device: torch.device = CPU) -> Tensor:
    """Return `array` in float32 on `device`."""
    if isinstance(array, Tensor):
        return array.to(device).float()
    # torch widens float16 several times faster than NumPy.
    dtype = np.float16 if array.dtype == np.float16 else np.float32
    return torch.from_numpy(np.array(array, dtype=dtype)).to(device).float()


class TensorFeatures:
    """The arrays of `Features`, unvalidated. If they are on `device`, nothing here synchronises.

    Args:
        counts: The number of options of each question.
        arrays: NumPy arrays or tensors, named and shaped as in `Features.arrays`. NumPy arrays
            are copied to `device` when they are read, and hidden states one depth at a time.
        device: Where the head runs.
    """

    def __init__(self, counts: Ints, arrays: Mapping[str, Any], device: torch.device) -> None:
        self.counts, self.arrays, self.device = counts, dict(arrays), device
        # Probe outputs by the id of the probe's weights, which the stages of a head share.
        self.probe_signals: dict[int, Tensor] = {}
        valid = present(counts)
        self.shape: tuple[int, ...] = valid.shape
        self.valid = copy_to_device(valid, device)
        # Each option's question, and its index within that question.
        cells = copy_to_device(np.stack(np.nonzero(valid)), device)
        self.owners, self.columns = cells[0], cells[1]

    @classmethod
    def from_features(cls, features: Features, device: torch.device = CPU) -> Self:
        return cls(features.counts, features.arrays, device)

    def __contains__(self, name: str) -> bool:
        return name in self.arrays

    @property
    def depth_count(self) -> int:
        return int(self.arrays["option_states"].shape[1]) if "option_states" in self else 0

    @cached_property
    def letters(self) -> Tensor:
        if "letters" not in self:
            return self.columns
        return copy_to_device(self.arrays["letters"].astype(np.int64), self.device)

    def get_values(self, name: str) -> Tensor:
        """Return the array `name` in float32."""
        return as_tensor(get_feature(self.arrays, name), self.device)

    def get_exact_values(self, name: str) -> Tensor:
        """Return the array `name` in float64."""
        array = get_feature(self.arrays, name)
        tensor = array if isinstance(array, Tensor) else torch.from_numpy(array.astype(float))
        return tensor.to(self.device, torch.float64)

    def get_states(self, name: str, depth: int) -> Tensor:
        """Return one depth of the hidden states `name` in float32."""
        states = get_feature(self.arrays, name)
        if depth >= states.shape[1]:
            raise ValueError(f"{name} has {depth} depths, but the head reads more.")
        return as_tensor(states[:, depth], self.device)

    def pad_options(self, flat: Tensor, fill: float = 0) -> Tensor:
        """Reshape one entry per option to (questions, most options, ...)."""
        padded = flat.new_full((*self.shape, *flat.shape[1:]), fill)
        padded[self.owners, self.columns] = flat
        return padded

    def flatten_options(self, padded: Tensor) -> Tensor:
        """Invert `pad_options`."""
        return padded[self.owners, self.columns]

    @cached_property
    def _segments(self) -> Tensor:
        return copy_to_device(self.counts.cumsum() - self.counts, self.device)

    def reduce_options(self, flat: Tensor, mode: str) -> Tensor:
        """Return the "sum" or "mean" of (options, width) values for each question."""
        # Unlike `index_add_`, this is deterministic on CUDA.
        indices = torch.arange(len(flat), device=self.device)
        return embedding_bag(indices, flat, self._segments, mode=mode)

    def center_options(self, flat: Tensor) -> Tensor:
        """Subtract from (options, width) values the mean over each question's options."""
        return flat - self.reduce_options(flat, "mean")[self.owners]
