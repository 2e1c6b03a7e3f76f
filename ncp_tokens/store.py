"""The datastore: reference positions to search, and held-out ones to calibrate on."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpopt.arrays import Floats, Ints
from croq.storage import Arrays
from ncp_tokens.distributions import Distributions
from ncp_tokens.index import Index
from ncp_tokens.keys import Projection
from ncp_tokens.settings import Rule

TUNING_POSITIONS, PART_POSITIONS = 8192, 2048


@dataclass
class Store:
    """For each key of the index, two scores of the token that really came next.

    `aps` is one minus the paper's score, and `excess` is log p plus the entropy. `held_out` has
    keys, moments and scores. `seen` has the digests of all windows read, sorted.
    """

    projection: Projection
    index: Index
    aps: Floats
    excess: Floats
    held_out: Arrays
    seen: NDArray[np.uint64]
    probe: Floats = field(default_factory=lambda: np.zeros(0))
    calibrated: dict[Rule, list[float]] = field(default_factory=dict)

    def positions(
        self, hidden: Floats, distributions: Distributions, recent: Floats
    ) -> "Positions":
        return Positions(self, self.projection(hidden), **distributions.moments, recent=recent)

    def _held_out(self, which: slice) -> "Positions":
        names = ("keys", "entropy", "deviation", "recent")
        return Positions(self, *(self.held_out[name][which] for name in names))

    @cached_property
    def calibration(self) -> "Positions":
        return self._held_out(slice(None))

    @cached_property
    def tuning(self) -> tuple["Positions", slice]:
        """A sample of the held-out positions, and which they are."""
        which = slice(None, None, -(-len(self.calibration.keys) // TUNING_POSITIONS))
        return self._held_out(which), which

    def has_seen(self, digest: int) -> bool:
        place = np.searchsorted(self.seen, np.uint64(digest))
        return bool(place < len(self.seen) and int(self.seen[place]) == digest)


@dataclass
class Positions:
    """What is known of some positions before their tokens are."""

    store: Store
    keys: Floats
    entropy: Floats
    deviation: Floats
    recent: Floats
    _found: Any = None

    def neighbours(self, count: int) -> tuple[Floats, Ints]:
        """Return distances and the store's rows. Rules share one search."""
        if self._found is None or self._found[1].shape[1] < count:
            self._found = self.store.index.search(self.keys, count)
        distances, rows = self._found
        return distances[:, :count], rows[:, :count]

    def parts(self, count: int) -> Iterator["Positions"]:
        """Yield a few at a time, with their `count` neighbours, to bound what is made of those."""
        for start in range(0, len(self.keys), PART_POSITIONS):
            part = slice(start, start + PART_POSITIONS)
            known = (own[part] for own in (self.keys, self.entropy, self.deviation, self.recent))
            keys, entropy, deviation, recent = known
            found = [own[part] for own in self.neighbours(count)]
            yield Positions(self.store, keys, entropy, deviation, recent, found)
