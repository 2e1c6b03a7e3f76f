"""The sample logs that lm-evaluation-harness writes with --log_samples."""

from typing import Any, TypeAlias

import numpy as np

from cpopt.arrays import Floats
from croq.errors import CroqError, excerpt
from croq.questions import Question
from croq.readers.rows import literal
from croq.readers.table import Table, cell_text

_Choices: TypeAlias = tuple[str, list[str], Floats]


def is_sample_log(table: Table) -> bool:
    return table.rows[0].keys() >= {"arguments", "filtered_resps", "target"}


def questions_of(table: Table, *, labelled: bool) -> list[Question]:
    """The prompt is the question, its continuations the options, and their likelihoods scores."""
    choices = [_choices(row, place) for row, place in zip(table.rows, table.places, strict=True)]
    answers = _answers(table, choices) if labelled else [[] for _ in choices]
    return [
        Question(
            prompt,
            # TruthfulQA has a few empty choices.
            [option or "(empty)" for option in options],
            answer,
            id=row.get("doc_id"),
            scores=(likelihoods - np.logaddexp.reduce(likelihoods)).tolist(),
            origin=place,
        )
        for row, place, (prompt, options, likelihoods), answer in zip(
            table.rows, table.places, choices, answers, strict=True
        )
    ]


def _choices(row: dict[str, Any], place: str) -> _Choices:
    try:
        asked = row["arguments"]
        pairs = [[*own.values()] for own in asked.values()] if isinstance(asked, dict) else asked
        # The mutual-information metric repeats the choices with no prompt.
        prompts, options, likelihoods = zip(
            *(
                (prompt, option, float(likelihood))
                for (prompt, option), (likelihood, _) in zip(
                    pairs, row["filtered_resps"], strict=True
                )
                if prompt
            ),
            strict=True,
        )
        is_choice = len(set(prompts)) == 1 and len(options) > 1
    except (ValueError, TypeError, LookupError, AttributeError):
        is_choice = False
    if not is_choice:
        raise CroqError(
            f"{place}: this is not the log of one prompt with several choices. Use a "
            "multiple_choice task whose choices continue the same prompt."
        )
    return prompts[0], [option.strip() for option in options], np.array(likelihoods)


def _answers(table: Table, choices: list[_Choices]) -> list[list[int]]:
    """A target is an index or a choice's text, logged alike. The logged accuracy tells which."""
    by_index, by_text = [], []
    for row, (_, options, _) in zip(table.rows, choices, strict=True):
        by_index.append(_named(row["target"], list(map(str, range(len(options))))))
        by_text.append(_named(row["target"], options))
    fitting = [own for own in (by_index, by_text) if all(own)]
    if len(fitting) > 1 and by_index != by_text:
        results = [
            (row.get("acc"), own[2].argmax()) for row, own in zip(table.rows, choices, strict=True)
        ]
        fitting = [
            answers
            for answers in fitting
            if all(acc == (best in own) for (acc, best), own in zip(results, answers, strict=True))
        ]
        if len(fitting) != 1:
            raise CroqError(
                f"{table.name}: the targets could be indices or choices. Log the metric acc too."
            )
    if not fitting:
        failed = max(by_index.index([]), by_text.index([]))
        raise CroqError(
            f"{table.places[failed]}: the target {excerpt(table.rows[failed]['target'])} is not "
            "among the choices. Use a task whose target is a choice or its index."
        )
    return fitting[0]


def _named(target: Any, names: list[str]) -> list[int]:
    targets = literal(target)
    texts = list(map(cell_text, targets if isinstance(targets, list) else [targets]))
    return [names.index(text) for text in texts] if set(texts) <= set(names) else []
