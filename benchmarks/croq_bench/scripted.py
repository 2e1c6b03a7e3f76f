"""Real `create_agent` graphs around a scripted chat model, for thousands of turns."""

import itertools
import json
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import BaseTool, StructuredTool
from langchain_core.utils.function_calling import convert_to_openai_tool

from croq import Request, Tool
from croq_agents.conversation import MORE_TOOLS

SEARCH_TOOLS = (MORE_TOOLS, "tool_search")
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PARAMETERS = {"type": "object", "properties": {"query": {"type": "string"}}}


def tools_of(catalogue: Iterable[Tool]) -> list[BaseTool]:
    return [
        StructuredTool(
            name=tool.name, description=tool.description, args_schema=_PARAMETERS, func=_done
        )
        for tool in catalogue
    ]


def _done(**_: Any) -> str:
    return "Done."


def token_counter(tools: Iterable[BaseTool]) -> Callable[[Iterable[str]], int]:
    """Return a count of the tokens in the named tools' definitions, as OpenAI's API takes them."""
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(TOKENIZER)
    texts = {tool.name: json.dumps(convert_to_openai_tool(tool)) for tool in tools}
    tokens = {name: len(tokenizer.encode(text)) for name, text in texts.items()}
    return lambda names: sum(map(tokens.__getitem__, names))


def asking(request: Request, **fields: Any) -> HumanMessage:
    """The message carries its tools where only the scripted model looks."""
    return HumanMessage(request.question, response_metadata={"needs": request.tools}, **fields)


class ScriptedModel(BaseChatModel):
    """Calls the tools that a request needs as soon as it is shown them.

    If some are hidden it searches, up to `searches` times, with the request's own words. Like a
    provider, it rejects more than `limit` tools. Each reply tells what was shown, and when.
    """

    searches: int = 2
    limit: int | None = None

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Sequence[Any], **_: Any) -> Any:
        if self.limit is not None and len(tools) > self.limit:
            raise ValueError(f"{len(tools)} tools are over the limit of {self.limit}.")
        return self.bind(shown=[getattr(tool, "name", tool) for tool in tools])

    def _generate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **bound: Any
    ) -> ChatResult:
        shown = bound.get("shown", [])
        start = max(n for n, own in enumerate(messages) if "needs" in own.response_metadata)
        request = messages[start]
        made = [call["name"] for own in messages[start:] for call in getattr(own, "tool_calls", ())]
        wanted = [name for name in request.response_metadata["needs"] if name not in made]
        names = [name for name in wanted if name in shown]
        if len(names) < len(wanted):
            names += [
                own for own in SEARCH_TOOLS if own in shown and made.count(own) < self.searches
            ]
        reply = AIMessage(
            "" if names else "Done.",
            tool_calls=[
                {"name": name, "args": {"query": request.text}, "id": f"{len(messages)}-{number}"}
                for number, name in enumerate(names)
            ],
            response_metadata={"shown": shown, "at": time.perf_counter()},
        )
        return ChatResult(generations=[ChatGeneration(message=reply)])


@dataclass(frozen=True)
class Played:
    """One turn. `shown` has the tools of each model call, and `seconds` the time up to each."""

    needs: tuple[str, ...]
    mode: str
    shown: list[list[str]]
    seconds: list[float]
    called: set[str]
    shortlist: list[str] | None
    messages: list[BaseMessage]

    @property
    def is_covered(self) -> bool:
        """Whether the first model call had every tool that the turn needs."""
        return set(self.needs) <= set(self.shown[0])

    @property
    def is_served(self) -> bool:
        return set(self.needs) <= self.called


class Player:
    """Plays turns to an agent. Its messages' ids, and so the audits, are fixed by `name`."""

    def __init__(
        self, tools: Sequence[BaseTool], *middleware: Any, name: object = "", **model: Any
    ) -> None:
        self.agent: Any = create_agent(ScriptedModel(**model), tools, middleware=middleware)
        self._ids = (f"{name}-{number}" for number in itertools.count())

    def play(self, request: Request, history: Sequence[BaseMessage] = ()) -> Played:
        began = time.perf_counter()
        state = self.agent.invoke({"messages": [*history, asking(request, id=next(self._ids))]})
        replies = [own for own in state["messages"][len(history) :] if isinstance(own, AIMessage)]
        told = state.get("tool_shortlist") or {}
        return Played(
            request.tools or (),
            told.get("mode", ""),
            [reply.response_metadata["shown"] for reply in replies],
            [reply.response_metadata["at"] - began for reply in replies],
            {call["name"] for reply in replies for call in reply.tool_calls},
            told.get("shortlist"),
            state["messages"],
        )
