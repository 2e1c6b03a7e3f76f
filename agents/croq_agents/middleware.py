"""`ConformalToolMiddleware`: prune the tools of an agent made by `create_agent`."""

import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, NotRequired, Self, cast

from langchain.agents.middleware.types import (
    AgentMiddleware,
    AgentState,
    ExtendedModelResponse,
    ModelRequest,
    ModelResponse,
    OmitFromInput,
    PrivateStateAttr,
)
from langchain_core.messages import HumanMessage
from langchain_core.runnables.config import run_in_executor
from langchain_core.tools import BaseTool
from langgraph.runtime import Runtime
from langgraph.types import Command

from croq.estimator import Croq
from croq.specs import Spec
from croq.storage import StrPath
from croq_agents.asking import Person
from croq_agents.conversation import message_of, names_of
from croq_agents.labels import uniform
from croq_agents.learner import Learner
from croq_agents.plans import extended, logger, union
from croq_agents.progress import Progress, ToolShortlist, counts_of, log_entry, missed_in
from croq_agents.records import KEEP, Options
from croq_agents.requests import conversation_in, names_in, opening_of, output_tools
from croq_agents.router import ToolRouter, turn_of
from croq_agents.selection import MAX_TOOLS, Selector, Step, asks_among
from croq_agents.toolbox import Offer


def _latest(_: Any, new: Any) -> Any:
    """Lets agents that run side by side each report, where a plain field would refuse."""
    return new


class ShortlistState(AgentState[Any]):
    tool_shortlist: NotRequired[Annotated[ToolShortlist | None, OmitFromInput, _latest]]
    croq_turn: NotRequired[Annotated[Progress | None, PrivateStateAttr, _latest]]


@dataclass(frozen=True)
class _Call:
    """One model call: its narrowed request, and a person's words if they added some."""

    request: ModelRequest[Any]
    progress: Progress
    offer: Offer
    said: list[HumanMessage]


class ConformalToolMiddleware(AgentMiddleware[ShortlistState, Any, Any]):
    """Show the model only the tools that its turn may need.

    They hold those that it does need with probability at least 1 - alpha, if the request is like
    the ones that `router` was fitted on. `router` is a saved fit or a fitted `Croq`; without
    labels, use `learning`. This is no access control: a hidden tool still runs if it is called.

    `pinned` tools are always shown. With `more_tools`, the model can ask for hidden ones. No
    request has more than `max_tools`. A shortlist of more than `ask_above` tools raises an
    interrupt, for a person to narrow it. The state's "tool_shortlist" tells what was shown.
    """

    state_schema = ShortlistState

    def __init__(
        self,
        router: StrPath | Croq | Learner,
        *,
        pinned: Any = (),
        more_tools: bool = True,
        max_tools: int | None = MAX_TOOLS,
        ask_above: int | None = None,
    ) -> None:
        self._person = None if ask_above is None else Person(ask_above)
        self.router = ToolRouter(
            router, (), pinned=pinned, more_tools=more_tools, max_tools=max_tools
        )
        self.tools = self.router.tools
        self._learner = router if isinstance(router, Learner) else None
        self._extra_tokens = sum(self.router.selector.describer.entry(t).tokens for t in self.tools)
        self._unchecked_pins = self.router.selector.pinned

    @classmethod
    def learning(
        cls,
        folder: StrPath,
        *,
        alpha: float = 0.05,
        audit: float = 0.1,
        shadow: bool = False,
        scorer: Spec | Sequence[Spec] | None = None,
        keep: int = KEEP,
        device: str = "auto",
        dtype: str = "auto",
        pinned: Any = (),
        more_tools: bool = True,
        max_tools: int | None = MAX_TOOLS,
        ask_above: int | None = None,
    ) -> Self:
        """Learn a router from the agent's own turns, which are logged in `folder`.

        With probability at least 1 - alpha, a shortlist holds the tools that the agent would
        have called if it had been shown all of them, or as many as `max_tools` allows.

        The `audit` share of turns stays unpruned, to check and to teach the router. With `shadow`
        they all do. `scorer`, `device` and `dtype` are as for `Croq`. The log keeps the latest
        `keep` turns of each kind.
        """
        names = sorted(Selector(pinned, max_tools).pinned)
        options = Options(alpha=alpha, audit=audit, shadow=shadow, pinned=names, keep=keep)
        learner = Learner.open(folder, scorer, options, device=device, dtype=dtype)
        return cls(
            learner, pinned=names, more_tools=more_tools, max_tools=max_tools, ask_above=ask_above
        )

    def wait(self) -> None:
        """Return once no fit is running in this process. Only tests and scripts need this."""
        if self._learner:
            self._learner.wait()

    def before_agent(self, state: ShortlistState, runtime: Runtime[Any]) -> dict[str, Any]:
        before = state.get("croq_turn")
        progress = Progress(
            id=uuid.uuid4().hex,
            version=self._version(),
            # These outlast a summary that takes the place of the messages that called them.
            earlier=union(before["called"], before["earlier"]) if before else [],
            called=[],
            needed=[],
            asks=[],
            offers=[],
            counts={},
        )
        return {"croq_turn": progress, "tool_shortlist": None}

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ExtendedModelResponse[Any]:
        call = self._narrow(request)
        return self._observe(call, handler(call.request))

    async def abefore_agent(self, state: ShortlistState, runtime: Runtime[Any]) -> dict[str, Any]:
        return await run_in_executor(None, self.before_agent, state, runtime)

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ExtendedModelResponse[Any]:
        call = await run_in_executor(None, self._narrow, request)
        return await run_in_executor(None, self._observe, call, await handler(call.request))

    def _version(self) -> str:
        return self._learner.version() if self._learner and self._person else ""

    def _narrow(self, request: ModelRequest[Any]) -> _Call:
        state = cast(ShortlistState, request.state)
        progress: Progress = {
            **(state.get("croq_turn") or self.before_agent(state, request.runtime)["croq_turn"])
        }
        if "opening" not in progress:
            turn = turn_of(conversation_in(request))
            progress["opening"] = opening_of(turn)
            progress["earlier"] = union(names_of(turn.calls), turn.earlier, progress["earlier"])
        step = self._step(request, progress)
        offer, wordings = step.offer, progress["opening"]["wordings"]
        said = self._plan(progress, offer, state)
        plan = progress["plan"]
        for need in progress["asks"][plan["asks"] :]:
            plan = self.router.widen(plan, need, wordings, offer)
        shown = offer.fill(plan["wanted"])
        # The rest of a long ranking would only weigh down every checkpoint.
        progress["plan"] = {
            **plan,
            "wanted": union(plan["wanted"][: self.router.selector.max_tools], shown),
        }
        narrowed = request.override(
            tools=step.tools_for(shown), messages=[*request.messages, *said]
        )
        return _Call(narrowed, progress, offer, said)

    def _plan(self, progress: Progress, offer: Offer, state: object) -> list[HumanMessage]:
        """Plan a turn at its first call, and again for other tools. Return what a person said."""
        opening, offers, key = progress["opening"], progress["offers"], offer.toolbox.key
        if offers and (key in offers or not offer.toolbox):
            return []
        plan = self.router.plan(opening["wordings"], offer, uniform("audit", opening["draw"]))
        said = None
        if offers:
            plan = extended(progress["plan"], plan)
        elif self._person and offer.toolbox:
            # If the router changed while a person thought it over, their reply must still be read.
            is_changed = progress["version"] not in ("", self._version())
            if is_changed or self._person.is_needed(plan):
                request = "".join(opening["wordings"][:1])
                plan, said = self._person.narrow(plan, request, offer, self.router, state)
        progress["plan"], progress["offers"] = plan, offers + [key] * bool(offer.toolbox)
        return [HumanMessage(said)] if said else []

    def _step(self, request: ModelRequest[Any], progress: Progress) -> Step:
        names = [tool.name if isinstance(tool, BaseTool) else None for tool in request.tools]
        absent, self._unchecked_pins = self._unchecked_pins.difference(names), set()
        if absent:
            logger.warning("pinned names %s, but the agent has no such tool.", sorted(absent))
        kept = [*names_in(request.tool_choice), *progress["called"]]
        reserved = output_tools(request.response_format)
        return self.router.selector.step(request.tools, names, kept, progress["earlier"], reserved)

    def _observe(self, call: _Call, response: ModelResponse[Any]) -> ExtendedModelResponse[Any]:
        offer, before = call.offer, call.progress
        calls = [own for message in response.result for own in message_of(vars(message)).calls]
        called = offer.toolbox.holding(own.name for own in calls)
        free, counts = set(offer.fill([])), counts_of(offer, before["plan"], self._extra_tokens)
        progress: Progress = {
            **before,
            "called": union(before["called"], called),
            "needed": union(before["needed"], [name for name in called if name not in free]),
            "asks": before["asks"] + asks_among(calls if offer.can_ask else ()),
            "counts": dict(Counter(before["counts"]) + counts),
        }
        # Any call may be the turn's last: a tool can hand over to another agent, or raise.
        if self._learner:
            self._learner.note(log_entry(progress))
        plan = progress["plan"]
        shortlist = ToolShortlist(
            mode=plan["mode"],
            reason=plan["reason"],
            tools=[tool.name for tool in call.request.tools if isinstance(tool, BaseTool)],
            offered=len(offer.toolbox),
            shortlist=plan["shortlist"],
            missed=missed_in(progress) or [],
            asks=len(progress["asks"]),
        )
        return ExtendedModelResponse(
            replace(response, result=[*call.said, *response.result]),
            Command(update={"croq_turn": progress, "tool_shortlist": shortlist}),
        )
