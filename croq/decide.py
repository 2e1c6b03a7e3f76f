"""From a pruned question to one answer: ask again, and weigh that against the scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cpopt.arrays import Mask
from croq.choosers import LLMChooser, Reply
from croq.rounds import Round
from croq.runner import Runner
from croq.shortlists import Shortlist, shortlist_of
from croq.thresholds import Pruned

DECIDE_NAMES = ("auto", "reask")
# How far the chooser counts against the scores: from not being asked to having the last word.
WEIGHTS = (0.0, 0.125, 0.25, 0.5, 1.0, 2.0, 4.0, math.inf)


@dataclass(frozen=True)
class Decision:
    """The chosen option, by its place in the question, and the `rule` that chose it.

    - "singleton": one option was left.
    - "score": it had the best score, and the chooser was not asked.
    - "reask": the chooser picked it from the kept options.
    - "once": the chooser picked it, having seen all of the options.
    - "blend": it had the best weighted sum of its score and the chooser's.
    - "empty": every kept tool has been removed from the catalogue, so there is no answer.

    `index` and `option` are None then, and if the answer to a request is "no tool".
    """

    index: int | None
    option: str | None
    shortlist: Shortlist
    rule: str


@dataclass(frozen=True)
class Asker:
    """Asks the chooser, reusing the last round's pass where that was the same prompt."""

    chooser: LLMChooser
    last: Round

    def once(self, rows: Sequence[Pruned], runner: Runner) -> list[Reply]:
        """Ask with all of the options."""
        return self._ask(rows, [np.ones_like(row.kept) for row in rows], runner)

    def again(
        self, rows: Sequence[Pruned], runner: Runner, once: Sequence[Reply] = ()
    ) -> list[Reply | None]:
        """Return the chooser's view of each row's kept options, at its cost beyond pruning.

        `once` is what `once` gave for these rows, if the caller has it already.
        """
        offered = {
            index: row.kept | _is_asked_whole(row)
            for index, row in enumerate(rows)
            if row.kept.sum() > 1
        }
        asked = {index: once[index] for index, own in offered.items() if once and own.all()}
        rest = [index for index in offered if index not in asked]
        fresh = self._ask([rows[index] for index in rest], [offered[i] for i in rest], runner)
        replies: list[Reply | None] = [None] * len(rows)
        for index, reply in (asked | dict(zip(rest, fresh, strict=True))).items():
            row = rows[index]
            is_paid = not row.is_spare and self._has_read(row, offered[index])
            replies[index] = Reply(
                reply.log_probabilities[row.kept[offered[index]]],
                reply.calls - is_paid * row.reading.calls,
                reply.tokens - is_paid * row.reading.tokens,
            )
        return replies

    def _has_read(self, row: Pruned, offered: Mask) -> bool:
        is_same = self.chooser.scorer is self.last.scorer and row.reading.logits is not None
        return is_same and sorted(row.seen) == np.flatnonzero(offered).tolist()

    def _ask(self, rows: Sequence[Pruned], offered: list[Mask], runner: Runner) -> list[Reply]:
        """Return replies about the offered options, in the order in which the rows hold them."""
        pairs = list(zip(rows, offered, strict=True))
        orders = [row.question.in_order(np.flatnonzero(own).tolist()) for row, own in pairs]
        replies = self.chooser.ask(
            [row.question.only(order) for row, order in zip(rows, orders, strict=True)],
            runner,
            [row.reading if self._has_read(row, own) else None for row, own in pairs],
        )
        return [
            replace(reply, log_probabilities=reply.log_probabilities[np.argsort(order)])
            for reply, order in zip(replies, orders, strict=True)
        ]


def _is_asked_whole(row: Pruned) -> bool:
    return row.question.fixed_order or bool(row.kept.all())


def pick(row: Pruned, reply: Reply | None, weight: float) -> tuple[int | None, str]:
    """Return the kept option, as shown, with the best score + weight * log p, and the rule."""
    kept = np.flatnonzero(row.kept)
    if not len(kept):
        return None, "empty"
    scores = row.scores[kept]
    if reply is None or weight == 0:
        merit, rule = scores, "score" if len(kept) > 1 else "singleton"
    elif weight == math.inf:
        merit, rule = reply.log_probabilities, "once" if _is_asked_whole(row) else "reask"
    else:
        # An option with no score, such as a new tool, starts level with the worst that has one.
        floor = scores[np.isfinite(scores)].min(initial=0)
        merit, rule = np.maximum(scores, floor) + weight * reply.log_probabilities, "blend"
    return int(kept[np.lexsort((-scores, -merit))[0]]), rule


def decide(row: Pruned, reply: Reply | None, weight: float) -> Decision:
    shown, rule = pick(row, reply, weight)
    if shown is None or shown == row.question.none:
        return Decision(None, None, shortlist_of(row), rule)
    index = row.question.origins[shown][0]
    return Decision(index, row.question.labels[index], shortlist_of(row), rule)


def hits(rows: Sequence[Pruned], replies: Sequence[Reply | None], weight: float) -> list[bool]:
    return [
        pick(row, reply, weight)[0] in row.question.right
        for row, reply in zip(rows, replies, strict=True)
    ]


def choose_weight(rows: Sequence[Pruned], replies: Sequence[Reply | None]) -> float:
    """Return the most accurate weight, or 0 unless it beats 0 by more than a standard error."""
    right = np.array([hits(rows, replies, weight) for weight in WEIGHTS], dtype=int)
    best = int(right.sum(1).argmax())
    gains = right[best] - right[0]
    return WEIGHTS[best] if gains.sum() > math.sqrt(np.count_nonzero(gains)) else 0.0
