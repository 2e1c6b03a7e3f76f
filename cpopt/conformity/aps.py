"""Adaptive prediction sets (Romano, Sesia and Candès, 2020)."""

from dataclasses import dataclass

from cpopt.arrays import Floats
from cpopt.conformity.base import RankedScore, rank_options


@dataclass(frozen=True, kw_only=True)
class APS(RankedScore):
    """One minus the mass of the likelier options and a share of the option's own."""

    def _of_sorted(self, rising: Floats, share: Floats | float) -> Floats:
        _, rest = rank_options(rising)
        return rest - share * rising
