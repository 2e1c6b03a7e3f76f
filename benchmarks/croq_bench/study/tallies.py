"""One method's outcomes on all folds, as figures with intervals, and beside another method's."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import numpy as np

from cpopt import metrics
from cpopt.arrays import Floats
from cpopt.metrics import Estimate
from cpopt.resampling import pooled_draws
from croq import Croq, Outcomes, Question, Shortlist

# Enough for a p-value of 0.001, which is still significant among 27.
DRAWS = 2000


@dataclass
class Tally:
    """A question that several repeats test counts once in every interval and test."""

    fits: Sequence[Croq]
    outcomes: Sequence[Outcomes]

    @cached_property
    def ids(self) -> list[str | None]:
        return [row.question.source.id for own in self.outcomes for row in own.rows]

    def right(self, way: str = "default") -> Floats:
        return np.concatenate([own.ways[way].right for own in self.outcomes]).astype(float)

    @cached_property
    def draws(self) -> Floats:
        """Coverage and size, with the questions of all folds and splits resampled together."""
        alpha = self.fits[0].summary_.alpha
        return pooled_draws([own.scored for own in self.outcomes], alpha, DRAWS)

    def figures(self) -> dict[str, float]:
        covered = np.concatenate([own.covered for own in self.outcomes])
        size = np.concatenate([own.sizes for own in self.outcomes]).mean()
        summary, tested = self.fits[0].summary_, len(set(self.ids))
        calibrated = min(fit.summary_.calibration for fit in self.fits)
        once, default = (
            sum(own.ways[way].tokens for own in self.outcomes) for way in ("once", "default")
        )
        return {
            "test rows": tested,
            "calibration rows": calibrated,
            "training rows": summary.training,
            "floor": metrics.coverage_floor(calibrated, tested, summary.alpha),
            "tokens": default / once,
            **with_interval(
                "coverage", metrics.proportion(covered, groups=self.ids).widened(self.draws[0])
            ),
            **with_interval("size", Estimate.from_draws(size, self.draws[1])),
            **with_interval("once", metrics.proportion(self.right("once"), groups=self.ids)),
            **with_interval("re-asked", metrics.proportion(self.right("reask"), groups=self.ids)),
            **with_interval("accuracy", metrics.proportion(self.right(), groups=self.ids)),
        }

    def tests(self, baseline: "Tally") -> dict[str, float]:
        """Return uncorrected p-values: of the gain over asking once, and against the baseline."""
        gains = self.right() - self.right("once")
        found = with_interval("gain", metrics.mean(gains, groups=self.ids))
        found["gain p"] = metrics.paired_test(self.right(), self.right("once"), groups=self.ids)
        if baseline is not self:
            found["size p"] = metrics.resampled_test(self.draws[1] - baseline.draws[1])
            found["accuracy p"] = metrics.paired_test(
                self.right(), baseline.right(), groups=self.ids
            )
        return found


def set_figures(rows: Sequence[Question], sets: Sequence[Shortlist]) -> dict[str, float]:
    pairs = list(zip(rows, sets, strict=True))
    return {
        "coverage": fmean(row.answer[0] in kept.indices for row, kept in pairs),
        "size": fmean(map(len, sets)),
        "best score": fmean(row.answer[0] == kept.best for row, kept in pairs),
    }


def with_interval(name: str, estimate: Estimate) -> dict[str, float]:
    return {name: estimate.value, f"{name} low": estimate.low, f"{name} high": estimate.high}
