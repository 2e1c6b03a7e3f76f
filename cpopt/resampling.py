"""How coverage and set size vary with alpha, and with the luck of calibration and test rows."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from cpopt.arrays import Floats, Ints, Mask, encode
from cpopt.quantiles import stratum_threshold

# Each stratum's calibration scores, and how often each test row counts.
_Draw: TypeAlias = tuple[Sequence[Floats], Floats | Ints]


def _counts(rng: np.random.Generator, size: int) -> Ints:
    return np.bincount(rng.integers(size, size=size), minlength=size)


@dataclass(frozen=True)
class ScoredRows:
    """A calibration and its test rows, reduced to what decides their sets.

    `calibration` maps each stratum to its right-option scores. Of the test rows, `scores` is
    (n, options), `needed` is the score that each must keep, and `strata` names their strata.
    An option that is kept whatever the threshold scores +inf. A row that needs NaN counts
    toward the set size alone. `ids` and `calibration_ids` say which rows are one question, so that
    folds which share questions can be resampled together.
    """

    calibration: Mapping[Hashable, Floats]
    scores: Floats
    valid: Mask
    needed: Floats
    strata: Sequence[Hashable]
    groups: Any = None
    ids: Sequence[Hashable] = ()
    calibration_ids: Mapping[Hashable, Sequence[Hashable]] = field(default_factory=dict)

    def totals(self, alpha: float) -> Floats:
        """Return the number of rows that need an option, of those covered, and of kept options."""
        return self._draws(alpha, [(self._pools, np.ones(len(self.needed)))])[0]  # type: ignore[no-any-return]

    def resample(self, alpha: float, draws: int = 1000, seed: int = 0) -> Floats:
        """Return `totals` (draws, 3) with calibration rows and test groups both resampled.

        Two scorers on the same rows get the same draws from one seed, so they can be paired.
        """
        rng, groups = np.random.default_rng(seed), encode(self.groups, len(self.needed), "groups")
        pools, independent = self._pools, groups.max() + 1

        def draw() -> _Draw:
            return [rng.choice(pool, len(pool)) for pool in pools], _counts(rng, independent)[
                groups
            ]

        return self._draws(alpha, (draw() for _ in range(draws)))

    def _resample_with(self, places: Mapping[Hashable, int], alpha: float, draws: int) -> Floats:
        """Draw from all folds' questions at `places`. Every fold gets the same draws."""
        rng, tested = np.random.default_rng(0), np.array([places[own] for own in self.ids])
        pools = [
            (pool, np.array([places[own] for own in self.calibration_ids.get(name, ())], int))
            for name, pool in zip(dict.fromkeys(self.strata), self._pools, strict=True)
        ]

        def draw() -> _Draw:
            counts = _counts(rng, len(places))
            return [pool.repeat(counts[rows]) for pool, rows in pools], counts[tested]

        return self._draws(alpha, (draw() for _ in range(draws)))

    @property
    def _pools(self) -> list[Floats]:
        return [self.calibration.get(name, np.empty(0)) for name in dict.fromkeys(self.strata)]

    def _draws(self, alpha: float, draws: Iterable[_Draw]) -> Floats:
        strata, pools = encode(self.strata, len(self.needed), "strata"), self._pools
        # No threshold falls between -inf and the lowest score of its pool, so the many options
        # of a large catalogue that score less need only be counted.
        lowest = np.array([pool[pool > -np.inf].min(initial=np.inf) for pool in pools])
        rows, options = np.nonzero(self.valid & (self.scores >= lowest[strata, None]))
        values, counts = self.scores[rows, options], self.valid.sum(1)
        totals = []
        for drawn, weights in draws:
            thresholds = np.array([stratum_threshold(pool, alpha) for pool in drawn])[strata]
            reached = np.bincount(rows[values >= thresholds[rows]], minlength=len(strata))
            sizes = np.where(thresholds > -np.inf, reached, counts)
            counted = weights @ ~np.isnan(self.needed)
            # Scaled, so that kept over counted rows is the mean size over all rows.
            kept = weights @ sizes * counted / max(weights.sum(), 1)
            totals.append([counted, weights @ (self.needed >= thresholds), kept])
        return np.array(totals)


def pooled_rates(folds: Sequence[ScoredRows], alpha: float) -> tuple[float, float]:
    """Return the coverage and the mean set size over all folds' test rows."""
    rows, covered, kept = np.sum([fold.totals(alpha) for fold in folds], axis=0)
    return float(covered / rows), float(kept / rows)


def pooled_draws(folds: Sequence[ScoredRows], alpha: float, draws: int = 1000) -> Floats:
    """Return resampled `pooled_rates`, shaped (2, draws). Several folds need their ids."""
    if len(folds) == 1:
        totals = folds[0].resample(alpha, draws)
    else:
        lists = (own for fold in folds for own in (fold.ids, *fold.calibration_ids.values()))
        places = {own: n for n, own in enumerate(dict.fromkeys(chain.from_iterable(lists)))}
        totals = np.sum([fold._resample_with(places, alpha, draws) for fold in folds], axis=0)
    totals = totals[totals[:, 0] > 0]
    return np.asarray(totals.T[1:] / totals.T[0])
