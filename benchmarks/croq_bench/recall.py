"""Spare long simulations from embedding the same requests in every run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from croq.cache import Cache
from croq.runner import Runner
from croq.scorers.base import Batch, Reading
from croq.scorers.embedder import Embedder

_read = Embedder.read
_vectors: dict[str, dict[str, Any]] = {}
_embedders: dict[str, Embedder] = {}


class _Real(Embedder):
    read = _read


@contextmanager
def recalled_vectors(expected: Sequence[str] = ()) -> Iterator[None]:
    """Let every embedder look its real vectors up, after embedding the `expected` texts in bulk.

    Nothing else changes. Live requests never use the cache, so this is for no timing.
    """

    def read(embedder: Embedder, texts: Sequence[str]) -> Iterator[Batch]:
        key = embedder.cache_key
        known = _vectors.setdefault(key, {})
        if any(text not in known for text in texts):
            missing = [text for text in {*texts, *map(str.strip, expected)} if text not in known]
            real = _embedders.setdefault(key, _Real(embedder.model))
            known.update(zip(missing, Runner(Cache()).embed(real, missing), strict=True))
        yield {index: Reading(context=known[text]) for index, text in enumerate(texts)}

    with patch.object(Embedder, "read", read):
        yield
