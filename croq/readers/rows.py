"""Pull the question, the options and the unread answer out of each row."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from croq.errors import CroqError, excerpt
from croq.presentation import digest, refers_to_others
from croq.readers.columns import Layout, find_layout, letter
from croq.readers.table import SHARED_OPTIONS, PartialDate, Table, cell_text

_LEADING_LETTER = re.compile(r"\(?([A-Za-z])[.):]\s*(\S.*)", re.DOTALL)
_SEPARATORS = ("\n", "|", ";")


@dataclass
class Row:
    """`labels` are the options' own, if the row has any. `right` is set if it marks them itself."""

    place: str
    question: str
    options: list[str]
    answer: Any
    names: dict[str, str | None]
    labels: list[str] | None = None
    right: list[int] | None = None
    columns: Sequence[str] = ()
    scores: list[Any] | None = None


def fields_of(table: Table) -> list[dict[str, Any]]:
    """Return each row's cells under the names of their fields."""
    layouts: dict[tuple[str, ...], Layout] = {}
    records = []
    for record, place in zip(table.rows, table.places, strict=True):
        if (names := tuple(record)) not in layouts:
            layouts[names] = find_layout(names, table.schema, place)
        layout = layouts[names]
        fields = {field: record[column] for field, column in layout.fields.items()}
        if isinstance(nested := fields.get("question"), Mapping):
            fields["question"] = nested.get("stem")
            fields.setdefault("options", nested.get("choices"))
        elif missing := layout.missing:
            raise CroqError(
                f"{place}: found no {missing} among {excerpt(', '.join(names), 100)}. "
                f"Name its field with --column {missing}=NAME."
                + SHARED_OPTIONS
                * (missing == "options")
            )
        if layout.options:
            fields["options"] = [record[column] for column in layout.options]
            fields["columns"] = layout.options
        if layout.scores:
            fields.setdefault("scores", tuple(record[column] for column in layout.scores))
        if layout.distractors:
            fields["distractors"] = [record[column] for column in layout.distractors]
        for field in fields.keys() & {"options", "distractors", "scores"}:
            fields[field] = literal(fields[field])
        records.append(fields)
    return records


def parse_rows(table: Table) -> list[Row]:
    records = fields_of(table)
    for field in ("options", "distractors"):
        _split_cells(field, records, table.places)
    rows = [_parse(fields, place) for fields, place in zip(records, table.places, strict=True)]
    _strip_leading_letters(rows)
    _read_answer_masks(rows)
    return rows


def literal(value: Any) -> Any:
    """Return the list or mapping that a cell spells out in JSON or Python, or else the cell."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value, parse_float=str, parse_int=str)
    except (ValueError, RecursionError):
        pass
    try:
        parsed = ast.literal_eval(value.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value
    # NumPy prints ['a' 'b'], which Python would read as the one option 'ab'.
    glued = isinstance(parsed, list) and len(parsed) == 1 and re.search(r"['\"]\s+['\"]", value)
    return value if glued or not isinstance(parsed, list | dict) else parsed


def _split_cells(field: str, records: list[dict[str, Any]], places: list[str]) -> None:
    """Split cells such as "red | green | blue", with one separator for the whole file."""
    joined = [
        (fields, cell.strip(), place)
        for fields, place in zip(records, places, strict=True)
        if isinstance(cell := fields.get(field), str) and cell.strip()
    ]
    if field == "distractors" and not any(s in cell for _, cell, _ in joined for s in _SEPARATORS):
        return
    shared = [own for own in _SEPARATORS if all(own in cell for _, cell, _ in joined)]
    for fields, cell, place in joined:
        if len(shared) != 1 or re.match(r"\[['\"]", cell):
            raise CroqError(
                f"{place}: cannot tell where the {field} end in {excerpt(cell)}. Use a column "
                'for each, a list like ["x", "y"], or "x | y" throughout.'
            )
        fields[field] = cell.split(shared[0])
        if field == "distractors" and isinstance(fields.get("answer"), str):
            fields["answer"] = fields["answer"].split(shared[0])


def question_text(fields: Mapping[str, Any], place: str) -> str:
    question = _text(fields["question"], place)
    if question and (context := _text(fields.get("context"), place)):
        return f"{context}\n\n{question}"
    return question


def row_names(fields: Mapping[str, Any]) -> dict[str, str | None]:
    return {name: cell_text(fields.get(name)) or None for name in ("id", "group", "stratum")}


def _parse(fields: dict[str, Any], place: str) -> Row:
    row = Row(place, question_text(fields, place), [], fields.get("answer"), row_names(fields))
    row.columns = fields.get("columns", ())
    options = fields.get("options") if "options" in fields else _pool(fields["distractors"], row)
    row.options = [_text(option, place) for option in _unpack(options, row)]
    while row.options and not row.options[-1]:
        row.options.pop()
    if "" in row.options:
        raise CroqError(
            f"{place}: option {letter(row.options.index('')).upper()} is empty, but a later one "
            "is not. Fill it in, or move the later ones up. (pandas reads 'None' and 'NA' as "
            "empty unless given keep_default_na=False.)"
        )
    if not row.options:
        raise CroqError(f"{place}: there are no options. Add them or remove the row.")
    row.scores = _aligned_scores(fields.get("scores"), options, row)
    return row


def listed_scores(cell: Any) -> Any:
    """Return a mapping or a sequence, or None if the cell holds no scores."""
    if isinstance(cell, str) and cell.strip():
        between = "[|;]" if re.search("[|;]", cell) else r",?\s+|,"
        return re.split(between, cell.strip("[] "))
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    return cell if isinstance(cell, Mapping | list | tuple) else None


def _aligned_scores(cell: Any, options: Any, row: Row) -> list[Any] | None:
    """Put scores in the order of the options. Only the scorer that uses them checks them."""
    if (scores := listed_scores(cell)) is None:
        return None
    # A list follows the options as written. Columns come as a tuple, in the order of the letters.
    if isinstance(options, Mapping) and isinstance(scores, list) and row.labels:
        keys = list(map(cell_text, options))
        if sorted(keys) == sorted(row.labels) and len(keys) == len(scores):
            scores = dict(zip(keys, scores, strict=True))
    if isinstance(scores, Mapping):
        by_key = {cell_text(key): score for key, score in scores.items()}
        letters = [letter(index) for index in range(len(row.options))]
        namings = (row.options, row.labels or [], letters, [own.upper() for own in letters])
        keys = max(namings, key=lambda names: len(by_key.keys() & names))
        return [by_key.get(key) for key in keys]
    listed = list(scores)
    while len(listed) > len(row.options) and not cell_text(listed[-1]):
        listed.pop()
    return listed


def _pool(distractors: Any, row: Row) -> list[str]:
    """Put the right and the wrong options together."""
    right, wrong = (
        [
            text
            for cell in (own if isinstance(own, list) else [own])
            if (text := _text(cell, row.place))
        ]
        for own in (row.answer, distractors)
    )
    if not right:
        raise CroqError(f"{row.place}: there are distractors, but no answer. Fill it in.")
    options = right + wrong
    if any(map(refers_to_others, options)):
        # This order will be shown as it is, so it must not give the answer away.
        options.sort(key=lambda option: (refers_to_others(option), digest(row.question, option)))
    row.right = [options.index(option) for option in right]
    return options


def _marked(marks: Any) -> list[int] | None:
    """Return the places that a list of 0 and 1 marks, or None if it is anything else."""
    texts = [cell_text(mark).lower() for mark in marks] if isinstance(marks, list) else []
    if not texts or not set(texts) <= {"0", "1", "false", "true"}:
        return None
    return [index for index, text in enumerate(texts) if text in ("1", "true")]


def _read_answer_masks(rows: list[Row]) -> None:
    """Read answers such as [0, 0, 1, 0], if every row has a mark for each of its options."""
    cells = [(row, literal(row.answer)) for row in rows if cell_text(row.answer)]
    if all(_marked(cell) and len(cell) == len(row.options) > 1 for row, cell in cells):
        for row, cell in cells:
            row.right = _marked(cell)


def _unpack(options: Any, row: Row) -> list[Any]:
    """Return the options' texts, and note on the row any labels or marks that came with them."""
    match options:
        case {"text": [*texts], "label": labels} | {"choices": [*texts], "labels": labels}:
            if "choices" in options and (right := _marked(labels)) is not None:
                row.right = right
            elif isinstance(labels, list):
                row.labels = [cell_text(label) for label in labels]
            return texts
        case [{"text": _}, *_] if all(isinstance(option, Mapping) for option in options):
            if "label" in options[0]:
                row.labels = [cell_text(option.get("label")) for option in options]
            return [option.get("text") for option in options]
        case Mapping():
            return _unpack_mapping(options, row)
        case [*listed]:
            return listed
    return []


def _unpack_mapping(options: Mapping[Any, Any], row: Row) -> list[Any]:
    keys, values = [cell_text(key) for key in options], list(options.values())
    is_lettered = sorted(map(str.lower, keys)) == sorted(map(letter, range(len(keys))))
    if row.answer is None and not is_lettered and (right := _marked(values)):
        row.right = right
        return keys
    row.labels = keys
    if all(re.fullmatch(r"\(?(?:[A-Za-z]|[A-Z]{2}|\d+)[.)]?", key) for key in keys):
        # "Both A and B" needs the options in the order of their letters.
        row.labels = sorted(keys, key=lambda key: (len(key), key.lower()))
        return [values[keys.index(label)] for label in row.labels]
    return [f"{key}: {_text(value, row.place)}" for key, value in zip(keys, values, strict=True)]


def _text(value: Any, place: str) -> str:
    if isinstance(value, Mapping | list | tuple):
        raise CroqError(f"{place}: expected text, but found {excerpt(value)}. Flatten it.")
    if isinstance(value, PartialDate):
        raise CroqError(
            f"{place}: a cell holds the date {cell_text(value)}, but shows only a part of it. A "
            "spreadsheet makes such dates of 1/2 or May 1945. Format the cell as Text, and type "
            "it again."
        )
    return cell_text(value)


def _strip_leading_letters(rows: list[Row]) -> None:
    """Drop the "A) ", "B) " that every option starts with, since we letter them ourselves."""
    bare = []
    for row in rows:
        matches = [match for option in row.options if (match := _LEADING_LETTER.fullmatch(option))]
        letters = [match[1].lower() for match in matches]
        if letters != [letter(index) for index in range(max(len(row.options), 2))]:
            return
        bare.append([match[2] for match in matches])
    for row, options in zip(rows, bare, strict=True):
        row.options = options
