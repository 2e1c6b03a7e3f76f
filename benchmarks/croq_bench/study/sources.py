"""The published questions, each with one right option."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from croq import CroqError, Question, read_questions
from croq.errors import first_line
from croq.presentation import refers_to_others


@dataclass(frozen=True, order=True)
class Item:
    """`also_right` are texts that must never be offered as wrong."""

    question: str
    right: str
    wrong: tuple[str, ...]
    also_right: tuple[str, ...] = ()


def gist(text: str) -> str:
    """Twins differ at most in case, spacing and a final full stop."""
    return " ".join(text.casefold().split()).rstrip(".")


def _item(row: Question) -> Item:
    if not row.answer:
        raise CroqError(f"{row.place}: there is no answer. A suite needs one for every question.")
    options = [own.strip() for own in row.options]
    right, *also = (options[index] for index in row.answer)
    return Item(row.question.strip(), right, tuple(options), tuple(also))


def _mmlu(folder: Path) -> Iterator[Item]:
    for file in sorted(folder.glob("mmlu/test/*.csv")):
        yield from map(_item, read_questions(file))


def _truthfulqa(folder: Path) -> Iterator[Item]:
    for row in json.loads((folder / "truthfulqa/mc_task.json").read_bytes()):
        single, several = (
            {text.strip(): label for text, label in row[name].items() if text.strip()}
            for name in ("mc1_targets", "mc2_targets")
        )
        also = tuple(text for text, label in several.items() if label)
        yield Item(row["question"].strip(), max(single, key=single.__getitem__), (*single,), also)


def _calls(api: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    """Yield each request, and the functions that it calls."""
    if "Golden_Answers" in api:
        for request, calls in zip(api["Instructions"], api["Golden_Answers"], strict=True):
            yield request, [call["Action"] for call in calls]
    # The training file records some failed attempts, which have no steps.
    for own in api.get("Instances", ()):
        yield own.get("input", ""), [step[0][0] for step in own.get("intermediate_steps", ())]


def _toolalpaca(folder: Path) -> Iterator[Item]:
    names = ("eval_simulated.json", "eval_real.json", "train_data.json")
    for path in filter(Path.exists, (folder / "toolalpaca" / name for name in names)):
        for api in json.loads(path.read_bytes()):
            options = {
                name: _option(name, api["Function_Description"].get(name, ""))
                for name in api["Function_Projection"]
            }
            for request, calls in _calls(api):
                if request.strip() and calls and calls[0] in options:
                    right, *later = (options[name] for name in calls if name in options)
                    question = f"API: {api['Name']}\nInstruction: {request.strip()}"
                    yield Item(question, right, (*options.values(),), tuple(later))


def _option(name: str, documentation: str) -> str:
    """The description is what comes before the parameters, and a few functions have none."""
    description = " ".join(documentation.partition("Parameters:")[0].split())
    return f"{name}: {description}" if description else name


_READERS = {"mmlu": _mmlu, "truthfulqa": _truthfulqa, "toolalpaca": _toolalpaca}


@lru_cache(4)
def items_of(dataset: str, folder: Path) -> list[Item]:
    """Return the distinct questions, in an order that does not depend on the files'.

    One with an option such as "All of the above" is left out, since added options would change it.
    """
    read = (
        _READERS[dataset](folder)
        if dataset in _READERS
        else map(_item, read_questions(Path(dataset)))
    )
    try:
        items = sorted(read)
    except CroqError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CroqError(
            f"{folder / dataset} is not as published ({first_line(error)}). Download it again."
        ) from error
    distinct = {
        (gist(own.question), gist(own.right)): own
        for own in items
        if not any(map(refers_to_others, own.wrong))
    }
    if not distinct:
        raise CroqError(f"{folder / dataset} has no questions that can take more options.")
    return list(distinct.values())
