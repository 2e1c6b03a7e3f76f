"""Conformal thresholds. A set is every option that scores at least the threshold."""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from cpopt.arrays import Floats, refuse_rows
from cpopt.ranks import exact_alpha, rows_needed, threshold_rank
from cpopt.splits import effective_rows


def conformal_threshold(scores: ArrayLike, alpha: float) -> float:
    """Return the floor((n + 1) alpha)-th smallest of n right-option scores, shaped (n,)."""
    values = np.asarray(scores, dtype=np.float64)
    if values.ndim != 1:
        raise ValueError(f"scores has shape {values.shape}. Pass one right-option score a row.")
    refuse_rows(np.isnan(values), "scores is NaN in row {row}. Use -inf for the worst score.")
    rank = threshold_rank(len(values), alpha)
    return float(np.partition(values, rank - 1)[rank - 1])


def stratum_threshold(scores: Floats, alpha: float) -> float:
    """Return the conformal threshold, or -inf where the rows are too few to have one."""
    return conformal_threshold(scores, alpha) if len(scores) >= rows_needed(alpha) else -np.inf


def weighted_threshold(
    scores: ArrayLike, weights: ArrayLike, alpha: float, *, test_weight: float = 1.0
) -> Floats:
    """Return the highest threshold that keeps 1 - alpha of the weight, along the last axis.

    The new row counts as a score of -inf with weight `test_weight` (Barber et al., 2023), so
    the result is -inf when the weights are too light. Unit weights give `conformal_threshold`.
    `scores` and `weights` broadcast to (..., n), and the result is shaped (...).
    """
    exact = exact_alpha(alpha)
    values, mass = np.broadcast_arrays(
        np.asarray(scores, dtype=np.float64), np.asarray(weights, dtype=np.float64)
    )
    if values.ndim == 0 or values.shape[-1] == 0:
        raise ValueError("scores is empty. Pass at least one right-option score.")
    refuse_rows(np.isnan(values), "scores is NaN in row {row}. Use -inf for the worst score.")
    refuse_rows(
        ~(np.isfinite(mass) & (mass >= 0)),
        "weights is negative or not finite in row {row}. Use 0 to leave a score out.",
    )
    if not 0 <= test_weight < np.inf:
        raise ValueError(f"test_weight={test_weight} is negative or not finite. Use 1.")
    falling = np.argsort(-values, axis=-1)
    kept = np.take_along_axis(mass, falling, -1).cumsum(-1)
    total = kept[..., -1:] + test_weight
    # Cross-multiplied, so that whole-number weights compare exactly.
    enough = kept * exact.denominator >= total * (exact.denominator - exact.numerator)
    enough &= kept > 0
    return np.asarray(
        np.take_along_axis(values, falling, -1).max(-1, where=enough, initial=-np.inf)
    )


def thinned(scores: ArrayLike, groups: Sequence[Hashable]) -> Floats:
    """Return evenly ranked scores, as many as the grouped rows are worth.

    Every row weighs the same, where one row a group would slight the large groups. A threshold on
    the result is valid if the rows are independent, or are copies within groups of one size.
    Otherwise it is approximate.
    """
    values, count = np.sort(np.asarray(scores, dtype=np.float64)), effective_rows(groups)
    ranks = np.arange(1, count + 1) * (len(values) + 1) // (count + 1)
    # A few large groups make the low ranks unsteady. In simulations, this much makes up for it.
    sizes = np.array(list(Counter(groups).values()))
    margin = round(sizes.var() / sizes.mean() / 2)
    return np.asarray(values[np.maximum(ranks - margin, 1) - 1])
