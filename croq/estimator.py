"""`Croq` wires the parts together: read, score, calibrate, decide, report."""

import copy
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self, overload

import numpy as np

from cpopt.arrays import Need
from cpopt.splits import assign_folds
from cpopt.surrogates import Objective
from croq import saved
from croq.cache import Cache
from croq.catalogue import Catalogue
from croq.choosers import LLMChooser, Reply
from croq.decide import Asker, Decision, choose_weight, decide
from croq.errors import CroqError
from croq.evaluate import Evaluation, measurable, summarise
from croq.fitting import fit_chain
from croq.lineup import check_lineup, checked_settings, open_lineup
from croq.models import Hardware
from croq.outcomes import Outcomes, observe
from croq.parallel import LOCAL, cluster_at
from croq.presentation import Menu, Shown, show
from croq.questions import Question, Request, require_answers
from croq.readers import read_catalogue, read_questions, read_requests
from croq.reopening import reopen
from croq.rounds import BLOCK_OPTIONS
from croq.runner import Runner, blocks
from croq.scorers.catalogue import CatalogueScorer
from croq.servers import CONCURRENCY
from croq.shortlists import Shortlist, Update, shortlist_of
from croq.specs import Opener, Spec, listed
from croq.splits import Split, content_hashes, link_groups, plan_split
from croq.storage import StrPath
from croq.summary import FitSummary
from croq.thresholds import Pruned

# Past this many tools, `evaluate` does not ask the chooser about all of them unless told to.
MAX_ONCE_TOOLS = 500
_CHANGEABLE = {"alpha", "head", "decide", "need", "objective", "max_size", "seed"}


class Croq:
    """Prune options to a set that holds the right one with probability at least 1 - alpha.

    Assumes that the labelled questions and new ones are exchangeable. The probability is an
    average over both, not a promise for one question or one fit.

    `scorer` is a local LLM's name or folder, "embed:NAME", "rerank:NAME", "openai:NAME", "given",
    or a function from a question and its options to their scores. A list of them makes rounds.
    With `tools`, all questions are requests for that catalogue, and the default is "catalogue".
    `chooser` is the LLM that is asked again; by default the last scorer, if that is an LLM.

    `head` is "auto", "option", "mlp", "prior" or "none". `decide="reask"` leaves the answer to the
    second ask; "auto" learns how far to trust it. `need` says whether "any" or "all" of several
    right options must be kept. `max_size` caps the sets, if the guarantee allows. Each tool named
    in `protect` gets a guarantee of its own. `prompt` holds {question} and {options}.
    `ray` is a Ray cluster's address, or "local", and has its workers run the local models.

    Wherever questions are taken, anything that `read_questions` or `read_requests` reads will do.
    """

    _calibration: Sequence[Shown] = ()

    def __init__(
        self,
        scorer: Spec | Sequence[Spec] | None = None,
        *,
        tools: Any = None,
        alpha: float = 0.05,
        chooser: Spec | None = None,
        head: str = "auto",
        decide: str = "auto",
        need: Need | None = None,
        max_size: int | None = None,
        protect: str | Sequence[str] = (),
        lower_is_better: bool = False,
        objective: Objective | None = None,
        prompt: str | None = None,
        revision: str | None = None,
        chooser_revision: str | None = None,
        quantize: str | None = None,
        device: str = "auto",
        dtype: str = "auto",
        base_url: str | None = None,
        concurrency: int = CONCURRENCY,
        ray: str | bool | None = None,
        seed: int = 0,
        cache: bool = True,
        progress: bool = False,
    ) -> None:
        self.tools = None if tools is None else read_catalogue(tools)
        need = need or ("any" if self.tools is None else "all")
        self.settings = checked_settings(
            alpha=alpha,
            head=head,
            decide=decide,
            need=need,
            objective=objective,
            seed=seed,
            max_size=max_size,
            protect=(protect,) if isinstance(protect, str) else (*dict.fromkeys(protect),),
            lower_is_better=lower_is_better,
        )
        opener = Opener(
            has_catalogue=self.tools is not None,
            hardware=Hardware(device=device, dtype=dtype),
            prompt=prompt,
            quantize=quantize,
            lower_is_better=lower_is_better,
            base_url=base_url,
            concurrency=concurrency,
        )
        self.scorers, asked = open_lineup(
            opener, listed(scorer), chooser, revision, chooser_revision
        )
        check_lineup(self.scorers, asked is not None, self.tools, self.settings)
        self.chooser = LLMChooser(asked) if asked else None
        self.runner = _runner(cache, progress, ray, opener.hardware)
        self._update: Update | None = None

    def using(self, **settings: Any) -> Self:
        """Return an unfitted Croq that shares the loaded models, with another `alpha`, `head`,
        `decide`, `need`, `objective`, `max_size` or `seed`."""
        if unknown := settings.keys() - _CHANGEABLE:
            raise CroqError(f"using cannot change {min(unknown)}. Make a new Croq for that.")
        model = copy.copy(self)
        vars(model).pop("fit_", None)
        model.settings, model._update = checked_settings(**vars(self.settings) | settings), None
        return model

    def fit(self, questions: Any, *, calibrate: Any = None) -> Self:
        """Train on some labelled questions, and calibrate on others.

        With `calibrate`, all of `questions` train. Without it, half calibrate, up to 1,000, or
        all of them when nothing is trained.
        """
        training = self._labelled(questions)
        calibration = None if calibrate is None else self._labelled(calibrate)
        menu = self._menu_for([*training, *(calibration or ())])
        return self._fit(_shown(training, menu), calibration and _shown(calibration, menu), menu)

    def _fit(
        self, questions: list[Shown], calibrate: list[Shown] | None, menu: Menu | None
    ) -> Self:
        check_lineup(self.scorers, self.chooser is not None, self.tools, self.settings)
        split = self._plan(questions, calibrate)
        fitted = fit_chain(self.scorers, split, menu, self.settings, self.runner)
        weight = math.inf if self.chooser else 0.0
        if self.chooser and self.settings.decide == "auto":
            # The weight changes no set, so the calibration rows may choose it.
            asker = Asker(self.chooser, fitted.chain.rounds[-1])
            weight = choose_weight(fitted.calibrated, asker.again(fitted.calibrated, self.runner))
        everything = [*questions, *(calibrate or ())]
        chooser = self.chooser.scorer.fingerprint.spec if self.chooser else None
        self.fit_ = saved.Fit.of(fitted, split, menu, everything, chooser, weight)
        self._update, self._calibration = None, split.calibration
        return self

    @property
    def summary_(self) -> FitSummary:
        return self.fit_.summary

    @overload
    def prune(self, questions: Question | Request | str) -> Shortlist: ...  # type: ignore[overload-overlap]
    @overload
    def prune(self, questions: object) -> list[Shortlist]: ...
    def prune(self, questions: object) -> Shortlist | list[Shortlist]:
        """Return one question's shortlist, or a list of them for many questions.

        With `tools`, a string is always a request's text; give a file as a `Path`.
        """
        shortlists = [shortlist_of(row) for rows, _ in self._pruned(questions) for row in rows]
        return shortlists[0] if self._is_lone(questions) else shortlists

    @overload
    def answer(self, questions: Question | Request | str) -> Decision: ...  # type: ignore[overload-overlap]
    @overload
    def answer(self, questions: object) -> list[Decision]: ...
    def answer(self, questions: object) -> Decision | list[Decision]:
        """Prune, ask again where that helps, and return one decision or a list of them."""
        decisions: list[Decision] = []
        for rows, runner in self._pruned(questions):
            asker, weight = self._asker(), self.summary_.weight
            replies: Sequence[Reply | None] = [None] * len(rows)
            if asker and weight:
                replies = asker.again(rows, runner)
            decisions += map(decide, rows, replies, [weight] * len(rows))
        return decisions[0] if self._is_lone(questions) else decisions

    def with_tools(self, tools: Any) -> Self:
        """Return this fit for a catalogue that may have changed since.

        Sets lose the removed tools, and gain the new and the reworded ones, until the next `fit`.
        """
        self.check_fitted()
        if self.fit_.menu is None:
            raise CroqError("This fit has no catalogue. Leave out --tools, or fit again with it.")
        model = copy.copy(self)
        current = read_catalogue(tools)
        model._update = Update(self.fit_.menu, current)
        model.tools = Catalogue(current, retired=model._update.changes.removed)
        if model._update.changes:
            logging.getLogger("croq").warning("%s", model._update.changes)
        return model

    def evaluate(self, questions: Any, *, once: bool | None = None) -> Evaluation:
        """Measure the fit on labelled questions, leaving out those that it was fitted on.

        `once` says whether the chooser is also asked with all of the options, for comparison.
        """
        fresh, left_out = self._unseen(questions)
        notes = [f"{left_out} questions were used in the fit, and are left out."] * bool(left_out)
        if self.tools:
            fresh, remarks = measurable(fresh, self.tools)
            notes += remarks
        if self._update and self._update.changes:
            notes.append(str(self._update.changes))
        return summarise(
            [self._observe(fresh, once)],
            self.settings.alpha,
            None if self.tools is None else [self.fit_.examples],
            left_out=left_out,
            notes=notes,
        )

    def outcomes(self, questions: Any, *, once: bool | None = None) -> Outcomes:
        """Return what `evaluate` sums up: each question's set, and whether it was answered."""
        fresh, _ = self._unseen(questions)
        return self._observe(measurable(fresh, self.tools)[0] if self.tools else fresh, once)

    def cross_validate(
        self, questions: Any, folds: int = 5, *, once: bool | None = None
    ) -> Evaluation:
        """Measure these settings on one set of questions, each tested by a fit without it."""
        labelled = self._labelled(questions)
        shown = _shown(labelled, menu := self._menu_for(labelled))
        groups = link_groups(shown)
        if not 2 <= folds <= groups.max() + 1:
            raise CroqError(f"folds={folds} must be from 2 to the {groups.max() + 1} questions.")
        fold_of = assign_folds(groups, folds, self.settings.seed)
        rests = [[shown[row] for row in np.flatnonzero(fold_of != f)] for f in range(folds)]
        with _naming_folds(folds):
            for rest in rests:
                self._plan(rest, None)
        outcomes, examples = [], []
        for fold, rest in enumerate(rests):
            with _naming_folds(folds):
                model = copy.copy(self)._fit(rest, None, menu)
            outcomes.append(
                model._observe([shown[r] for r in np.flatnonzero(fold_of == fold)], once)
            )
            examples.append(model.fit_.examples)
        note = f"Cross-validated: each of {folds} folds was tested by a fit on the others."
        return summarise(outcomes, self.settings.alpha, examples if menu else None, notes=[note])

    def save(self, path: StrPath) -> None:
        """Write the fit to one file, atomically. It holds no model, no code and no key."""
        self.check_fitted()
        chooser = self.chooser.scorer.fingerprint if self.chooser else None
        saved.write(path, self.fit_, self.settings, chooser, self.tools)

    @classmethod
    def load(
        cls,
        path: StrPath,
        *,
        scorer: Spec | Sequence[Spec] | None = None,
        chooser: Spec | None = None,
        tools: Any = None,
        revision: str | None = None,
        prompt: str | None = None,
        quantize: str | None = None,
        device: str = "auto",
        dtype: str = "auto",
        base_url: str | None = None,
        concurrency: int = CONCURRENCY,
        ray: str | bool | None = None,
        cache: bool = True,
        progress: bool = False,
    ) -> Self:
        """Open a saved fit, with the models, revisions, prompt and quantisation that it names.

        `scorer` and `chooser` hand back a function, or say where a model's folder has moved to.
        `tools` is the catalogue as it is now. Any setting that differs from the fit's is refused.
        """
        file = saved.SavedFit(path)
        model = cls.__new__(cls)
        model.settings, model._update = file.manifest.settings, None
        model.tools = file.menu.catalogue if file.menu else None
        opener = Opener(
            has_catalogue=model.tools is not None,
            hardware=Hardware(device=device, dtype=dtype),
            prompt=prompt,
            quantize=quantize,
            lower_is_better=model.settings.lower_is_better,
            base_url=base_url,
            concurrency=concurrency,
        )
        model.scorers, asked = reopen(file, opener, listed(scorer), chooser, revision)
        model.chooser = LLMChooser(asked) if asked else None
        model.runner = _runner(cache, progress, ray, opener.hardware)
        model.fit_ = file.fit(model.scorers)
        if tools is None and file.manifest.catalogue:
            tools = file.manifest.catalogue.current
        return model if tools is None else model.with_tools(tools)

    def check_fitted(self) -> None:
        if not hasattr(self, "fit_"):
            raise CroqError("This Croq is not fitted. Call fit(questions), or Croq.load(path).")

    def _labelled(self, source: Any, tools: Catalogue | None = None) -> list[Any]:
        """Without `tools`, a label that names a removed tool is an error."""
        tools = tools or (self.tools and Catalogue(self.tools))
        rows = read_questions(source) if tools is None else read_requests(source, tools)
        if not rows:
            raise CroqError("There are no questions. Pass some, with their answers.")
        require_answers(rows)
        return rows

    def _unseen(self, questions: Any) -> tuple[list[Shown], int]:
        """Return the questions that the fit did not use, and the number of the others."""
        self.check_fitted()
        given = _shown(self._labelled(questions, self.tools), self.fit_.menu)
        fresh = [own for own in given if self.fit_.seen.isdisjoint(content_hashes(own))]
        if not fresh:
            raise CroqError(
                f"All {len(given)} questions were used in the fit, so none is left to measure "
                "on. Use other questions, or cross-validate with `croq fit --cv 5`."
            )
        return fresh, len(given) - len(fresh)

    def _menu_for(self, rows: Sequence[Any]) -> Menu | None:
        if self.tools is None:
            return None
        return Menu(self.tools, has_none=any(request.tools == () for request in rows))

    def _plan(self, questions: list[Shown], calibrate: list[Shown] | None) -> Split:
        own = self.settings
        # Without a head, rows still train if they set an early threshold or teach a scorer.
        learns = (
            len(self.scorers) > 1 or own.max_size or isinstance(self.scorers[0], CatalogueScorer)
        )
        head = "auto" if own.head == "none" and learns else own.head
        return plan_split(
            questions,
            calibrate,
            alpha=own.alpha,
            head=head,
            seed=own.seed,
            protected=len(own.protect),
        )

    def _is_lone(self, questions: object) -> bool:
        is_text = self.tools is not None and isinstance(questions, str)
        return is_text or isinstance(questions, Question | Request)

    def _pruned(self, questions: object) -> Iterator[tuple[list[Pruned], Runner]]:
        """Yield the questions pruned, a block at a time, since each holds a score an option."""
        self.check_fitted()
        # A lone question is a live request, which is neither cached nor worth a progress bar.
        is_lone = self._is_lone(questions)
        runner = Runner() if is_lone else self.runner
        if self.tools is None:
            shown = _shown(read_questions(questions, answer_format="ignore"), None)
        else:
            source = Request(questions) if isinstance(questions, str) else questions
            shown = _shown(read_requests(source, self.tools, labelled=False), self.fit_.menu)
        chain = self.fit_.chain
        for part in blocks([len(question.options) for question in shown], BLOCK_OPTIONS):
            rows = map(chain.thresholds.cut, chain.score(shown[part], runner))
            yield list(map(self._updated, rows)), runner

    def _updated(self, row: Pruned) -> Pruned:
        return self._update.apply(row) if self._update else row

    def _asker(self) -> Asker | None:
        return Asker(self.chooser, self.fit_.chain.rounds[-1]) if self.chooser else None

    def _observe(self, questions: list[Shown], once: bool | None) -> Outcomes:
        once = len(self.tools or ()) <= MAX_ONCE_TOOLS if once is None else once
        chain, weight = self.fit_.chain, self.summary_.weight
        return observe(
            chain,
            questions,
            self.runner,
            self._updated,
            self._asker(),
            weight,
            once=once,
            calibration=self._calibration,
        )


def _runner(cache: bool, progress: bool, ray: str | bool | None, hardware: Hardware) -> Runner:
    runner = Runner(Cache() if cache else None, progress)
    if ray:
        cluster = cluster_at(LOCAL if ray is True else ray, hardware.device)
        runner.stand_in = partial(cluster.stand_in, dtype=hardware.dtype)
    return runner


@contextmanager
def _naming_folds(folds: int) -> Iterator[None]:
    try:
        yield
    except CroqError as error:
        raise CroqError(f"With one fold of {folds} held out: {error}") from error


def _shown(rows: Sequence[Any], menu: Menu | None) -> list[Shown]:
    return list(map(menu.show if menu else show, rows))
