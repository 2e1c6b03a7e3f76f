"""From a question's scores to its set: who shares a threshold, and who has their own."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self, TypeAlias

import numpy as np

from cpopt.arrays import Floats, Ints, Mask, Need
from cpopt.quantiles import stratum_threshold
from cpopt.ranks import rows_needed
from croq.presentation import Shown
from croq.scorers.base import Reading

REACHED = "these options reached the threshold"
BEST_ONLY = "no option reached the threshold, so the best one is kept"
UNCALIBRATED = "every option is kept, since too few calibration questions were in this stratum"
NO_STRATUM = "every option is kept, since the fit has strata and this question names none"
FIXED_ORDER = "every option is kept, since an option refers to others and the fit left those out"
TOO_MANY_LOST = "every option is kept, since too many calibration answers had the worst score"

# Stands for the stratum of questions that the fit left out; no threshold has this name.
LEFT_OUT = ("left out",)
_WHY_UNPRUNED: dict[Hashable, str] = {LEFT_OUT: FIXED_ORDER, None: NO_STRATUM}

# A threshold belongs to a stratum, and to one option by its index or else to all that share it.
SHARED = -1
Key: TypeAlias = tuple[Hashable, int]


@dataclass(frozen=True)
class Step:
    """What one round did for one question: the options that it was given, and its cost."""

    options: int
    calls: int
    tokens: int
    seconds: float


@dataclass(frozen=True)
class Scored:
    """A question's latest scores, and the scorer's `raw` ones, for all of its options.

    Options that an earlier round dropped are not `alive`, and score -inf. `reading` is the
    latest scorer's, of the options at `seen`, without its bulky parts. `is_spare` says that its
    logits were read for comparison alone, and pruning would not have paid for them.
    """

    question: Shown
    alive: Mask
    scores: Floats
    raw: Floats
    seen: Sequence[int] = ()
    reading: Reading = field(default_factory=Reading)
    steps: tuple[Step, ...] = ()
    is_spare: bool = False

    @classmethod
    def unscored(cls, question: Shown) -> Self:
        level = np.broadcast_to(0.0, len(question.options))
        return cls(question, np.ones(len(level), dtype=bool), level, level)

    def keeping(self, kept: Mask) -> Self:
        alive = self.alive & kept
        scores, raw = (np.where(alive, own, -np.inf) for own in (self.scores, self.raw))
        return replace(self, alive=alive, scores=scores, raw=raw)


@dataclass(frozen=True, kw_only=True)
class Pruned(Scored):
    """`pinned` options are kept whatever the shared threshold."""

    kept: Mask
    pinned: Mask
    reason: str

    @property
    def size(self) -> int:
        """The number of options kept, apart from "none of these"."""
        none = self.question.none
        return int(self.kept.sum()) - int(none is not None and self.kept[none])


@dataclass(frozen=True)
class Rules:
    """What a set must hold. `singled` are the options with thresholds of their own."""

    need: Need
    is_stratified: bool
    prunes_fixed_order: bool
    singled: tuple[int, ...] = ()
    max_size: int | None = None

    def stratum(self, question: Shown) -> Hashable:
        if question.fixed_order and not self.prunes_fixed_order:
            return LEFT_OUT
        return question.source.stratum if self.is_stratified else None

    def needed(self, scores: Floats, question: Shown) -> float:
        """Return the score that the shared threshold must not pass, or NaN if it needs no tool."""
        if question.needs_none:
            return np.nan
        right = scores[question.right]
        return float(right.max() if self.need == "any" else right.min())

    def pools(self, rows: Sequence[Scored]) -> dict[Key, Floats]:
        """Gather the scores from which each threshold is taken, from independent rows."""
        pools: dict[Key, list[float]] = {}
        for row in rows:
            question, stratum = row.question, self.stratum(row.question)
            if not question.needs_none:
                pools.setdefault((stratum, SHARED), []).append(self.needed(row.scores, question))
            for option in set(question.right).intersection(self.singled):
                pools.setdefault((stratum, option), []).append(row.scores[option])
        return {key: np.array(scores) for key, scores in pools.items()}

    def capped(self, row: Scored) -> Scored:
        """Drop all but the best `max_size` options."""
        return row if self.max_size is None else row.keeping(self._places(row) <= self.max_size)

    def size_needed(self, row: Scored) -> float:
        """Return the smallest cap that keeps what the row needs."""
        return -self.needed(
            np.where(row.scores > -np.inf, -self._places(row), -np.inf), row.question
        )

    def _places(self, row: Scored) -> Ints:
        """Rank the options from 1. Protected tools come first, and "none" takes no place."""
        merit = row.scores.copy()
        merit[list(self.singled)] = np.inf
        order = np.lexsort((-merit, ~row.alive))
        order = order[order != row.question.none]
        places = np.zeros(len(merit), dtype=int)
        places[order] = np.arange(1, len(order) + 1)
        return places


@dataclass(frozen=True)
class Thresholds:
    """A threshold with too few scores in its pool is -inf, and keeps all that it governs."""

    rules: Rules
    alpha: float
    pools: Mapping[Key, Floats]

    @cached_property
    def values(self) -> dict[Key, float]:
        return {key: stratum_threshold(pool, self.alpha) for key, pool in self.pools.items()}

    @property
    def shared_pools(self) -> dict[Hashable, Floats]:
        return {stratum: pool for (stratum, own), pool in self.pools.items() if own == SHARED}

    def value(self, stratum: Hashable, option: int = SHARED) -> float:
        return self.values.get((stratum, option), -np.inf)

    def narrow(self, row: Scored) -> Scored:
        """Prune before the last round, sparing the options that have their own thresholds."""
        if row.question.fixed_order:
            return row
        kept = row.scores >= min(self.value(self.rules.stratum(row.question)), row.scores.max())
        kept[list(self.rules.singled)] = True
        return row.keeping(kept)

    def cut(self, row: Scored) -> Pruned:
        """Prune after the last round. A threshold of -inf brings back every option."""
        row = self.rules.capped(row)
        stratum, scores = self.rules.stratum(row.question), row.scores
        threshold = self.value(stratum)
        kept, pinned = scores >= threshold, np.zeros_like(row.alive)
        if row.question.none is not None:
            kept[row.question.none] = False
        for option in self.rules.singled:
            pinned[option] = scores[option] >= self.value(stratum, option)
        reason = REACHED if kept.any() or pinned.any() else BEST_ONLY
        if threshold == -np.inf:
            is_lost = len(self.pools.get((stratum, SHARED), ())) >= rows_needed(self.alpha)
            reason = TOO_MANY_LOST if is_lost else _WHY_UNPRUNED.get(stratum, UNCALIBRATED)
        pinned |= row.alive & (scores == scores.max())
        return Pruned(**vars(row), kept=kept | pinned, pinned=pinned, reason=reason)
