"""Commands that load no model, beside importing pandas."""

from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

from croq import example
from croq.reports.export import write_rows
from croq_bench.settings import Context, Result, Setting
from croq_bench.speed.clock import python, race

ROWS, ROUNDS = 1000, 9


def start(_: Setting, context: Context) -> Iterator[Result]:
    rows = [
        {"question": f"{number}: {row.question}"}
        | dict(zip("ABCDEFGHIJ", row.options, strict=False))
        | {"answer": "ABCDEFGHIJ"[row.answer[0]]}
        for number, row in zip(range(ROWS), cycle(example.questions()))
    ]
    with TemporaryDirectory() as folder:
        ours = {"croq --help": python("-m", "croq", "--help")}
        for suffix in ("csv", "jsonl", "xlsx"):
            write_rows(path := Path(folder, f"rows.{suffix}"), rows)
            ours[f"croq check, {suffix}"] = python("-m", "croq", "check", path)
        peer = {"import pandas": python("-c", "import pandas")}
        yield from race("start", ours, peer, min(ROUNDS, context.limit or ROUNDS))
