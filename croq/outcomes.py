"""Run a fit over labelled questions, and record what happened to each."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from cpopt.arrays import Ints, check_scores
from cpopt.resampling import ScoredRows
from croq.choosers import Reply
from croq.decide import Asker, hits
from croq.presentation import Shown
from croq.rounds import Chain, as_raw
from croq.runner import Runner
from croq.splits import content_hashes, link_groups
from croq.thresholds import Pruned, Step, Thresholds


@dataclass(frozen=True)
class Way:
    """One way of answering: whether each answer was right, and the cost of them all."""

    right: list[bool]
    calls: int
    tokens: int


@dataclass(frozen=True)
class Outcomes:
    """`ways` holds "default" and, with a chooser, "reask" and perhaps "once"."""

    chain: Chain
    rows: list[Pruned]
    groups: Ints
    covered: list[bool]
    ways: dict[str, Way]
    scored: ScoredRows
    raw: ScoredRows

    @property
    def sizes(self) -> list[int]:
        return [row.size for row in self.rows]


def observe(
    chain: Chain,
    questions: Sequence[Shown],
    runner: Runner,
    update: Callable[[Pruned], Pruned],
    asker: Asker | None,
    weight: float,
    *,
    once: bool,
    calibration: Sequence[Shown],
) -> Outcomes:
    """`update` carries a set over to the current catalogue. A loaded fit has no `calibration`."""
    scored = list(chain.score(questions, runner, full=True))
    rows = [update(chain.thresholds.cut(row)) for row in scored]
    raw_rows = [update(chain.raw_thresholds.cut(as_raw(row))) for row in scored]
    ways = {}
    whole = asker.once(rows, runner) if asker and once else []
    if whole:
        ways["once"] = Way(
            [
                reply.pick is not None and reply.pick in row.question.right
                for reply, row in zip(whole, rows, strict=True)
            ],
            sum(reply.calls for reply in whole),
            sum(reply.tokens for reply in whole),
        )
    again = asker.again(rows, runner, whole) if asker else [None] * len(rows)
    for name, own in [("reask", math.inf)] * bool(asker) + [("default", weight)]:
        costs: list[Step | Reply] = [step for row in rows for step in row.steps]
        costs += [reply for reply in again if reply and own]
        ways[name] = Way(
            hits(rows, again, own), sum(c.calls for c in costs), sum(c.tokens for c in costs)
        )
    groups = link_groups([row.question for row in rows])
    holds = any if chain.thresholds.rules.need == "any" else all
    return Outcomes(
        chain,
        rows,
        groups,
        [bool(row.question.right) and holds(row.kept[row.question.right]) for row in rows],
        ways,
        _scored_rows(chain.thresholds, rows, groups, calibration),
        _scored_rows(chain.raw_thresholds, raw_rows, groups, calibration),
    )


def _scored_rows(
    thresholds: Thresholds, rows: Sequence[Pruned], groups: Ints, calibration: Sequence[Shown]
) -> ScoredRows:
    """Reduce rows to what the shared threshold decides; the others stay as they were fitted."""
    rules = thresholds.rules
    merits = [np.where(row.pinned, np.inf, row.scores) for row in rows]
    needed = [rules.needed(own, row.question) for own, row in zip(merits, rows, strict=True)]
    tools = [own[: row.question.none] for own, row in zip(merits, rows, strict=True)]
    strata = [rules.stratum(row.question) for row in rows]
    pooled: dict[Hashable, list[Hashable]] = {}
    for question in filter(lambda own: not own.needs_none, calibration):
        pooled.setdefault(rules.stratum(question), []).append(_identity(question))
    values, valid = check_scores(tools)
    ids = [_identity(row.question) for row in rows]
    return ScoredRows(
        thresholds.shared_pools, values, valid, np.array(needed), strata, groups, ids, pooled
    )


def _identity(question: Shown) -> Hashable:
    return question.source.group or content_hashes(question)[-1]
