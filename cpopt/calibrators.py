"""Split conformal calibration, with one threshold or one for each stratum."""

from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from cpopt.arrays import Floats, Ints, Mask, Need, check_scores, encode, labelled_scores
from cpopt.conformity import APS, LAC, RAPS, SAPS, ConformityScore, resolve_score
from cpopt.conformity.base import RankedScore
from cpopt.quantiles import conformal_threshold, stratum_threshold
from cpopt.ranks import threshold_rank
from cpopt.splits import one_per_group


class _Calibrator(BaseEstimator):
    def __init__(
        self,
        alpha: float = 0.05,
        *,
        conformity_score: str | ConformityScore = "lac",
        need: Need = "any",
        keep_best: bool = False,
        random_state: int = 0,
    ) -> None:
        self.alpha = alpha
        self.conformity_score = conformity_score
        self.need = need
        self.keep_best = keep_best
        self.random_state = random_state

    def _conform(self, scores: Any, mask: Any) -> tuple[Floats, Mask, RankedScore | None]:
        """A ranked score keeps each row's order, so it is returned and not applied to all."""
        values, valid = check_scores(scores, mask)
        score = resolve_score(self.conformity_score)
        if type(score) in (LAC, APS, RAPS, SAPS):
            return values, valid, score if isinstance(score, RankedScore) else None
        return np.where(valid, score(values.astype(float), valid.copy()), -np.inf), valid, None

    def _calibration_scores(
        self, scores: Any, y: Any, groups: Any, mask: Any
    ) -> tuple[Floats, Ints]:
        """Return the right-option scores of the rows that calibrate, and those rows."""
        values, valid, ranked = self._conform(scores, mask)
        rows: Ints = np.arange(len(valid))
        if groups is not None:
            rows = np.sort(one_per_group(encode(groups, len(valid), "groups"), self.random_state))
        threshold_rank(len(rows), self.alpha)
        own = labelled_scores(values, y, valid, self.need)
        return (ranked.at(values, valid, own) if ranked else own.astype(float))[rows], rows

    def _sets(
        self, values: Floats, valid: Mask, ranked: RankedScore | None, threshold: Floats | float
    ) -> Mask:
        cutoffs = ranked.cutoffs(values, valid, threshold) if ranked else np.asarray(threshold)
        if self.keep_best:
            cutoffs = np.minimum(cutoffs, values.max(1, keepdims=True))
        kept = values >= _rounded_up(cutoffs, values.dtype)
        return kept & valid if cutoffs.min() == -np.inf else kept


def _rounded_up(cutoffs: Floats, dtype: Any) -> Floats:
    """Comparing in the scores' own precision is faster, and with this gives the same result."""
    with np.errstate(over="ignore"):
        near = cutoffs.astype(dtype)
        return np.where(near < cutoffs, np.nextafter(near, np.inf, dtype=dtype), near)


class SplitCalibrator(_Calibrator):
    """Keep the right option with probability at least 1 - alpha.

    Assumes that calibration rows and new rows are exchangeable, and that the scorer was not
    trained or tuned on them. The probability is an average over both, not a promise for one
    question or one fit.

    `need` says whether "any" or "all" of several right options must be kept. A set may be
    empty unless `keep_best` is set. `random_state` picks the row that stands for a group.
    """

    def fit(
        self, scores: Any, y: Any, *, groups: Any = None, mask: ArrayLike | None = None
    ) -> Self:
        """Fit on scores (n, options), higher is better.

        Rows may differ in length: pass a list of rows, or a `mask` of the options that exist.
        `y` holds an index, a list of indices or a mask for each row. Rows that share one of
        the `groups` are not independent, so one of them calibrates.
        """
        self.scores_, _ = self._calibration_scores(scores, y, groups, mask)
        self.threshold_ = conformal_threshold(self.scores_, self.alpha)
        return self

    def predict_set(self, scores: Any, *, mask: ArrayLike | None = None) -> Mask:
        """Return a mask (n, most options), True where an option is kept."""
        check_is_fitted(self)
        return self._sets(*self._conform(scores, mask), self.threshold_)


class StratifiedCalibrator(_Calibrator):
    """Give the promise of `SplitCalibrator` within each stratum.

    A stratum with too few rows for alpha, or one that `fit` never saw, keeps every option.
    """

    def fit(
        self,
        scores: Any,
        y: Any,
        strata: Sequence[Hashable],
        *,
        groups: Any = None,
        mask: ArrayLike | None = None,
    ) -> Self:
        """Fit as `SplitCalibrator` does; `strata` names each row's stratum."""
        codes = encode(strata, len(y), "strata")
        if groups is not None:
            # A group that spans strata is one independent row in each.
            groups = encode(groups, len(y), "groups") * (codes.max() + 1) + codes
        values, rows = self._calibration_scores(scores, y, groups, mask)
        self.scores_ = {
            name: values[codes[rows] == code] for code, name in enumerate(dict.fromkeys(strata))
        }
        self.thresholds_ = {
            name: stratum_threshold(own, self.alpha) for name, own in self.scores_.items()
        }
        return self

    def predict_set(
        self, scores: Any, strata: Sequence[Hashable], *, mask: ArrayLike | None = None
    ) -> Mask:
        """Return a mask (n, most options), True where an option is kept."""
        check_is_fitted(self)
        values, valid, ranked = self._conform(scores, mask)
        codes = encode(strata, len(valid), "strata")
        own = np.array([self.thresholds_.get(name, -np.inf) for name in dict.fromkeys(strata)])
        return self._sets(values, valid, ranked, own[codes, None])
