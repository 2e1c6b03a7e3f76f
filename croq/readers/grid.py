"""Turn a grid of cells, from a text file or a worksheet, into a table."""

import re
from collections.abc import Sequence
from typing import Any, TypeAlias

from croq.errors import CroqError, excerpt
from croq.readers.columns import TOOLS, Schema, find_layout, letter, names_lead
from croq.readers.table import SHARED_OPTIONS, Table, cell_text

# Each row's number in the file, and its cells.
Grid: TypeAlias = Sequence[tuple[int, Sequence[Any]]]

HEADER_SEARCH_ROWS = 50


def filled(grid: Grid) -> Grid:
    return [(number, cells) for number, cells in grid if any(map(cell_text, cells))]


def find_header(grid: Grid, name: str, schema: Schema) -> int | None:
    """Return the index of the first row that names the columns that the rows need."""
    # In a headerless file, a later row whose options look like column names is still a question.
    first_row = _first_headerless_row(grid) if schema.has_options else None
    candidates = grid[: HEADER_SEARCH_ROWS if first_row is None else first_row + 1]
    lone = None
    for index, (number, cells) in enumerate(candidates):
        names = _trimmed(cells)
        if not names_lead(names, schema):
            continue
        if not find_layout(names, schema, f"{name}, row {number}").missing:
            if len(names) > 1:
                return index
            # One cell, such as "Requests", may be a title above the header.
            lone = index if lone is None else lone
    return lone


def is_headerless(grid: Grid) -> bool:
    """Whether rows are a question, options and the answer's letter, as in MMLU's files."""
    return _first_headerless_row(grid) is not None


def _first_headerless_row(grid: Grid) -> int | None:
    rows = [_trimmed(cells) for _, cells in grid[:HEADER_SEARCH_ROWS]]
    # A title fills one cell. Anything wider is a row, and must not be dropped.
    start = next((index for index, row in enumerate(rows) if len(row) > 1), len(rows))
    if not (rows := rows[start:]):
        return None
    fits = [len(row) >= 4 and bool(re.fullmatch(r"\(?[A-Za-z][.)]?", row[-1])) for row in rows]
    # An id or a subject in the first column would shift every answer by one.
    questions = {row[0] for row in rows if re.search(r"[\s?]|[^\x00-\x7f]", row[0])}
    is_header = [cell.lower() for cell in rows[0][1:]] == list(map(letter, range(len(rows[0]) - 1)))
    is_usual = min(sum(fits), len(questions)) > len(rows) / 2
    return start if fits[0] and is_usual and not is_header else None


def _trimmed(cells: Sequence[Any]) -> list[str]:
    texts = [cell_text(cell) for cell in cells]
    while texts and not texts[-1]:
        texts.pop()
    return texts


def grid_table(grid: Grid, name: str, schema: Schema) -> Table:
    """Read a grid that has no empty rows."""
    if not grid:
        return Table(name, [], [], schema)
    if (start := find_header(grid, name, schema)) is not None:
        return _with_header(grid[start][1], grid[start + 1 :], name, schema)
    if (
        schema.has_options
        and not schema.chosen
        and (start := _first_headerless_row(grid)) is not None
    ):
        return _without_header(grid[start:], name)
    number, widest = max(grid[:5], key=lambda row: len(_trimmed(row[1])))
    missing = find_layout(_trimmed(widest), schema, name).missing
    raise CroqError(
        f"{name}: found no column for the {missing}; row {number} has "
        f"{excerpt(', '.join(_trimmed(widest)), 100)}. Use a header such as {schema.header!r}"
        + f", or name the column with --column {missing}=NAME" * (schema is not TOOLS)
        + f".{SHARED_OPTIONS * (missing == 'options')}"
    )


def _with_header(header: Sequence[Any], body: Grid, name: str, schema: Schema) -> Table:
    names: list[str] = []
    for index, cell in enumerate(header):
        own = cell_text(cell)
        names.append(own if own and own not in names else f"{own} (column {index + 1})".strip())
    titles = _trimmed(header)
    answer = find_layout(names, schema, name).fields.get("answer")
    table = Table(name, [], [], schema)
    for number, cells in body:
        texts = _trimmed(cells)
        if texts == titles:
            continue
        # A row that stops short of the answer's column has its answer among the options.
        is_short = schema.has_options and answer and 1 < len(cells) <= names.index(answer)
        if len(texts) > len(names) or is_short:
            raise CroqError(
                f"{name}, row {number}: there are {len(texts)} cells, but the header has "
                f"{len(titles)}. Keep a cell for each column, even an empty one, and put quotes "
                "around text that holds the separator."
            )
        table.rows.append(dict(zip(names, [*cells, *[None] * len(names)], strict=False)))
        table.places.append(f"{name}, row {number}")
    return table


def _without_header(body: Grid, name: str) -> Table:
    width = len(_trimmed(body[0][1]))
    names = ["question", *(letter(index).upper() for index in range(width - 2)), "answer"]
    table = Table(name, [], [], has_header=False)
    for number, cells in body:
        if len(texts := _trimmed(cells)) != width:
            raise CroqError(
                f"{name}, row {number}: the file has no header, so every row must end in its "
                f"answer in column {width}, as the first does. Fix the row, or add a header."
            )
        table.rows.append(dict(zip(names, texts, strict=True)))
        table.places.append(f"{name}, row {number}")
    return table
