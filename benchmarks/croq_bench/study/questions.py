"""Seeded splits, and questions with a set number of options. No model has a say in either."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass

from croq import CroqError, Question
from croq.errors import excerpt
from croq_bench.data import Splits
from croq_bench.study.plan import Rows
from croq_bench.study.sources import Item, gist

# A data set with fewer questions is cross-fitted. A larger one tests on at least half as many.
FEWEST_FOR_ONE_SPLIT = 600
FOLDS, REPEATS = 5, 2
CALIBRATION_SHARE = 0.4
# The published sets are first trimmed or padded to this many options.
BASE_OPTIONS = 4

_NO_COMMENT = re.compile(r"\bno comment\b", re.IGNORECASE)


@dataclass(frozen=True)
class Fold(Splits[Question]):
    """The folds of one `repeat` test each question once. A question's `id` is the same in all."""

    repeat: int = 0


def folds_of(
    items: Sequence[Item], options: int, own: int, rows: Rows, seed: int, limit: int | None
) -> list[Fold]:
    """Each question keeps at most `own` of its options, and gains others up to `options`."""
    items = random.Random(seed).sample(items, len(items))

    def built(start: int, count: int) -> list[Question]:
        # The limit cuts the questions and not the pool, so a short try asks the same ones.
        part = items[start : start + count]
        answers = [item.right for item in part if not _NO_COMMENT.search(item.right)]
        numbered = list(enumerate(part, start))[: limit and limit * (3 if is_small else 1)]
        return [_question(item, n, answers, options, own, seed) for n, item in numbered]

    if is_small := len(items) < FEWEST_FOR_ONE_SPLIT:
        return _cross_fitted(built(0, len(items)), rows, seed)
    test = min(rows.test, max(FEWEST_FOR_ONE_SPLIT // 2, len(items) // 3))
    calibrate = min(rows.calibrate, int(CALIBRATION_SHARE * (len(items) - test)))
    return [Fold(built(test + calibrate, rows.train), built(test, calibrate), built(0, test))]


def _cross_fitted(questions: list[Question], rows: Rows, seed: int) -> list[Fold]:
    folds = []
    for repeat in range(REPEATS):
        rng = random.Random(f"{seed} {repeat}")
        order = rng.sample(questions, len(questions))
        for fold in range(FOLDS):
            rest = [own for place, own in enumerate(order) if place % FOLDS != fold]
            rng.shuffle(rest)
            train, calibrate = rest[1::2][: rows.train], rest[::2][: rows.calibrate]
            folds.append(Fold(train, calibrate, order[fold::FOLDS], repeat))
    return folds


def _question(
    item: Item, number: int, answers: Sequence[str], count: int, own: int, seed: int
) -> Question:
    """The options for a smaller count are among those for a larger one."""
    rng = random.Random(f"{seed} {item.question} {item.right}")
    right = set(map(gist, (item.right, *item.also_right)))
    wrong = {gist(text): text for text in sorted(item.wrong) if gist(text) not in right}
    chosen = dict(rng.sample(list(wrong.items()), len(wrong))[: min(own, count) - 1])
    for text in rng.sample(answers, len(answers)):
        if len(chosen) == count - 1:
            break
        if gist(text) not in right:
            chosen.setdefault(gist(text), text)
    if len(chosen) < count - 1:
        raise CroqError(
            f"{excerpt(item.question)} cannot be given {count} options: the other questions have "
            "too few different answers. Use fewer options, or more questions."
        )
    options = rng.sample([item.right, *chosen.values()], count)
    return Question(item.question, options, options.index(item.right), id=number)


def without_question(row: Question) -> Question:
    """The number keeps two rows with one answer from counting as repeats."""
    return Question(f"No. {row.id}", row.options, row.answer, id=row.id)


def with_fewer_distractors(row: Question, removed: int, seed: int) -> Question:
    wrong = [text for index, text in enumerate(row.options) if index not in row.answer]
    gone = random.Random(f"{seed} {row.id}").sample(wrong, len(wrong))[:removed]
    kept = [text for text in row.options if text not in gone]
    return Question(row.question, kept, row.options[row.answer[0]], id=row.id)
