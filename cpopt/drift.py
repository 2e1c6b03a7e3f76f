"""Notice that coverage has fallen, however often one looks."""

from dataclasses import dataclass, replace
from statistics import fmean
from typing import Self

# Each stake suits one size of fall: from a miss rate r, to r + stake * (1 - r).
STAKES = (0.1, 0.25)
CALM = 1.4


@dataclass(frozen=True)
class DriftTest:
    """The Shiryaev-Roberts detector on hits and misses (Shin, Ramdas and Rinaldo, 2023).

    Every row starts a new bet that misses are too frequent, so a long quiet past does not slow
    it. While each row is covered with at least its `floor`'s probability, an alarm within n rows
    has probability at most n / `patience`, and far less if coverage is above the floor.
    """

    patience: float = 1500.0
    wealth: tuple[float, ...] = (0.0,) * len(STAKES)

    def __post_init__(self) -> None:
        if not self.patience > 1:
            raise ValueError(f"patience={self.patience} is no number of rows. Use 1500.")

    @property
    def alarm(self) -> bool:
        return fmean(self.wealth) >= self.patience

    @property
    def is_suspicious(self) -> bool:
        """Whether the evidence is halfway to an alarm. It often falls back from there."""
        return fmean(self.wealth) ** 2 >= self.patience

    @property
    def is_calm(self) -> bool:
        """Whether there is hardly more evidence than an endless run of hits would leave."""
        return fmean(self.wealth) <= CALM * fmean((1 - stake) / stake for stake in STAKES)

    def after(self, covered: bool, floor: float) -> Self:
        """Return the test with one more row. An alarm stays raised.

        One fit's coverage is not 1 - alpha, so take `floor` from `metrics.coverage_range`. It may
        change from row to row, as it does with a new fit.
        """
        if not 0 < floor < 1:
            raise ValueError(f"floor={floor} is outside (0, 1). Use a coverage, such as 0.92.")
        if self.alarm:
            return self
        gain = -1 if covered else floor / (1 - floor)
        bets = zip(self.wealth, STAKES, strict=True)
        return replace(self, wealth=tuple((own + 1) * (1 + stake * gain) for own, stake in bets))
