"""The kept options as the user names them, also when the catalogue has changed since the fit."""

from dataclasses import dataclass

import numpy as np

from croq.catalogue import Catalogue
from croq.presentation import Menu
from croq.questions import Request
from croq.thresholds import Pruned

CHANGED = "; new and reworded tools are added and removed ones dropped, until you fit again"


@dataclass(frozen=True)
class Shortlist:
    """The kept options or tools, in the user's order, with their scores.

    `none` says that "none of these" is kept too: the request may need no tool.
    """

    indices: list[int]
    options: list[str]
    scores: list[float]
    reason: str
    none: bool = False

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def best(self) -> int | None:
        """The index of the option with the highest score."""
        return self.indices[self.scores.index(max(self.scores))] if self.indices else None


def shortlist_of(row: Pruned) -> Shortlist:
    question = row.question
    scores = {
        origin: float(row.scores[index])
        for index in np.flatnonzero(row.kept).tolist()
        if index != question.none
        for origin in question.origins[index]
    }
    indices = sorted(scores)
    return Shortlist(
        indices,
        [question.labels[index] for index in indices],
        [scores[index] for index in indices],
        row.reason,
        question.none is not None and bool(row.kept[question.none]),
    )


class Update:
    """Carries sets over from the fitted catalogue to the current one.

    Scoring stays on the fitted one, so every unchanged tool keeps its score and its promise.
    """

    def __init__(self, fitted: Menu, current: Catalogue) -> None:
        self.menu = Menu(current, has_none=fitted.none is not None)
        self.changes = fitted.catalogue.changes_in(current)
        # A new tool points past the end, where `apply` appends a value for it.
        places = [fitted.catalogue.index.get(name, -1) for name in current.names]
        self._places = np.array(places + ([] if fitted.none is None else [fitted.none]))
        self._unknown = np.zeros(len(self._places), dtype=bool)
        for name in (*self.changes.added, *self.changes.reworded):
            self._unknown[current.index[name]] = True

    def apply(self, row: Pruned) -> Pruned:
        assert isinstance(row.question.source, Request)
        scores, raw = (np.append(own, -np.inf)[self._places] for own in (row.scores, row.raw))
        alive, kept, pinned = (
            np.append(own, False)[self._places] | self._unknown
            for own in (row.alive, row.kept, row.pinned)
        )
        return Pruned(
            self.menu.show(row.question.source),
            alive,
            scores,
            raw,
            steps=row.steps,
            kept=kept,
            pinned=pinned,
            reason=row.reason + CHANGED * bool(self.changes),
        )
