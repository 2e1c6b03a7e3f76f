"""Calibrating and predicting on arrays of probabilities, beside three conformal libraries."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin

from cpopt import SplitCalibrator
from croq_bench.settings import Context, Result, Setting
from croq_bench.speed.clock import race, require_peers

ALPHA, ROWS, OPTIONS = 0.05, (1000, 100_000), 100


class _Given(ClassifierMixin, BaseEstimator):
    """MAPIE wants a fitted classifier. This one's inputs are its probabilities."""

    def fit(self, probabilities: Any, _: Any = None) -> "_Given":
        self.classes_, self.n_features_in_ = np.arange(OPTIONS), OPTIONS
        return self

    def predict_proba(self, probabilities: Any) -> Any:
        return probabilities

    def predict(self, probabilities: Any) -> Any:
        return probabilities.argmax(1)


def _ours(score: str, known: Any, y: Any, new: Any) -> Any:
    return SplitCalibrator(ALPHA, conformity_score=score).fit(known, y).predict_set(new)


def _mapie(score: str, known: Any, y: Any, new: Any) -> Any:
    from mapie.classification import SplitConformalClassifier

    model = SplitConformalClassifier(_Given().fit(known), 1 - ALPHA, score)
    return model.conformalize(known, y).predict_set(new)[1][..., 0]


def _torchcp(score: str, known: Any, y: Any, new: Any) -> Any:
    from torchcp.classification import predictor
    from torchcp.classification import score as scores

    rule = scores.LAC("identity") if score == "lac" else scores.APS("identity", randomized=False)
    model = predictor.SplitPredictor(rule, alpha=ALPHA, device="cpu")
    model.calculate_threshold(torch.from_numpy(known), torch.from_numpy(y))
    return model.predict_with_logits(torch.from_numpy(new)).numpy()


def _crepes(_: str, known: Any, y: Any, new: Any) -> Any:
    from crepes import ConformalClassifier

    model = ConformalClassifier().fit(1 - known[np.arange(len(y)), y])
    return model.predict_set(1 - new, confidence=1 - ALPHA, smoothing=False)


def calibrate(setting: Setting, context: Context) -> Iterator[Result]:
    """crepes has no APS. Each library's coverage is given, to show that it did the same work."""
    require_peers("mapie", "torchcp", "crepes")
    rng = np.random.default_rng(setting.seed)
    for rows in dict.fromkeys(min(own, context.limit or own) for own in ROWS):
        logits = 3 * rng.standard_normal((2, rows, OPTIONS), dtype=np.float32)
        (known, new), (y, truth) = (
            softmax(logits, -1),
            (logits + rng.gumbel(size=logits.shape)).argmax(-1),
        )
        for score in ("lac", "aps"):
            runs: dict[str, Any] = {"croq": _ours, "MAPIE": _mapie, "TorchCP": _torchcp}
            # crepes compares each score with every calibration row: minutes, for the large input.
            runs |= {"crepes": _crepes} if score == "lac" and rows <= ROWS[0] else {}
            ways = {name: partial(run, score, known, y, new) for name, run in runs.items()}
            covered = [float(way()[np.arange(rows), truth].mean()) for way in ways.values()]
            timed = race(f"{score}, {rows:,} rows", {"croq": ways.pop("croq")}, ways, 3)
            for (name, figures), coverage in zip(timed, covered, strict=True):
                yield name, {**figures, "coverage": coverage}
