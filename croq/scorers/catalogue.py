"""The catalogue scorer: embeddings, wording and labelled requests, for tools that all share."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import normalize

from cpopt.arrays import Ints
from croq.catalogue import words_of
from croq.presentation import Menu, Shown
from croq.scorers.base import Reading
from croq.scorers.embedder import CHUNK_COMPARISONS, SHARPNESS, Embed, Embedder, EmbeddingScorer
from croq.scorers.tool_index import SIGNALS, Texts, ToolIndex, build_index
from croq.scorers.windows import passages

DEFAULT_WEIGHTS = np.array(list(SIGNALS.values()), dtype=np.float32)
# Parameters are embedded apart, or a long list of them would drown the description.
PARAMETER_WEIGHT = 0.5


class CatalogueScorer(EmbeddingScorer):
    """Scores nothing until it has an `index`; a `Lesson` makes one."""

    def __init__(self, embedders: Sequence[Embedder], index: ToolIndex | None = None) -> None:
        super().__init__(embedders)
        self.index = index

    def compare(self, questions: Sequence[Shown], embed: Embed) -> list[Reading]:
        assert self.index is not None
        return _readings(self.index, self.requests(questions, embed, self.index), questions)

    def requests(self, questions: Sequence[Shown], embed: Embed, index: ToolIndex) -> Texts:
        """A long request leans to the passages that sound most like a call for a tool."""
        cut = [list(dict.fromkeys(passages(question.text))) for question in questions]
        texts = [passage for own in cut for passage in own]
        pieces = Texts.of(texts, self._vectors(texts, embed))
        if len(texts) == len(questions):
            return pieces
        edges, shares = np.cumsum([0, *map(len, cut)]), np.ones(len(texts), dtype=np.float32)
        for start, end in pairwise(edges.tolist()):
            if end - start > 1:
                affinity = index.affinity([own[start:end] for own in pieces.vectors])
                shares[start:end] = (SHARPNESS * affinity).softmax(0).numpy()
        return pieces.mixed(sparse.csr_matrix((shares, np.arange(len(texts)), edges)))

    def tools(self, menu: Menu, embed: Embed) -> Texts:
        tools = menu.catalogue.tools
        texts = [": ".join(filter(None, [words_of(own.name), own.description])) for own in tools]
        detailed = [index for index, tool in enumerate(tools) if tool.parameters]
        details = [
            f"{words_of(tools[index].name)}: {tools[index].parameters}" for index in detailed
        ]
        vectors = []
        for own in self._vectors(texts + details, embed):
            main, extra = own.float().split([len(texts), len(details)])
            main[detailed] += PARAMETER_WEIGHT * extra
            vectors.append(normalize(main))
        whole = [f"{text} {tool.parameters}" for text, tool in zip(texts, tools, strict=True)]
        return Texts.of(whole, vectors)


class Lesson:
    """A catalogue and its training requests, embedded once for any number of indexes."""

    def __init__(
        self, scorer: CatalogueScorer, menu: Menu, training: Sequence[Shown], embed: Embed
    ) -> None:
        self._embedders, self._has_none = scorer.embedders, menu.none is not None
        self._tools = scorer.tools(menu, embed)
        pairs = [(row, tool) for row, question in enumerate(training) for tool in question.right]
        self._rows, self._labels = torch.tensor(pairs, dtype=torch.long).view(-1, 2).T
        self._requests = self._tools.take(np.arange(0))
        if training:
            # Passages are weighed by the descriptions alone, so that no label leaks into a vector.
            untaught = self._index(torch.zeros(len(pairs), dtype=torch.bool))
            self._requests = scorer.requests(training, embed, untaught)

    def scorer(self) -> CatalogueScorer:
        """Return the scorer that has learned from every request."""
        return CatalogueScorer(self._embedders, self._index(self._rows >= 0))

    def held_out(self, rows: Ints, questions: Sequence[Shown], folds: Ints) -> Iterator[Reading]:
        """Read the `questions` that are the training `rows`, each by an index without its fold.

        `folds` has a number for every training row, and `rows` are sorted by it.
        """
        step = max(CHUNK_COMPARISONS // len(self._tools.vectors[0]), 1)
        for fold in np.unique(folds[rows]):
            index = self._index(torch.from_numpy(folds != fold)[self._rows])
            inside = np.flatnonzero(folds[rows] == fold)
            for part in np.split(inside, range(step, len(inside), step)):
                requests = self._requests.take(rows[part])
                yield from _readings(index, requests, [questions[place] for place in part])

    def _index(self, used: Tensor) -> ToolIndex:
        return build_index(
            self._tools,
            self._requests,
            self._rows[used],
            self._labels[used],
            has_none=self._has_none,
        )


def _readings(index: ToolIndex, requests: Texts, questions: Sequence[Shown]) -> list[Reading]:
    signals = index.signals(requests)
    blends = (signals @ torch.from_numpy(DEFAULT_WEIGHTS)).numpy()
    readings = []
    for question, values, logits in zip(questions, signals.numpy(), blends, strict=True):
        # Only a request that an earlier round has cut is no longer in catalogue order.
        if question.is_sorted:
            offered = [origin for (origin,) in question.origins]
            values, logits = values[offered], logits[offered]
        readings.append(Reading(logits=logits, option_values=values))
    return readings
