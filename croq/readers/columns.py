"""Recognise which column holds what, from the names."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count, takewhile
from string import ascii_lowercase

from croq.errors import CroqError

# Names are compared without case, spaces or punctuation. The first of each wins over the rest.
_QUESTION = (
    "question questions questiontext questionstem stem query request prompt utterance "
    "instruction input text ctx goal sentence problem"
)
_COMMON = {
    "context": "context passage article paragraph premise story",
    "id": "id questionid qid",
    "group": "group groupid",
    "stratum": "stratum",
    "scores": "scores",
}


@dataclass(frozen=True)
class Schema:
    """What the rows of a table are. Every row has the first field; `chosen` overrides a name."""

    noun: str
    header: str
    names: Mapping[str, str]
    chosen: Mapping[str, str] = field(default_factory=dict)

    @property
    def lead(self) -> str:
        return next(iter(self.names))

    @property
    def has_options(self) -> bool:
        return "options" in self.names


QUESTIONS = Schema(
    "questions",
    "question,A,B,C,D,answer",
    {
        "question": _QUESTION,
        "options": "options choices candidates answeroptions answerchoices alternatives endings "
        "mc1targets targetscores",
        "distractors": "distractors incorrectanswers wronganswers",
        "answer": "answer answers answerkey correct correctanswer correctanswers correctoption "
        "correctchoice rightanswer label labels gold target key solution answerindex answeridx "
        "answerletter cop",
        **_COMMON,
    },
)
REQUESTS = Schema(
    "requests",
    "request,tool",
    {
        "question": f"{_QUESTION} requests queries message userquery userrequest usermessage",
        "answer": "answer answers tool tools toolname toolnames function functions functionname "
        "intent label labels gold target correct correcttool expectedtool expectedtools",
        **_COMMON,
    },
)
TOOLS = Schema(
    "tools",
    "name,description",
    {
        "name": "name toolname tool functionname function intent",
        "description": "description tooldescription functiondescription desc summary docstring",
        "parameters": "parameters inputschema params arguments args schema",
    },
)
_OPTION_PREFIXES = ("option", "choice", "answer", "alternative", "opt", "op", "ending", "sol", "")
_DISTRACTOR_PREFIXES = ("distractor", "incorrectanswer", "wronganswer")
_LABEL = r"(?:option|choice)?([a-z]{1,2}|\d+)"
_SCORE_COLUMN = re.compile(rf"score{_LABEL}|{_LABEL}score")


@dataclass(frozen=True)
class Layout:
    """The column of each field, and the columns that hold one option, distractor or score each.

    `missing` is a field that the rows need and lack.
    """

    fields: dict[str, str]
    options: list[str]
    distractors: list[str]
    scores: list[str]
    missing: str | None


def plain_name(name: object) -> str:
    """Drop case, spaces, punctuation and a closing remark, as in "Option D (optional)"."""
    return re.sub(r"(?<=\w)\s+\([^)]{2,}\)$|[\W_]", "", str(name).casefold())


def letter(index: int) -> str:
    """Return a, b, ..., z, aa, ab, ..., as a spreadsheet names its columns."""
    return (letter(index // 26 - 1) if index >= 26 else "") + ascii_lowercase[index % 26]


_SUFFIXES: list[Callable[[int], str]] = [letter, str, lambda index: str(index + 1)]


def names_lead(names: Iterable[str], schema: Schema) -> bool:
    chosen = schema.chosen.get(schema.lead)
    known = [plain_name(chosen)] if chosen else schema.names[schema.lead].split()
    return any(plain_name(name) in known for name in names)


def find_layout(names: Iterable[str], schema: Schema, place: str) -> Layout:
    by_plain: dict[str, list[str]] = {}
    for name in names:
        by_plain.setdefault(plain_name(name), []).append(name)
    fields = {}
    for role, name in schema.chosen.items():
        if matches := by_plain.pop(plain_name(name), None):
            fields[role] = name if name in matches else matches[0]
    for role, known in schema.names.items():
        # Beside a question, a column of text is what the question is about.
        known += " text" * (role == "context" and "question" in by_plain)
        found = [by_plain[name] for name in known.split() if name in by_plain]
        if role in schema.chosen or not found:
            continue
        rivals = found[0] if role in by_plain else [name for own in found for name in own]
        if len(rivals) > 1:
            remedy = "Rename one." if schema is TOOLS else f"Choose one with --column {role}=NAME."
            raise CroqError(
                f"{place}: both {rivals[0]!r} and {rivals[1]!r} could hold the {role}. {remedy}"
            )
        fields[role] = rivals[0]
    missing = None if schema.lead in fields else schema.lead
    if not schema.has_options:
        return Layout(fields, [], [], [], missing)
    options = [] if "options" in fields else _series(by_plain, _OPTION_PREFIXES, 2, place)
    distractors = _series(by_plain, _DISTRACTOR_PREFIXES, 1, place)
    if not (fields.keys() & {"options", "distractors"} or options or distractors):
        missing = missing or "options"
    return Layout(fields, options, distractors, _score_columns(by_plain), missing)


def _score_columns(by_plain: Mapping[str, list[str]]) -> list[str]:
    """Return columns such as "score A", "A score" or "Option 1 score", in the options' order."""
    by_label = {
        match[1] or match[2]: names[0]
        for name, names in by_plain.items()
        if (match := _SCORE_COLUMN.fullmatch(name))
    }
    runs = (takewhile(by_label.__contains__, map(suffix, count())) for suffix in _SUFFIXES)
    return [by_label[label] for label in max(map(list, runs), key=len)]


def _series(
    by_plain: Mapping[str, list[str]], prefixes: Iterable[str], least: int, place: str
) -> list[str]:
    """Return columns such as "Option A", "Option B", ... or "choice1", "choice2", ..."""
    for prefix in prefixes:
        for suffix in _SUFFIXES:
            run = list(takewhile(by_plain.__contains__, (prefix + suffix(i) for i in count())))
            if len(run) < least:
                continue
            if after_gap := by_plain.get(prefix + suffix(len(run) + 1)):
                raise CroqError(
                    f"{place}: a column is missing between {by_plain[run[-1]][0]!r} and "
                    f"{after_gap[0]!r}. Name the option columns in sequence."
                )
            if repeated := [by_plain[name] for name in run if len(by_plain[name]) > 1]:
                raise CroqError(f"{place}: two columns are named {repeated[0][0]!r}. Rename one.")
            return [by_plain[name][0] for name in run]
    return []
