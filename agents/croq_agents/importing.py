"""Turn stored conversations into labels."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

from croq.catalogue import Catalogue
from croq.errors import CroqError
from croq.presentation import digest
from croq.readers.tools import read_catalogue
from croq_agents.conversation import MORE_TOOLS, Turn, latest_turn, names_of
from croq_agents.log import CONVERSATION_TURNS
from croq_agents.records import LogEntry, Record
from croq_agents.toolbox import catalogue_key, is_function
from croq_agents.transcripts import Conversation


@dataclass(frozen=True)
class _Telling:
    """One record's account of a turn. `length` is that record's number of messages."""

    id: str
    turn: Turn
    is_answered: bool
    conversation: str
    offer: str
    length: int


@dataclass
class Imported:
    """`skipped` counts the turns left out, by the reason."""

    turns: list[LogEntry] = field(default_factory=list)
    offers: dict[str, Catalogue] = field(default_factory=dict)
    skipped: Counter[str] = field(default_factory=Counter)
    unknown: Counter[str] = field(default_factory=Counter)

    def latest(self, keep: int) -> list[LogEntry]:
        """Return the turns that a log would keep, so that a running agent is not held up."""
        shelves: dict[str, deque[int]] = defaultdict(lambda: deque(maxlen=keep))
        for place, turn in enumerate(self.turns):
            shelves[turn.record.shelf].append(place)
        return [self.turns[place] for place in sorted(chain(*shelves.values()))]


def labels_of(conversations: Sequence[Conversation], tools: Catalogue | None) -> Imported:
    """`tools` were on offer in the conversations that list none of their own."""
    result = Imported()
    keys: dict[str, str] = {}
    # A log of every call to the model has each turn many times. Its longest telling counts.
    tellings: dict[str, _Telling] = {}
    for conversation in conversations:
        if (listed := repr(conversation.tools)) not in keys:
            catalogue = _offered(conversation, tools)
            keys[listed] = catalogue_key(catalogue)
            result.offers[keys[listed]] = catalogue
        for own in _tellings(conversation, keys[listed]):
            if own.id in tellings:
                result.skipped["repeat another turn"] += 1
            tellings[own.id] = max(own, tellings.get(own.id, own), key=lambda one: one.length)
    lengths: Counter[str] = Counter()
    for own in tellings.values():
        stretch = lengths[own.conversation] // CONVERSATION_TURNS
        lengths[own.conversation] += 1
        _take(own, digest(own.conversation, str(stretch)).hex(), result)
    used = {turn.record.offer for turn in result.turns}
    result.offers = {key: own for key, own in result.offers.items() if key in used}
    return result


def _offered(conversation: Conversation, tools: Catalogue | None) -> Catalogue:
    if own := conversation.tools:
        try:
            return read_catalogue(list(filter(is_function, own)) if isinstance(own, list) else own)
        except (CroqError, TypeError) as error:
            raise CroqError(f"{conversation.place}: its tools cannot be read. {error}") from error
    if tools is None:
        raise CroqError(
            f"{conversation.place} lists no tools, and the log has seen none. Give those that the "
            "agent had with --tools."
        )
    return tools


def _tellings(conversation: Conversation, offer: str) -> Iterator[_Telling]:
    """A turn's id is a hash of all that led to it, so that importing it again adds nothing."""
    messages = [message for message in conversation.messages if message.role != "other"]
    trail, asked, turns = conversation.thread, "", []
    for end, message in enumerate(messages, 1):
        trail = digest(trail, message.text, *names_of(message.calls)).hex()
        asked = trail if message.role == "user" else asked
        is_last = end == len(messages) or (message.role, messages[end].role) == ("model", "user")
        if asked and is_last:
            turns.append((asked, latest_turn(messages[:end]), message.role == "model"))
    # Many conversations open with the same greeting, so one is named by its first use of a tool.
    name = conversation.thread or next((key for key, turn, _ in turns if turn.calls), asked)
    return (_Telling(*own, name, offer, len(messages)) for own in turns)


def _take(telling: _Telling, conversation: str, result: Imported) -> None:
    turn, index = telling.turn, result.offers[telling.offer].index
    called = names_of(turn.calls)
    result.unknown.update(name for name in called if name not in index)
    known = [name for name in called if name in index]
    faults = {
        "have no reply": not telling.is_answered,
        "have no text": not turn.wordings,
        "were pruned": MORE_TOOLS in index or any(call.name == MORE_TOOLS for call in turn.calls),
        "called only tools that were not on offer": bool(called and not known),
    }
    if any(faults.values()):
        result.skipped[max(faults, key=faults.__getitem__)] += 1
        return
    record = Record(
        id=telling.id,
        mode="watching",
        conversation=conversation,
        wordings=list(turn.wordings),
        offer=telling.offer,
        called=known,
        needed=[name for name in known if name not in turn.earlier],
        counts={"imported turns": 1},
    )
    result.turns.append(LogEntry(record, "", None, 0.0))
