"""Decide, from training rows alone, whether a cap on set size leaves room for the guarantee."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
import scipy

from cpopt.ranks import rows_needed, threshold_rank
from croq.errors import CroqError, excerpt
from croq.presentation import Shown
from croq.thresholds import Rules, Scored

# The accepted chance that the calibration rows then lose too many answers to have a threshold.
RISK = 0.01


def check_cap(
    held_out: Sequence[Scored],
    calibration: Sequence[Shown],
    rules: Rules,
    alpha: float,
    early_share: float,
) -> None:
    """`held_out` are independent training rows. Early rounds spent `early_share` of alpha.

    Of the calibration rows only the number is used: a choice made on their scores would bias them.
    """
    cap = rules.max_size
    if cap is None or all(len(question.labels) <= cap for question in calibration):
        return
    counts = Counter(rules.stratum(own) for own in calibration if not own.needs_none)
    sizes: dict[Hashable, list[float]] = {stratum: [] for stratum in counts}
    for row in held_out:
        if not row.question.needs_none:
            sizes.get(rules.stratum(row.question), []).append(rules.size_needed(row))

    def failing(size: float, level: float) -> list[Hashable]:
        more = early_share * (level - alpha)
        return [
            stratum
            for stratum, own in sizes.items()
            if not _leaves_room(np.array(own), size, more, counts[stratum], level)
        ]

    if not (strata := failing(cap, alpha)):
        return
    where = f" in the strata {excerpt(', '.join(map(str, strata)))}" * rules.is_stratified
    needed = np.concatenate([sizes[stratum] for stratum in strata])
    remedies = ["add labelled questions"]
    larger = (
        size for size in np.unique(needed) if cap < size < np.inf and not failing(size, alpha)
    )
    if size := next(larger, None):
        remedies.insert(0, f"raise the cap to {size:.0f}")
    looser = (step / 100 for step in range(math.floor(alpha * 100) + 1, 100))
    if level := next((own for own in looser if not failing(cap, own)), None):
        remedies.insert(0, f"use alpha={level}")
    raise CroqError(
        f"max_size={cap} cannot be promised at alpha={alpha}{where}: it would lose the "
        f"answer to {(needed > cap).sum()} of {len(needed)} held-out training questions, which "
        f"does not show that it is safe. To go on, {', or '.join(remedies)}."
    )


def _leaves_room(sizes: np.ndarray, cap: float, more: float, rows: int, alpha: float) -> bool:
    """Whether `rows` new ones will very likely lose fewer answers than the threshold's rank."""
    lost = (sizes > cap).sum() + more * len(sizes)
    if rows < rows_needed(alpha) or lost >= len(sizes):
        return False
    spare = threshold_rank(rows, alpha) - 1
    return bool(scipy.stats.betabinom.sf(spare, rows, lost + 1, len(sizes) - lost) <= RISK)
