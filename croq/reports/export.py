"""Write results as JSON, or as the user's own table with columns added."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeAlias

from croq.errors import CroqError
from croq.presentation import well_formed
from croq.questions import Question, Request
from croq.readers.table import Table, Written, cell_text
from croq.storage import atomic_write, check_destination

if TYPE_CHECKING:
    from croq.decide import Decision
    from croq.shortlists import Shortlist

Result: TypeAlias = "Shortlist | Decision"
Rows: TypeAlias = list[dict[str, Any]]

# A spreadsheet runs a CSV cell that starts like this, unless it is a plain number.
_FORMULA = re.compile(r"\s*(?:[=@]|[+-](?![\d.,]*(?:[eE][+-]?\d+)?%?$))")
_EXCEL_CELL_LENGTH = 32767


def parts(result: Any) -> "tuple[Shortlist, Decision | None]":
    return (result.shortlist, result) if hasattr(result, "shortlist") else (result, None)


def as_record(question: Question | Request, result: Result) -> dict[str, Any]:
    record = asdict(result)
    shortlist = record.get("shortlist", record)
    # JSON has no infinity.
    shortlist["scores"] = [own if math.isfinite(own) else None for own in shortlist["scores"]]
    return ({"id": question.id} if question.id else {}) | {"question": question.question} | record


def check_table_path(path: Path, *inputs: Path | None) -> None:
    check_destination(path, *inputs)
    if path.suffix.lower() not in _WRITERS:
        raise CroqError(f"Cannot tell a format from {path}. End it in {', '.join(_WRITERS)}.")


def write_table(path: Path, table: Table, results: Sequence[Result]) -> None:
    """Write the table's rows, in order and whole, each with its result."""
    names = dict.fromkeys(name for row in table.rows for name in row)
    prefix = "croq_"
    while any(name.startswith(prefix) for name in names):
        prefix = f"new_{prefix}"
    rows = []
    for row, result in zip(table.rows, results, strict=True):
        shortlist, decision = parts(result)
        added = {
            "size": len(shortlist),
            "kept": shortlist.options,
            "kept_indices": shortlist.indices,
        }
        if not table.schema.has_options:
            added["none"] = shortlist.none
        if decision:
            added |= {
                "answer": decision.option,
                "answer_index": decision.index,
                "rule": decision.rule,
            }
        rows.append(row | {prefix + name: value for name, value in added.items()})
        names |= dict.fromkeys(rows[-1])
    with atomic_write(path) as file:
        _WRITERS[path.suffix.lower()](file, list(names), rows)


def write_files(folder: Path, files: Mapping[str, Rows]) -> Iterator[Path]:
    for name in files:
        if (folder / name).exists():
            raise CroqError(f"{folder / name} exists, and would be lost. Choose another folder.")
    for name, rows in files.items():
        write_rows(folder / name, rows)
        yield folder / name


def write_rows(path: Path, rows: Rows) -> None:
    with atomic_write(path) as file:
        if path.suffix == ".txt":
            file.writelines(f"{row['text']}\n".encode() for row in rows)
        else:
            names = dict.fromkeys(name for row in rows for name in row)
            _WRITERS[path.suffix](file, list(names), rows)


def _json(value: Any) -> str:
    """Like json.dumps, but a number that was written 1.50 stays so."""
    match value:
        case dict():
            return "{" + ", ".join(f"{_json(str(k))}: {_json(v)}" for k, v in value.items()) + "}"
        case list() | tuple():
            return "[" + ", ".join(map(_json, value)) + "]"
        case Written() if value.number_format == "General":
            return value.text
        case Written():
            value = value.text
    return well_formed(json.dumps(value, ensure_ascii=False, default=cell_text))


def _text(value: Any) -> str:
    if isinstance(value, list | tuple | dict):
        return _json(value)
    return well_formed(value) if isinstance(value, str) else cell_text(value)


def _write_lines(file: IO[bytes], _names: list[str], rows: Rows) -> None:
    file.writelines(f"{_json(row)}\n".encode() for row in rows)


def _write_json(file: IO[bytes], _names: list[str], rows: Rows) -> None:
    file.write(b"[\n%s\n]\n" % ",\n".join(map(_json, rows)).encode())


def _delimited(separator: str) -> Callable[[IO[bytes], list[str], Rows], None]:
    def write(file: IO[bytes], names: list[str], rows: Rows) -> None:
        text = io.StringIO()
        lines = [names, *([_text(row.get(name)) for name in names] for row in rows)]
        csv.writer(text, delimiter=separator).writerows(
            ["'" * bool(_FORMULA.match(cell)) + cell for cell in line] for line in lines
        )
        # Without the byte-order mark, Excel garbles anything but ASCII.
        file.write(text.getvalue().encode("utf-8" if text.getvalue().isascii() else "utf-8-sig"))

    return write


def _write_parquet(file: IO[bytes], names: list[str], rows: Rows) -> None:
    import pyarrow.parquet

    def column(values: list[Any]) -> Any:
        try:
            return pyarrow.array(values)
        except (pyarrow.ArrowException, OverflowError):
            return pyarrow.array([None if value is None else _text(value) for value in values])

    columns = {name: column([row.get(name) for row in rows]) for name in names}
    pyarrow.parquet.write_table(pyarrow.table(columns), file)


def _write_workbook(file: IO[bytes], names: list[str], rows: Rows) -> None:
    import openpyxl
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    workbook = openpyxl.Workbook()
    lines: list[list[Any]] = [names, *([row.get(name) for name in names] for row in rows)]
    for number, values in enumerate(lines, 1):
        for column, value in enumerate(values, 1):
            is_plain = not isinstance(value, str | list | tuple | dict | bytes)
            if is_plain and not getattr(value, "tzinfo", None):
                cell = workbook.active.cell(number, column, value)
                cell.number_format = getattr(value, "number_format", cell.number_format)
                continue
            text = _text(value)
            if len(text) > _EXCEL_CELL_LENGTH or ILLEGAL_CHARACTERS_RE.search(text):
                raise CroqError(
                    f"Row {number} has text in {names[column - 1]!r} that a workbook cannot hold "
                    "(too long, or with control characters). Write .csv or .jsonl instead."
                )
            # Marked as a string, or one that starts with "=" would be a formula.
            workbook.active.cell(number, column, text).data_type = "s"
    workbook.save(file)


_WRITERS = {
    ".csv": _delimited(","),
    ".tsv": _delimited("\t"),
    ".xlsx": _write_workbook,
    ".jsonl": _write_lines,
    ".json": _write_json,
    ".parquet": _write_parquet,
}
