"""How often the sets hold the token that really came next, and how large they are."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from cpopt.arrays import Floats, Ints, Mask
from cpopt.metrics import proportion
from ncp_tokens.encoding import Window
from ncp_tokens.history import ages_in, recent_entropy
from ncp_tokens.methods import Predictor
from ncp_tokens.network import Columns, Progress, joined, read
from ncp_tokens.shards import sharded

SIZE_BINS, ENTROPY_PARTS = 75, 5
# Each rule costs some time a chunk, whatever its size.
CHUNK_ROWS = 96


@dataclass(frozen=True)
class Bin:
    """The positions whose set size, or entropy, is from `low` to `high`."""

    low: float
    high: float
    tokens: int
    coverage: float


@dataclass(frozen=True)
class Evaluation:
    """The interval resamples whole documents. `left_out` counts the tokens that the fit had read.

    `spearman` is between entropy and set size, and None if either is constant.
    """

    method: str
    alpha: float
    documents: int
    tokens: int
    left_out: int
    coverage: float
    coverage_interval: tuple[float, float]
    mean_size: float
    median_size: float
    width: float
    worst_entropy_coverage: float
    ssc: float
    ecg: float
    spearman: float | None
    mean_q: float
    mean_entropy: float
    by_entropy: list[Bin]
    by_size: list[Bin]


def bins(values: Floats, hits: Mask, owners: Ints) -> list[Bin]:
    members = (owners == number for number in np.unique(owners))
    return [
        Bin(float(values[own].min()), float(values[own].max()), int(own.sum()), hits[own].mean())
        for own in members
    ]


def size_stratified(sizes: Floats, hits: Mask, alpha: float) -> tuple[float, float]:
    """Return the paper's SSC and ECG, over equal-width bins from the least size to the most."""
    edges = np.histogram_bin_edges(sizes, SIZE_BINS)
    found = bins(sizes, hits, np.digitize(sizes, edges[1:-1]))
    shortfall = sum(own.tokens * max(1 - alpha - own.coverage, 0) for own in found)
    return min(own.coverage for own in found), shortfall / len(sizes)


def measure(
    network: Any, predictors: Mapping[str, Predictor], windows: Iterable[Window], done: Progress
) -> dict[str, Evaluation]:
    """One pass of the model serves all. The result is empty if every window was fitted on."""
    stores = {id(own.store): own.store for own in predictors.values()}
    # The widest search goes first, and serves the narrower ones.
    order = sorted(predictors, key=lambda name: -predictors[name].rule.neighbours)
    measured, left_out, vocabulary = [], 0, 0
    for whole in sharded(windows):
        shard = [w for w in whole if not any(own.has_seen(w.digest) for own in stores.values())]
        owners = np.repeat([own.document for own in shard], [own.positions for own in shard])
        left_out += sum(window.positions for window in whole) - len(owners)
        columns, ages = Columns(shard), ages_in([0, *(own.positions for own in shard)])
        for chunk in read(network, shard, done, CHUNK_ROWS):
            shown, vocabulary = chunk.distributions, chunk.distributions.log_p.shape[1]
            columns.fill(chunk, shown.moments)
            known = chunk.hidden, shown, recent_entropy(columns["entropy"], ages, chunk.places)
            positions = {key: own.positions(*known) for key, own in stores.items()}
            for name in order:
                cut = predictors[name].cut(positions[id(predictors[name].store)])
                found = shown.measure(cut, chunk.tokens)
                columns.fill(chunk, {f"{name}/{column}": own for column, own in found.items()})
        if shard:
            measured.append(columns | {"document": owners})
    if not measured:
        return {}
    table = joined(measured)
    entropy, groups = table["entropy"], table["document"]
    parts = (stats.rankdata(entropy, "ordinal") - 1) * ENTROPY_PARTS // len(entropy)

    def evaluation(name: str) -> Evaluation:
        rule = predictors[name].rule
        sizes, hits, q = (table[f"{name}/{own}"] for own in ("size", "hit", "q"))
        covered, by_entropy = proportion(hits, groups=groups), bins(entropy, hits, parts)
        ssc, ecg = size_stratified(sizes, hits, rule.alpha)
        varies = np.ptp(sizes) and np.ptp(entropy)
        return Evaluation(
            method=rule.method,
            alpha=rule.alpha,
            documents=len(np.unique(groups)),
            tokens=len(hits),
            left_out=left_out,
            coverage=covered.value,
            coverage_interval=(covered.low, covered.high),
            mean_size=float(sizes.mean()),
            median_size=float(np.median(sizes)),
            width=float(sizes.mean() / vocabulary),
            worst_entropy_coverage=min(own.coverage for own in by_entropy),
            ssc=ssc,
            ecg=ecg,
            spearman=float(stats.spearmanr(entropy, sizes).statistic) if varies else None,
            mean_q=float(q.mean()),
            mean_entropy=float(entropy.mean()),
            by_entropy=by_entropy,
            by_size=bins(sizes, hits, (np.log2(sizes) // 2).astype(int)),
        )

    return {name: evaluation(name) for name in predictors}
