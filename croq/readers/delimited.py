"""CSV and TSV, with whichever separator makes sense of the header."""

import csv
import io
import re
from itertools import islice
from typing import Any

from croq.errors import CroqError
from croq.readers.columns import Schema
from croq.readers.grid import (
    HEADER_SEARCH_ROWS,
    Grid,
    filled,
    find_header,
    grid_table,
    is_headerless,
)
from croq.readers.table import Table

_SEPARATORS = ",\t;|"
_GUARD = re.compile(r"^'(?=\s*[=@+-])")


def read_delimited(text: str, name: str, schema: Schema) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    heads = {separator: _head(text, separator) for separator in _SEPARATORS}
    separator = max(
        heads,
        key=lambda own: (
            _header_width(heads[own], name, schema),
            schema.has_options and is_headerless(heads[own]),
            max((len(cells) for _, cells in heads[own][:1]), default=0),
        ),
    )
    if _header_width(heads[separator], name, schema) == 1:
        # With one column, a comma is part of the text.
        separator = "\t"
    try:
        grid = _cells(text, name, separator, csv.QUOTE_MINIMAL)
    except CroqError:
        if separator != "\t":
            raise
        # Plain TSV has no quoting: a cell may simply begin with a quotation mark.
        grid = _cells(text, name, separator, csv.QUOTE_NONE)
    if grid and any(cell.endswith("croq_size") for cell in grid[0][1]):
        # Our own output, in which an apostrophe keeps a cell from being run as a formula.
        grid = [(row, [_GUARD.sub("", cell) for cell in cells]) for row, cells in grid]
    return grid_table(filled(grid), name, schema)


def _header_width(grid: Grid, name: str, schema: Schema) -> int:
    header = find_header(grid, name, schema)
    return 0 if header is None else len(grid[header][1])


def _cells(text: str, name: str, separator: str, quoting: Any) -> Grid:
    # Strict, or a quote that is never closed would swallow the rows after it.
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True
    )
    grid: list[tuple[int, list[str]]] = []
    try:
        for cells in reader:
            grid.append((len(grid) + 1, cells))
    except csv.Error as error:
        raise CroqError(
            f"{name}, row {len(grid) + 1}: a quotation mark is out of place ({error}). Put the "
            'whole cell in quotes, and double each " inside it.'
        ) from error
    return grid


def _head(text: str, separator: str) -> Grid:
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    return filled(list(islice(enumerate(rows, 1), 2 * HEADER_SEARCH_ROWS)))
