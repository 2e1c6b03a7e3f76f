"""The arithmetic of alpha, done in exact fractions."""

import math
from fractions import Fraction


def exact_alpha(alpha: float) -> Fraction:
    """Return the fraction that alpha stands for: in floats, 100 * 0.29 falls short of 29."""
    if not 0 < alpha < 1:
        raise ValueError(f"alpha={alpha} is outside (0, 1). Use 0.05 for 95% coverage.")
    exact = Fraction(str(alpha))
    simple = exact.limit_denominator(10**9)
    return simple if 0 < simple < 1 else exact


def rows_needed(alpha: float) -> int:
    """Return the fewest calibration rows that give a threshold."""
    return math.ceil(1 / exact_alpha(alpha)) - 1


def threshold_rank(n: int, alpha: float) -> int:
    """Return k: the threshold is the k-th smallest of n right-option scores."""
    needed = rows_needed(alpha)
    if n < needed:
        raise ValueError(
            f"alpha={alpha} needs at least {needed} calibration rows, but there are {n}. "
            f"Add {needed - n} more, or raise alpha."
        )
    return math.floor((n + 1) * exact_alpha(alpha))
