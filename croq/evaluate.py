"""Turn outcomes into figures, with intervals and paired tests."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpopt import metrics
from cpopt.arrays import Floats
from cpopt.metrics import Estimate
from cpopt.resampling import pooled_draws, pooled_rates
from croq.breakdowns import RoundResult, ToolResult, by_round, by_tool
from croq.catalogue import Catalogue
from croq.errors import CroqError
from croq.outcomes import Outcomes
from croq.presentation import Shown
from croq.shortlists import shortlist_of
from croq.thresholds import SHARED, Pruned

SWEEP = (0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25, 0.3)
_ACCURACIES = {"once": "accuracy_once", "reask": "accuracy_reask", "default": "accuracy"}


@dataclass(frozen=True)
class Slice:
    """The questions with one set size, or in one stratum."""

    name: str
    questions: int
    mean_size: float
    coverage: float
    accuracy: float
    accuracy_once: float | None


@dataclass(frozen=True)
class SweepPoint:
    """What the same head and calibration rows give at another alpha."""

    alpha: float
    coverage: float
    mean_size: float
    raw_coverage: float
    raw_mean_size: float


@dataclass(frozen=True)
class Miss:
    """A question whose set lost what it needed."""

    place: str
    question: str
    answer: list[str]
    kept: list[str]


@dataclass(frozen=True)
class NoneResult:
    """Of the requests that need no tool: the share that kept "none", and the tools they kept.

    `false_alarms` is the share of the other requests that kept "none" too.
    """

    questions: int
    coverage: float
    coverage_floor: float
    mean_size: float
    false_alarms: float

    @property
    def holds(self) -> bool:
        return self.coverage >= self.coverage_floor


@dataclass(frozen=True)
class Evaluation:
    """How a fit did on labelled questions that it had not seen.

    The `raw_` figures are those of the model's raw logits, calibrated on the same rows.
    `intervals` gives the 95% interval of a figure by its name. `p_values` compares `accuracy`
    and `accuracy_reask` with `accuracy_once`, and `mean_size` with `raw_mean_size`; they are
    two-sided, and Holm-corrected together. A `coverage` below `coverage_floor` is more than bad
    luck. `llm_calls` and `prompt_tokens` are totals for "once", "reask" and "default".

    Requests that need no tool count in `none`, and not in `coverage`. Without a chooser, only
    `accuracy` is measured.
    """

    alpha: float
    questions: int
    left_out: int
    mean_options: float
    coverage: float
    coverage_floor: float
    mean_size: float
    raw_coverage: float
    raw_mean_size: float
    accuracy: float
    accuracy_once: float | None
    accuracy_reask: float | None
    intervals: dict[str, tuple[float, float]]
    p_values: dict[str, float]
    llm_calls: dict[str, int]
    prompt_tokens: dict[str, int]
    by_size: list[Slice]
    by_stratum: list[Slice]
    sweep: list[SweepPoint]
    misses: list[Miss]
    notes: list[str]
    rounds: list[RoundResult]
    none: NoneResult | None
    by_tool: list[ToolResult]
    by_rarity: list[ToolResult]

    @property
    def coverage_holds(self) -> bool:
        return self.coverage >= self.coverage_floor and (self.none is None or self.none.holds)


def measurable(requests: Sequence[Shown], tools: Catalogue) -> tuple[list[Shown], list[str]]:
    """Return the requests that the catalogue can still serve, and remarks on the others."""
    kept = [own for own in requests if tools.retired.isdisjoint(getattr(own.source, "tools", ()))]
    if all(request.needs_none for request in kept):
        raise CroqError("No new request needs one of the tools, so there is no coverage. Add some.")
    notes = []
    if retired := len(requests) - len(kept):
        notes.append(f"{retired} requests need a tool that was removed, and are left out.")
    if any(request.needs_none and request.none is None for request in kept):
        notes.append('The fit never keeps "no tool", since no request of its own was labelled so.')
    return kept, notes


def summarise(
    folds: Sequence[Outcomes],
    alpha: float,
    examples: Sequence[Mapping[str, int]] | None,
    *,
    left_out: int = 0,
    notes: Sequence[str] = (),
) -> Evaluation:
    """Pool the outcomes of one fit, or of each fit of a cross-validation.

    With a catalogue, `examples` counts each tool's training requests in each fit.
    """
    rows = [row for fold in folds for row in fold.rows]
    groups = np.concatenate([fold.groups * len(folds) + n for n, fold in enumerate(folds)])
    covered = np.concatenate([fold.covered for fold in folds])
    needs_option = np.array([not row.question.needs_none for row in rows])
    sizes = np.array([row.size for row in rows])
    ways = [way for way in _ACCURACIES if way in folds[0].ways]
    right = {way: np.concatenate([fold.ways[way].right for fold in folds]) for way in ways}
    scored, raw = [fold.scored for fold in folds], [fold.raw for fold in folds]

    draws, raw_draws = pooled_draws(scored, alpha), pooled_draws(raw, alpha)
    raw_coverage, raw_size = pooled_rates(raw, alpha)
    figures = {_ACCURACIES[way]: metrics.proportion(right[way], groups=groups) for way in ways}
    coverage = metrics.proportion(covered[needs_option], groups=groups[needs_option])
    figures |= {
        "coverage": coverage.widened(draws[0]),
        "mean_size": Estimate.from_draws(sizes.mean(), draws[1]),
        "raw_coverage": Estimate.from_draws(raw_coverage, raw_draws[0]),
        "raw_mean_size": Estimate.from_draws(raw_size, raw_draws[1]),
    }
    p_values = {
        _ACCURACIES[way]: metrics.paired_test(right[way], right["once"], groups=groups)
        for way in (("default", "reask") if "once" in ways else ())
    }
    p_values["mean_size"] = metrics.resampled_test(draws[1] - raw_draws[1])

    def slice_of(name: object, inside: NDArray[np.bool_]) -> Slice:
        size, coverage, accuracy = (
            float(v[inside].mean()) for v in (sizes, covered, right["default"])
        )
        once = float(right["once"][inside].mean()) if "once" in ways else None
        return Slice(str(name), int(inside.sum()), size, coverage, accuracy, once)

    def slices(keys: NDArray[Any]) -> list[Slice]:
        return [slice_of(key, keys == key) for key in np.unique(keys)]

    tools, bands = by_tool(folds, examples) if examples else ([], [])
    values: dict[str, Any] = dict.fromkeys(_ACCURACIES.values())
    strata = np.array([row.question.source.stratum or "" for row in rows])
    return Evaluation(
        alpha=alpha,
        questions=len(rows),
        left_out=left_out,
        mean_options=float(np.mean([row.steps[0].options for row in rows])),
        coverage_floor=_floor(folds, alpha, none=False),
        **values | {name: figure.value for name, figure in figures.items()},
        intervals={name: (figure.low, figure.high) for name, figure in figures.items()},
        p_values=dict(zip(p_values, metrics.holm(list(p_values.values())).tolist(), strict=True)),
        llm_calls={way: sum(fold.ways[way].calls for fold in folds) for way in right},
        prompt_tokens={way: sum(fold.ways[way].tokens for fold in folds) for way in right},
        by_size=slices(sizes),
        by_stratum=slices(strata) if any(strata) else [],
        sweep=[
            SweepPoint(a, *pooled_rates(scored, a), *pooled_rates(raw, a))
            for a in sorted({*SWEEP, alpha})
        ],
        misses=[_miss(rows[row]) for row in np.flatnonzero(~covered)],
        notes=list(notes),
        rounds=by_round(folds),
        none=None
        if needs_option.all()
        else NoneResult(
            int((~needs_option).sum()),
            float(covered[~needs_option].mean()),
            0.0 if rows[0].question.none is None else _floor(folds, alpha, none=True),
            float(sizes[~needs_option].mean()),
            float(np.mean([row.kept.sum() > row.size for row in rows], where=needs_option)),
        ),
        by_tool=tools,
        by_rarity=bands,
    )


def _floor(folds: Sequence[Outcomes], alpha: float, *, none: bool) -> float:
    """Treat the folds as one fit, the smallest, and count each test group once."""
    tested: Counter[tuple[Hashable, int | None]] = Counter()
    for fold in folds:
        rows = zip(fold.rows, fold.scored.strata, fold.groups, strict=True)
        independent = {
            ((stratum, row.question.none if none else SHARED), group)
            for row, stratum, group in rows
            if row.question.needs_none == none
        }
        tested.update(key for key, _ in independent)
    pools: list[Mapping[Any, Floats]] = [fold.chain.thresholds.pools for fold in folds]
    calibrated = [min(len(own.get(key, ())) for own in pools) for key in tested]
    return metrics.coverage_floor(calibrated, list(tested.values()), alpha)


def _miss(row: Pruned) -> Miss:
    question, source, kept = row.question, row.question.source, shortlist_of(row)
    right = [question.origins[index][0] for index in question.right if index != question.none]
    answer = [question.labels[index] for index in sorted(right)] or ["(no tool)"]
    return Miss(source.id or source.origin or "", source.question, answer, kept.options)
