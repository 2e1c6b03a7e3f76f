"""What a conversation says of its latest turn, read alike in use, in the log and on import."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from croq.presentation import well_formed

# The tool with which the model asks for others.
MORE_TOOLS = "request_more_tools"
# A longer message is read by its start and its end, which bounds a turn's time and its record.
MAX_CHARACTERS = 8000
# A message longer than this says what it wants, and is read without the earlier turns.
FOLLOW_UP_CHARACTERS = 400
# How much of each earlier message a follow-up is read with, and how many requests back.
CONTEXT_CHARACTERS = 400
CONTEXT_REQUESTS = 2

_USERS, _MODELS = ("user", "human"), ("assistant", "ai", "AIMessageChunk")
_TEXT_BLOCKS = ("text", "input_text", "output_text")
_CALL_BLOCKS = ("tool_use", "tool_call", "function_call")


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Any = None


@dataclass(frozen=True)
class Message:
    role: Literal["user", "model", "other"]
    text: str = ""
    calls: Sequence[Call] = ()
    id: str = ""


@dataclass(frozen=True)
class Turn:
    """A turn runs from the user's last message to the model's final reply.

    `wordings` are that message alone and, if it may lean on them, with the messages before it.
    There are none if it has no text. `previous` is the user's message of the turn before, and
    `earlier` names the tools called before this turn, the latest first.
    """

    request: Message = Message("user")
    wordings: tuple[str, ...] = ()
    previous: str | None = None
    earlier: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)


def message_of(fields: Mapping[str, Any]) -> Message:
    """Read the fields of a LangChain, OpenAI or Anthropic message."""
    who = fields.get("role") or fields.get("type")
    content = fields.get("content")
    blocks = content if isinstance(content, list) else [content]
    typed = [block for block in blocks if isinstance(block, Mapping)]
    texts = [
        block.get("text") if isinstance(block, Mapping) else block
        for block in blocks
        if not isinstance(block, Mapping) or block.get("type", "text") in _TEXT_BLOCKS
    ]
    text = _clipped("\n".join(own for own in texts if isinstance(own, str)), MAX_CHARACTERS)
    extras = fields.get("additional_kwargs") or {}
    # LangChain's summaries and Anthropic's tool results pose as the user.
    is_posing = extras.get("lc_source") == "summarization" or any(
        block.get("type") == "tool_result" for block in typed
    )
    if who in _USERS and not is_posing:
        return Message("user", text, id=str(fields.get("id") or ""))
    if who not in (*_MODELS, "function_call"):
        return Message("other")
    made = [*(fields.get("tool_calls") or ()), *(fields.get("invalid_tool_calls") or ())]
    made = made or [
        *(extras.get("tool_calls") or ()),
        *filter(None, [fields.get("function_call"), extras.get("function_call")]),
        *(own for own in (fields, *typed) if own.get("type") in _CALL_BLOCKS),
    ]
    calls = [
        Call(str(name), call.get("args"))
        for call in made
        if (name := (call.get("function") or call).get("name"))
    ]
    return Message("model", text, calls)


def latest_turn(messages: Sequence[Message]) -> Turn:
    said = [message for message in messages if message.role != "other"]
    start = _last(said, "user")
    if start < 0:
        return Turn(calls=_calls(said))
    # The user may have written several messages since the model last spoke.
    answered = said[: _last(said[:start], "model") + 1]
    unanswered = [own.text for own in said[len(answered) : start]][-CONTEXT_REQUESTS:]
    request = said[start]
    new = _joined([*unanswered, request.text])
    context = _context(answered) if 0 < len(new) <= FOLLOW_UP_CHARACTERS else []
    whole = _clipped(_joined([*context, new]), MAX_CHARACTERS)
    before = _last(answered, "user")
    return Turn(
        request,
        tuple(dict.fromkeys(filter(None, [request.text, whole]))),
        answered[before].text if before >= 0 else None,
        names_of(reversed(_calls(answered))),
        _calls(said[start:]),
    )


def names_of(calls: Iterable[Call]) -> list[str]:
    return [name for name in dict.fromkeys(call.name for call in calls) if name != MORE_TOOLS]


def _context(answered: Sequence[Message]) -> list[str]:
    """Return the requests that no tool has served yet, and the model's last reply."""
    served = max((place for place, own in enumerate(answered) if own.calls), default=-1)
    open_requests = [own for own in answered[served + 1 :] if own.role == "user"]
    recent = [*open_requests[-CONTEXT_REQUESTS:], *answered[-1:]]
    return [_clipped(message.text, CONTEXT_CHARACTERS) for message in recent]


def _last(messages: Sequence[Message], role: str) -> int:
    return next((n for n in reversed(range(len(messages))) if messages[n].role == role), -1)


def _calls(messages: Sequence[Message]) -> list[Call]:
    return [call for message in messages for call in message.calls]


def _joined(texts: Iterable[str]) -> str:
    return "\n".join(filter(None, texts))


def _clipped(text: str, most: int) -> str:
    text = text.strip()
    return well_formed(text if len(text) <= most else f"{text[: most // 2]} {text[-most // 2 :]}")
