"""Printing to the terminal, with users' text kept as text."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class Section:
    """A titled table of text, for the terminal and the page alike."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""


def plain(text: str, style: str = "") -> Text:
    """Wrap text so that neither markup nor terminal escapes in it take effect."""
    return Text(_CONTROLS.sub("\N{REPLACEMENT CHARACTER}", text), style=style)


def show(*parts: RenderableType) -> None:
    console = Console(highlight=False)
    for part in parts:
        console.print(plain(part) if isinstance(part, str) else part)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, numbers: bool = True) -> Table:
    drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, show_header=any(header), pad_edge=False)
    for index, name in enumerate(header):
        drawn.add_column(name, justify="right" if index and numbers else "left", overflow="fold")
    for row in rows:
        drawn.add_row(*map(plain, row))
    return drawn


def show_section(section: Section) -> None:
    show("", plain(section.title, "bold"), table(section.header, section.rows))
    if section.caption:
        show(plain(section.caption, "dim"))
