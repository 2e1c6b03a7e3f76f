"""`ToolRouter`: from messages to the tools worth binding."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from langchain_core.messages import BaseMessage, convert_to_messages
from langchain_core.runnables import Runnable, RunnableConfig

from croq.errors import CroqError
from croq.estimator import Croq
from croq.storage import StrPath
from croq_agents.conversation import Turn, latest_turn, message_of, names_of
from croq_agents.fitted import FittedRouter
from croq_agents.learner import Learner
from croq_agents.plans import Plan, Policy, logger, new_plan
from croq_agents.selection import MAX_TOOLS, Selector, asks_among, more_tools_tool, widened
from croq_agents.toolbox import Offer, is_function

# LangGraph leaves out of its message stream whatever a model says under this tag.
_UNSTREAMED: RunnableConfig = {"tags": ["nostream"], "run_name": "tool_shortlist"}
CUT = "; the set is cut to the limit on tools"


def turn_of(messages: Any) -> Turn:
    """Take a text, a message, several, a prompt value, or a state with "messages"."""
    if isinstance(messages, Mapping) and "messages" in messages:
        messages = messages["messages"]
    is_one = isinstance(messages, str | BaseMessage | Mapping)
    listed = convert_to_messages([messages] if is_one else messages)
    return latest_turn([message_of(vars(message)) for message in listed])


class ToolRouter(Runnable[Any, list[Any]]):
    """Return the tools that a conversation's latest turn may need, in the order given.

    They hold those that it does need with probability at least 1 - alpha, if the request is like
    the ones that `router` was fitted on. `router` is a saved fit or a fitted `Croq`.

    `pinned` tools, those already called, and a provider's own tools are always returned, and
    never more than `max_tools` in all. With `more_tools`, the model also gets a tool that asks
    for others; run the calls with `self.tools`, which has it.
    """

    def __init__(
        self,
        router: StrPath | Croq | Learner,
        tools: Sequence[Any],
        *,
        pinned: Any = (),
        more_tools: bool = False,
        max_tools: int | None = MAX_TOOLS,
    ) -> None:
        self.selector = Selector(pinned, max_tools)
        self.tools = [*[more_tools_tool()] * more_tools, *tools]
        self._names = [self.selector.name(own) if is_function(own) else None for own in self.tools]
        if tools and (absent := self.selector.pinned - {*self._names}):
            raise CroqError(f"pinned names {min(absent)!r}, which is not among the tools. Add it.")
        self.policy: Policy = router if isinstance(router, Learner) else _opened(router)
        # A turn's later steps ask again, and need not be scored again.
        self._plans = lru_cache(maxsize=256)(lambda *_: list[Plan]())
        self._was_cut = False

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> list[Any]:
        return self._call_with_config(self._select, input, config)

    def plan(self, wordings: Sequence[str], offer: Offer, coin: float = 1.0) -> Plan:
        """Decide a turn's tools, in a run of its own for tracers to see."""
        if not offer.toolbox:
            return new_plan("unpruned", "there are no tools to prune", [])
        plan: Plan = self._call_with_config(  # type: ignore[assignment]
            lambda texts: self.policy.plan(texts, offer, coin),  # type: ignore[arg-type]
            wordings,
            _UNSTREAMED,
        )
        if plan["mode"] != "pruned" or offer.has_room_for(plan["wanted"]):
            return plan
        if not self._was_cut:
            self._was_cut = True
            logger.warning(
                "A shortlist of %d tools is over max_tools=%s, so its least likely tools are left "
                "out, and the promise does not cover them. Fit on more requests, or raise alpha.",
                len(plan["wanted"]),
                self.selector.max_tools,
            )
        return {**plan, "reason": plan["reason"] + CUT}

    def widen(self, plan: Plan, need: str, wordings: Sequence[str], offer: Offer) -> Plan:
        if not offer.toolbox:
            return plan
        return self._call_with_config(  # type: ignore[return-value]
            lambda _: widened(plan, need, "".join(wordings[-1:]), offer, self.policy),  # type: ignore[arg-type]
            need,
            _UNSTREAMED,
        )

    def _select(self, messages: Any) -> list[Any]:
        turn = turn_of(messages)
        step = self.selector.step(self.tools, self._names, names_of(turn.calls), turn.earlier)
        made = self._plans(turn.request.id, turn.wordings)
        if not (made and turn.calls):
            made[:] = [self.plan(turn.wordings, step.offer)]
        plan = made[0]
        for need in asks_among(turn.calls) if step.offer.can_ask else ():
            plan = self.widen(plan, need, turn.wordings, step.offer)
        return step.tools_for(step.offer.fill(plan["wanted"]))


def _opened(router: StrPath | Croq) -> FittedRouter:
    model = router if isinstance(router, Croq) else Croq.load(router, cache=False)
    model.check_fitted()
    fitted = FittedRouter(model.fit_)
    fitted.warm_up()
    return fitted
