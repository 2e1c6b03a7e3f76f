"""Rank tools without labels, for when more are wanted than a request can hold."""

import threading
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from cpopt.arrays import Floats
from cpopt.heads import RawHead
from croq.catalogue import Catalogue, Tool, words_of
from croq.presentation import Menu
from croq.questions import Request
from croq.rounds import Round, run_rounds
from croq.runner import Runner
from croq.scorers.base import BaseScorer
from croq.scorers.catalogue import CatalogueScorer, Lesson
from croq_agents.plans import attempt
from croq_agents.toolbox import Toolbox

RANKING_FAILED = "The scorer failed, so the tools are ranked by their words"


def best_first(names: Sequence[str], scores: Floats) -> list[str]:
    return [names[index] for index in np.argsort(-scores[: len(names)], kind="stable")]


def by_words(text: str, toolbox: Toolbox) -> list[str]:
    """Rank by the words shared with the text, the rare ones most. This needs no model."""
    asked = list(set(words_of(text).casefold().split()))
    described = (set(words_of(tool.option).casefold().split()) for tool in toolbox.catalogue)
    shared = np.array([[word in words for word in asked] for words in described], dtype=float)
    return best_first(toolbox.catalogue.names, (shared / shared.sum(0).clip(1)).sum(-1))


class ZeroShot:
    """Ranks by a scorer that has learned nothing, so that a request's ranking never changes."""

    def __init__(self, scorer: BaseScorer, runner: Runner) -> None:
        self._scorer, self._runner = scorer, runner
        self._untaught = lru_cache(maxsize=16)(self._prepare)
        self._lock = threading.Lock()

    def rank(self, texts: Sequence[str], toolbox: Toolbox) -> list[str]:
        ranked = attempt(lambda: self._rank(texts, toolbox), RANKING_FAILED) if texts else None
        return ranked or by_words(" ".join(texts), toolbox)

    def _rank(self, texts: Sequence[str], toolbox: Toolbox) -> list[str]:
        # Requests that arrive together would each embed every tool.
        with self._lock:
            menu, round_ = self._untaught(toolbox.catalogue.tools)
        shown = [menu.show(Request(text)) for text in texts]
        rows = run_rounds([round_], shown, self._runner, "Ranking", full=False)
        return best_first(menu.catalogue.names, np.max([row.scores for row in rows], 0))

    def _prepare(self, tools: tuple[Tool, ...]) -> tuple[Menu, Round]:
        menu, scorer = Menu(Catalogue(tools), has_none=False), self._scorer
        if isinstance(scorer, CatalogueScorer):
            scorer = Lesson(scorer, menu, [], self._runner.embed).scorer()
        return menu, Round(scorer, RawHead())
