"""Fit a chain: train its rounds in turn, then calibrate it on rows that none of them saw."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from cpopt.arrays import Floats
from cpopt.heads import Trial
from cpopt.splits import one_per_group
from croq.caps import check_cap
from croq.presentation import Menu
from croq.rounds import Chain, Round, as_raw, round_title, run_rounds
from croq.runner import Runner
from croq.scorers.base import BaseScorer
from croq.settings import Settings
from croq.splits import Split
from croq.thresholds import Key, Pruned, Rules, Scored, Thresholds
from croq.training import TrainingSet, check_direction, standing, train_round

# Gathers each threshold's scores, given the calibration rows and the out-of-fold training rows.
Pool: TypeAlias = Callable[[Rules, Sequence[Scored], Sequence[Scored]], Mapping[Key, Floats]]


@dataclass(frozen=True)
class Fitted:
    """The chain, the heads tried in each round, and the calibration questions pruned."""

    chain: Chain
    trials: list[list[Trial]]
    calibrated: list[Pruned]


def rules_of(
    settings: Settings, menu: Menu | None, *, is_stratified: bool, prunes_fixed_order: bool
) -> Rules:
    singled = []
    if menu:
        singled = [menu.catalogue.index[name] for name in settings.protect]
        singled += [] if menu.none is None else [menu.none]
    return Rules(
        settings.need, is_stratified, prunes_fixed_order, tuple(singled), settings.max_size
    )


def fit_chain(
    scorers: Sequence[BaseScorer],
    split: Split,
    menu: Menu | None,
    settings: Settings,
    runner: Runner,
    pool: Pool = lambda rules, calibration, _: rules.pools(calibration),
) -> Fitted:
    rules = rules_of(
        settings,
        menu,
        is_stratified=split.strata != {None},
        prunes_fixed_order=split.prunes_fixed_order,
    )
    data = TrainingSet.of(split.training, menu, settings.seed)
    independent = one_per_group(data.groups[data.sample], settings.seed)
    rows = [Scored.unscored(data.questions[row]) for row in data.sample]
    # The early rounds and the cap share half of alpha evenly.
    share = 0.5 / max(len(scorers) - 1 + (settings.max_size is not None), 1)
    rounds: list[Round] = []
    tried = []
    for number, scorer in enumerate(scorers):
        title = round_title("Scoring, to train", number, len(scorers))
        round_, trials, rows = train_round(scorer, rows, data, settings, runner, title)
        if number < len(scorers) - 1:
            # Answers lost earlier are in this pool as -inf, so the level is a running total.
            pools = rules.pools([rows[row] for row in independent])
            early = Thresholds(rules, settings.alpha * share * (number + 1), pools)
            round_, rows = replace(round_, early=early), list(map(early.narrow, rows))
        rounds.append(round_)
        tried.append(trials)
    held_out = [rows[row] for row in independent]
    check_cap(held_out, split.calibration, rules, settings.alpha, share * (len(scorers) - 1))

    scored = list(run_rounds(rounds, split.calibration, runner, "Scoring, to calibrate", full=True))
    if scorers[-1].is_own and not split.training:
        standings = [
            standing(row.raw, row.question.right) for row in scored if not row.question.needs_none
        ]
        check_direction(standings, scorers[-1], settings)
    thresholds, raw_thresholds = (
        Thresholds(rules, settings.alpha, pool(rules, list(map(rules.capped, own)), rows))
        for own in (scored, map(as_raw, scored))
    )
    return Fitted(
        Chain(rounds, thresholds, raw_thresholds), tried, list(map(thresholds.cut, scored))
    )
