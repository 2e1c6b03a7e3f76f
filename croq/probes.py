"""A few recorded calls of a user's function, by which it is known again."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel, ConfigDict

from cpopt.arrays import Floats
from croq.errors import CroqError, excerpt
from croq.presentation import Shown
from croq.scorers.own import FunctionScorer

PROBES = 3
# A later round sees few options, so its probes have few too.
LATER_OPTIONS = 8
# The accepted drift: this share of a typical gap between scores, plus this many times the noise.
ROUNDING, REPEATS = 0.1, 5.0


class Probe(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")

    question: str
    options: list[str]
    scores: list[float]
    tolerance: float


def record(scorer: FunctionScorer, questions: Sequence[Shown], *, is_first: bool) -> list[Probe]:
    calls = []
    for whole in questions[:PROBES]:
        order = whole.in_order(list(range(len(whole.options))))
        own = whole.only(order if is_first else order[:LATER_OPTIONS])
        first, second = (scorer.call(own.text, own.options, own.source.place) for _ in range(2))
        calls.append((own, first, second))
    noise = max(_distance(first, second) for _, first, second in calls)
    return [
        Probe(
            question=own.text,
            options=list(own.options),
            scores=scores.tolist(),
            tolerance=REPEATS * noise + ROUNDING * _typical_gap(_spread_out(scores)),
        )
        for own, scores, _ in calls
    ]


def check(scorer: FunctionScorer, probes: Sequence[Probe], fitted: str) -> None:
    for probe in probes:
        scores = scorer.call(probe.question, probe.options, "A saved probe")
        if (distance := _distance(scores, np.array(probe.scores))) > probe.tolerance:
            raise CroqError(
                f"{scorer.fingerprint.spec} is not the function that was fitted ({fitted}): for "
                f"{excerpt(probe.question)} its scores differ by {distance:.3g}. The fit would not "
                "hold. Pass the same function, or fit again."
            )


def _spread_out(scores: Floats) -> Floats:
    """Probabilities are compared by their ratios, since a threshold lies among the small ones."""
    sizes = np.abs(scores)
    return np.log(sizes + 1e-12) if np.isclose(sizes.sum(), 1, atol=0.01) else scores


def _distance(first: Floats, second: Floats) -> float:
    differ = first != second
    return float(np.abs(_spread_out(first)[differ] - _spread_out(second)[differ]).max(initial=0))


def _typical_gap(scores: Floats) -> float:
    """Unlike the range, this is not inflated by an option that is masked with a huge number."""
    distinct = np.unique(scores[np.isfinite(scores)])
    gaps = np.sort(np.abs(distinct - distinct[len(distinct) // 2 :][:1]))
    return float(gaps[len(gaps) // 2]) if len(gaps) else 0.0
