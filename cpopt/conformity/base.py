"""What the set scores share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from cpopt.arrays import Floats, Ints, Mask

# So many scores stay in the processor's cache through all the steps.
BLOCK_SCORES = 2**15


class ConformityScore(Protocol):
    def __call__(self, scores: Floats, valid: Mask) -> Floats:
        """Map scores (n, options) to the same shape, row by row. Higher is better."""


@dataclass(frozen=True, kw_only=True)
class RankedScore(ABC):
    """A score that ranks probabilities, and counts a share u of an option's own step.

    `share=1` is the papers' deterministic rule. It ties every last-ranked option, as 0 ties
    every first-ranked one, and ties make coverage overshoot; hence the default of a half.
    A `seed` draws u uniformly for each row instead, as the papers' randomised rules do.
    """

    share: float = 0.5
    seed: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.share <= 1:
            raise ValueError(f"share={self.share} is outside [0, 1]. Use 0.5.")

    @abstractmethod
    def _of_sorted(self, rising: Floats, share: Floats | float) -> Floats:
        """Return the scores of probabilities that are sorted within each row."""

    def __call__(self, scores: Floats, valid: Mask) -> Floats:
        found, scores = np.empty(scores.shape), np.where(valid, scores, 0)
        for rows, _, ladder in self._ladders(scores, valid):
            np.put_along_axis(found[rows], scores[rows].argsort(1), ladder, 1)
        return found

    def at(self, scores: Floats, valid: Mask, own: Floats) -> Floats:
        """Return the score of the option that has each row's `own` probability."""
        return np.concatenate(
            [
                ladder[np.arange(len(ladder)), (rising >= own[rows, None]).argmax(1)]
                for rows, rising, ladder in self._ladders(scores, valid)
            ]
        )

    def cutoffs(self, scores: Floats, valid: Mask, threshold: Floats | float) -> Floats:
        """Return each row's lowest probability that reaches the threshold, shaped (n, 1)."""
        thresholds, found = np.broadcast_to(threshold, (len(scores), 1)), []
        for rows, rising, ladder in self._ladders(scores, valid):
            reached = ladder >= thresholds[rows]
            first = np.arange(len(ladder)), reached.argmax(1)
            found.append(np.where(reached[first], rising[first], np.inf))
        return np.concatenate(found)[:, None]

    def _ladders(self, scores: Floats, valid: Mask) -> Iterator[tuple[slice, Floats, Floats]]:
        """Yield some rows, their sorted probabilities, and the scores of those."""
        step = max(BLOCK_SCORES // scores.shape[1], 1)
        for start in range(0, len(scores), step):
            rows = slice(start, start + step)
            rising = np.sort(scores[rows])
            if rising[:, 0].min() < 0:
                rising = np.sort(np.where(valid[rows], scores[rows], 0))
            probabilities = rising.astype(float)
            totals = probabilities.sum(1, keepdims=True)
            # The tolerance lets through probabilities that were rounded for export.
            if (bad := (rising[:, 0] < 0) | ~(np.abs(totals[:, 0] - 1) <= 0.05)).any():
                raise ValueError(
                    f"{type(self).__name__} takes probabilities that sum to 1, and row "
                    f"{start + bad.argmax()} of scores is not that. Apply a softmax, or use "
                    "conformity_score='lac'."
                )
            probabilities /= totals
            yield rows, rising, self._of_sorted(probabilities, self._shares(probabilities))

    def _shares(self, probabilities: Floats) -> Floats | float:
        if self.seed is None:
            return self.share
        # Drawn from a hash of the row: a generator seeded anew in each call would give every
        # one-row call the same u.
        bits = np.where(probabilities > 0, _mix(probabilities.view(np.uint64)), np.uint64(0))
        salt = np.random.SeedSequence(self.seed).generate_state(1, np.uint64)
        return _mix(bits.sum(1, keepdims=True) ^ salt) / 2.0**64


def rank_options(rising: Floats) -> tuple[Ints, Floats]:
    """Return, for each sorted probability, how many others are higher and the mass of the rest.

    The rest includes the option and its ties, so tied options get equal scores. Summing from
    the small end keeps tiny probabilities distinct where 1 - mass would round to 0.
    """
    rest, places = rising.cumsum(1), np.arange(rising.shape[1])
    is_tied = rising[:, :-1] == rising[:, 1:]
    if not is_tied.any():
        return places[::-1], rest
    last = np.where(np.pad(is_tied, ((0, 0), (0, 1))), places[-1], places)
    last = np.minimum.accumulate(last[:, ::-1], axis=1)[:, ::-1]
    return places[-1] - last, np.take_along_axis(rest, last, 1)


def _mix(bits: Ints) -> Ints:
    """The finaliser of SplitMix64."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
