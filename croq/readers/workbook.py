"""Excel workbooks, read as the sheet shows them."""

import zipfile
from collections import defaultdict
from datetime import datetime
from pathlib import Path
from typing import Any

import openpyxl

from croq.errors import CroqError, first_line
from croq.limits import check_limit
from croq.readers.columns import TOOLS, Schema
from croq.readers.grid import Grid, filled, find_header, grid_table, is_headerless
from croq.readers.number_formats import format_number, is_partial_date
from croq.readers.table import PartialDate, Table, Written


def read_workbook(path: Path, schema: Schema, sheet: str | None) -> Table:
    book = _open(path, data_only=True)
    grids = {page.title: _grid(page, path) for page in book.worksheets}
    if sheet is None:
        usable = [
            title
            for title, grid in grids.items()
            if find_header(grid, str(path), schema) is not None
            or (schema.has_options and is_headerless(grid))
        ]
        if len(usable) > 1:
            remedy = "Save one alone." if schema is TOOLS else "Choose with --sheet."
            raise CroqError(f"{path} has {schema.noun} on the sheets {usable}. {remedy}")
        sheet = usable[0] if usable else max(grids, key=lambda title: len(grids[title]))
    if sheet not in grids:
        raise CroqError(f"{path} has no sheet {sheet!r}. Choose from {list(grids)}.")
    _refuse_uncomputed(path, book[sheet])
    return grid_table(grids[sheet], str(path), schema)


def _open(path: Path, *, data_only: bool) -> Any:
    try:
        with path.open("rb") as file:
            unpacked = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
            check_limit("workbook", unpacked, path)
            return openpyxl.load_workbook(file, data_only=data_only)
    except CroqError:
        raise
    except (zipfile.BadZipFile, KeyError, SyntaxError, ValueError) as error:
        raise CroqError(
            f"{path} is not a readable workbook ({first_line(error)}). Save it again as .xlsx."
        ) from error


def _stored_cells(page: Any) -> list[Any]:
    """Walking the rows would create every cell up to the last formatted one, however far."""
    return list(page._cells.values())


def _grid(page: Any, path: Path) -> Grid:
    cells = [cell for cell in _stored_cells(page) if cell.value is not None]
    height, width = (max((getattr(c, own) for c in cells), default=0) for own in ("row", "column"))
    check_limit("cells", height * width, f"{path}, sheet {page.title!r},")
    rows: dict[int, list[Any]] = defaultdict(lambda: [None] * width)
    for cell in cells:
        rows[cell.row][cell.column - 1] = _shown(cell)
    # A cell merged downwards, such as a group's name, belongs to each of its rows.
    for merged in page.merged_cells.ranges:
        if merged.min_col == merged.max_col <= width:
            for row in range(merged.min_row + 1, merged.max_row + 1):
                rows[row][merged.min_col - 1] = rows[merged.min_row][merged.min_col - 1]
    return filled(sorted(rows.items()))


def _shown(cell: Any) -> Any:
    if type(cell.value) in (int, float) and (text := format_number(cell.value, cell.number_format)):
        return Written(text, cell.value, cell.number_format)
    if isinstance(cell.value, datetime) and is_partial_date(cell.number_format):
        return PartialDate.combine(cell.value.date(), cell.value.time())
    return cell.value


def _refuse_uncomputed(path: Path, page: Any) -> None:
    """A formula that a script wrote has no stored value, and would pass for an empty cell."""
    blanks = [c for c in _stored_cells(page) if c.value is None and c.data_type == "n"]
    formulas = _open(path, data_only=False)[page.title] if blanks else {}
    for cell in blanks:
        if formulas[cell.coordinate].data_type == "f":
            raise CroqError(
                f"{path}, cell {cell.coordinate}: the formula has no stored value. Open the file "
                "in a spreadsheet program and save it, or store the cell as text."
            )
