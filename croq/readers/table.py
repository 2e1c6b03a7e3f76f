"""Rows as a user stored them, and the text of a cell."""

import datetime
import math
import unicodedata
from dataclasses import dataclass
from typing import Any, Self

from croq.presentation import well_formed
from croq.readers.columns import QUESTIONS, Schema

SHARED_OPTIONS = " If the rows are requests for tools, give the catalogue with --tools (tools=)."


@dataclass(frozen=True)
class Table:
    """`places[i]` tells the user where `rows[i]` is."""

    name: str
    rows: list[dict[str, Any]]
    places: list[str]
    schema: Schema = QUESTIONS
    has_header: bool = True


class Written(float):
    """A number that remembers how it was written, so that an option 1.50 stays 1.50."""

    text: str
    number_format: str

    def __new__(cls, text: str, value: float | None = None, number_format: str = "General") -> Self:
        number = super().__new__(cls, text if value is None else value)
        number.text, number.number_format = text, number_format
        return number


class PartialDate(datetime.datetime):
    """Shown without its day or year, as when a spreadsheet has taken 1/2 for the 2nd of January."""


def cell_text(value: Any) -> str:
    """Return a cell as trimmed text; a missing one is empty."""
    match value:
        case str():
            text = value.replace("\r\n", "\n").replace("\r", "\n")
            return unicodedata.normalize("NFC", well_formed(text)).strip()
        case None:
            return ""
        case Written():
            return value.text
        case float() if math.isnan(value):
            return ""
        case float() if value.is_integer() and abs(value) < 1e15:
            return str(int(value))
        case datetime.datetime() if value.time() == datetime.time():
            return value.date().isoformat()
        case datetime.time(second=0, microsecond=0):
            return f"{value.hour}:{value.minute:02}"
    return str(value)
