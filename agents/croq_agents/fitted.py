"""A fitted router, applied to the tools that an agent has now."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from croq.errors import CroqError
from croq.questions import Request
from croq.runner import Runner
from croq.saved import Fit
from croq.scorers.base import BaseScorer
from croq.thresholds import Pruned
from croq_agents.plans import Plan, attempt, logger, new_plan
from croq_agents.ranking import RANKING_FAILED, best_first, by_words
from croq_agents.toolbox import Offer, Toolbox

SCORER_FAILED = "the scorer failed, so nothing is pruned"
NO_TEXT = "the request has no text, so nothing is pruned"
NEW_TOOLS = "; new and reworded tools are added"


def check_live(scorers: Sequence[BaseScorer]) -> None:
    if any(scorer.fingerprint.kind == "given" for scorer in scorers):
        raise CroqError("An agent's requests come with no scores. Use a scorer other than 'given'.")


class FittedRouter:
    """Tools that the fit does not know are in every shortlist."""

    def __init__(self, fit: Fit, *, warns: bool = True) -> None:
        if fit.menu is None:
            raise CroqError("This fit has no catalogue of tools. Fit again with --tools (tools=).")
        if fit.chain.thresholds.rules.is_stratified:
            raise CroqError(
                "This fit has strata, and an agent's requests name none, so nothing would be "
                "pruned. Fit without the stratum column, or fit a router for each stratum."
            )
        check_live([round_.scorer for round_ in fit.chain.rounds])
        self.fit, self._menu, self._warns = fit, fit.menu, warns
        self._unknown = lru_cache(maxsize=64)(self._find_unknown)
        self._reported: set[str] = set()

    def warm_up(self) -> None:
        """Load the local models, so that no request waits for them."""
        kinds = {round_.scorer.fingerprint.kind for round_ in self.fit.chain.rounds}
        if kinds.isdisjoint({"py", "openai"}):
            attempt(lambda: self._prune(["Hello"], Runner()), "The scorer could not be started")

    def plan(
        self, wordings: Sequence[str], offer: Offer, coin: float, runner: Runner | None = None
    ) -> Plan:
        """The set is the union of the wordings' sets, and so covers whatever one of them does."""
        toolbox = offer.toolbox
        failure = "The scorer failed, so the agent's tools are not pruned"
        rows = attempt(lambda: self._prune(wordings, runner or Runner()), failure)
        if not rows:
            reason = SCORER_FAILED if wordings else NO_TEXT
            return new_plan("unpruned", reason, by_words(" ".join(wordings), toolbox))
        unknown = self._unknown(toolbox)
        names = self._menu.catalogue.names
        kept = {names[n] for row in rows for n in np.flatnonzero(row.kept[: len(names)])}
        ranked = toolbox.holding(best_first(names, np.max([row.scores for row in rows], 0)))
        # The best tool is kept even beside "no tool", since providers refuse some empty lists.
        shortlist = [name for name in ranked if name in kept or name == ranked[0]]
        if unknown:
            order = by_words(wordings[-1], toolbox) if offer.is_crowded else toolbox.catalogue.names
            shortlist = toolbox.holding([*shortlist, *filter(unknown.__contains__, order)])
        plan = new_plan("pruned", rows[0].reason + NEW_TOOLS * bool(unknown), shortlist)
        return {**plan, "shortlist": shortlist, "floor": self.fit.summary.coverage_range[0]}

    def rank(self, text: str, toolbox: Toolbox) -> list[str]:
        rows = attempt(lambda: self._prune([text], Runner()), RANKING_FAILED) if text else None
        ranked = best_first(self._menu.catalogue.names, rows[0].scores) if rows else []
        by_wording, unknown = by_words(text, toolbox), self._unknown(toolbox)
        # The fit cannot score a new tool, so one that heads the list by its words goes first.
        return toolbox.holding(
            [*filter(unknown.__contains__, by_wording[:5]), *ranked, *by_wording]
        )

    def _prune(self, texts: Sequence[str], runner: Runner) -> list[Pruned]:
        shown = [self._menu.show(Request(text)) for text in texts]
        return list(map(self.fit.chain.thresholds.cut, self.fit.chain.score(shown, runner)))

    def _find_unknown(self, toolbox: Toolbox) -> frozenset[str]:
        changes = self._menu.catalogue.changes_in(toolbox.catalogue)
        unknown = frozenset([*changes.added, *changes.reworded])
        if self._warns and not unknown <= self._reported:
            self._reported |= unknown
            # Tools that are absent were as likely held back by other middleware as removed.
            logger.warning("%s", replace(changes, removed=[]))
        return unknown
