"""Sources whose rows name their own fields: JSON, JSON Lines, Parquet and Python objects."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from croq.errors import CroqError, excerpt, first_line
from croq.limits import check_limit
from croq.readers.columns import REQUESTS, Schema, find_layout
from croq.readers.table import Table, Written


def read_json(text: str, name: str, schema: Schema) -> Table:
    """Read a list of rows, an object that holds one, or one row after another."""
    values, places = json_values(text, name)
    if len(values) == 1 and (rows := _inner_rows(values[0], name, schema)) is not None:
        return records_table(rows, name, schema)
    return _table(values, name, places, schema)


def json_values(text: str, name: str, **hooks: Any) -> tuple[list[Any], list[str]]:
    """Return the values that follow one another in the text, and their places."""
    decoder = json.JSONDecoder(parse_float=Written, **hooks)
    values, lines, position, line = [], [], 0, 1
    while True:
        start = json.decoder.WHITESPACE.match(text, position).end()  # type: ignore[attr-defined]
        if start == len(text):
            break
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}" + f", in the row from line {line}" * (
                error.lineno > line
            )
            found = excerpt(text[error.pos : error.pos + 30].partition("\n")[0])
            raise CroqError(
                f"{name}, {where}: not valid JSON at {found} ({error.msg}). Fix it: JSON takes "
                "double quotes, and no comments or trailing commas."
            ) from error
        except RecursionError as error:
            raise CroqError(f"{name}, line {line}: nested too deeply. Flatten it.") from error
        values.append(value)
        lines.append(line)
        line += text.count("\n", start, position)
    return values, [f"{name}, line {number}" for number in lines]


def _inner_rows(value: Any, name: str, schema: Schema) -> list[Any] | None:
    if isinstance(value, list):
        return value
    if not isinstance(value, dict) or not find_layout(value, schema, name).missing:
        return None
    lists = {k: v for k, v in value.items() if isinstance(v, list) and v and isinstance(v[0], dict)}
    if len(lists) > 1:
        raise CroqError(f"{name} holds several lists, {list(lists)}. Save the one to use alone.")
    return next(iter(lists.values()), None)


def read_parquet(path: Path, schema: Schema) -> Table:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_limit("rows", file.metadata.num_rows, path)
        check_limit("file", sum(group.total_byte_size for group in groups), path)
        rows = file.read().to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise CroqError(
            f"{path} is not a readable Parquet file ({first_line(error)}). Export it again."
        ) from error
    return records_table(rows, str(path), schema)


def records_table(rows: Iterable[Any], name: str, schema: Schema) -> Table:
    listed = list(rows)
    places = [f"{name}, row {number}" for number in range(1, len(listed) + 1)]
    return _table(listed, name, places, schema)


def _table(rows: list[Any], name: str, places: list[str], schema: Schema) -> Table:
    table = Table(name, [], [], schema)
    for row, place in zip(rows, places, strict=True):
        if schema.noun == REQUESTS.noun and isinstance(row, str):
            row = {"question": row}
        elif schema.noun == REQUESTS.noun and isinstance(row, list | tuple) and len(row) == 2:
            row = {"question": row[0], "answer": row[1]}
        if not isinstance(row, Mapping):
            raise CroqError(
                f"{place}: {excerpt(row)} is not a row. Use an object with 'question'"
                + ", 'options'" * schema.has_options
                + " and 'answer'."
            )
        # Arrays and scalars of NumPy become lists and plain numbers.
        plain = {str(k): v.tolist() if hasattr(v, "tolist") else v for k, v in row.items()}
        # A lone text is kept even if blank, so that results line up with the caller's list.
        is_text = schema.noun == REQUESTS.noun and len(plain) == 1
        if is_text or any(value not in (None, "") for value in plain.values()):
            table.rows.append(plain)
            table.places.append(place)
    return table
