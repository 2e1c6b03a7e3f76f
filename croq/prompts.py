"""The text that asks a question. Users' text is pasted in, and never read as a template."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeAlias

from croq.errors import CroqError

DEFAULT_PROMPT = """\
Choose the best option.

Question: {question}

Options:
{options}

Answer with the letter of the best option."""

# A causal model's reply is begun for it, so that its next token is a letter.
REPLY_OPENING = "Answer:"

Span: TypeAlias = tuple[int, int]

_SLOT = re.compile(r"(\{question\}|\{options\})")


@dataclass(frozen=True)
class Filled:
    """A prompt, and where in it the question and then each option stand."""

    text: str
    spans: list[Span]


def check_prompt(template: str, *, causal: bool) -> None:
    slots = _SLOT.findall(template)
    if sorted(slots) != ["{options}", "{question}"]:
        raise CroqError(
            "prompt must hold {question} once and {options} once, but it has "
            f"{', '.join(slots) or 'neither'}. Other braces are kept as text."
        )
    if causal and slots[0] != "{question}":
        raise CroqError(
            "prompt has {options} before {question}. A causal model would read the options "
            "without knowing the question; put {question} first."
        )


def even_groups(options: tuple[str, ...], count: int) -> list[tuple[str, ...]]:
    edges = [len(options) * part // count for part in range(count + 1)]
    return [options[start:end] for start, end in pairwise(edges)]


def fill(template: str, question: str, options: Sequence[str], labels: Sequence[str]) -> Filled:
    text = ""
    spans: list[Span] = []
    for part in _SLOT.split(template):
        if part == "{question}":
            spans.insert(0, (len(text), len(text) + len(question)))
            text += question
        elif part == "{options}":
            for index, option in enumerate(options):
                text += "\n" * (index > 0) + f"{labels[index]}. "
                spans.append((len(text), len(text) + len(option)))
                text += option
        else:
            text += part
    return Filled(text, spans)
