"""A catalogue: the tools that all requests choose from."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from croq.errors import CroqError

_WORD_BREAK = re.compile(r"[\W_]+|(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


def words_of(name: str) -> str:
    """Return "get HTTP Status" for getHTTPStatus, and "send mail" for send_mail."""
    return " ".join(_WORD_BREAK.sub(" ", name).split()) or name


@dataclass(frozen=True)
class Tool:
    """`parameters` is the text of their names, descriptions and allowed values."""

    name: str
    description: str = ""
    parameters: str = ""

    @property
    def option(self) -> str:
        """The tool as an LLM, a reranker or a function is shown it."""
        return f"{self.name}: {self.description}" if self.description else self.name

    def is_reworded_as(self, other: "Tool") -> bool:
        """Whether a field that both have differs, white space aside."""
        pairs = ((self.description, other.description), (self.parameters, other.parameters))
        return any(
            old and new and "".join(old.split()) != "".join(new.split()) for old, new in pairs
        )


@dataclass(frozen=True)
class Changes:
    """The names of the tools by which a catalogue differs from the fitted one."""

    added: list[str]
    reworded: list[str]
    removed: list[str]

    def __bool__(self) -> bool:
        return bool(self.added or self.reworded or self.removed)

    def __str__(self) -> str:
        parts = [
            f"{len(names)} {kind} ({', '.join(names[:3])}{', …' * (len(names) > 3)})"
            for kind, names in vars(self).items()
            if names
        ]
        return (
            f"The tools have changed since the fit: {'; '.join(parts)}. New and reworded tools "
            "are in every shortlist, and removed ones in none. Fit again to prune them too."
        )


class Catalogue:
    """Tools with distinct names, in the user's order. `places` says where each was found.

    `retired` names tools that were removed since a fit, and that its users' rows may still name.
    """

    def __init__(
        self, tools: Iterable[Tool], places: Sequence[str] = (), retired: Iterable[str] = ()
    ) -> None:
        self.tools, self.retired = tuple(tools), frozenset(retired)
        self.names = tuple(tool.name for tool in self.tools)
        self.index: dict[str, int] = {}
        for number, name in enumerate(self.names):
            if (first := self.index.setdefault(name, number)) != number:
                both = " and ".join(
                    places[n] if places else f"tool {n + 1}" for n in (first, number)
                )
                raise CroqError(f"Two tools are named {name!r}: {both}. Rename or remove one.")

    def __len__(self) -> int:
        return len(self.tools)

    def __iter__(self) -> Iterator[Tool]:
        return iter(self.tools)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Catalogue) and self.tools == other.tools

    def __repr__(self) -> str:
        return f"<Catalogue of {len(self)} tools>"

    def changes_in(self, current: "Catalogue") -> Changes:
        shared = [tool for tool in current if tool.name in self.index]
        return Changes(
            [name for name in current.names if name not in self.index],
            [
                tool.name
                for tool in shared
                if self.tools[self.index[tool.name]].is_reworded_as(tool)
            ],
            [name for name in self.names if name not in current.index],
        )
