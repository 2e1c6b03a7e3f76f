"""The most that croq reads. Past these, it refuses before the work would exhaust the machine."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from croq.errors import CroqError

# Each limit, what it counts, and the remedy.
_LIMITS = {
    "file": (2**30, "bytes", "Split the file, or use a sample of its rows."),
    "workbook": (2**28, "bytes when unpacked", "Save the one sheet as CSV, or use a sample."),
    "rows": (10**7, "rows", "Split the file, or use a sample of its rows."),
    "cells": (10**8, "cells", "Delete the stray cells beyond the table, or split the file."),
    "row": (10**7, "characters", "Shorten it, or check that the rows are separated."),
    "nesting": (64, "levels of nesting", "Flatten it."),
    "options": (10**5, "options", "Narrow them down first."),
}


def check_limit(kind: str, count: int, place: object) -> None:
    most, unit, remedy = _LIMITS[kind]
    if count > most:
        raise CroqError(f"{place} has more than {most:,} {unit}, which is the limit. {remedy}")


def _levels(value: Any, place: str) -> Iterator[list[Any]]:
    level, depth = [value], 0
    while level:
        yield level
        parts = [
            own.values() if isinstance(own, Mapping) else own
            for own in level
            if isinstance(own, dict | list | tuple)
        ]
        check_limit("nesting", depth := depth + bool(parts), place)
        level = [own for part in parts for own in part if not isinstance(own, float)]


def check_nesting(value: Any, place: str) -> None:
    deque(_levels(value, place), maxlen=0)


def check_row(row: Any, place: str) -> None:
    characters = 0
    for level in _levels(row, place):
        characters += sum(len(own) for own in level if isinstance(own, str))
        check_limit("row", characters, place)
