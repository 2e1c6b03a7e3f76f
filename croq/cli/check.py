"""`croq check`."""

import json
from typing import Annotated

from typer import Option

from croq.cli import options


def check(
    data: options.Data,
    tools: options.Tools = None,
    alpha: options.Alpha = 0.05,
    rows: Annotated[
        bool, Option("--rows", help="Print only the rows as understood, as JSON Lines.")
    ] = False,
    answer_format: options.AnswerFormat = "auto",
    columns: options.Columns = None,
    sheet: options.Sheet = None,
) -> None:
    """Show how a file is read, without loading a model."""
    from croq.presentation import Menu, show
    from croq.readers import load_table, questions_of, read_catalogue, requests_of
    from croq.readers.columns import REQUESTS

    settings = options.table_settings(columns, sheet)
    menu = reading = None
    if tools:
        menu = Menu(read_catalogue(tools), has_none=False)
        table = load_table(data, REQUESTS, **settings)
        requests = requests_of(table, menu.catalogue)
        shown = map(menu.show, requests)
        understood = ((own.text, own.labels, own.right) for own in map(menu.show, requests))
    else:
        table = load_table(data, **settings)
        questions, reading = questions_of(table, answer_format)
        shown = map(show, questions)
        understood = ((own.question, own.options, list(own.answer)) for own in questions)
    if rows:
        for row in understood:
            fields = zip(("question", "options", "answer"), row, strict=True)
            print(json.dumps(dict(fields), ensure_ascii=False))
        return
    from croq.reports.dataset import print_dataset

    print_dataset(table, list(shown), menu.catalogue if menu else None, reading, alpha)
