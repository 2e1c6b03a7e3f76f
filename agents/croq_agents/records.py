"""What the turn log holds."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from pydantic import BaseModel, Field

from cpopt.drift import DriftTest
from croq.errors import CroqError
from croq.presentation import digest
from croq_agents.plans import LABEL_MODES, Mode

# Each shelf is bounded apart, so that idle chat and pruned turns never push the labels out.
Shelf: TypeAlias = Literal["labels", "idle labels", "others"]
KEEP = 5000


class Record(BaseModel):
    """One turn, as of its latest model call.

    Only a label keeps its text, and the key of the tools on `offer`. `needed` are the `called`
    tools that the router had to find, since nothing else kept them. `missed` are those that its
    shortlist lacked, or None if it made none. `counts` are its part of the totals. An import has
    no `time`.
    """

    id: str
    mode: Mode
    time: float = 0.0
    conversation: str = ""
    epoch: int = 0
    wordings: list[str] = []
    offer: str = ""
    called: list[str] = []
    needed: list[str] = []
    missed: list[str] | None = None
    counts: dict[str, int] = {}

    @property
    def is_label(self) -> bool:
        return self.mode in LABEL_MODES

    @property
    def is_audited(self) -> bool:
        """Whether it shows a hit or a miss."""
        return self.is_label and self.missed is not None and bool(self.needed)

    @property
    def shelf(self) -> Shelf:
        return ("labels" if self.called else "idle labels") if self.is_label else "others"


@dataclass(frozen=True)
class LogEntry:
    """A record on its way into the log.

    It joins the conversation of the latest turn whose `link` it `follows`, or else starts one
    under the name in its record. `floor` is the coverage that its router should reach.
    """

    record: Record
    link: str
    follows: str | None
    floor: float


def link_of(thread: str, request: str) -> str:
    """Without a thread, a conversation is followed by the text of its previous request."""
    return digest(thread or "", "" if thread else request).hex()


class Fitting(BaseModel):
    """The latest fit. `labels` and `epoch` are the log's when it began."""

    number: int
    epoch: int
    labels: int
    time: float
    training: int
    calibration: int
    tools: int
    pinned: list[str]
    coverage_range: tuple[float, float]


class Options(BaseModel):
    """The settings of the agent that started last."""

    alpha: float = 0.05
    audit: float = 0.1
    shadow: bool = False
    scorers: list[str] = []
    pinned: list[str] = []
    keep: int = KEEP


def shared_options(
    logs: Sequence[Options], alpha: float | None, scorers: list[str] | None
) -> tuple[float, list[str]]:
    """Return the alpha and the scorers that are given, or else those that the logs agree on."""
    alphas = {own.alpha for own in logs} if alpha is None else {alpha}
    used = {tuple(scorers)} if scorers else {tuple(own.scorers) for own in logs if own.scorers}
    for flag, values in (("--alpha", alphas), ("--scorer", used)):
        if len(values) > 1:
            raise CroqError(f"The logs differ in {flag}: {sorted(map(str, values))}. Give one.")
    specs = list(next(iter(used), ()))
    if not scorers and any(spec.startswith("py:") for spec in specs):
        raise CroqError(
            "The agent scores with a function, and none is imported because a file names it. "
            "Pass it again: --scorer py:MODULE:FUNCTION."
        )
    return alphas.pop(), specs


class State(BaseModel):
    """`epoch` counts the alarms, and `labels` the tool-using labels since the last."""

    options: Options = Options()
    epoch: int = 0
    alarm_time: float | None = None
    labels: int = 0
    drift: DriftTest = DriftTest()
    fit: Fitting | None = None
    fit_error: str | None = None
    totals: Counter[str] = Field(default_factory=Counter)

    @property
    def valid_fit(self) -> Fitting | None:
        return self.fit if self.fit and self.fit.epoch == self.epoch else None
