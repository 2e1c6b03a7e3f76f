"""Model outputs on disk, found by content. The cache holds hashes and numbers, and no text."""

import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import platformdirs

from croq.errors import CroqError

_FILE = "readings.sqlite"
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS readings (
        key BLOB, depths INTEGER, logits INTEGER, data BLOB, PRIMARY KEY (key, depths, logits)
    )
"""
_LOCK_SECONDS = 120


class Cache:
    """Each `put` is one transaction, so a killed run leaves whole batches behind."""

    def __init__(self, folder: str | None = None) -> None:
        self.folder = Path(
            folder or os.environ.get("CROQ_CACHE") or platformdirs.user_cache_dir("croq")
        ).expanduser()

    def get(self, keys: Sequence[bytes], depths: int, logits: bool) -> dict[bytes, bytes]:
        """Return the entries that hold at least so many depths, and logits if asked for."""
        query = (
            "SELECT data FROM readings WHERE key = ? AND depths >= ? AND logits >= ? "
            "ORDER BY rowid LIMIT 1"
        )
        with self._open() as database:
            return {
                key: data
                for key in keys
                for (data,) in database.execute(query, (key, depths, logits))
            }

    def put(self, entries: Mapping[bytes, bytes], depths: int, logits: bool) -> None:
        rows = [(key, depths, logits, data) for key, data in entries.items()]
        with self._open() as database:
            database.executemany("INSERT OR REPLACE INTO readings VALUES (?, ?, ?, ?)", rows)

    def forget(self, key: bytes) -> None:
        with self._open() as database:
            database.execute("DELETE FROM readings WHERE key = ?", (key,))

    def entries(self) -> int:
        if not self._files():
            return 0
        with self._open() as database:
            return int(database.execute("SELECT count(*) FROM readings").fetchone()[0])

    def size(self) -> int:
        """Return the bytes on disk."""
        return sum(path.stat().st_size for path in self._files())

    def clear(self) -> None:
        """Delete the cache's own files, and nothing else in its folder."""
        for path in self._files():
            path.unlink(missing_ok=True)

    def _files(self) -> list[Path]:
        paths = (self.folder / _FILE, self.folder / f"{_FILE}-journal")
        return [path for path in paths if path.exists()]

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            connection = sqlite3.connect(self.folder / _FILE, timeout=_LOCK_SECONDS)
            with closing(connection), connection:
                connection.execute(_SCHEMA)
                yield connection
        except (OSError, sqlite3.Error) as error:
            raise CroqError(
                f"Cannot use the cache in {self.folder} ({error}). Run `croq cache clear`, set "
                "CROQ_CACHE to another folder, or pass --no-cache."
            ) from error
