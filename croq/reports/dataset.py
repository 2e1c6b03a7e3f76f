"""What `croq check` says about a file."""

from collections.abc import Sequence

from cpopt.ranks import rows_needed
from croq.catalogue import Catalogue
from croq.presentation import Shown
from croq.readers.answers import MEANINGS
from croq.readers.columns import find_layout
from croq.readers.lm_eval import is_sample_log
from croq.readers.table import Table
from croq.reports.console import plain, show, table
from croq.splits import link_groups, lopsided_place


def print_dataset(
    source: Table,
    shown: Sequence[Shown],
    tools: Catalogue | None,
    reading: str | None,
    alpha: float,
) -> None:
    labelled = [question for question in shown if question.source.is_labelled]
    independent = len(set(link_groups([own for own in labelled if not own.needs_none])))
    counts = {
        "With an answer": len(labelled),
        "With several answers": sum(len(question.right) > 1 for question in shown),
        "Independent (repeats and groups count once)": len(set(link_groups(labelled))),
        **(_option_counts(shown) if tools is None else _tool_counts(labelled, tools)),
        "With scores": sum(question.source.scores is not None for question in shown),
        "Strata": len({question.source.stratum for question in shown} - {None}),
    }
    widths = sorted({len(question.labels) for question in shown})
    facts = [
        *_columns(source),
        ("Questions", str(len(shown))),
        ("Options each", " to ".join(map(str, sorted({widths[0], widths[-1]})))),
        *([("Answers are read as", MEANINGS[reading])] if reading else []),
        *((label, str(count)) for label, count in counts.items()),
    ]
    show(plain(source.name, "bold"), table(["", ""], facts, numbers=False), "")
    first = shown[0]
    right = {origin for index in first.right for origin in first.origins[index]}
    show(plain("The first question", "bold"), first.source.question)
    if tools is None:
        show(*(f"  {'*' if i in right else ' '} {text}" for i, text in enumerate(first.labels)))
    else:
        show(*(f"  * {first.options[i]}" for i in right), *["  * no tool"] * first.needs_none)

    remarks = []
    if unlabelled := [own.source for own in shown if not own.source.is_labelled]:
        remarks.append(
            f"{len(unlabelled)} questions have no answer (the first: {unlabelled[0].place}). They "
            "can be pruned and answered, but `fit` and `eval` need an answer in every row."
        )
    needed = rows_needed(alpha)
    if labelled and independent < needed:
        remarks.append(
            f"Too few to fit: alpha={alpha} needs at least {needed} independent questions with "
            f"{'tools' if tools else 'answers'}, and there are {independent}. Add some, or "
            "raise --alpha."
        )
    if tools is None and (place := lopsided_place(labelled)) is not None:
        remarks.append(
            f"The answer is option {place + 1} far too often for chance. croq puts options in an "
            "order of its own, so a model that it runs cannot learn this."
        )
    for remark in remarks:
        show("", remark)


def _columns(source: Table) -> list[tuple[str, str]]:
    if is_sample_log(source):
        return [("Read as", "a sample log of lm-evaluation-harness")]
    layout = find_layout(source.rows[0], source.schema, source.name)
    used = [*layout.fields.values(), *layout.options, *layout.distractors, *layout.scores]
    unused = [column for column in source.rows[0] if column not in used]
    return [
        ("Columns read", ", ".join(used) + " (the file has no header)" * (not source.has_header)),
        ("Columns not read", ", ".join(unused) or "none"),
    ]


def _option_counts(shown: Sequence[Shown]) -> dict[str, int]:
    return {
        "With twin options": sum(len(set(own.labels)) < len(own.labels) for own in shown),
        "With an option that refers to others": sum(question.fixed_order for question in shown),
    }


def _tool_counts(labelled: Sequence[Shown], tools: Catalogue) -> dict[str, int]:
    return {
        "Needing no tool": sum(request.needs_none for request in labelled),
        "Tools with a description": sum(bool(tool.description) for tool in tools),
        "Tools with parameters": sum(bool(tool.parameters) for tool in tools),
        "Tools that no request needs": len(tools) - len({i for own in labelled for i in own.right}),
    }
