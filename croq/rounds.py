"""A chain of rounds, each a scorer and a head, under one guarantee.

Early rounds prune by thresholds from the training rows. The last threshold is calibrated on other
rows, in which an answer that was lost on the way scores -inf. So early rounds may be as wrong as
they like: that costs set size, and never coverage.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from cpopt.arrays import Floats
from cpopt.heads import Head, RawHead
from cpopt.heads.tensors import TensorFeatures
from croq.presentation import Shown
from croq.runner import Runner, blocks
from croq.scorers.base import BaseScorer, Reach, Reading, as_features, values_of
from croq.scorers.embedder import EmbeddingScorer
from croq.thresholds import Scored, Step, Thresholds

# Questions go through the whole chain in blocks of about this many options.
BLOCK_OPTIONS = 2**22


@dataclass(frozen=True)
class View:
    """A row as one scorer is to see it: `question` has the options at `seen`."""

    row: Scored
    seen: Sequence[int]
    question: Shown

    @classmethod
    def of(cls, row: Scored, scorer: BaseScorer) -> "View":
        whole = row.question
        needs_order = not (whole.is_sorted or isinstance(scorer, EmbeddingScorer))
        if row.alive.all() and not needs_order:
            return cls(row, range(len(whole.options)), whole)
        seen = whole.in_order(np.flatnonzero(row.alive).tolist())
        return cls(row, seen, whole.only(seen))

    def with_earlier(self, reading: Reading) -> Reading:
        """Let the head read the scores of the round before, if there was one."""
        if not self.row.steps:
            return reading
        own = [] if reading.option_values is None else [reading.option_values]
        earlier = values_of(self.row.scores[self.seen])[:, :3]
        return replace(reading, option_values=np.concatenate([*own, earlier], 1))

    def scored(
        self, scores: Floats, raw: Floats, reading: Reading, seconds: float, is_spare: bool = False
    ) -> Scored:
        """Take scores in the order seen, perhaps with padding."""
        spread = np.full((2, len(self.row.alive)), -np.inf)
        count = len(self.seen)
        places = slice(None) if isinstance(self.seen, range) else self.seen
        spread[:, places] = scores[:count], raw[:count]
        light = Reading(reading.tokens, reading.letters, reading.logits if reading.calls else None)
        steps = (*self.row.steps, Step(count_of(self.row), reading.calls, reading.tokens, seconds))
        return Scored(
            self.row.question,
            self.row.alive,
            spread[0],
            spread[1],
            self.seen,
            light,
            steps,
            is_spare,
        )


def count_of(row: Scored) -> int:
    return int(row.alive.sum()) - (row.question.none is not None)


def is_open(row: Scored) -> bool:
    """Whether a scorer has anything to say: a later round skips an option that is left alone."""
    return not row.steps or bool(row.alive.sum() > 1)


def passed_over(row: Scored) -> Scored:
    """Return the row after a round that did not need to score it."""
    steps = (*row.steps, Step(count_of(row), 0, 0, 0.0))
    return replace(row, seen=(), reading=Reading(), steps=steps)


@dataclass(frozen=True)
class Round:
    """`early` prunes for the next round; the last has none."""

    scorer: BaseScorer
    head: Head
    early: Thresholds | None = None

    @property
    def reach(self) -> Reach:
        """What the head needs."""
        if not self.scorer.full_reach.depths:
            return self.scorer.full_reach
        exit_head = self.head if self.head.has_early_exit else None
        return Reach(self.head.depths, self.head.reads_logits, exit_head)

    @property
    def is_idle(self) -> bool:
        """Whether the head does best on the earlier scores alone, so the scorer need not run."""
        return self.reach == Reach(0, logits=False)

    def score(self, rows: Sequence[Scored], runner: Runner, title: str, full: bool) -> list[Scored]:
        """With `full`, the scorer returns all that it can, and the raw scores are its own."""
        settled = [None if is_open(row) and not self.is_idle else self.settle(row) for row in rows]
        views = [
            View.of(row, self.scorer) for row, own in zip(rows, settled, strict=True) if not own
        ]
        reach = self.scorer.full_reach if full else self.reach
        # Hidden states stay on a GPU, unless the cache stores them or the head reads other inputs.
        is_first = not any(row.steps for row in rows)
        if self.scorer.head_device != "cpu" and is_first and not (full or runner.cache):
            reach = replace(reach, head=self.head, returns_states=False)
        scored: list[Scored] = []
        began = time.perf_counter()
        for _, readings in runner.chunks(
            self.scorer, [own.question for own in views], reach, title
        ):
            chunk = views[len(scored) : len(scored) + len(readings)]
            found = self._scores(list(map(View.with_earlier, chunk, readings)), full)
            each, began = (time.perf_counter() - began) / len(chunk), time.perf_counter()
            scored += [
                view.scored(scores, raw, reading, each, is_spare)
                for view, reading, (scores, raw, is_spare) in zip(
                    chunk, readings, found, strict=True
                )
            ]
        fresh = iter(scored)
        return [own or next(fresh) for own in settled]

    @cached_property
    def _device_head(self) -> Head:
        return self.head.copy_to(torch.device(self.scorer.head_device))

    def _scores(self, readings: list[Reading], full: bool) -> list[tuple[Floats, Floats, bool]]:
        """Return the head's scores, the raw ones and `is_spare`. Passes may differ in depth."""
        alike: dict[Reach, list[int]] = {}
        found = dict[int, tuple[Floats, Floats, bool]]()
        for place, reading in enumerate(readings):
            if reading.head_scores is None:
                alike.setdefault(reading.reach, []).append(place)
            else:
                found[place] = reading.head_scores, reading.head_scores, False
        for places in alike.values():
            features = TensorFeatures.from_features(
                as_features([readings[place] for place in places]),
                torch.device(self.scorer.head_device),
            )
            raw = scores = self._device_head.compute_scores(features).cpu().numpy()
            spare = [False] * len(places)
            if full:
                raw = RawHead().compute_scores(features).cpu().numpy()
                spare = (~self._device_head.needs_logits(features)).tolist()
            found |= zip(places, zip(scores, raw, spare, strict=True), strict=True)
        return [found[place] for place in sorted(found)]

    def settle(self, row: Scored) -> Scored:
        """Return a row that the scorer does not read. An option left alone is certain."""
        if self.is_idle:
            return passed_over(row)
        as_they_are = isinstance(self.head, RawHead) and self.scorer.is_own
        scores = np.where(row.alive, np.inf if as_they_are else 0, -np.inf)
        raw = np.where(row.alive, np.inf if self.scorer.is_own else 0, -np.inf)
        return replace(passed_over(row), scores=scores, raw=raw)


def run_rounds(
    rounds: Sequence[Round], questions: Sequence[Shown], runner: Runner, title: str, *, full: bool
) -> Iterator[Scored]:
    """Yield each question with the last round's scores."""
    for part in blocks([len(question.options) for question in questions], BLOCK_OPTIONS):
        rows = list(map(Scored.unscored, questions[part]))
        for number, round_ in enumerate(rounds):
            rows = round_.score(rows, runner, round_title(title, number, len(rounds)), full)
            if round_.early:
                rows = list(map(round_.early.narrow, rows))
        yield from rows


def round_title(title: str, number: int, rounds: int) -> str:
    return title if rounds == 1 else title.replace("Scoring", f"Round {number + 1}")


@dataclass(frozen=True)
class Chain:
    """`raw_thresholds` are calibrated on the same rows' raw scores, for comparison."""

    rounds: list[Round]
    thresholds: Thresholds
    raw_thresholds: Thresholds

    def score(
        self, questions: Sequence[Shown], runner: Runner, *, full: bool = False
    ) -> Iterator[Scored]:
        return run_rounds(self.rounds, questions, runner, "Scoring", full=full)


def as_raw(row: Scored) -> Scored:
    return replace(row, scores=row.raw)
