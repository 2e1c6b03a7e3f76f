"""The demo's data. Its tools, requests and labels are all model-written."""

import json
from importlib.resources import files
from typing import Any

from croq.questions import Question

ABOUT = (
    "The example: requests to Tallyhouse, an invented back-office app with 60 tools. Each request "
    "comes with ten tools to choose from. Tools, requests and labels are model-written."
)


def tools() -> dict[str, str]:
    return dict(json.loads(files(__name__).joinpath("tools.json").read_text("utf-8")))


def questions() -> list[Question]:
    """Return the requests, with each option as "name: description"."""
    described = tools()
    rows = map(
        json.loads, files(__name__).joinpath("requests.jsonl").read_text("utf-8").splitlines()
    )
    return [
        Question(
            row["question"],
            [f"{name}: {described[name]}" for name in row["options"]],
            row["options"].index(row["answer"]),
        )
        for row in rows
    ]


def split(limit: int | None = None) -> tuple[list[Question], list[Question]]:
    """Return three quarters of the requests to fit on, and the rest to test on."""
    rows = questions()[:limit]
    cut = len(rows) * 3 // 4
    return rows[:cut], rows[cut:]


def files_to_try(limit: int | None = None) -> dict[str, list[dict[str, Any]]]:
    """Return each file's rows: as questions with ten options, as requests, and as plain text."""
    rows: dict[str, list[dict[str, Any]]] = {
        "tools.json": [{"name": name, "description": text} for name, text in tools().items()]
    }
    names = (
        ("labelled.jsonl", "requests.csv", "text.txt"),
        ("new.jsonl", "new-requests.csv", "new-text.txt"),
    )
    for (as_questions, as_requests, as_text), part in zip(names, split(limit), strict=True):
        answered = [(question, question.options[question.answer[0]]) for question in part]
        rows[as_questions] = [
            {"question": own.question, "options": own.options, "answer": answer}
            for own, answer in answered
        ]
        rows[as_requests] = [
            {"request": own.question, "tool": answer.partition(":")[0]} for own, answer in answered
        ]
        rows[as_text] = [{"text": own.question} for own in part]
    return rows
