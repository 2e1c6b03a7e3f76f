"""From a plan to the tools of one model call: pins, the provider's limit, and asking for more."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.tools import BaseTool, StructuredTool

from croq.errors import CroqError
from croq_agents.conversation import MORE_TOOLS, Call
from croq_agents.plans import Plan, Policy
from croq_agents.toolbox import Describer, Offer

# OpenAI's limit.
MAX_TOOLS = 128
# The first time that the model says what it lacks, it gets this many tools; after that, all.
FIRST_ASK = 20
_DESCRIPTION = "Some tools are hidden. If none here fits, say what you need to get more."


def more_tools_tool() -> BaseTool:
    """It does nothing when run: the next model call finds its call among the messages."""

    def run(**_: Any) -> str:
        return "You now have more tools. If none of them fits, ask again."

    async def arun(**_: Any) -> str:
        return run()

    return StructuredTool(
        name=MORE_TOOLS,
        description=_DESCRIPTION,
        args_schema={"type": "object", "properties": {"need": {"type": "string"}}},
        func=run,
        coroutine=arun,
    )


@dataclass(frozen=True)
class Step:
    """The tools handed to one model call. `names` has None for each that is not ours to prune."""

    tools: Sequence[Any]
    names: Sequence[str | None]
    offer: Offer

    def tools_for(self, shown: Collection[str]) -> list[Any]:
        """Return them in the order handed, which keeps a provider's prompt cache warm."""
        wanted = {None, *shown, *[MORE_TOOLS] * (len(shown) < len(self.offer.toolbox))}
        return [tool for tool, name in zip(self.tools, self.names, strict=True) if name in wanted]


class Selector:
    def __init__(self, pinned: Any, max_tools: int | None) -> None:
        if max_tools is not None and (max_tools < 2 or max_tools % 1):
            raise CroqError(
                f"max_tools={max_tools} is no provider's limit. Use 2 or more, or None."
            )
        self.max_tools, self.describer = max_tools, Describer()
        several = isinstance(pinned, Iterable) and not isinstance(pinned, str | BaseTool | Mapping)
        self.pinned = {
            own if isinstance(own, str) else self.name(own)
            for own in (pinned if several else filter(None, [pinned]))
        }

    def name(self, tool: Any) -> str:
        return self.describer.entry(tool).tool.name

    def step(
        self,
        tools: Sequence[Any],
        names: Iterable[str | None],
        kept: Sequence[str],
        earlier: Sequence[str],
        reserved: int = 0,
    ) -> Step:
        """`reserved` counts the tools that will be added to the request later."""
        ours = [None if self._passes(*own) else own[1] for own in zip(tools, names, strict=True)]
        toolbox = self.describer.toolbox(
            tool for tool, name in zip(tools, ours, strict=True) if name not in (None, MORE_TOOLS)
        )
        fixed, can_ask = ours.count(None) + reserved, MORE_TOOLS in ours
        places = len(toolbox) if self.max_tools is None else int(self.max_tools) - fixed
        if places < min(len(toolbox), 1 + can_ask):
            raise CroqError(
                f"{fixed} tools are pinned or cannot be pruned, and max_tools={self.max_tools} "
                "leaves no room for the others. Pin fewer, or raise max_tools."
            )
        return Step(tools, ours, Offer(toolbox, places, can_ask, kept, earlier))

    def _passes(self, tool: Any, name: str | None) -> bool:
        """A catalogue cannot hold a padded name, nor a user's tool that is named like ours."""
        if name == MORE_TOOLS:
            return getattr(tool, "description", None) != _DESCRIPTION
        return name is None or name in self.pinned or name != name.strip()


def asks_among(calls: Iterable[Call]) -> list[str]:
    """Return what the model said it needs, each time that it asked for more."""
    said = (call.arguments for call in calls if call.name == MORE_TOOLS)
    values = (own.values() if isinstance(own, Mapping) else () for own in said)
    return [" ".join(text for text in own if isinstance(text, str)).strip() for own in values]


def widened(plan: Plan, need: str, request: str, offer: Offer, policy: Policy) -> Plan:
    """Add the tools not yet shown that best meet the model's need."""
    shown = offer.fill(plan["wanted"])
    seen = {*plan["seen"], *shown}
    unseen = [name for name in policy.rank(need or request, offer.toolbox) if name not in seen]
    if need and not plan["asks"]:
        unseen = unseen[:FIRST_ASK]
    # Under a limit, tools that the model has passed over give way, apart from the very best.
    best = plan["wanted"][: offer.places // 4]
    wanted = offer.toolbox.holding([*best, *unseen, *plan["wanted"], *plan["seen"]])
    return {**plan, "wanted": wanted, "seen": sorted(seen), "asks": plan["asks"] + 1}
