"""Users' own scores: from a Python function, or given with the questions."""

import importlib
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from cpopt.arrays import Floats
from croq.errors import CroqError, excerpt, first_line
from croq.presentation import Shown
from croq.questions import NONE_KEY, Request
from croq.scorers.base import Batch, Fingerprint, Reach, Reading, Scorer, values_of

Function: TypeAlias = Callable[[str, list[str]], Any]


class OwnScorer(Scorer):
    """Any real numbers will do. With `lower_is_better`, they are negated."""

    is_own = True

    def __init__(self, *, lower_is_better: bool) -> None:
        self._sign = -1.0 if lower_is_better else 1.0

    def _reading(self, scores: Floats) -> Reading:
        return Reading(scores=scores, option_values=values_of(scores))

    def _numbers(self, values: Any, count: int, source: str, place: str) -> Floats:
        """Return one signed number an option, or say what is wrong with them."""
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != count:
            found = f"{len(values)} scores" if isinstance(values, list | tuple) else excerpt(values)
            raise CroqError(f"{place}: {source} {found} for {count} options. Give one number each.")
        numbers = np.array([_number(value) for value in values])
        if np.isnan(numbers).any():
            index = int(np.isnan(numbers).argmax())
            raise CroqError(
                f"{place}: {source} {excerpt(values[index])} as score {index + 1} of {count}. "
                f"Give a number; {-self._sign * math.inf} is the worst."
            )
        return np.asarray(self._sign * numbers)


def _number(value: Any) -> float:
    try:
        # A decimal comma, as in a spreadsheet saved with semicolons.
        return float(value.replace(",", ".").replace("−", "-") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


class FunctionScorer(OwnScorer):
    """`function(question, options)` returns a number for each option, in the order passed."""

    def __init__(self, function: Function, *, lower_is_better: bool) -> None:
        super().__init__(lower_is_better=lower_is_better)
        self.function = function

    @property
    def fingerprint(self) -> Fingerprint:
        named = self.function if hasattr(self.function, "__qualname__") else type(self.function)
        return Fingerprint("py", f"{named.__module__}:{named.__qualname__}")

    def call(self, text: str, options: Sequence[str], place: str) -> Floats:
        try:
            values = self.function(text, list(options))
            values = list(values) if isinstance(values, Iterator) else values
        except Exception as error:
            error.add_note(f"It was raised by {self.fingerprint.spec}, on: {place}")
            raise
        return self._numbers(values, len(options), f"{self.fingerprint.spec} returned", place)

    def read(self, questions: Sequence[Shown], reach: Reach) -> Iterator[Batch]:
        for index, own in enumerate(questions):
            yield {index: self._reading(self.call(own.text, own.options, own.source.place))}


def import_function(path: str) -> Function:
    """Import MODULE:FUNCTION, looking in the working folder too."""
    module, _, name = path.partition(":")
    if not module or not name:
        raise CroqError(f"py:{path} names no function. Write it like py:my_module:my_function.")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        found: Any = importlib.import_module(module.removesuffix(".py").replace("/", "."))
        for part in name.split("."):
            found = getattr(found, part)
    except (ImportError, AttributeError, TypeError) as error:
        raise CroqError(
            f"Cannot import py:{path} ({first_line(error)}). Run croq in the module's folder."
        ) from error
    if not callable(found):
        raise CroqError(f"py:{path} is a {type(found).__name__}. Name a function.")
    return found  # type: ignore[no-any-return]


class GivenScorer(OwnScorer):
    """Reads the scores that came with each question."""

    @property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint("given")

    def read(self, questions: Sequence[Shown], reach: Reach) -> Iterator[Batch]:
        yield {index: self._reading(self._scores(own)) for index, own in enumerate(questions)}

    def _scores(self, question: Shown) -> Floats:
        given, place, labels = question.source.scores, question.source.place, question.labels
        is_request = isinstance(question.source, Request)
        if isinstance(given, CroqError):
            raise given
        if given is None:
            form = "maps names to numbers" if is_request else "lists them, or columns like score_A"
            raise CroqError(f"{place}: there are no scores. Add a field named scores that {form}.")
        if is_request:
            # A retriever scores only its best few.
            labels = (*labels, NONE_KEY)
            given = [given.get(name, -self._sign * math.inf) for name in labels]  # type: ignore[union-attr]
        scores = self._numbers(given, len(labels), "the row has", place)
        return np.array([scores[list(twins)].max() for twins in question.origins])
