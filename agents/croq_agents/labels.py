"""Decide which logged turns train, which calibrate, and which tools they can speak for."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from cpopt.ranks import exact_alpha, rows_needed
from cpopt.splits import MAX_CALIBRATION_ROWS, effective_rows
from croq.catalogue import Catalogue, Tool
from croq.errors import CroqError
from croq.presentation import digest
from croq_agents.log import TurnLog
from croq_agents.records import Record, State

# The first fit waits for this many tool-using labels over alpha: 140 at 0.05.
FIRST_FIT = 7
# A new tool is pruned once this many calibration turns over alpha had it on offer: 60 at 0.05.
SETTLING = 3
# A tool that none of a log's latest labels offered is taken as removed.
RECENT_LABELS = 500


def labels_needed(alpha: float) -> int:
    return FIRST_FIT * (rows_needed(alpha) + 1)


def uniform(*keys: str) -> float:
    """Return a number from 0 to 1 that is random, but fixed by the keys."""
    return int.from_bytes(digest(*keys)[:6]) / 2**48


@dataclass(frozen=True)
class Label:
    """`is_current` if no alarm has been raised since."""

    record: Record
    offer: tuple[Tool, ...]
    is_current: bool


def read_labels(log: TurnLog) -> tuple[State, list[Label]]:
    state, records, offers = log.read("labels", "idle labels")
    return state, [
        Label(record, offers[record.offer], record.epoch == state.epoch)
        for record in records
        if record.offer in offers
    ]


def without_latest(labels: list[Label], count: int) -> list[Label]:
    """Leave out the latest `count` tool-using labels, and the idle ones among them."""
    using = [place for place, label in enumerate(labels) if label.record.called]
    return labels[: using[-count]] if 0 < count < len(using) else labels


@dataclass(frozen=True)
class Lessons:
    """No conversation has both a turn that trains and one that calibrates.

    `pinned` tools were on offer in too few calibration turns to be pruned. `young` ones may be
    pruned, but were not on offer in most training turns.
    """

    catalogue: Catalogue
    training: list[Record]
    calibration: list[Record]
    pinned: list[str]
    young: list[str]

    @property
    def independent(self) -> int:
        """How many independent turns the calibration ones are worth."""
        return effective_rows(record.conversation for record in self.calibration)

    def are_enough(self, alpha: float) -> bool:
        return self.independent >= rows_needed(alpha)

    def check_enough(self, alpha: float) -> None:
        if not self.are_enough(alpha):
            raise CroqError(
                f"alpha={alpha} needs {rows_needed(alpha)} conversations to calibrate on, and "
                f"there are {self.independent}: about half of those that called a tool since "
                "the last drift alarm. Log or import more, or raise alpha."
            )


def plan_lessons(
    logs: Sequence[Sequence[Label]], alpha: float, never_hidden: Collection[str] = ()
) -> Lessons:
    """`logs` has each host's labels, from oldest to latest.

    Imports offer the tools that the user pins, whose calls would dilute alpha.
    """
    recent = _merged(own[-RECENT_LABELS:] for own in logs)
    # From the offer that was used last comes each tool's wording.
    offers = {label.record.offer: label.offer for label in reversed(recent)}
    tools: dict[str, Tool] = {}
    for offer in offers.values():
        for tool in offer:
            if tool.name not in never_hidden:
                tools.setdefault(tool.name, tool)
    labels = _merged(logs)
    offered = _offered_names(labels, tools)

    def tally(part: Sequence[Record]) -> Counter[str]:
        uses: Counter[str] = Counter()
        for key, count in Counter(record.offer for record in part).items():
            uses.update(dict.fromkeys(offered[key], count))
        return uses

    candidates = [
        label.record
        for label in labels
        if label.is_current
        and uniform("side", label.record.conversation) < 0.5
        and not tools.keys().isdisjoint(label.record.needed)
    ][-MAX_CALIBRATION_ROWS:]
    uses = tally(candidates)
    # Turns of one conversation are worth less, so more of them are needed.
    worth = effective_rows(own.conversation for own in candidates) / max(len(candidates), 1)
    enough = min(SETTLING * (rows_needed(alpha) + 1) / (worth or 1), len(candidates))
    settled = {name for name, count in uses.items() if count >= enough}
    # Turns from before a tool was offered cannot show that it is missed, so they do not calibrate.
    unseen, start = set(settled), 0
    for place, record in enumerate(candidates):
        if not unseen.isdisjoint(offered[record.offer]):
            unseen, start = unseen - offered[record.offer], place
    usable = [own for own in candidates[start:] if not settled.isdisjoint(own.needed)]
    calibration = _without_spare(usable, alpha)

    held_out = {record.conversation for record in calibration}
    rest = [own.record for own in labels if own.record.conversation not in held_out]
    using = [record for record in rest if not tools.keys().isdisjoint(record.called)]
    idle = [record for record in rest if not record.called]
    taught = tally(using)
    return Lessons(
        Catalogue(tools.values()),
        using + idle[max(len(idle) - len(using), 0) :],
        calibration,
        [name for name in tools if name not in settled],
        [name for name in tools if name in settled and taught[name] < len(using) / 2],
    )


def _without_spare(records: list[Record], alpha: float) -> list[Record]:
    """Let the oldest train, as long as the threshold keeps its rank.

    At alpha = 0.05, 78 turns and 59 both give the third lowest score. Of 78, that would cover
    more than was asked for, with larger sets.
    """

    def rank(start: int) -> int:
        worth = effective_rows(record.conversation for record in records[start:])
        return int((worth + 1) * exact_alpha(alpha))

    start, whole = 0, rank(0)
    while whole and rank(start + 1) >= whole:
        start += 1
    return records[start:]


def _merged(logs: Iterable[Sequence[Label]]) -> list[Label]:
    """A turn counts once, though it is in several logs or was also imported."""
    distinct: dict[str, Label] = {}
    for label in (label for own in logs for label in own):
        if label.record.id not in distinct or not label.is_current:
            distinct[label.record.id] = label
    labels = distinct.values()
    live = {tuple(own.record.wordings) for own in labels if own.record.time}
    kept = (own for own in labels if own.record.time or tuple(own.record.wordings) not in live)
    return sorted(kept, key=lambda label: label.record.time)


def _offered_names(labels: Sequence[Label], tools: Mapping[str, Tool]) -> dict[str, set[str]]:
    """Return, for each offer, which of the tools it had as they are worded now."""

    @cache
    def is_same(tool: Tool) -> bool:
        return tool.name in tools and not tools[tool.name].is_reworded_as(tool)

    offers = {label.record.offer: label.offer for label in labels}
    return {key: {tool.name for tool in own if is_same(tool)} for key, own in offers.items()}
