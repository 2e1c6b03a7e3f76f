"""Arguments and flags that several commands share, so that each is spelled once."""

import re
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from croq import precision
from croq.errors import CroqError, excerpt

_ADDRESS = r"auto|local|\w+://.+|[^-].*:\d+"

Data = Annotated[
    Path, Argument(metavar="DATA", help="Questions: .jsonl, .json, .csv, .tsv, .parquet or .xlsx.")
]
Fit = Annotated[Path, Argument(metavar="FILE", help="A file that `croq fit` saved.")]
Alpha = Annotated[float, Option(help="The share of questions that may lose their right option.")]
Json = Annotated[bool, Option("--json", help="Print JSON instead of tables.")]
Report = Annotated[
    Path | None, Option(metavar="PAGE.html", help="Write a self-contained page with plots.")
]

AnswerFormat = Annotated[
    Literal["auto", "text", "letter", "index0", "index1"],
    Option(help="How the answers are written, if the file leaves it open."),
]
Columns = Annotated[
    list[str] | None,
    Option("--column", metavar="FIELD=NAME", help="The column of a field, as in question=Query."),
]
Sheet = Annotated[str | None, Option(metavar="NAME", help="The sheet of a workbook.")]

Tools = Annotated[
    Path | None,
    Option(metavar="CATALOGUE", help="The tools that all rows choose from; the rows are requests."),
]
CurrentTools = Annotated[
    Path | None, Option(metavar="CATALOGUE", help="The catalogue as it is now, if it has changed.")
]
Once = Annotated[
    bool | None,
    Option(
        "--once/--no-once",
        help="Also ask the chooser with every option, to compare. [default: up to 500 tools]",
    ),
]

FittedScorers = Annotated[
    list[str] | None,
    Option("--scorer", metavar="SPEC", help="The fit's py: function, or where its model is now."),
]
Chooser = Annotated[
    str | None,
    Option(metavar="SPEC", help="The LLM that is asked again: a local one, or openai:NAME."),
]
BaseUrl = Annotated[
    str | None, Option(metavar="URL", help="The server for openai:NAME. [default: OPENAI_BASE_URL]")
]
Concurrency = Annotated[int, Option(min=1, help="The most requests to that server at a time.")]
Revision = Annotated[str | None, Option(help="The last scorer's branch, tag or commit.")]
Prompt = Annotated[
    str | None, Option(help="A prompt with {question} and {options}, or a file that holds one.")
]
Quantize = Annotated[
    precision.Quantisation | None,
    Option(help="4bit and 8bit save memory. int8 is faster on an x86 CPU, and fp8 on a GPU."),
]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")]
Dtype = Annotated[
    precision.Dtype,
    Option(help="auto is bfloat16 where the hardware has it, and float32 elsewhere."),
]
Ray = Annotated[
    str | None,
    Option(metavar="[ADDRESS]", help="Run the models on this Ray cluster, or on a local one."),
]
UseCache = Annotated[bool, Option("--cache/--no-cache", help="Keep model outputs on disk.")]


def with_ray_address(arguments: list[str]) -> list[str]:
    """Complete a bare --ray, since typer has no flag whose value is optional."""
    return [
        "--ray=local" if word == "--ray" and not re.fullmatch(_ADDRESS, following) else word
        for word, following in pairwise([*arguments, ""])
    ]


def table_settings(columns: list[str] | None, sheet: str | None) -> dict[str, Any]:
    pairs = [column.partition("=") for column in columns or ()]
    for field, _, name in pairs:
        if not name:
            raise CroqError(f"--column {field} names no column. Write it like question=Query.")
    return {"columns": {field.strip().lower(): name for field, _, name in pairs}, "sheet": sheet}


def prompt_text(prompt: str | None) -> str | None:
    if prompt is None or "{question}" in prompt or "{options}" in prompt:
        return prompt
    try:
        return Path(prompt).read_text(encoding="utf-8-sig").rstrip("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise CroqError(
            f"--prompt {excerpt(prompt)} is neither a UTF-8 file nor a prompt with "
            "{question} and {options}."
        ) from error
