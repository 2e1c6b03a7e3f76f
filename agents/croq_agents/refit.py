"""Fit a router on logged turns."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpopt.arrays import Floats
from cpopt.quantiles import thinned
from cpopt.ranks import exact_alpha, rows_needed
from croq import saved
from croq.errors import CroqError
from croq.fitting import fit_chain
from croq.lineup import open_lineup
from croq.models import Hardware
from croq.presentation import Menu, digest
from croq.questions import Request
from croq.reopening import reopen
from croq.runner import Runner
from croq.scorers.embedder import Embedder, EmbeddingScorer
from croq.settings import Settings
from croq.specs import Opener, Spec, listed
from croq.splits import Split
from croq.storage import StrPath
from croq.thresholds import SHARED, Key, Rules, Scored
from croq_agents.fitted import check_live
from croq_agents.labels import Lessons

# A request waits for an embedder while a fit uses it, so a fit takes only so many texts at a time.
STEP_TEXTS = 16


@dataclass
class Remembering(Runner):
    """Keeps vectors in memory, so that a label is embedded once, and never into a shared cache."""

    most: int = field(kw_only=True)
    _vectors: dict[str, OrderedDict[bytes, NDArray[np.float16]]] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def embed(
        self, embedder: Embedder, texts: Sequence[str], *, quiet: bool = False
    ) -> NDArray[np.float16]:
        known = self._vectors.setdefault(embedder.cache_key, OrderedDict())
        keys = {text: digest(text) for text in texts}
        with self._lock:
            found = {text: known[key] for text, key in keys.items() if key in known}
        missing = sorted(keys.keys() - found.keys(), key=lambda text: (len(text), text))
        for start in range(0, len(missing), STEP_TEXTS):
            step = missing[start : start + STEP_TEXTS]
            found.update(zip(step, super().embed(embedder, step, quiet=True), strict=True))
        with self._lock:
            for text, key in keys.items():
                known[key] = found[text]
                known.move_to_end(key)
            while len(known) > self.most:
                known.popitem(last=False)
        return np.array([found[text] for text in texts])


class Trainer:
    """Holds the scorers, which all of its fits share."""

    def __init__(
        self, scorer: Spec | Sequence[Spec] | None, alpha: float, runner: Runner, **hardware: Any
    ) -> None:
        exact_alpha(alpha)
        self.runner, self._specs = runner, listed(scorer) or ["catalogue"]
        self._opener = Opener(has_catalogue=True, hardware=Hardware(**hardware))
        self.scorers, _ = open_lineup(self._opener, self._specs, None, None, None)
        check_live(self.scorers)
        self._settings = Settings(
            alpha=alpha, head="auto", decide="auto", need="all", objective=None, seed=0
        )

    def warm_up(self) -> None:
        """Loading a model changes torch's global settings, so it cannot overlap a request."""
        for scorer in self.scorers:
            for embedder in scorer.embedders if isinstance(scorer, EmbeddingScorer) else ():
                self.runner.embed(embedder, ["Hello"])

    def fit(self, lessons: Lessons, path: StrPath) -> saved.Fit:
        """Fit, and save the router at `path`."""
        alpha, index = self._settings.alpha, lessons.catalogue.index
        menu = Menu(lessons.catalogue, has_none=any(not own.called for own in lessons.training))
        training = [
            menu.show(
                Request(
                    own.wordings[-1], filter(index.__contains__, own.called), group=own.conversation
                )
            )
            for own in lessons.training
        ]
        pruned = index.keys() - set(lessons.pinned)
        calibration = [
            menu.show(Request(text, filter(pruned.__contains__, own.needed)))
            for own in lessons.calibration
            for text in own.wordings
        ]
        split = Split(training, calibration, {None}, prunes_fixed_order=True)
        settings = self._settings.model_copy(update={"protect": (*lessons.pinned, *lessons.young)})
        examples = Counter(tool for question in training for tool in question.right)

        pool = partial(_pools, lessons, examples, alpha)
        fitted = fit_chain(self.scorers, split, menu, settings, self.runner, pool)
        fit = saved.Fit.of(fitted, split, menu, split.questions)
        turns = len(lessons.calibration)
        summary = replace(fit.summary, questions=len(training) + turns, calibration=turns, notes=[])
        fit = replace(fit, summary=summary)
        saved.write(path, fit, settings, None, None)
        return fit

    def load(self, path: StrPath) -> saved.Fit:
        """Open a router that these scorers and this alpha made, and refuse any other."""
        file = saved.SavedFit(path)
        made = file.manifest
        if (made.settings.alpha, len(made.rounds)) != (self._settings.alpha, len(self.scorers)):
            raise CroqError(f"{path} was fitted with another alpha, or other scorers.")
        return file.fit(reopen(file, self._opener, self._specs, None, None)[0])


def _pools(
    lessons: Lessons,
    examples: Counter[int],
    alpha: float,
    rules: Rules,
    rows: Sequence[Scored],
    out_of_fold: Sequence[Scored],
) -> dict[Key, Floats]:
    """A turn is covered if any of its wordings is, so its best one calibrates.

    A pinned tool has no pool, and so is always kept.
    """

    def needed(row: Scored) -> float:
        return rules.needed(row.scores, row.question)

    waiting = iter(rows)
    best = [max(islice(waiting, len(own.wordings)), key=needed) for own in lessons.calibration]
    # Calibration turns alone hold too few needs of rare tools. A training turn was scored
    # without its own example.
    needs = [
        (examples[tool] - left_out, row.scores[tool])
        for left_out, part in enumerate((best, out_of_fold))
        for row in part
        for tool in row.question.right
        if tool != row.question.none
    ]
    fewest = sorted(count for count, _ in needs)[: 2 * rows_needed(alpha)][-1]
    rare = np.array([score for count, score in needs if count <= fewest])
    conversations = [record.conversation for record in lessons.calibration]
    pools: dict[Key, Floats] = {(None, SHARED): thinned(list(map(needed, best)), conversations)}
    pools.update(((None, lessons.catalogue.index[name]), rare) for name in lessons.young)
    return pools
