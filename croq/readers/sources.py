"""Pick the reader for a source."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from croq.errors import CroqError
from croq.limits import check_limit, check_row
from croq.readers.columns import QUESTIONS, Schema, plain_name
from croq.readers.delimited import read_delimited
from croq.readers.records import read_json, read_parquet, records_table
from croq.readers.table import Table

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# A file as it is pasted from a chat.
_FENCED = re.compile(r"```\w*\n(.*)```", re.DOTALL)
_FORMATS = ".jsonl, .json, .csv, .tsv, .parquet or .xlsx"


def load_table(
    source: Any,
    schema: Schema = QUESTIONS,
    *,
    columns: Mapping[str, str] | None = None,
    sheet: str | None = None,
) -> Table:
    chosen = dict(columns or {})
    if unknown := chosen.keys() - schema.names:
        known = ", ".join(schema.names)
        raise CroqError(f"There is no field {min(unknown)!r}. Choose from {known}.")
    table = _load(source, replace(schema, chosen=chosen) if chosen else schema, sheet)
    for row, place in zip(table.rows, table.places, strict=True):
        check_row(row, place)
    for field, name in chosen.items():
        if not any(plain_name(name) in map(plain_name, row) for row in table.rows):
            raise CroqError(f"{table.name} has no column {name!r} for the {field}. Check its name.")
    return table


def _load(source: Any, schema: Schema, sheet: str | None) -> Table:
    if sheet is not None and not str(source).lower().endswith((".xlsx", ".xlsm")):
        raise CroqError(f"The sheet {sheet!r} is named, but the data is no workbook. Leave it out.")
    if isinstance(source, str | os.PathLike):
        return _load_file(Path(source), schema, sheet)
    if hasattr(source, "notna") and hasattr(source, "columns"):
        rows = source.astype(object).where(source.notna(), None).to_dict("records")
        return records_table(rows, "The data frame", schema)
    if isinstance(source, Iterable) and not isinstance(source, Mapping):
        return records_table(source, "The data", schema)
    raise CroqError(
        f"Cannot read {schema.noun} from a {type(source).__name__}. Pass a path, a list of rows, a "
        "DataFrame or one split of a data set."
    )


def _load_file(path: Path, schema: Schema, sheet: str | None) -> Table:
    # Unlike Path's own test, this one takes text that is too long to be a name.
    if not os.path.exists(path):  # noqa: PTH110
        hint = "Check the path." + " In Python, ask with Question(text, options)." * (
            " " in path.name
        )
        raise CroqError(f"There is no file {str(path)[:200]}. {hint}")
    if path.is_dir():
        raise CroqError(f"{path} is a folder. Give a {_FORMATS} file.")
    match path.suffix.lower():
        case suffix if suffix in JSON_SUFFIXES:
            return read_json(file_text(path), str(path), schema)
        case ".csv" | ".tsv" | ".txt":
            return read_delimited(file_text(path), str(path), schema)
        case ".parquet":
            return read_parquet(path, schema)
        case ".xlsx" | ".xlsm":
            from croq.readers.workbook import read_workbook

            return read_workbook(path, schema, sheet)
    raise CroqError(f"{path} is not in a format that croq reads. Save it as {_FORMATS}.")


def file_text(path: Path) -> str:
    check_limit("file", path.stat().st_size, path)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise CroqError(
            f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel, 'CSV UTF-8') or as .xlsx."
        ) from error
    return f"\n{fenced[1]}" if (fenced := _FENCED.fullmatch(text.strip())) else text
