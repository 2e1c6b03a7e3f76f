"""Fits, evaluations and results, for the terminal."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rich.table import Table

from croq.catalogue import Catalogue
from croq.questions import Question
from croq.reports import sections
from croq.reports.console import plain, show, show_section, table
from croq.reports.export import Result, parts

if TYPE_CHECKING:
    from croq.decide import Decision
    from croq.evaluate import Evaluation
    from croq.summary import FitSummary


def print_fit(summary: "FitSummary") -> None:
    show("", plain("The fit", "bold"), *sections.fit_lines(summary))
    for section in sections.heads(summary):
        show_section(section)


def print_evaluation(result: "Evaluation") -> None:
    show("", plain("The evaluation", "bold"), *sections.headline(result))
    for section in sections.evaluation_sections(result):
        show_section(section)
    show("")


def print_results(
    questions: Sequence[Any], results: Sequence[Result], tools: Catalogue | None, *, as_shares: bool
) -> None:
    """`as_shares` says that the scores are log-probabilities."""
    for number, (question, result) in enumerate(zip(questions, results, strict=True), 1):
        shortlist, decision = parts(result)
        name = question.id or str(number)
        rows = [
            [
                ">" if decision and decision.index == index else " ",
                ""
                if math.isinf(score)
                else f"{math.exp(score):6.1%}"
                if as_shares
                else f"{score:.4g}",
                option,
            ]
            for score, index, option in sorted(
                zip(shortlist.scores, shortlist.indices, shortlist.options, strict=True),
                reverse=True,
            )
        ]
        if shortlist.none:
            rows.append([">" if decision and decision.index is None else " ", "", "(no tool)"])
        status = f"Kept {len(shortlist)} of {len(tools or question.options)}: {shortlist.reason}."
        status += f" Rule: {decision.rule}." if decision else ""
        show(plain(f"{name}. " * (len(questions) > 1) + question.question, "bold"))
        show(table(["", "", ""], rows, numbers=False), plain(status, "dim"), "")


def print_before_and_after(questions: Sequence[Question], decisions: "Sequence[Decision]") -> None:
    show("", plain("The first test questions, before and after pruning", "bold"))
    for question, decision in zip(questions, decisions, strict=True):
        scores = dict(zip(decision.shortlist.indices, decision.shortlist.scores, strict=True))
        drawn = Table.grid(padding=(0, 1))
        for index, option in enumerate(question.options):
            style = "green" if index in scores else "dim"
            mark = f"  keep {math.exp(scores[index]):4.0%}" if index in scores else "  drop"
            drawn.add_row(plain(mark, style), plain(option, style))
        verdict = "right" if decision.index in question.answer else "wrong"
        if scores.keys().isdisjoint(question.answer):
            verdict += "; this is one of the few misses that alpha allows"
        summary = (
            f"  {len(question.options)} options before, {len(scores)} after. "
            f"Answer: {str(decision.option).partition(':')[0]} ({verdict})"
        )
        show("", plain(question.question, "bold"), drawn, summary)
