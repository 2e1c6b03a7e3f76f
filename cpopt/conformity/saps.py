"""Sorted adaptive prediction sets (Huang et al., 2024)."""

from dataclasses import dataclass

import numpy as np

from cpopt.arrays import Floats
from cpopt.conformity.base import RankedScore, rank_options


@dataclass(frozen=True, kw_only=True)
class SAPS(RankedScore):
    """APS with every probability but the highest replaced by `weight`."""

    weight: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.weight > 0:
            raise ValueError(f"weight={self.weight} must be positive. Try 0.2.")

    def _of_sorted(self, rising: Floats, share: Floats | float) -> Floats:
        (likelier, _), top = rank_options(rising), rising[:, -1:]
        mass = np.where(likelier == 0, share * top, top + (likelier - 1 + share) * self.weight)
        return np.asarray(1 - mass)
