"""Coverage, set size and accuracy, with confidence intervals and paired tests."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy  # Its parts load when first used, and `croq prune` uses none.
from numpy.typing import ArrayLike

from cpopt.arrays import Floats, Mask, Need, check_labels, encode, right_scores
from cpopt.ranks import rows_needed, threshold_rank


@dataclass(frozen=True)
class Estimate:
    """A measured value and its confidence interval."""

    value: float
    low: float
    high: float

    @classmethod
    def from_draws(cls, value: float, draws: ArrayLike, level: float = 0.95) -> Self:
        tail = (1 - level) / 2
        low, high = np.quantile(np.asarray(draws), [tail, 1 - tail])
        return cls(float(value), float(min(low, value)), float(max(high, value)))

    def widened(self, draws: ArrayLike) -> Self:
        """Also span the draws' interval, which alone has no width when nothing was missed."""
        drawn = self.from_draws(self.value, draws)
        return type(self)(self.value, min(self.low, drawn.low), max(self.high, drawn.high))


def covered(sets: ArrayLike, y: Any, need: Need = "any") -> Mask:
    """Return whether each set (n, options) holds any, or all, of its right options."""
    kept = np.asarray(sets, dtype=bool)
    return right_scores(kept.astype(float), check_labels(y, np.ones_like(kept)), need) > 0


def coverage(
    sets: ArrayLike, y: Any, *, need: Need = "any", groups: Any = None, level: float = 0.95
) -> Estimate:
    """Return the share of covered rows. The interval is for this one fit."""
    return proportion(covered(sets, y, need), groups=groups, level=level)


def set_size(sets: ArrayLike, *, groups: Any = None, level: float = 0.95) -> Estimate:
    """Return the mean number of kept options. The interval is for this one fit."""
    return mean(np.asarray(sets, dtype=bool).sum(1), groups=groups, level=level)


def mean(values: ArrayLike, *, groups: Any = None, level: float = 0.95) -> Estimate:
    """Return the mean, with a normal interval that treats each group as one observation."""
    centre, error, independent = _mean_and_error(values, groups)
    reach = scipy.stats.t.ppf((1 + level) / 2, max(independent - 1, 1)) * error
    return Estimate(centre, float(centre - reach), float(centre + reach))


def proportion(hits: ArrayLike, *, groups: Any = None, level: float = 0.95) -> Estimate:
    """Return the share of hits, with the Clopper-Pearson interval.

    With groups, the interval uses the effective number of rows (Korn and Graubard, 1998).
    """
    share, error, independent = _mean_and_error(hits, groups)
    n = float(np.size(hits))
    if independent < n:
        n = min(n, share * (1 - share) / error**2) if error else independent
    tail, count = (1 - level) / 2, share * n
    low = scipy.stats.beta.ppf(tail, count, n - count + 1) if share > 0 else 0
    high = scipy.stats.beta.ppf(1 - tail, count + 1, n - count) if share < 1 else 1
    return Estimate(share, float(low), float(high))


def _mean_and_error(values: ArrayLike, groups: Any) -> tuple[float, float, int]:
    numbers = np.asarray(values, dtype=float)
    if numbers.ndim != 1 or not len(numbers):
        raise ValueError(f"Expected one value a row, but got shape {numbers.shape}.")
    sums = np.bincount(encode(groups, len(numbers), "groups"), numbers - numbers.mean())
    variance = (sums**2).sum() * len(sums) / max(len(sums) - 1, 1)
    return float(numbers.mean()), float(variance**0.5 / len(numbers)), len(sums)


def paired_test(first: ArrayLike, second: ArrayLike, *, groups: Any = None) -> float:
    """Return the two-sided p-value of the sign test over groups; on hits, exact McNemar."""
    gaps = np.asarray(first, dtype=float) - np.asarray(second, dtype=float)
    sums = np.bincount(encode(groups, len(gaps), "groups"), gaps)
    unequal = int(np.count_nonzero(sums))
    return float(scipy.stats.binomtest(int((sums > 0).sum()), unequal).pvalue) if unequal else 1.0


def resampled_test(differences: ArrayLike) -> float:
    """Return the two-sided p-value that paired, resampled differences centre on 0."""
    draws = np.asarray(differences)
    rarer = min((draws >= 0).sum(), (draws <= 0).sum())
    return float(min(2 * (rarer + 1) / (len(draws) + 1), 1))


def holm(p_values: Sequence[float]) -> Floats:
    """Return p-values adjusted for being tested together."""
    order = np.argsort(p_values)
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    return np.minimum(np.maximum.accumulate(scaled), 1.0)[np.argsort(order)]


def coverage_range(n: int, alpha: float, level: float = 0.95) -> tuple[float, float]:
    """Return the range in which the true coverage of one fit on n rows falls."""
    rank = threshold_rank(n, alpha)
    low, high = scipy.stats.beta.interval(level, n + 1 - rank, rank)
    return float(low), float(high)


def coverage_floor(n: ArrayLike, n_test: ArrayLike, alpha: float, quantile: float = 0.001) -> float:
    """Return the measured coverage below which a fit on n rows is not to be believed.

    With strata, `n` and `n_test` hold a count for each.
    """
    misses = np.ones(1)
    for rows, tested in zip(np.ravel(n).tolist(), np.ravel(n_test).tolist(), strict=True):
        if rows >= rows_needed(alpha):
            rank = threshold_rank(rows, alpha)
            own = scipy.stats.betabinom.pmf(np.arange(tested + 1), tested, rank, rows + 1 - rank)
            misses = scipy.signal.convolve(misses, own)
    most = np.searchsorted(misses.cumsum(), 1 - quantile, side="right")
    return float((np.sum(n_test) - most) / np.sum(n_test))
