"""Seeded splits that keep each group of dependent rows on one side."""

from collections import Counter
from collections.abc import Hashable, Iterable

import numpy as np

from cpopt.arrays import Ints, Mask
from cpopt.ranks import rows_needed, threshold_rank

MAX_CALIBRATION_ROWS = 1000
MIN_TRAINING_GROUPS = 10


def one_per_group(groups: Ints, seed: int) -> Ints:
    """Return one random row of each group, in random order."""
    rng = np.random.default_rng(seed)
    shuffled = rng.permutation(len(groups))
    _, first = np.unique(groups[shuffled], return_index=True)
    # Shuffled again, since large groups tend to appear first.
    return rng.permutation(shuffled[first])


def assign_folds(groups: Ints, folds: int, seed: int) -> Ints:
    """Return a fold number for each row."""
    distinct, codes = np.unique(groups, return_inverse=True)
    return (np.random.default_rng(seed).permutation(len(distinct)) % folds)[codes]


def split_rows(
    groups: Ints, alpha: float, *, head: str, seed: int, strata: int = 1, counts: Mask | None = None
) -> tuple[Ints, Ints]:
    """Return the training rows, and the calibration rows (one for each of their groups).

    Half of the groups calibrate, up to 1,000 a stratum. All do if `head` is "none", or is
    "auto" and too few would be left to train on. If only some rows count toward the threshold,
    `counts` marks them.
    """
    chosen = one_per_group(groups, seed)
    counted = np.arange(len(chosen)) if counts is None else np.flatnonzero(counts[chosen])
    threshold_rank(len(counted), alpha)
    most = counted[: MAX_CALIBRATION_ROWS * strata][-1] + 1
    size = max(min(len(chosen) // 2, most), counted[rows_needed(alpha) - 1] + 1)
    too_few = len(chosen) - size < MIN_TRAINING_GROUPS
    if too_few and head not in ("auto", "none"):
        raise ValueError(
            f"head={head!r} needs at least {size + MIN_TRAINING_GROUPS} independent rows "
            f"({MIN_TRAINING_GROUPS} to train and {size} to calibrate), but there are "
            f"{len(chosen)}. Add rows, or use head='none'."
        )
    calibration = np.sort(chosen if too_few or head == "none" else chosen[:size])
    return np.flatnonzero(~np.isin(groups, groups[calibration])), calibration


def effective_rows(groups: Iterable[Hashable]) -> int:
    """Return how many independent rows these are worth if each group's are all alike (Kish)."""
    sizes = Counter(groups).values()
    return sum(sizes) ** 2 // max(sum(size**2 for size in sizes), 1)
