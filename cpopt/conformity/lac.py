"""Least ambiguous sets (Sadinle, Lei and Wasserman, 2019)."""

from dataclasses import dataclass

from cpopt.arrays import Floats, Mask


@dataclass(frozen=True)
class LAC:
    """The scores as they are. They may be any real numbers."""

    def __call__(self, scores: Floats, valid: Mask) -> Floats:
        return scores
