"""Decide which labelled questions train and which calibrate."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from cpopt.arrays import Ints, Mask, encode
from cpopt.ranks import threshold_rank
from cpopt.splits import MIN_TRAINING_GROUPS, one_per_group, split_rows
from croq.errors import CroqError
from croq.presentation import Shown, digest, refers_to_others
from croq.questions import Request

# How unlikely by chance the answers' places must be to count as lopsided.
_LOPSIDED_BELOW = 1e-4


@dataclass(frozen=True)
class Split:
    training: list[Shown]
    calibration: list[Shown]
    strata: set[str | None]
    prunes_fixed_order: bool
    notes: list[str] = field(default_factory=list)

    @property
    def questions(self) -> list[Shown]:
        return [*self.training, *self.calibration]


def content_hashes(question: Shown) -> tuple[bytes, ...]:
    """A question is a repeat if it has the same text, and the same options or the same answer.

    Text alone would not do: an exam may ask "Which is true?" of many different options.
    Requests all have the same options.
    """
    text = " ".join(question.text.casefold().split())
    if isinstance(question.source, Request):
        return (digest("request", text),)
    right = sorted({question.options[index] for index in question.right})
    options = sorted(set(question.options))
    return digest("options", text, *options), digest("answer", text, *(right or options))


def link_groups(questions: Sequence[Shown]) -> Ints:
    """Number the groups of questions that are linked by a group's name or by being repeats."""
    leaders = list(range(len(questions)))

    def leader(row: int) -> int:
        while leaders[row] != row:
            leaders[row] = leaders[leaders[row]]
            row = leaders[row]
        return row

    first_with: dict[object, int] = {}
    for row, question in enumerate(questions):
        for key in filter(None, (*content_hashes(question), question.source.group)):
            leaders[leader(row)] = leader(first_with.setdefault(key, row))
    return encode([leader(row) for row in range(len(questions))], len(questions), "groups")


def plan_split(
    questions: Sequence[Shown],
    calibrate: Sequence[Shown] | None,
    *,
    alpha: float,
    head: str,
    seed: int,
    protected: int = 0,
) -> Split:
    """With `calibrate`, all of `questions` train; without, they are split.

    Each `protected` tool needs calibration rows of its own, and raises their limit.
    """
    notes = []
    rows = [*questions, *(calibrate or ())]
    prunes_fixed_order = not has_lopsided_fixed_order(rows)
    usable = np.array([prunes_fixed_order or not row.fixed_order for row in rows], dtype=bool)
    if not prunes_fixed_order:
        notes.append(
            f"{(~usable).sum()} questions keep their order, because an option refers to others, "
            "and their answers stand in one place far too often. They are left out, and such "
            "questions will not be pruned. Shuffle their options to have them pruned."
        )
    offered = (np.arange(len(rows)) >= len(questions))[usable]
    rows = [row for row, keep in zip(rows, usable, strict=True) if keep]
    groups = link_groups(rows)
    counts = np.array([not row.needs_none for row in rows], dtype=bool)
    pool = np.arange(len(rows)) if calibrate is None else np.flatnonzero(offered)
    chosen = pool[one_per_group(groups[pool], seed)]
    _check_enough(counts[chosen], len(pool), alpha, notes)
    strata = {row.source.stratum for row in rows}
    if calibrate is None:
        try:
            training, calibration = split_rows(
                groups, alpha, head=head, seed=seed, strata=len(strata) + protected, counts=counts
            )
        except ValueError as error:
            raise CroqError(str(error)) from None
    else:
        calibration = np.sort(chosen)
        training = np.flatnonzero(~np.isin(groups, groups[offered]))
        if shared := (~offered).sum() - len(training):
            notes.append(
                f"{shared} training questions repeat a calibration question or share its group, "
                "and are left out."
            )
        independent = len(set(groups[training]))
        if head == "none" or (head == "auto" and independent < MIN_TRAINING_GROUPS):
            training = training[:0]
        elif independent < MIN_TRAINING_GROUPS:
            raise CroqError(
                f"head={head!r} needs {MIN_TRAINING_GROUPS} training questions that are not in "
                f"the calibration data, but there are {independent}. Add some, or use head='none'."
            )
    if head == "auto" and not len(training):
        notes.append("There are too few questions to train a head, so the raw scores are used.")
    return Split(
        [rows[row] for row in training],
        [rows[row] for row in calibration],
        strata,
        prunes_fixed_order,
        notes,
    )


def _check_enough(counts: Mask, rows: int, alpha: float, notes: list[str]) -> None:
    """`counts` has an entry for each independent row, and marks those that need an option."""
    try:
        threshold_rank(int(counts.sum()), alpha)
    except ValueError as error:
        causes = [f"{note} That leaves too few:" for note in notes]
        if not counts.all():
            causes.append("Requests that need no tool do not count toward the tools' threshold.")
        if len(counts) < rows:
            causes.append(f"Repeats and groups count once among these {rows} questions:")
        raise CroqError(" ".join([*causes, str(error)])) from None


def has_lopsided_fixed_order(questions: Sequence[Shown]) -> bool:
    """Whether questions that we cannot reorder give their answer away by its place.

    A scorer would learn that place, and the guarantee would be void on any other order.
    """
    rows = []
    for question in filter(lambda own: own.fixed_order, questions):
        plain = [i for i, option in enumerate(question.options) if not refers_to_others(option)]
        rows.append(
            ([plain.index(index) for index in question.right if index in plain], len(plain))
        )
    return _favoured_place(rows) is not None


def lopsided_place(questions: Sequence[Shown]) -> int | None:
    """Return a place in the user's order, from 0, where answers stand far too often."""
    rows = [([own.origins[i][0] for i in own.right], len(own.labels)) for own in questions]
    place = _favoured_place(rows)
    return None if place is None else place % max(count for _, count in rows)


def _favoured_place(answers: Sequence[tuple[list[int], int]]) -> int | None:
    """`answers` holds each question's right places and its number of places."""
    answers = [(places, count) for places, count in answers if 0 < len(places) < count]
    seen: Counter[int] = Counter()
    expected: Counter[int] = Counter()
    for places, count in answers:
        # Counted from both ends, to catch "always last" among differing lengths.
        seen.update([*places, *(place - count for place in places)])
        expected.update(dict.fromkeys(range(-count, count), len(places) / count))
    chances = {own: _chernoff_bound(seen[own], expected[own], len(answers)) for own in seen}
    place = min(chances, key=chances.__getitem__, default=None)
    return place if place is not None and chances[place] < _LOPSIDED_BELOW else None


def _chernoff_bound(count: int, expected: float, rows: int) -> float:
    """Return a bound on the chance of `count` or more hits in `rows`."""
    if count <= expected:
        return 1.0
    rest = (rows - count) * math.log((rows - count) / (rows - expected)) if count < rows else 0
    return math.exp(-count * math.log(count / expected) - rest)
