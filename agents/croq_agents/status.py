"""What a turn log says of its agent."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, TypeAlias, get_args

from cpopt.metrics import Estimate, proportion
from croq.reports.console import Section
from croq_agents.labels import labels_needed
from croq_agents.log import TurnLog
from croq_agents.plans import Mode
from croq_agents.records import Fitting, Record, State

Phase: TypeAlias = Literal["watching", "pruning", "shadow", "paused"]
MOST_MISSED = 10


@dataclass(frozen=True)
class Missed:
    """Audits show every miss. A pruned turn shows one only if the model found the tool anyway."""

    name: str
    audited: int
    missed_in_audits: int
    missed_when_pruned: int


@dataclass(frozen=True)
class Status:
    """Savings are over all model calls, audits included, against showing every tool."""

    phase: Phase
    explanation: str
    alpha: float
    turns: int
    tool_using_turns: int
    turns_by_mode: dict[str, int]
    imported_turns: int
    turns_that_asked: int
    audited_turns: int
    coverage: Estimate | None
    tools_offered: float
    tools_shown: float
    tokens_saved: int
    share_saved: float
    share_saved_in_shadow: float | None
    alarms: int
    router: dict[str, object] | None
    most_missed: list[Missed]
    notes: list[str]


def status_of(log: TurnLog) -> Status:
    state, records, _ = log.read("labels", "others")
    totals, fit = state.totals, state.valid_fit
    # While pruning is paused, the turns that led to the alarm are the ones worth seeing.
    scored = [record for record in records if record.missed is not None]
    epoch = state.epoch if fit else max((record.epoch for record in scored), default=0)
    scored = [record for record in scored if record.epoch == epoch]
    audited = [record for record in scored if record.is_audited]
    hits, groups = [not own.missed for own in audited], [own.conversation for own in audited]
    by_mode = {mode: totals[f"{mode} turns"] for mode in get_args(Mode)}
    phase: Phase = "paused" if state.epoch else "watching"
    phase = ("shadow" if state.options.shadow else "pruning") if fit else phase
    saved, calls = totals["tokens offered"] - totals["tokens shown"], max(totals["calls"], 1)
    shadowed = totals["tokens offered in shadow"]
    return Status(
        phase=phase,
        explanation=_explanation(phase, state),
        alpha=state.options.alpha,
        turns=sum(by_mode.values()),
        tool_using_turns=totals["tool-using turns"],
        turns_by_mode={mode: count for mode, count in by_mode.items() if count},
        imported_turns=totals["imported turns"],
        turns_that_asked=totals["turns that asked"],
        audited_turns=len(audited),
        coverage=proportion(hits, groups=groups) if audited else None,
        tools_offered=totals["tools offered"] / calls,
        tools_shown=totals["tools shown"] / calls,
        tokens_saved=saved,
        share_saved=saved / max(totals["tokens offered"], 1),
        share_saved_in_shadow=1 - totals["tokens in shadow"] / shadowed if shadowed else None,
        alarms=state.epoch,
        router=fit.model_dump(exclude={"epoch", "labels"}) if fit else None,
        most_missed=_most_missed(scored),
        notes=list(_notes(state, fit)),
    )


def _when(time: float | None) -> str:
    return f"{datetime.fromtimestamp(time or 0, UTC):%Y-%m-%d %H:%M} UTC"


def _explanation(phase: Phase, state: State) -> str:
    if fit := state.valid_fit:
        use = (
            f"{state.options.audit:.0%} of turns audit it"
            if phase == "pruning"
            else "it only reports"
        )
        return (
            f"Router {fit.number} was fitted at {_when(fit.time)}, on {fit.training:,} turns, and "
            f"calibrated on {fit.calibration:,}; {use}."
        )
    cause = ""
    if phase == "paused":
        cause = f"Audits at {_when(state.alarm_time)} showed that coverage had fallen. "
    needed = labels_needed(state.options.alpha)
    if state.labels < needed:
        return f"{cause}A fit needs {needed} tool-using turns, and has {state.labels}."
    return (
        f"{cause}There are {state.labels:,} tool-using turns. A running agent fits on them as soon "
        "as they come from enough separate conversations."
    )


def _notes(state: State, fit: Fitting | None) -> Iterator[str]:
    if state.totals["crowded calls"]:
        yield (
            "The agent has more tools than one request may hold. An unpruned turn sees the "
            "likeliest that fit, so the promise is to hold what the agent would call among those."
        )
    if fit and fit.pinned:
        yield (
            f"{len(fit.pinned)} tools are always shown until enough audits had them on offer: "
            f"{', '.join(fit.pinned[:5])}{', …' * (len(fit.pinned) > 5)}."
        )
    if state.fit_error:
        yield f"The last fit failed ({state.fit_error})"


def _most_missed(scored: list[Record]) -> list[Missed]:
    audited = Counter(name for own in scored if own.is_label for name in own.needed)
    in_audits, when_pruned = (
        Counter(name for own in scored if own.is_label == is_label for name in own.missed or ())
        for is_label in (True, False)
    )
    return [
        Missed(name, audited[name], in_audits[name], when_pruned[name])
        for name, _ in (in_audits + when_pruned).most_common(MOST_MISSED)
    ]


def sections(status: Status) -> Iterator[Section]:
    own, coverage = status, "no audited turn has needed a tool yet"
    if seen := own.coverage:
        coverage = (
            f"{seen.value:.1%} of {own.audited_turns:,} turns "
            f"(95% interval {seen.low:.1%} to {seen.high:.1%})"
        )
    modes = ", ".join(f"{count:,} {mode}" for mode, count in own.turns_by_mode.items())
    rows = [
        ["Turns seen", f"{own.turns:,}" + f" ({modes})" * bool(modes)],
        ["Turns that called a tool", f"{own.tool_using_turns:,}"],
        ["Turns that asked for more", f"{own.turns_that_asked:,}"],
        *[["Turns imported", f"{own.imported_turns:,}"]] * bool(own.imported_turns),
        ["Promised coverage", f"{1 - own.alpha:.1%}"],
        ["Audited coverage", coverage],
        ["Drift alarms", f"{own.alarms}"],
        ["Tools shown a call", f"{own.tools_shown:.1f} of {own.tools_offered:.1f}"],
        [
            "Prompt tokens saved",
            f"about {own.tokens_saved:,} ({own.share_saved:.0%} of the tools')",
        ],
    ]
    if own.share_saved_in_shadow is not None:
        rows.append(["Shadow shortlists would save", f"{own.share_saved_in_shadow:.0%}"])
    yield Section(f"Phase: {own.phase}", ["", ""], rows, "\n".join([own.explanation, *own.notes]))
    if own.most_missed:
        yield Section(
            "Most missed tools",
            ["Tool", "Missed in audits", "Called though hidden"],
            [
                [
                    tool.name,
                    f"{tool.missed_in_audits} of {tool.audited}",
                    f"{tool.missed_when_pruned}",
                ]
                for tool in own.most_missed
            ],
            "Pin a tool that must not be missed, or improve its description.",
        )
