"""Read the answers as text, letters or numbers: one way for the whole file."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, Literal, TypeAlias, get_args

from croq.errors import CroqError, excerpt
from croq.readers.columns import letter
from croq.readers.rows import Row, literal
from croq.readers.table import cell_text

AnswerFormat: TypeAlias = Literal["auto", "text", "letter", "index0", "index1", "ignore"]
# Returns the options that one answer names, or nothing if it cannot be read this way.
Reading: TypeAlias = Callable[[str, Row], list[int]]

MEANINGS = {
    "letter": "letters",
    "text": "the options' text",
    "index0": "numbers from 0",
    "index1": "numbers from 1",
}
_LABEL = re.compile(r"(?:(?:option|choice|answer)[\s_:]*)?[(\[]?(\w+)[)\].:]*", re.IGNORECASE)
_LABEL_AND_TEXT = re.compile(r"\(?(\w+)\s*[.):-]\s*(.+)", re.DOTALL)
_BETWEEN_ANSWERS = (r"\n", r"\|", r";", r",", r"(?:[,/&+\s]|\band\b)+")


def read_answers(
    rows: Sequence[Row], answer_format: AnswerFormat, name: str
) -> tuple[list[list[int]], str | None]:
    """Return each row's right options, and the name of the reading that gave them."""
    if answer_format not in get_args(AnswerFormat):
        choices = ", ".join(get_args(AnswerFormat))
        raise CroqError(f"answer_format={answer_format!r} is unknown. Choose from {choices}.")
    if answer_format == "ignore":
        return [[] for _ in rows], None
    answers = [row.right or [] for row in rows]
    unread = {i: row for i, row in enumerate(rows) if row.right is None and _parts(row.answer)}
    if not unread:
        return answers, None
    ways = list(_READINGS) if answer_format == "auto" else [answer_format]

    def read_each(way: str) -> Iterator[tuple[int, list[int]]]:
        return ((index, _read(row, _READINGS[way])) for index, row in unread.items())

    # A reading is given up at the first row that it fails on, which is usually the first.
    readings = {way: dict(takewhile(lambda pair: pair[1], read_each(way))) for way in ways}
    fitting = [way for way in ways if len(readings[way]) == len(unread)]
    if not fitting:
        raise _unreadable({way: dict(read_each(way)) for way in ways}, rows)
    chosen, *rivals = fitting
    if chosen == "letter" and all(row.labels for row in unread.values()):
        rivals = []
    for index, row in unread.items():
        answers[index] = readings[chosen][index]
        named = {row.options[option] for option in answers[index]}
        for rival in rivals:
            if named != {row.options[option] for option in readings[rival][index]}:
                raise CroqError(
                    f"{row.place}: the answer {excerpt(cell_text(row.answer))} is ambiguous. "
                    f"Every answer in {name} can be read as {MEANINGS[chosen]} or as "
                    f"{MEANINGS[rival]}, and here they differ. Choose with --answer-format "
                    f"{' or '.join(fitting)} (in Python, answer_format=)."
                )
    return answers, chosen


def _unreadable(readings: dict[str, dict[int, list[int]]], rows: Sequence[Row]) -> CroqError:
    likeliest = max(readings, key=lambda way: sum(map(bool, readings[way].values())))
    failed = [index for index, read in readings[likeliest].items() if not read]
    row = rows[failed[0]]
    hint = "Give an option's text, letter or number, the same way in every row."
    if len(failed) < len(readings[likeliest]) or len(readings) == 1:
        hint = f"Answers here are read as {MEANINGS[likeliest]}; write this one the same way."
    return CroqError(
        f"{row.place}: the answer {excerpt(cell_text(row.answer))} is not among the "
        f"{len(row.options)} options ({excerpt(' | '.join(row.options), 100)}). {hint}"
        + f" {len(failed) - 1} more rows are like it."
        * (len(failed) > 1)
    )


def _parts(answer: Any) -> list[str]:
    listed = answer if isinstance(answer, list | tuple) else [answer]
    return [text for part in listed if (text := cell_text(part))]


def _read(row: Row, reading: Reading) -> list[int]:
    """Read the cell whole if it can be, and otherwise as several answers."""

    def every(parts: list[str]) -> list[int]:
        found = [reading(part, row) for part in parts]
        return sorted({index for own in found for index in own}) if all(found) else []

    if (whole := every(_parts(row.answer))) or not isinstance(row.answer, str):
        return whole
    if isinstance(listed := literal(row.answer), list):
        return every(_parts(listed))
    splits = (every(_parts(re.split(between, row.answer))) for between in _BETWEEN_ANSWERS)
    return next(filter(None, splits), [])


def _loose(text: str) -> str:
    return " ".join(text.casefold().split())


def _by_text(answer: str, row: Row) -> list[int]:
    if answer in row.options:
        return [index for index, option in enumerate(row.options) if option == answer]
    alike = [index for index, option in enumerate(row.options) if _loose(option) == _loose(answer)]
    # Options that differ only in case, like the genotypes Aa and AA, must be matched exactly.
    return alike if len({row.options[index] for index in alike}) == 1 else []


def _bare(label: str) -> str:
    return _loose(match[1] if (match := _LABEL.fullmatch(label)) else label)


def _by_column(answer: str, row: Row) -> list[int]:
    """Match an answer like "Option 2" to its column. A bare "2" might count from 0."""
    names = [] if answer.isdigit() else row.columns[: len(row.options)]
    return [index for index, name in enumerate(names) if _loose(name) == _loose(answer)]


def _by_label(answer: str, row: Row) -> list[int]:
    count = len(row.options)
    if named := _by_column(answer, row):
        return named
    labels = list(map(_bare, row.labels[:count]) if row.labels else map(letter, range(count)))
    if _bare(answer) in labels:
        return [labels.index(_bare(answer))]
    if (match := _LABEL_AND_TEXT.fullmatch(answer)) and _loose(match[1]) in labels:
        index = labels.index(_loose(match[1]))
        return [index] if index in _by_text(match[2], row) else []
    run = list(answer.lower())
    if answer.isupper() and run == sorted(set(run)) and set(run) <= set(labels):
        return [labels.index(label) for label in run]
    return []


def _by_number(first: int, answer: str, row: Row) -> list[int]:
    if _by_column(answer, row):
        return []
    match = re.fullmatch(r"(\d{1,9})(?:\.0+)?", _bare(answer))
    return (
        [int(match[1]) - first] if match and 0 <= int(match[1]) - first < len(row.options) else []
    )


_READINGS: dict[str, Reading] = {
    "letter": _by_label,
    "text": _by_text,
    "index0": partial(_by_number, 0),
    "index1": partial(_by_number, 1),
}
