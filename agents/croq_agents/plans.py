"""What is decided for a turn, and who decides it."""

import logging
from collections.abc import Callable, Sequence
from typing import Literal, Protocol, TypeAlias, TypedDict, TypeVar

from croq.errors import first_line
from croq_agents.toolbox import Offer, Toolbox

Result = TypeVar("Result")
logger = logging.getLogger("croq")

Mode: TypeAlias = Literal["pruned", "chosen", "unpruned", "watching", "audit", "shadow"]
# These turns are left unpruned whatever they ask, so what they call is a fair sample.
LABEL_MODES: tuple[Mode, ...] = ("watching", "audit", "shadow")


class Plan(TypedDict):
    """Plain data, since it is checkpointed with the agent's state.

    `wanted` are the tools to show, the best first. `shortlist` is the router's set if it made
    one, pruned or not, and `floor` the coverage that the router should reach. `epoch` counts the
    drift alarms so far. The model has been given more tools `asks` times, and had `seen` those
    named before the last.
    """

    mode: Mode
    reason: str
    wanted: list[str]
    shortlist: list[str] | None
    floor: float
    epoch: int
    asks: int
    seen: list[str]


def new_plan(mode: Mode, reason: str, wanted: list[str]) -> Plan:
    return Plan(
        mode=mode,
        reason=reason,
        wanted=wanted,
        shortlist=None,
        floor=0.0,
        epoch=0,
        asks=0,
        seen=[],
    )


def extended(plan: Plan, fresh: Plan) -> Plan:
    """Other middleware has changed the tools within a turn. What was shown stays."""
    wanted = union(plan["wanted"], fresh["wanted"])
    if plan["shortlist"] is None or fresh["shortlist"] is None:
        return {**plan, "wanted": wanted, "shortlist": None}
    return {**plan, "wanted": wanted, "shortlist": union(plan["shortlist"], fresh["shortlist"])}


def union(*parts: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(name for part in parts for name in part))


class Policy(Protocol):
    """A fitted router, or one that learns. Neither method raises if its scorer fails."""

    def plan(self, wordings: Sequence[str], offer: Offer, coin: float) -> Plan:
        """`coin` is the turn's random number, from 0 to 1."""

    def rank(self, text: str, toolbox: Toolbox) -> list[str]:
        """Return every tool's name, the likeliest first."""


def attempt(work: Callable[[], Result], failure: str) -> Result | None:
    """Return None, with a warning, if the work fails: the agent's request must go on."""
    try:
        return work()
    except Exception as error:
        # LangGraph steers by exceptions. They are known by name, as it need not be installed.
        if any(kind.__name__ == "GraphBubbleUp" for kind in type(error).__mro__):
            raise
        logger.warning("%s (%s: %s)", failure, type(error).__name__, first_line(error))
        logger.debug("The cause:", exc_info=True)
        return None
