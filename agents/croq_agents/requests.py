"""What LangChain's request for a model call says, beyond its tools."""

import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from langchain.agents.middleware.types import ModelRequest
from langchain.agents.structured_output import AutoStrategy, ProviderStrategy, ToolStrategy
from langchain_core.runnables.config import ensure_config

from croq.presentation import digest
from croq_agents.conversation import Turn
from croq_agents.progress import Opening
from croq_agents.records import link_of


def conversation_in(request: ModelRequest[Any]) -> list[Any]:
    """Leave out what other middleware has added for this call, unless it rewrote the request."""
    stored = {message.id for message in request.state["messages"]}
    asked = [message.id for message in request.state["messages"] if message.type == "human"][-1:]
    kept = [message for message in request.messages if message.id in stored]
    return kept if any(message.id in asked for message in kept) else request.messages


def opening_of(turn: Turn) -> Opening:
    thread = str(ensure_config().get("configurable", {}).get("thread_id") or "")
    request = turn.request
    return Opening(
        wordings=list(turn.wordings),
        # LangGraph gives each message a random id, which a replay keeps.
        draw=digest(thread, request.id or uuid.uuid4().hex, request.text).hex(),
        link=link_of(thread, request.text),
        follows=link_of(thread, turn.previous or "") if thread or turn.previous else None,
    )


def names_in(choice: Any) -> Iterator[str]:
    """Providers write a forced tool in many shapes, but each holds its name."""
    if isinstance(choice, str):
        yield choice
    elif isinstance(choice, Mapping | list | tuple):
        for part in choice.values() if isinstance(choice, Mapping) else choice:
            yield from names_in(part)


def output_tools(response_format: Any) -> int:
    """Return how many tools LangChain may add, after all middleware, for structured output."""
    if response_format is None or isinstance(response_format, ProviderStrategy):
        return 0
    if isinstance(response_format, ToolStrategy):
        return len(response_format.schema_specs)
    is_auto = isinstance(response_format, AutoStrategy)
    return len(ToolStrategy(response_format.schema if is_auto else response_format).schema_specs)
