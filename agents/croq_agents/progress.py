"""A turn under way, as the agent's state holds it, and what it leaves for the user and the log."""

import time
from collections import Counter
from typing import NotRequired, TypedDict

from croq_agents.plans import LABEL_MODES, Mode, Plan
from croq_agents.records import LogEntry, Record
from croq_agents.toolbox import Offer


class ToolShortlist(TypedDict):
    """`tools` were shown to the model at its latest call, of the `offered` ones.

    `shortlist` is the router's set, the best first, or None if it made none. `missed` are the
    tools that the model has called in this turn although that set lacked them, and `asks`
    counts its calls for more tools.
    """

    mode: Mode
    reason: str
    tools: list[str]
    offered: int
    shortlist: list[str] | None
    missed: list[str]
    asks: int


class Opening(TypedDict):
    """What the first model call of a turn reads from its messages.

    `draw` seeds the turn's random choices, and names the conversation if the turn starts one.
    """

    wordings: list[str]
    draw: str
    link: str
    follows: str | None


class Progress(TypedDict):
    """`version` is the router's when the turn began. `asks` has what the model said it needs.

    `offers` are the keys of the toolboxes that the plan has been made for.
    """

    id: str
    version: str
    earlier: list[str]
    called: list[str]
    needed: list[str]
    asks: list[str]
    offers: list[str]
    counts: dict[str, int]
    opening: NotRequired[Opening]
    plan: NotRequired[Plan]


def missed_in(progress: Progress) -> list[str] | None:
    shortlist = progress["plan"]["shortlist"]
    return None if shortlist is None else [n for n in progress["needed"] if n not in shortlist]


def log_entry(progress: Progress) -> LogEntry:
    plan, opening = progress["plan"], progress["opening"]
    is_label = plan["mode"] in LABEL_MODES
    record = Record(
        id=progress["id"],
        mode=plan["mode"],
        time=time.time(),
        conversation=opening["draw"],
        epoch=plan["epoch"],
        wordings=opening["wordings"] if is_label else [],
        offer=progress["offers"][0] if is_label else "",
        called=progress["called"],
        needed=progress["needed"],
        missed=missed_in(progress),
        counts={
            **progress["counts"],
            f"{plan['mode']} turns": 1,
            "tool-using turns": int(bool(progress["called"])),
            "turns that asked": int(bool(progress["asks"])),
        },
    )
    return LogEntry(record, opening["link"], opening["follows"], plan["floor"])


def counts_of(offer: Offer, plan: Plan, extra_tokens: int) -> Counter[str]:
    """Count a model call's tools and their tokens. The tool that asks takes `extra_tokens`."""
    tokens = offer.toolbox.tokens
    shown = {"offered": list(tokens), "shown": offer.fill(plan["wanted"])}
    if plan["mode"] == "shadow" and plan["shortlist"] is not None:
        shown |= {"offered in shadow": list(tokens), "in shadow": offer.fill(plan["shortlist"])}
    counts = Counter({"calls": 1, "crowded calls": int(offer.is_crowded)})
    for kind, names in shown.items():
        extra = offer.can_ask and len(names) < len(tokens)
        counts[f"tools {kind}"] = len(names) + extra
        counts[f"tokens {kind}"] = sum(map(tokens.__getitem__, names)) + extra * extra_tokens
    return counts
