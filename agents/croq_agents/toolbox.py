"""The tools that may be pruned, and how many of them fit in one request."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from croq.catalogue import Catalogue, Tool
from croq.presentation import digest
from croq.readers.tools import langchain_definition, read_catalogue

CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class Entry:
    """One of the user's tools as croq reads it, and about how many prompt tokens it takes."""

    tool: Tool
    tokens: int


class Toolbox:
    def __init__(self, entries: Sequence[Entry]) -> None:
        self.catalogue = Catalogue(entry.tool for entry in entries)
        self.tokens = {entry.tool.name: entry.tokens for entry in entries}

    @cached_property
    def key(self) -> str:
        return catalogue_key(self.catalogue)

    def __len__(self) -> int:
        return len(self.catalogue)

    def __contains__(self, name: object) -> bool:
        return name in self.catalogue.index

    def holding(self, names: Iterable[str]) -> list[str]:
        """Return the names that are in this box, once each and in their order."""
        return [name for name in dict.fromkeys(names) if name in self.tokens]


def is_function(tool: Any) -> bool:
    """Tell a tool that the user defines from one that the provider runs, such as web search."""
    if not isinstance(tool, Mapping) or "input_schema" in tool:
        return True
    is_named = not tool.keys().isdisjoint({"function", "name", "title"})
    return is_named and tool.get("type", "function") in ("function", "object")


def tool_key(tool: Tool) -> str:
    return digest(tool.name, tool.description, tool.parameters).hex()


def catalogue_key(catalogue: Catalogue) -> str:
    return digest(*map(tool_key, catalogue)).hex()


@dataclass(frozen=True)
class _Handed:
    """Stands for tools in a cache. It holds them, so that no others can take their addresses."""

    marks: tuple[object, ...]
    tools: Sequence[Any] = field(compare=False)

    @classmethod
    def of(cls, tools: Sequence[Any]) -> "_Handed":
        wordings = (getattr(tool, part, "") for part in ("name", "description") for tool in tools)
        return cls((*map(id, tools), *wordings), tools)


class Describer:
    """Reads each tool once: an agent hands over the same ones at every step."""

    def __init__(self) -> None:
        self._entry = lru_cache(maxsize=2**14)(lambda handed: _read(*handed.tools))
        self._box = lru_cache(maxsize=64)(lambda handed: Toolbox([*map(self.entry, handed.tools)]))

    def entry(self, tool: Any) -> Entry:
        return self._entry(_Handed.of([tool]))

    def toolbox(self, tools: Iterable[Any]) -> Toolbox:
        return self._box(_Handed.of(list(tools)))


def _read(tool: Any) -> Entry:
    definition = langchain_definition(tool)
    size = len(json.dumps(definition, default=str, ensure_ascii=False))
    return Entry(read_catalogue([definition]).tools[0], size // CHARACTERS_PER_TOKEN)


@dataclass(frozen=True)
class Offer:
    """One step's toolbox, and the `places` that the provider's limit leaves for it.

    `kept` must be shown, and `earlier` were called in earlier turns, the latest first. With
    `can_ask`, the tool that asks for more takes a place whenever something is hidden.
    """

    toolbox: Toolbox
    places: int
    can_ask: bool
    kept: Sequence[str] = ()
    earlier: Sequence[str] = ()

    @property
    def is_crowded(self) -> bool:
        return len(self.toolbox) > self.places

    def fill(self, wanted: Iterable[str]) -> list[str]:
        """Return the tools to show, given those that are wanted, the best first."""
        earlier = self.toolbox.holding(self.earlier)
        names = self.toolbox.holding([*self.kept, *earlier[: self.places // 2], *wanted, *earlier])
        return names[: self.places - self.can_ask] if self.is_crowded else names

    def has_room_for(self, names: Sequence[str]) -> bool:
        return set(self.toolbox.holding(names)) <= set(self.fill(names))
