"""What a fit tells its user."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from cpopt.heads import Trial
from cpopt.metrics import coverage_range
from cpopt.ranks import rows_needed
from croq.fitting import Fitted
from croq.presentation import Menu
from croq.splits import Split, lopsided_place
from croq.thresholds import Thresholds


@dataclass(frozen=True)
class RoundSummary:
    scorer: str
    head: str
    trials: list[Trial]


@dataclass(frozen=True)
class FitSummary:
    """How the questions were used, and what was chosen.

    The true coverage of 95% of such fits lies in `coverage_range`. `head` and `trials` are the
    last round's. `chooser_weight` is how far the second ask counts: 0 makes none, and None leaves
    the answer to it alone.
    """

    alpha: float
    questions: int
    training: int
    calibration: int
    coverage_range: tuple[float, float]
    head: str
    trials: list[Trial]
    chooser_weight: float | None
    notes: list[str]
    chooser: str | None = None
    rounds: list[RoundSummary] = field(default_factory=list)

    @property
    def weight(self) -> float:
        return math.inf if self.chooser_weight is None else self.chooser_weight


def summarise_fit(
    fitted: Fitted,
    split: Split,
    menu: Menu | None,
    questions: int,
    chooser: str | None,
    weight: float,
) -> FitSummary:
    thresholds = fitted.chain.thresholds
    rounds = [
        RoundSummary(round_.scorer.fingerprint.spec, round_.head.describe(), trials)
        for round_, trials in zip(fitted.chain.rounds, fitted.trials, strict=True)
    ]
    counted = sum(map(len, thresholds.shared_pools.values()))
    return FitSummary(
        alpha=thresholds.alpha,
        questions=questions,
        training=len(split.training),
        calibration=len(split.calibration),
        coverage_range=coverage_range(counted, thresholds.alpha),
        head=rounds[-1].head,
        trials=rounds[-1].trials,
        chooser_weight=None if weight == math.inf else weight,
        notes=[
            *split.notes,
            *_on_strata(thresholds, split.strata),
            *(_on_singled(thresholds, menu) if menu else ()),
            *_on_rounds(fitted),
            *(() if menu else _on_given_scores(fitted, split)),
        ],
        chooser=chooser,
        rounds=rounds,
    )


def _on_strata(thresholds: Thresholds, strata: set[str | None]) -> Iterator[str]:
    """Say which strata are too small to be pruned, and how far the others may stray."""
    if not thresholds.rules.is_stratified:
        return
    alpha, needed = thresholds.alpha, rows_needed(thresholds.alpha)
    rows = {name: len(thresholds.shared_pools.get(name, ())) for name in sorted(strata, key=str)}
    if small := [f"{name!r} ({count})" for name, count in rows.items() if count < needed]:
        yield (
            f"These strata have under {needed} calibration questions, and keep every option: "
            f"{', '.join(small)}."
        )
    if fewest := min((count for count in rows.values() if count >= needed), default=0):
        low, high = coverage_range(fewest, alpha)
        yield (
            f"One stratum's coverage varies more: {low:.1%} to {high:.1%} for the smallest "
            f"that is pruned, with {fewest} calibration questions."
        )


def _on_singled(thresholds: Thresholds, menu: Menu) -> Iterator[str]:
    needed = rows_needed(thresholds.alpha)
    for option in thresholds.rules.singled:
        name = "no tool" if option == menu.none else menu.catalogue.names[option]
        counts = [len(thresholds.pools.get((own, option), ())) for own in thresholds.shared_pools]
        if small := [count for count in counts if count < needed]:
            where = f" in {len(small)} of {len(counts)} strata" * thresholds.rules.is_stratified
            yield (
                f"{name!r} is always kept{where}: it has {max(small)} calibration requests"
                + " or fewer" * (len(small) > 1)
                + f", and a threshold of its own needs {needed}."
            )
        else:
            yield f"{name!r} has a threshold of its own, from {sum(counts)} calibration requests."


def _on_rounds(fitted: Fitted) -> Iterator[str]:
    for number, round_ in enumerate(fitted.chain.rounds, 1):
        if round_.is_idle:
            yield f"Round {number} did not improve on the earlier scores, so its model is not run."
        if round_.early and all(value == -np.inf for value in round_.early.values.values()):
            yield (
                f"Round {number} prunes nothing: its share of alpha needs at least "
                f"{rows_needed(round_.early.alpha)} training questions with finite scores."
            )
    thresholds = fitted.chain.thresholds
    for stratum, pool in thresholds.shared_pools.items():
        if len(pool) >= rows_needed(thresholds.alpha) and thresholds.value(stratum) == -np.inf:
            where = f" in the stratum {stratum!r}" * thresholds.rules.is_stratified
            yield (
                f"NOTHING IS PRUNED{where}"
                + ", and the cap is not met" * (thresholds.rules.max_size is not None)
                + f": {(pool == -np.inf).sum()} of {len(pool)} calibration answers were dropped "
                "early or scored -inf, which is more than alpha allows. Raise alpha, or train on "
                "more questions that are like the calibration ones."
            )


def _on_given_scores(fitted: Fitted, split: Split) -> Iterator[str]:
    is_given = any(round_.scorer.fingerprint.kind == "given" for round_ in fitted.chain.rounds)
    if is_given and (place := lopsided_place(split.questions)) is not None:
        yield (
            f"Warning: the answer is option {place + 1} far too often for chance, and croq cannot "
            "reorder options that are already scored. If your scorer favours a place, coverage "
            "will not hold on questions in another order. Shuffle the options, and score again."
        )
