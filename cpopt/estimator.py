"""CP-OPT end to end: train a head on some rows, and calibrate it on the others."""

from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from cpopt.arrays import Floats, Mask, Need, check_choice, check_labels, encode, right_options
from cpopt.calibrators import StratifiedCalibrator
from cpopt.features import Features
from cpopt.heads import HEAD_NAMES, Head, RawHead, Trial, fit_head
from cpopt.splits import split_rows
from cpopt.surrogates import Objective


class CPOpt(BaseEstimator):
    """Learn scores that keep sets small, with coverage at least 1 - alpha on new rows.

    Assumes that the rows given to `fit` and new rows are exchangeable. Half of the rows, up to
    1,000, calibrate; the head never sees them, so a poor head costs size and never coverage.

    `features` is a `Features`, or one array: (n, width) describes each question, for the `mlp`
    head; (n, options, values) or (n, options, depths, width) describes each option, for the
    `option` head, and may be a list of ragged rows.
    """

    def __init__(
        self,
        alpha: float = 0.05,
        *,
        head: str = "auto",
        need: Need = "any",
        objective: Objective | None = None,
        keep_best: bool = False,
        random_state: int = 0,
    ) -> None:
        self.alpha = alpha
        self.head = head
        self.need = need
        self.objective = objective
        self.keep_best = keep_best
        self.random_state = random_state

    def fit(
        self, features: Any, y: Any, *, groups: Any = None, strata: Sequence[Hashable] | None = None
    ) -> Self:
        """Fit on labelled rows; `y`, `groups` and `strata` are as for the calibrators."""
        check_choice("head", self.head, HEAD_NAMES)
        if len(y) and isinstance(next(iter(y)), str):
            self.classes_ = np.unique(y)
        else:
            self.classes_ = np.arange(right_options(y)[1].max() + 1)
        data = self._features(features)
        right, codes = self._right(y, data), encode(groups, len(data), "groups")
        names = [None] * len(data) if strata is None else list(strata)
        self.training_rows_, self.calibration_rows_ = train, calibrate = split_rows(
            codes,
            self.alpha,
            head="mlp" if self.head == "auto" and "logits" not in data else self.head,
            seed=self.random_state,
            strata=int(encode(names, len(data), "strata").max()) + 1,
        )
        self.head_: Head = RawHead()
        self.trials_: list[Trial] = []
        if len(train):
            self.head_, self.trials_ = fit_head(
                self.head,
                data.take(train),
                right[train],
                alpha=self.alpha,
                need=self.need,
                groups=codes[train],
                objective=self.objective,
                seed=self.random_state,
            )
        held = data.take(calibrate)
        self.calibrator_ = StratifiedCalibrator(
            self.alpha, need=self.need, keep_best=self.keep_best
        ).fit(
            self.head_.scores(held),
            right[calibrate],
            [names[row] for row in calibrate],
            mask=held.valid,
        )
        return self

    def predict_set(self, features: Any, *, strata: Sequence[Hashable] | None = None) -> Mask:
        """Return a mask (n, most options), True where an option is kept."""
        check_is_fitted(self, "calibrator_")
        if strata is None and None not in self.calibrator_.thresholds_:
            raise ValueError("This CPOpt was fitted with strata. Pass strata= here too.")
        data = self._features(features)
        names = [None] * len(data) if strata is None else strata
        return self.calibrator_.predict_set(self.head_.scores(data), names, mask=data.valid)

    def predict_log_proba(self, features: Any) -> Floats:
        """Return the head's scores (n, most options), padded with -inf."""
        check_is_fitted(self, "calibrator_")
        return self.head_.scores(self._features(features))

    def predict_proba(self, features: Any) -> Floats:
        return np.exp(self.predict_log_proba(features))

    def predict(self, features: Any) -> NDArray[Any]:
        """Return each row's best option: its index, or its class if `y` held names."""
        best = np.asarray(self.predict_log_proba(features).argmax(1))
        return best if self.classes_.dtype.kind == "i" else self.classes_[best]

    def score(self, features: Any, y: Any) -> float:
        """Return the accuracy of `predict`."""
        check_is_fitted(self, "calibrator_")
        data = self._features(features)
        best = self.head_.scores(data).argmax(1)
        return float(self._right(y, data)[np.arange(len(data)), best].mean())

    def _right(self, y: Any, data: Features) -> Mask:
        is_named = self.classes_.dtype.kind != "i"
        return check_labels(np.asarray(y)[:, None] == self.classes_ if is_named else y, data.valid)

    def _features(self, features: Any) -> Features:
        if isinstance(features, Features):
            return features
        rows = features if isinstance(features, list | tuple) else np.asarray(features)
        match np.ndim(rows[0]) if len(rows) else None:
            case 1:
                return Features(context=rows, n_options=len(self.classes_))
            case 2:
                return Features(option_values=rows)
            case 3:
                return Features(option_states=rows)
        raise ValueError("features must be a Features, or a non-empty array of 2 to 4 dimensions.")
