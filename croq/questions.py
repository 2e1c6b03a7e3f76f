"""A multiple-choice question, and a request for tools from a catalogue."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from croq.errors import CroqError, excerpt
from croq.limits import check_limit

# Where a request's scores hold that of "no tool".
NONE_KEY = "(no tool)"


class _Row:
    """What questions and requests share."""

    question: str
    origin: str | None

    def _begin(self, question: str, origin: str | None, **names: object) -> None:
        vars(self).update({key: None if v is None else str(v) for key, v in names.items()})
        vars(self).update(question=question, origin=origin)
        if not isinstance(question, str) or not question.strip():
            raise CroqError(f"{self.place}: the question has no text. Fill it in or remove it.")

    @property
    def place(self) -> str:
        """Where the user can find this row."""
        return self.origin or f"{type(self).__name__} {excerpt(self.question)}"


@dataclass(frozen=True, init=False)
class Question(_Row):
    """A question, its options and, if known, which of them are right.

    `answer` is an index from 0, an option's text, or several of either; it is held as a tuple
    of indices. Rows that are not independent, such as the turns of one conversation, share a
    `group`. Each `stratum` gets a threshold of its own. `scores`, one an option, are for the
    `given` scorer. `origin` places the row in messages.
    """

    question: str
    options: tuple[str, ...]
    answer: tuple[int, ...]
    id: str | None
    group: str | None
    stratum: str | None
    scores: tuple[Any, ...] | None = field(compare=False, repr=False)
    origin: str | None = field(compare=False, repr=False)

    def __init__(
        self,
        question: str,
        options: Iterable[str],
        answer: int | str | Iterable[int | str] | None = None,
        *,
        id: object = None,
        group: object = None,
        stratum: object = None,
        scores: Iterable[Any] | None = None,
        origin: str | None = None,
    ) -> None:
        self._begin(question, origin, id=id, group=group, stratum=stratum)
        vars(self)["options"] = self._check_options(options)
        if isinstance(scores, Mapping):
            scores = map(scores.get, self.options)
        vars(self)["scores"] = None if scores is None else tuple(scores)
        several = isinstance(answer, Iterable) and not isinstance(answer, str)
        answers = [] if answer is None else answer if several else [answer]
        vars(self)["answer"] = tuple(sorted({self._index(a) for a in answers}))  # type: ignore[union-attr]

    @property
    def is_labelled(self) -> bool:
        return bool(self.answer)

    def _check_options(self, options: Iterable[str]) -> tuple[str, ...]:
        if isinstance(options, str | Mapping) or not isinstance(options, Iterable):
            raise CroqError(f"{self.place}: options must be a list of texts.")
        listed = tuple(options)
        if not listed:
            raise CroqError(f"{self.place}: there are no options. Add them or remove the row.")
        check_limit("options", len(listed), self.origin or "The question")
        for number, option in enumerate(listed, 1):
            if not isinstance(option, str) or not option.strip():
                raise CroqError(
                    f"{self.place}: option {number} of {len(listed)} is {option!r}. "
                    "Every option needs some text."
                )
        return listed

    def _index(self, answer: object) -> int:
        if isinstance(answer, str) and answer in self.options:
            return self.options.index(answer)
        is_flag = isinstance(answer, bool)
        if isinstance(answer, Integral) and not is_flag and 0 <= int(answer) < len(self.options):
            return int(answer)
        raise CroqError(
            f"{self.place}: the answer {excerpt(answer)} is not among the options. "
            f"Give an option's text, or its index from 0 to {len(self.options) - 1}."
        )


@dataclass(frozen=True, init=False)
class Request(_Row):
    """A request and, if known, the names of the `tools` that it needs.

    An empty list says that it needs none, and None that it is not labelled. `scores` maps
    names to numbers, or lists them in the catalogue's order. The rest is as for `Question`.
    """

    question: str
    tools: tuple[str, ...] | None
    id: str | None
    group: str | None
    stratum: str | None
    scores: Any = field(compare=False, repr=False)
    origin: str | None = field(compare=False, repr=False)

    def __init__(
        self,
        question: str,
        tools: str | Iterable[str] | None = None,
        *,
        id: object = None,
        group: object = None,
        stratum: object = None,
        scores: Any = None,
        origin: str | None = None,
    ) -> None:
        self._begin(question, origin, id=id, group=group, stratum=stratum)
        names = [tools] if isinstance(tools, str) or not isinstance(tools, Iterable) else [*tools]
        if tools is not None and not all(isinstance(name, str) for name in names):
            raise CroqError(f"{self.place}: tools={excerpt(tools)} must be a name or several.")
        vars(self).update(tools=None if tools is None else (*dict.fromkeys(names),), scores=scores)

    @property
    def is_labelled(self) -> bool:
        return self.tools is not None


def require_answers(rows: Iterable[Question | Request]) -> None:
    for row in rows:
        if not row.is_labelled:
            raise CroqError(
                f"{row.place}: there is no answer, and this step needs one for every "
                "question. Fill it in, or name its column with --column answer=NAME."
                + " If it needs no tool, write none."
                * isinstance(row, Request)
            )
