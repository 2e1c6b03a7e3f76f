"""A chooser is asked a question, and gives each option a log-probability."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cpopt.arrays import Floats
from croq.presentation import Shown
from croq.runner import Runner
from croq.scorers.base import LOGITS_ONLY, Reading, Scorer


@dataclass(frozen=True)
class Reply:
    """A log-probability for each option, and the LLM calls and prompt tokens that it took."""

    log_probabilities: Floats
    calls: int
    tokens: int

    @property
    def pick(self) -> int | None:
        """The best option, or None if a reply named none of several."""
        scores = self.log_probabilities
        return None if len(scores) > 1 and scores.min() == scores.max() else int(scores.argmax())


@dataclass(frozen=True)
class LLMChooser:
    scorer: Scorer

    def ask(
        self, questions: Sequence[Shown], runner: Runner, known: Sequence[Reading | None] = ()
    ) -> list[Reply]:
        """`known` holds, for each question, this model's reading of it if there is one already.

        Where the options need several prompts, the best of each meet in a final.
        """
        known = known or [None] * len(questions)
        unread = [question for question, own in zip(questions, known, strict=True) if own is None]
        fresh = iter(runner.read(self.scorer, unread, LOGITS_ONLY, "Asking the chooser"))
        readings = [own or next(fresh) for own in known]
        replies = [Reply(own.arrays()["logits"], own.calls, own.tokens) for own in readings]
        letters = [own.arrays()["letters"] for own in readings]
        heats = {
            row: np.split(np.arange(len(own)), np.flatnonzero(own == 0)[1:])
            for row, own in enumerate(letters)
            if 1 < readings[row].calls < len(own)
        }
        if not heats:
            return replies
        finals = [
            questions[row].only([int(h[replies[row].log_probabilities[h].argmax()]) for h in own])
            for row, own in heats.items()
        ]
        for (row, own), final in zip(heats.items(), self.ask(finals, runner), strict=True):
            replies[row] = _with_final(replies[row], own, final)
        return replies


def _with_final(first: Reply, heats: list[np.ndarray], final: Reply) -> Reply:
    """Give each winner its score in the final, and the others their distance behind it."""
    scores = np.concatenate(
        [
            first.log_probabilities[heat] - first.log_probabilities[heat].max() + winner
            for heat, winner in zip(heats, final.log_probabilities, strict=True)
        ]
    )
    scores -= np.logaddexp.reduce(scores)
    return Reply(scores, first.calls + final.calls, first.tokens + final.tokens)
