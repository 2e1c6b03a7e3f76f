"""Read requests, whose answers name tools of a catalogue."""

import difflib
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from croq.catalogue import Catalogue
from croq.errors import CroqError, excerpt
from croq.questions import NONE_KEY, Question, Request
from croq.readers.rows import fields_of, listed_scores, literal, question_text, row_names
from croq.readers.table import Table, cell_text

_NONE = {"none", "noneofthese", "noneoftheabove", "notool", "notools", "oos", "outofscope"}
_BETWEEN_NAMES = (r"\n", r"\|", r";", r",", r"\s+(?:and|&|\+)\s+")


def requests_of(table: Table, catalogue: Catalogue, *, labelled: bool = True) -> list[Request]:
    if not table.rows:
        raise CroqError(f"{table.name} has no requests. Add one a row.")
    names = _Names(catalogue)
    return [
        Request(
            question_text(fields, place),
            names.read(fields.get("answer"), place) if labelled else None,
            scores=names.scores(fields.get("scores"), place),
            origin=place,
            **row_names(fields),
        )
        for fields, place in zip(fields_of(table), table.places, strict=True)
    ]


def check_requests(
    rows: Sequence[Question | Request], catalogue: Catalogue, *, labelled: bool
) -> list[Request]:
    """Match the rows' tools to the catalogue. A question's options give way to the catalogue's."""
    names = _Names(catalogue)
    requests = []
    for row in rows:
        if isinstance(row, Request):
            tools, scores = row.tools, row.scores
        else:
            tools = tuple(row.options[index] for index in row.answer) or None
            scores = row.scores and dict(zip(row.options, row.scores, strict=False))
        own = {"id": row.id, "group": row.group, "stratum": row.stratum}
        matched = names.read(tools, row.place) if labelled else None
        scores = names.scores(scores, row.place)
        requests.append(Request(row.question, matched, scores=scores, origin=row.origin, **own))
    return requests


def _loose(text: str) -> str:
    return re.sub(r"[\s_-]+", "", text.casefold())


class _Names:
    """Finds a tool by its name or its option, whatever the case, unless that leaves several."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue

    @cached_property
    def _alike(self) -> dict[str, set[str]]:
        alike: dict[str, set[str]] = {}
        for tool in self._catalogue:
            for text in (tool.name, tool.option):
                alike.setdefault(_loose(text), set()).add(tool.name)
        return alike

    def scores(self, given: Any, place: str) -> Mapping[str, Any] | CroqError | None:
        """Key scores by name, which outlasts a change of order. Their scorer raises any fault."""
        if isinstance(given, CroqError) or (given := listed_scores(given)) is None:
            return given
        names = (*self._catalogue.names, NONE_KEY)
        if isinstance(given, Mapping):
            try:
                return {self._key(cell_text(key), place): score for key, score in given.items()}
            except CroqError as error:
                return error
        if len(given) in (len(names) - 1, len(names)):
            return dict(zip(names, given, strict=False))
        return CroqError(
            f"{place}: the row has {len(given)} scores for {len(names) - 1} tools. Give one "
            "each, or map names to scores."
        )

    def _key(self, text: str, place: str) -> str:
        return NONE_KEY if text == NONE_KEY or self._is_none(text) else self._name(text, place)

    def _is_none(self, text: str) -> bool:
        return _loose(text) in _NONE and not self._matches(text)

    def read(self, answer: Any, place: str) -> list[str] | None:
        """Return the tools that a cell names, or None if it is empty."""
        if isinstance(answer := literal(answer), list | tuple | set):
            parts = [
                cell_text(own.get("name") if isinstance(own, Mapping) else own) for own in answer
            ]
        elif text := cell_text(answer):
            splits = [[text], *(re.split(between, text) for between in _BETWEEN_NAMES)]
            parts = max(
                ([part.strip() for part in split if part.strip()] or [text] for split in splits),
                key=lambda own: sum(map(bool, map(self._matches, own))) / len(own),
            )
        else:
            return None
        if len(parts) == 1 and self._is_none(parts[0]):
            return []
        return [self._name(part, place) for part in parts]

    def _matches(self, text: str) -> set[str]:
        is_exact = text in self._catalogue.index or text in self._catalogue.retired
        return {text} if is_exact else self._alike.get(_loose(text), set())

    def _name(self, text: str, place: str) -> str:
        match sorted(self._matches(text)):
            case [name]:
                return str(name)
            case [first, second, *_]:
                raise CroqError(f"{place}: {text!r} could be {first!r} or {second!r}. Write it so.")
        close = difflib.get_close_matches(text[:200], self._catalogue.names, 1)
        raise CroqError(
            f"{place}: {excerpt(text)} is not among the {len(self._catalogue)} tools. "
            + (f"Did you mean {close[0]!r}? " if close else "")
            + "Give a tool's name, or none if the request needs no tool."
        )
