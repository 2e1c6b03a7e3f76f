"""Build a store from shards, holding no more than a few of them in memory."""

from array import array
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpopt.arrays import Ints, Mask
from croq.errors import CroqError
from croq.storage import Arrays
from ncp_tokens.encoding import Window
from ncp_tokens.history import ages_in, recent_entropy
from ncp_tokens.index import Index
from ncp_tokens.network import joined
from ncp_tokens.settings import Layout
from ncp_tokens.shards import Shards, sharded
from ncp_tokens.store import Store

HELD_OUT_SHARE, MOST_HELD_OUT = 0.2, 2**15
# Neighbouring lines are alike, so text is held out in runs: up to so many, of at least so much.
RUNS, RUN_TOKENS = 64, 256


def build(windows: Iterable[Window], shards: Shards, layout: Layout, name: str) -> Store:
    listed = array("Q")
    for shard in sharded(windows):
        shards.add(shard)
        listed.extend(own for window in shard for own in (window.digest, window.positions))
    digests, counts = np.array(listed, dtype=np.uint64).reshape(-1, 2).T
    sizes = counts.astype(int)
    is_held, is_stored = split(digests, sizes, layout.seed)
    if shards.projection is None or not is_stored.any():
        raise CroqError(
            f"{name} has too little text: some must be stored, and other text held out. Give "
            "more documents of several words, one a line."
        )
    count, width = int(sizes[is_stored].sum()), next(iter(shards))["keys"].shape[1]
    index = Index.sized(count, width, layout)

    def parts() -> Iterator[tuple[Arrays, Mask, Mask]]:
        ends, start = sizes.cumsum(), 0
        for records in shards:
            owners = np.searchsorted(ends, start + np.arange(len(records["keys"])), side="right")
            start += len(owners)
            ages = ages_in(sizes[owners[0] : owners[-1] + 1])
            yield records | {"ages": ages}, is_held[owners], is_stored[owners]

    rng, share = np.random.default_rng(layout.seed), index.training_keys / count
    sampled, held_out, held_count = [], [], sizes[is_held].sum()
    for records, held, stored in parts():
        sampled.append(records["keys"][stored & (rng.random(len(stored)) < share)])
        held &= rng.random(len(held)) < MOST_HELD_OUT / held_count
        recent = recent_entropy(records["entropy"], records.pop("ages"), np.flatnonzero(held))
        held_out.append({name: own[held] for name, own in records.items()} | {"recent": recent})
    index.train(np.concatenate(sampled))
    del sampled

    aps, excess = np.empty((2, count), np.float32)
    for records, _, stored in parts():
        rows = slice(index.faiss.ntotal, index.faiss.ntotal + stored.sum())
        index.add(records["keys"][stored])
        aps[rows] = (records["rest"] - np.exp(records["log_p"]))[stored]
        excess[rows] = (records["log_p"] + records["entropy"])[stored]
    return Store(shards.projection, index, aps, excess, joined(held_out), np.unique(digests))


def split(digests: NDArray[Any], sizes: Ints, seed: int) -> tuple[Mask, Mask]:
    """Return which windows are held out, and which stored. A held-out one's copies are neither."""
    total = max(sizes.sum(), 1)
    run = max(RUN_TOKENS, total / max(len(sizes), 1))
    share = min(HELD_OUT_SHARE, max(MOST_HELD_OUT, RUNS * run) / total)
    runs = np.clip(int(share * total / run), 1, RUNS)
    middles = (sizes.cumsum() - sizes / 2) / total
    phases = (middles * runs + np.random.default_rng(seed).random()) % 1
    is_held = phases <= max(share, phases.min(initial=1))
    return is_held, ~np.isin(digests, digests[is_held])
