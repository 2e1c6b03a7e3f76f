"""Questions that are padded with each other's answers must not teach a head that trick."""

import numpy as np
import pytest

from cpopt import CPOpt, Features
from cpopt.heads import head_arrays, restore_head
from cpopt.heads.borrowing import borrows_answers
from cpopt.heads.selection import make_task
from cpopt.metrics import coverage, coverage_floor


def exam(rows, seed, borrowed=4, answers=None, width=48, noise=4):
    """Each row has its answer first, then a wrong option of its own, then other rows' answers."""
    rng = np.random.default_rng(seed)
    pool = rng.normal(size=(answers or rows, width))
    right = pool[rng.integers(answers, size=rows)] if answers else pool
    others = (np.arange(rows)[:, None] + rng.integers(1, rows, size=(rows, borrowed))) % rows
    own = np.stack([right, rng.normal(size=right.shape)], 1)
    features = Features(
        option_states=np.concatenate([own, right[others]], 1)[:, :, None],
        question_states=(right + noise * rng.normal(size=right.shape))[:, None],
    )
    return features, np.zeros(rows, dtype=int)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, True), ({"borrowed": 1}, True), ({"borrowed": 0}, False), ({"answers": 100}, False)],
)
def test_borrowing_counts_only_where_answers_seldom_recur(settings, expected):
    task = make_task(*exam(600, 0, **settings), 0.05, "any", None, None, 0)
    assert borrows_answers(task) == expected


@pytest.mark.parametrize(
    ("rows", "states"), [(2000, {}), (600, {"width": 384, "noise": 100})], ids=["recall", "ridge"]
)
def test_a_fit_on_one_padded_exam_covers_another(rows, states):
    fitted = CPOpt(0.1, head="option").fit(*exam(rows, 0, **states))
    new, y = exam(4000, 1, **states)
    floor = coverage_floor(len(fitted.calibration_rows_), 4000, 0.1)
    assert coverage(fitted.predict_set(new), y).value >= floor
    restored = restore_head("option", head_arrays(fitted.head_))
    assert np.array_equal(restored.scores(new), fitted.predict_log_proba(new))
