"""Notice training rows whose wrong options are each other's answers.

Exams are often padded so. Within such a set, an option that was right before is wrong now. A head
that recalls examples would learn that, do well on calibration rows from the same set, and then
cover too little of any other.
"""

import numpy as np

from cpopt.heads.base import FOLDS, Task

# Where answers recur, as tools do, borrowing leaves a small gap, and the examples are worth more.
LEAST_GAP, STANDARD_ERRORS = 0.1, 3


def borrows_answers(task: Task) -> bool:
    """Whether wrong options were right in other folds more often than the right ones were."""
    features = task.features
    ids = task.option_ids
    if ids is None:
        ids = np.array([hash(own.tobytes()) for own in features["option_states"][:, 0]])
    ids = np.unique(ids, return_inverse=True)[1]
    right, folds = task.right[features.valid], task.folds[features.owners]
    was_right = np.zeros((ids.max() + 1, FOLDS), dtype=bool)
    was_right[ids[right], folds[right]] = True
    is_known = was_right.sum(1)[ids] > was_right[ids, folds]
    wrong_share, right_share = (
        np.bincount(features.owners, is_known & own) / np.bincount(features.owners, own).clip(1)
        for own in (~right, right)
    )
    gaps = wrong_share - right_share
    return bool(gaps.mean() > LEAST_GAP and gaps.sum() > STANDARD_ERRORS * np.linalg.norm(gaps))
