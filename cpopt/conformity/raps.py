"""Regularised adaptive prediction sets (Angelopoulos, Bates, Malik and Jordan, 2021)."""

from dataclasses import dataclass

import numpy as np

from cpopt.arrays import Floats
from cpopt.conformity.base import RankedScore, rank_options


@dataclass(frozen=True, kw_only=True)
class RAPS(RankedScore):
    """APS, less `penalty` for each rank past the first `free_ranks`."""

    penalty: float = 0.01
    free_ranks: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.penalty >= 0 and self.free_ranks >= 0):
            raise ValueError(
                f"penalty={self.penalty} and free_ranks={self.free_ranks} must not be negative."
            )

    def _of_sorted(self, rising: Floats, share: Floats | float) -> Floats:
        likelier, rest = rank_options(rising)
        excess: Floats = self.penalty * np.maximum(likelier + 1.0 - self.free_ranks, 0)
        return rest - share * rising - excess
