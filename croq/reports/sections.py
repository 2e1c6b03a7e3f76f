"""The tables of a fit and of an evaluation, as text."""

import re
from dataclasses import replace
from itertools import compress
from typing import TYPE_CHECKING

from croq.reports.console import Section

if TYPE_CHECKING:
    from croq.evaluate import Evaluation, Slice
    from croq.summary import FitSummary

MOST_MISSED = 8
# Each way of answering: its label, and the name of its accuracy.
WAYS = {
    "once": ("Asked once", "accuracy_once"),
    "reask": ("Re-asked", "accuracy_reask"),
    "default": ("This fit", "accuracy"),
}


def fit_lines(summary: "FitSummary") -> list[str]:
    unused = summary.questions - summary.training - summary.calibration
    low, high = summary.coverage_range
    if summary.chooser is None:
        rule = "Answers are the best-scoring options."
    elif summary.chooser_weight is None:
        rule = "Answers come from asking again with the kept options."
    elif summary.chooser_weight == 0:
        rule = "Answers are the best-scoring options: a second ask did not improve on them."
    else:
        rule = f"Answers add a second ask to the scores, with weight {summary.chooser_weight:g}."
    return [
        f"Of {summary.questions} questions, {summary.training} trained and {summary.calibration} "
        "calibrated." + f" {unused} were not used." * (unused > 0),
        f"Coverage is at least {1 - summary.alpha:.1%} on average over fits. Of fits this "
        f"size, 95% cover {low:.1%} to {high:.1%}.",
        *(
            f"Round {number}: {short_name(own.scorer)}, with the head: {own.head}."
            for number, own in enumerate(summary.rounds, 1)
            if len(summary.rounds) > 1
        ),
        f"The head is: {summary.head}. " * (len(summary.rounds) == 1) + rule,
        *summary.notes,
    ]


def short_name(spec: str) -> str:
    """Drop the owners and the folders from the names of a scorer's models."""
    return re.sub(r"[^:,]*/", "", spec)


def heads(summary: "FitSummary") -> list[Section]:
    return [
        Section(
            f"Round {number}: " * (len(summary.rounds) > 1)
            + "Heads tried, on held-out training questions",
            ["Head", "Set size", "Accuracy"],
            [
                [("> " if t.chosen else "  ") + t.head, f"{t.mean_size:.2f}", f"{t.accuracy:.1%}"]
                for t in own.trials
            ],
            "Depths are evenly spaced layers of the model; fewer are faster."
            * any("depths" in trial.head for trial in own.trials),
        )
        for number, own in enumerate(summary.rounds, 1)
        if len(own.trials) > 1
    ]


def headline(result: "Evaluation") -> list[str]:
    lines = [
        f"On {result.questions} questions, {round(result.mean_options, 1):,g} options were cut to "
        f"{result.mean_size:.2f} on average. {result.coverage:.1%} of the sets held the answer; "
        f"the aim is {1 - result.alpha:.1%}.",
    ]
    if none := result.none:
        lines.append(
            f"That share is of the requests that need a tool. {none.questions} need none: "
            f'{none.coverage:.1%} of them kept "no tool", beside {none.mean_size:.2f} tools on '
            f"average. It was also kept for {none.false_alarms:.1%} of the others."
        )
    lines += result.notes
    for name, own in (("Coverage", result), ('Coverage of "no tool"', none)):
        if own and own.coverage < own.coverage_floor:
            lines.append(
                f"{name} does NOT hold: chance alone would not take it below "
                f"{own.coverage_floor:.1%}. These questions differ from those of the fit; fit "
                "again on questions like them."
            )
    return lines


def measured_ways(result: "Evaluation") -> dict[str, tuple[str, str]]:
    return {way: own for way, own in WAYS.items() if way in result.llm_calls}


def evaluation_sections(result: "Evaluation") -> list[Section]:
    def figure(name: str, form: str) -> str:
        low, high = result.intervals[name]
        return f"{getattr(result, name):{form}} ({low:{form}} to {high:{form}})"

    def p_value(name: str) -> str:
        if name not in result.p_values:
            return ""
        return "<0.001" if result.p_values[name] < 0.001 else f"{result.p_values[name]:.3f}"

    sets = [
        [
            label,
            figure(f"{raw}coverage", ".1%"),
            figure(f"{raw}mean_size", ".2f"),
            p_value(f"{raw}mean_size"),
        ]
        for label, raw in (("Raw scores", "raw_"), ("This fit", ""))
    ]
    answers = [
        [
            label,
            figure(name, ".1%"),
            p_value(name),
            f"{result.llm_calls[way]:,}",
            f"{result.prompt_tokens[way]:,}",
        ]
        for way, (label, name) in measured_ways(result).items()
    ]
    slice_header = [
        "Questions",
        "Coverage",
        "Accuracy",
        *["Asked once"] * ("once" in result.llm_calls),
    ]
    sections = [
        Section("Sets", ["", "Coverage", "Mean size", "p"], sets),
        Section(
            "Answers",
            ["", "Accuracy", "p", "LLM calls", "Prompt tokens"],
            answers,
            "Brackets are 95% intervals. p is a paired test against the table's first row.",
        ),
        _rounds(result),
        Section(
            "By set size",
            ["Size", *slice_header],
            [_slice(own) for own in _merge_large(result.by_size)],
            "Small sets are the ones to trust; large ones can go to a person.",
        ),
    ]
    if result.by_stratum:
        header = ["Stratum", *slice_header, "Mean size"]
        rows = [[*_slice(own), f"{own.mean_size:.2f}"] for own in result.by_stratum]
        sections.append(Section("By stratum", header, rows))
    return list(map(_without_blank_columns, sections + _tools(result)))


def _without_blank_columns(section: Section) -> Section:
    used = [
        any(cell not in ("", "0", "0.00") for cell in own)
        for own in zip(*section.rows, strict=True)
    ]
    used[0] = True
    header, *rows = ([*compress(own, used)] for own in (section.header, *section.rows))
    return replace(section, header=header, rows=rows)


def _rounds(result: "Evaluation") -> Section:
    rows = [
        [
            f"{number}. {short_name(own.scorer)}",
            f"{own.options_left:.2f}",
            f"{1000 * own.seconds / result.questions:,.1f}",
            f"{own.llm_calls / result.questions:.2f}",
            f"{own.prompt_tokens / result.questions:,.0f}",
        ]
        for number, own in enumerate(result.rounds, 1)
    ]
    return Section(
        "Each round, for an average question",
        ["Round", "Options left", "ms", "LLM calls", "Prompt tokens"],
        rows,
        "Time is this run's: it counts loading a model, and cached work takes almost none.",
    )


def _tools(result: "Evaluation") -> list[Section]:
    if not result.by_rarity:
        return []
    bands = [[b.name, str(b.tools), str(b.needed), f"{b.coverage:.1%}"] for b in result.by_rarity]
    worst = [own for own in result.by_tool[:MOST_MISSED] if own.coverage < 1]
    missed = [[own.name, str(own.needed), f"{own.coverage:.1%}"] for own in worst]
    sections = [
        Section(
            "By how rare the tool was in training",
            ["Training requests", "Tools", "Needed", "Kept"],
            bands,
            "The promise is an average over requests, and rare tools may fall short of it.",
        ),
        Section(
            "The most missed tools",
            ["Tool", "Needed", "Kept"],
            missed,
            "Fit with --protect TOOL to give a tool a promise of its own.",
        ),
    ]
    return [section for section in sections if section.rows]


def _slice(own: "Slice") -> list[str]:
    shares = (own.coverage, own.accuracy, own.accuracy_once)
    return [
        own.name,
        str(own.questions),
        *(f"{share:.1%}" for share in shares if share is not None),
    ]


def _merge_large(slices: "list[Slice]", most: int = 12) -> "list[Slice]":
    """Keep the table short by pooling the largest sizes into its last row."""
    if len(slices) <= most:
        return slices
    rest = slices[most - 1 :]
    total = sum(own.questions for own in rest)
    means = {
        name: sum(getattr(own, name) * own.questions for own in rest) / total
        for name in ("mean_size", "coverage", "accuracy", "accuracy_once")
        if getattr(rest[0], name) is not None
    }
    pooled = replace(rest[0], name=f"{rest[0].name} or more", questions=total, **means)
    return [*slices[: most - 1], pooled]
