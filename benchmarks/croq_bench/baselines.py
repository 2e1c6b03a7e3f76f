"""Other ways to score a catalogue's tools."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression

from cpopt.arrays import Floats
from croq.catalogue import Catalogue, words_of
from croq.questions import Request
from croq.runner import Runner
from croq.scorers.embedder import Embedder

INVERSE_PENALTIES = (3, 10, 30, 100, 300, 1000)
BM25_K1, BM25_B = 1.5, 0.75


def tool_texts(tools: Catalogue) -> list[str]:
    return [
        ": ".join(filter(None, [words_of(tool.name), tool.description, tool.parameters]))
        for tool in tools
    ]


def embed(texts: Sequence[str], embedders: Sequence[Embedder], runner: Runner) -> Floats:
    joined = np.concatenate([runner.embed(own, texts) for own in embedders], 1, dtype=np.float32)
    return np.asarray(joined / len(embedders) ** 0.5, dtype=np.float32)


def by_rank(scores: Floats) -> Floats:
    """A threshold on these keeps the same number of tools for every request."""
    return -(-scores).argsort(1, kind="stable").argsort(1).astype(float)


def bm25(documents: Sequence[str], queries: Sequence[str]) -> Floats:
    """Okapi BM25 over words, without English stop words."""
    words = CountVectorizer(stop_words="english", dtype=np.float64)
    counts = words.fit_transform(documents).toarray()
    lengths, uses = counts.sum(1, keepdims=True), (counts > 0).sum(0)
    rarity = np.log(1 + (len(counts) - uses + 0.5) / (uses + 0.5))
    damping = BM25_K1 * (1 - BM25_B + BM25_B * lengths / lengths.mean())
    return np.asarray(
        words.transform(queries) @ (rarity * counts * (BM25_K1 + 1) / (counts + damping)).T
    )


def logistic_regressions(
    tools: Catalogue, described: Floats, training: Sequence[Request], examples: Floats
) -> Iterator[Any]:
    """Yield a classifier for each penalty. Descriptions are extra rows, so no tool is unknown."""
    pairs = [
        (row, tools.index[name]) for row, own in enumerate(training) for name in own.tools or ()
    ]
    inputs = np.concatenate([examples[[row for row, _ in pairs]], described])
    labels = [*(label for _, label in pairs), *range(len(tools))]
    for inverse_penalty in INVERSE_PENALTIES:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The number of unique classes")
            classifier = LogisticRegression(C=inverse_penalty, max_iter=500).fit(inputs, labels)
        yield classifier
