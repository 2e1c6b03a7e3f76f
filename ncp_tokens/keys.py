"""From hidden states to the keys that are searched."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from cpopt.arrays import Floats

_TINY = 1e-6


@dataclass(frozen=True)
class Projection:
    """Standardises, then keeps the principal components. Without axes, it changes nothing."""

    centre: Floats
    axes: Floats

    @classmethod
    def fit(cls, hidden: Floats, dimensions: int) -> Self:
        if not dimensions:
            return cls(np.zeros(0, np.float32), np.zeros(0, np.float32))
        # A few coordinates of most models are huge, and would decide every distance.
        centre, spread = hidden.mean(0), hidden.std(0) + _TINY
        standard = torch.from_numpy((hidden - centre) / spread)
        _, vectors = torch.linalg.eigh((standard.T @ standard).double())
        return cls(centre, vectors.flip(1)[:, :dimensions].float().numpy() / spread[:, None])

    def __call__(self, hidden: Floats) -> Floats:
        if not self.axes.size:
            return hidden
        # In torch, so that NumPy's threads do not wake and compete with the model's.
        return (torch.from_numpy(hidden - self.centre) @ torch.from_numpy(self.axes)).numpy()
