"""The turn log: one SQLite file, private to its owner and shared by its processes."""

import json
import os
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import get_args

from filelock import FileLock

from cpopt.drift import DriftTest
from croq.catalogue import Catalogue, Tool
from croq.errors import CroqError
from croq.storage import StrPath
from croq_agents.records import LogEntry, Record, Shelf, State
from croq_agents.toolbox import tool_key

FILE = "turns.sqlite"
FORMAT_VERSION = 1
LOCK_SECONDS = 30
# A conversation that runs on, such as a chat channel, counts as a new one after so many turns.
CONVERSATION_TURNS = 10
TRIM_EVERY = 50
# Offers that no label names yet may belong to turns that are under way.
SPARE_OFFERS = 1000

_SCHEMA = f"""
    BEGIN;
    CREATE TABLE state (value TEXT NOT NULL);
    INSERT INTO state VALUES ('{{}}');
    CREATE TABLE tools (key TEXT PRIMARY KEY, definition TEXT NOT NULL);
    CREATE TABLE offers (key TEXT PRIMARY KEY, used REAL NOT NULL, tools TEXT NOT NULL);
    CREATE TABLE turns (
        id TEXT UNIQUE, time REAL, shelf TEXT, conversation TEXT, link TEXT, offer TEXT,
        is_miss INTEGER, record TEXT
    );
    CREATE INDEX by_shelf ON turns (shelf, time);
    CREATE INDEX by_conversation ON turns (conversation);
    CREATE INDEX by_link ON turns (link);
    CREATE INDEX by_offer ON turns (offer);
    PRAGMA user_version = {FORMAT_VERSION};
    COMMIT;
"""


class TurnLog:
    """Each change is one transaction, so a killed process leaves whole turns behind."""

    def __init__(self, folder: StrPath, *, create: bool = False) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self.path = self.folder / FILE
        if not (create or self.path.is_file()):
            raise CroqError(
                f"{folder} has no turn log. Give the folder of ConformalToolMiddleware.learning."
            )
        self._connections: dict[int, tuple[sqlite3.Connection, threading.Lock]] = {}
        with self._explaining_failures():
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Closing a second descriptor would drop the locks of this process's other connections.
            with FileLock(self.folder / "open.lock", mode=0o600):
                if not self.path.exists():
                    self.path.touch(mode=0o600)
                self._prepare(self._connection()[0])

    def state(self) -> State:
        with self._transaction() as database:
            return _state(database)

    @contextmanager
    def changing(self) -> Iterator[State]:
        """Yield the state, and store it as it is left."""
        with self._changing() as (_, state):
            yield state

    def register(self, key: str, catalogue: Catalogue) -> None:
        """Note the tools that a turn has on offer, under the key that its record will give."""
        with self._transaction(writes=True) as database:
            now = time.time()
            if database.execute("UPDATE offers SET used = ? WHERE key = ?", (now, key)).rowcount:
                return
            rows = [(tool_key(tool), json.dumps(asdict(tool))) for tool in catalogue]
            database.executemany("INSERT OR IGNORE INTO tools VALUES (?, ?)", rows)
            keys = json.dumps([own for own, _ in rows])
            database.execute("INSERT INTO offers VALUES (?, ?, ?)", (key, now, keys))

    def add(self, turns: Iterable[LogEntry]) -> tuple[int, State, bool]:
        """Return how many turns were new, the state after them, and whether an alarm arose.

        A turn that is already in the log is brought up to date.
        """
        with self._changing() as (database, state):
            before, epoch = state.totals["logged"], state.epoch
            for turn in turns:
                _add(database, state, turn)
            if state.totals["logged"] // TRIM_EVERY > before // TRIM_EVERY:
                _trim(database, state.options.keep)
        return state.totals["logged"] - before, state, state.epoch > epoch

    def read(self, *shelves: Shelf) -> tuple[State, list[Record], dict[str, tuple[Tool, ...]]]:
        """Return the state, these shelves' turns, and the offers; both from oldest to latest."""
        with self._transaction() as database:
            state = _state(database)
            turns = database.execute(
                "SELECT record FROM turns WHERE shelf IN (SELECT value FROM json_each(?)) "
                "ORDER BY time, rowid",
                (json.dumps(shelves),),
            ).fetchall()
            definitions = database.execute("SELECT key, definition FROM tools").fetchall()
            offers = database.execute("SELECT key, tools FROM offers ORDER BY used").fetchall()
        tools = {key: Tool(**json.loads(definition)) for key, definition in definitions}
        return (
            state,
            [Record.model_validate_json(record) for (record,) in turns],
            {key: tuple(tools[own] for own in json.loads(keys)) for key, keys in offers},
        )

    def close(self) -> None:
        """The log opens again when it is next used."""
        if own := self._connections.pop(os.getpid(), None):
            own[0].close()

    def _prepare(self, database: sqlite3.Connection) -> None:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise CroqError(
                f"{self.path} has format version {version}, from a newer croq; this one reads up "
                f"to {FORMAT_VERSION}. Upgrade croq."
            )
        if not version:
            database.execute("PRAGMA journal_mode = WAL")
            database.executescript(_SCHEMA)

    def _connection(self) -> tuple[sqlite3.Connection, threading.Lock]:
        """A forked worker must neither use nor close its parent's connection."""
        if own := self._connections.get(os.getpid()):
            return own
        database = sqlite3.connect(
            self.path, timeout=LOCK_SECONDS, isolation_level=None, check_same_thread=False
        )
        database.executescript("PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON;")
        return self._connections.setdefault(os.getpid(), (database, threading.Lock()))

    @contextmanager
    def _transaction(self, *, writes: bool = False) -> Iterator[sqlite3.Connection]:
        with self._explaining_failures():
            database, lock = self._connection()
            with lock, database:
                database.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                yield database

    @contextmanager
    def _changing(self) -> Iterator[tuple[sqlite3.Connection, State]]:
        with self._transaction(writes=True) as database:
            state = _state(database)
            yield database, state
            database.execute("UPDATE state SET value = ?", (state.model_dump_json(),))

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise CroqError(
                f"Cannot use the turn log {self.path} ({error}). It needs a writable folder on a "
                "local disk. If the file is damaged, move the folder away to start afresh."
            ) from error


def _state(database: sqlite3.Connection) -> State:
    return State.model_validate_json(database.execute("SELECT value FROM state").fetchone()[0])


def _add(database: sqlite3.Connection, state: State, turn: LogEntry) -> None:
    record = turn.record
    row = database.execute("SELECT record FROM turns WHERE id = ?", (record.id,)).fetchone()
    before = Record.model_validate_json(row[0]) if row else None
    if before:
        record = record.model_copy(
            update={"conversation": before.conversation, "time": before.time}
        )
        state.totals.subtract({**before.counts, "logged": 1})
    elif followed := _followed(database, turn.follows):
        record = record.model_copy(update={"conversation": followed})
    state.totals.update(record.counts, logged=1)
    (has_missed,) = database.execute(
        "SELECT max(is_miss) FROM turns WHERE conversation = ?", (record.conversation,)
    ).fetchone()
    is_miss = record.is_audited and bool(record.missed)
    columns = (record.id, record.time, record.shelf, record.conversation, turn.link, record.offer)
    database.execute(
        "INSERT INTO turns VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET "
        "shelf = excluded.shelf, offer = excluded.offer, is_miss = excluded.is_miss, "
        "record = excluded.record",
        (*columns, is_miss, record.model_dump_json(exclude_defaults=True)),
    )
    if record.epoch != state.epoch:
        return
    state.labels += (record.shelf == "labels") - bool(before and before.shelf == "labels")
    is_news = is_miss or (record.is_audited and not (before and before.is_audited))
    # One hard conversation is no drift, so it counts only up to its first miss.
    if is_news and not has_missed:
        state.drift = state.drift.after(not is_miss, turn.floor)
    if state.drift.alarm:
        state.epoch, state.labels = state.epoch + 1, 0
        state.drift, state.alarm_time = DriftTest(), record.time


def _followed(database: sqlite3.Connection, link: str | None) -> str | None:
    conversation, length = database.execute(
        "SELECT conversation, count(*) FROM turns WHERE conversation = "
        "(SELECT conversation FROM turns WHERE link = ? ORDER BY rowid DESC LIMIT 1)",
        (link,),
    ).fetchone()
    return conversation if length < CONVERSATION_TURNS else None


def _trim(database: sqlite3.Connection, keep: int) -> None:
    for shelf in get_args(Shelf):
        database.execute(
            "DELETE FROM turns WHERE rowid IN (SELECT rowid FROM turns WHERE shelf = ? "
            "ORDER BY time DESC, rowid DESC LIMIT -1 OFFSET ?)",
            (shelf, keep),
        )
    if database.execute(
        "DELETE FROM offers WHERE key IN (SELECT key FROM offers ORDER BY used DESC LIMIT -1 "
        "OFFSET ?) AND NOT EXISTS (SELECT 1 FROM turns WHERE offer = offers.key)",
        (SPARE_OFFERS,),
    ).rowcount:
        database.execute(
            "DELETE FROM tools WHERE key NOT IN (SELECT value FROM offers, json_each(offers.tools))"
        )
