"""Read questions, requests and catalogues from files, data frames, data sets and lists."""

from collections.abc import Iterator, Mapping
from typing import Any

from croq.errors import CroqError
from croq.questions import Question, Request
from croq.readers import lm_eval
from croq.readers.answers import AnswerFormat, read_answers
from croq.readers.columns import REQUESTS
from croq.readers.requests import check_requests, requests_of
from croq.readers.rows import parse_rows
from croq.readers.sources import load_table
from croq.readers.table import Table
from croq.readers.tools import read_catalogue

__all__ = [
    "AnswerFormat",
    "Table",
    "load_table",
    "questions_of",
    "read_catalogue",
    "read_questions",
    "read_requests",
    "requests_of",
]


def read_questions(
    source: Any,
    *,
    answer_format: AnswerFormat = "auto",
    columns: Mapping[str, str] | None = None,
    sheet: str | None = None,
) -> list[Question]:
    """Read a file (.jsonl, .json, .csv, .tsv, .parquet, .xlsx), a data frame, a data set or a list.

    `answer_format` settles how answers are written where the file leaves it open: "text",
    "letter", "index0" or "index1"; "ignore" reads none. `columns` names the column of a field,
    as in `{"question": "Utterance"}`. `sheet` picks a workbook's sheet.
    """
    source = _listed(source)
    if isinstance(source, list) and all(isinstance(row, Question) for row in source):
        return source
    return questions_of(load_table(source, columns=columns, sheet=sheet), answer_format)[0]


def read_requests(
    source: Any,
    tools: Any,
    *,
    labelled: bool = True,
    columns: Mapping[str, str] | None = None,
    sheet: str | None = None,
) -> list[Request]:
    """Read requests for the catalogue `tools`, from whatever `read_questions` reads.

    A list may also hold texts, or pairs of a text and its tools. With `labelled=False`, the
    tools that the rows name are not read.
    """
    catalogue = read_catalogue(tools)
    source = _listed(source)
    if isinstance(source, list) and all(isinstance(row, Question | Request) for row in source):
        return check_requests(source, catalogue, labelled=labelled)
    table = load_table(source, REQUESTS, columns=columns, sheet=sheet)
    return requests_of(table, catalogue, labelled=labelled)


def _listed(source: Any) -> Any:
    if isinstance(source, Question | Request):
        return [source]
    return list(source) if isinstance(source, Iterator | list | tuple) else source


def questions_of(table: Table, answer_format: AnswerFormat) -> tuple[list[Question], str | None]:
    """Return a question for each row, and the way in which the answers were read."""
    if not table.rows:
        raise CroqError(f"{table.name} has no questions. Add one a row.")
    if lm_eval.is_sample_log(table):
        return lm_eval.questions_of(table, labelled=answer_format != "ignore"), None
    rows = parse_rows(table)
    answers, reading = read_answers(rows, answer_format, table.name)
    questions = [
        Question(row.question, row.options, right, scores=row.scores, origin=row.place, **row.names)
        for row, right in zip(rows, answers, strict=True)
    ]
    return questions, reading
