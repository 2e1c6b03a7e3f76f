"""Ask a person to narrow a large shortlist."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from langgraph.types import interrupt

from croq.errors import CroqError, excerpt
from croq_agents.plans import Plan
from croq_agents.router import ToolRouter
from croq_agents.toolbox import Offer, Toolbox

CHOSEN = "a person chose these tools"
CLARIFIED = "a person said more, and these tools fit that"
QUESTION = (
    "Several tools may fit. Resume with a tool's name or a list of names, with True to keep them "
    "all, or with a few more words on what is wanted."
)


class Person:
    def __init__(self, above: int) -> None:
        if above < 1:
            raise CroqError(f"ask_above={above} is no number of tools. Use 1 or more, or None.")
        self._above = above
        self._replies: deque[tuple[object, list[str] | str]] = deque(maxlen=32)

    def is_needed(self, plan: Plan) -> bool:
        return plan["mode"] == "pruned" and len(plan["wanted"]) > self._above

    def narrow(
        self, plan: Plan, request: str, offer: Offer, router: ToolRouter, state: object
    ) -> tuple[Plan, str | None]:
        """Return the plan that the reply leads to, and the reply if it is a clarification."""
        # Middleware that retries the model calls again with the very same state.
        reply = next((own for asked, own in list(self._replies) if asked is state), None)
        if reply is None:
            reply = _ask(request, plan["shortlist"] or plan["wanted"], offer.toolbox)
            self._replies.append((state, reply))
        if isinstance(reply, list):
            return {**plan, "mode": "chosen", "reason": CHOSEN, "wanted": reply}, None
        wanted = router.plan([reply, f"{request}\n{reply}"], offer)["wanted"]
        return {**plan, "mode": "chosen", "reason": CLARIFIED, "wanted": wanted}, reply


def _ask(request: str, shortlist: Sequence[str], toolbox: Toolbox) -> list[str] | str:
    """Return the tools that the person chose, or else their clarification."""
    tools = [toolbox.catalogue.tools[toolbox.catalogue.index[name]] for name in shortlist]
    question = {
        "question": QUESTION,
        "request": request,
        "tools": [{"name": tool.name, "description": tool.description} for tool in tools],
    }
    while True:
        reply = interrupt(question)
        reply = reply.get("tools", reply) if isinstance(reply, Mapping) else reply
        if reply is True or (isinstance(reply, str) and not reply.strip()):
            return list(shortlist)
        names = reply.split(",") if isinstance(reply, str) else reply
        if isinstance(names, list | tuple | set) and all(
            found := [_find(n, toolbox) for n in names]
        ):
            return toolbox.holding(map(str, found))
        if isinstance(reply, str):
            return reply.strip()
        # An error would be raised again by every replay, and the turn could never go on.
        question = {**question, "error": f"{excerpt(reply)} is not a list of this agent's tools."}


def _find(name: Any, toolbox: Toolbox) -> str | None:
    if not isinstance(name, str) or name in toolbox:
        return name if isinstance(name, str) else None
    typed = name.strip().casefold()
    return next((own for own in toolbox.catalogue.names if own.casefold() == typed), None)
