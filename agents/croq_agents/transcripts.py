"""Read files of stored conversations."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from croq.errors import CroqError, excerpt
from croq.limits import check_nesting
from croq.readers.records import json_values
from croq.readers.sources import file_text
from croq_agents.conversation import Message, message_of

# Keys under which a record holds its messages, and under which a file holds its records.
_HOLDERS = ("messages", "conversation", "input")
_WRAPPERS = ("conversations", "threads", "values", "data")
_NAMES = ("thread_id", "conversation_id")
_CALL_KEYS = ("tool_calls", "function_call")


@dataclass(frozen=True)
class Conversation:
    """`thread` and `tools` are the record's own, if it has them."""

    place: str
    messages: list[Message]
    thread: str = ""
    tools: Any = None


def read_conversations(path: Path) -> list[Conversation]:
    if not path.is_file():
        raise CroqError(
            f"There is no file {path}. Give a JSON or JSON Lines file of conversations."
        )
    values, places = json_values(file_text(path), str(path))
    for value, place in zip(values, places, strict=True):
        check_nesting(value, place)
    if len(values) > 1 and all(map(_is_message, values)):
        values, places = [values], [str(path)]
    found = [own for pair in zip(values, places, strict=True) for own in _conversations(*pair)]
    if not any(message.role == "user" for own in found for message in own.messages):
        raise CroqError(f"{path} has no message from a user. Give LangChain or OpenAI messages.")
    return found


def _fields(value: Any) -> Mapping[str, Any]:
    """Unwrap what LangChain's `messages_to_dict` and `dumpd` write, and ignore letter case."""
    if not isinstance(value, Mapping):
        return {}
    fields = {key.strip().lower(): own for key, own in value.items()}
    inner = fields.get("kwargs" if "lc" in fields else "data")
    if "type" in fields and isinstance(inner, Mapping):
        fields = {**fields, **inner}
    roles = [key for key in ("role", "type") if isinstance(fields.get(key), str)]
    return fields | {key: fields[key].strip().lower() for key in roles}


def _is_message(value: Any) -> bool:
    fields = _fields(value)
    return not fields.keys().isdisjoint({"role", "type"}) and fields.keys().isdisjoint(_HOLDERS)


def _conversations(value: Any, place: str, thread: str = "") -> Iterator[Conversation]:
    fields = _fields(value)
    thread = next((str(fields[key]) for key in _NAMES if fields.get(key)), thread)
    held = next((fields[key] for key in _HOLDERS if isinstance(fields.get(key), list)), None)
    wrapped = next((fields[key] or [] for key in _WRAPPERS if key in fields), None)
    if held is not None:
        messages = [_message(own, f"{place}, message {n}") for n, own in enumerate(held, 1)]
        yield Conversation(place, messages, thread, fields.get("tools") or fields.get("functions"))
    elif wrapped is not None:
        yield from _conversations(wrapped, place, thread)
    elif isinstance(value, list) and any(map(_is_message, value)):
        yield from _conversations({"messages": value}, place, thread)
    elif isinstance(value, list):
        for number, own in enumerate(value, 1):
            yield from _conversations(own, f"{place}, conversation {number}")
    else:
        raise CroqError(
            f"{place}: {excerpt(value)} is no conversation. Use a list of messages, or an object "
            "with 'messages'."
        )


def _message(value: Any, place: str) -> Message:
    if not _is_message(value):
        raise CroqError(f"{place}: {excerpt(value)} is no message. Give it a 'role' or a 'type'.")
    try:
        message = message_of(fields := _fields(value))
    except (AttributeError, TypeError) as error:
        raise CroqError(f"{place}: its tool calls are not a list of calls. Fix them.") from error
    # Passed over, either would make its turn one that needed no tool.
    has_calls = any(map(fields.get, _CALL_KEYS))
    if has_calls and message.role != "model":
        who = excerpt(fields.get("role") or fields.get("type"))
        raise CroqError(f"{place} calls tools, but its role is {who}. Make that 'assistant'.")
    if has_calls and not message.calls:
        raise CroqError(f"{place}: its tool call has no name. Give it one, or remove the turn.")
    return message
