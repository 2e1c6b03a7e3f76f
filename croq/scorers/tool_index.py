"""What descriptions and labelled requests say of each tool, boiled down to a few signals.

Everything is in closed form, and linear in the number of requests. A tool's description counts
as an example of it, so a tool needs no other.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor
from torch.nn.functional import normalize

from croq.storage import Arrays

# Each signal, and the weight from which a head starts. The weights are a softmax regression on
# requests of MetaTool and CLINC150 that no benchmark tests on; see docs/results.md.
SIGNALS = {
    # The cosine with the tool's mean example, once the ways in which one tool's examples differ
    # are scaled down; and the same without normalising that mean.
    "match": -0.9,
    "overlap": 4.4,
    # The plain cosine with the mean example, over the best tool's.
    "lead": 2.5,
    # The cosine with the tool's nearest example, alone and over the best tool's.
    "nearest": -1.0,
    "nearest lead": 1.0,
    # A ridge regression from requests to tools, and to their descriptions' vectors.
    "vote": 0.4,
    "recalled": 9.3,
    # Character n-grams shared with the tool's own text, and with its examples.
    "wording": 1.9,
    "example wording": 1.6,
    # Of the tool alone: how often it was needed, how well its description fits its examples, and
    # how alike they are. A tool with scattered examples must be kept on weaker evidence.
    "frequency": -0.5,
    "described": -5.7,
    "tightness": 0.5,
    # For "none of these" alone: a constant, its nearest example, and how good the best tool is.
    "none": 3.9,
    "none nearest": 9.3,
    "best match": -8.0,
    "best nearest": 0.6,
}
DESCRIPTION_WEIGHT = 1.5
WHITENING_SHRINKAGE = 6.0
RIDGE = 1.0
# The nearest-example and wording signals use this many examples, or a few a tool if that is more.
MAX_EXAMPLES = 16384
EXAMPLES_PER_TOOL = 3


@cache
def _grams() -> Any:
    """scikit-learn takes a second to import, which a fit without a catalogue is spared."""
    from sklearn.feature_extraction.text import HashingVectorizer

    return HashingVectorizer(
        analyzer="char_wb",
        ngram_range=(3, 5),
        n_features=2**18,
        alternate_sign=False,
        norm=None,
        dtype=np.float32,
    )


def _unit_rows(matrix: Any) -> Any:
    from sklearn.preprocessing import normalize

    return normalize(matrix, copy=False)


@dataclass(frozen=True)
class Texts:
    """Texts as a unit vector from each embedder, and as damped counts of character n-grams."""

    vectors: list[Tensor]
    grams: Any

    @classmethod
    def of(cls, texts: list[str], vectors: list[Tensor]) -> Self:
        grams = _grams().transform(texts) if texts else sparse.csr_matrix((0, _grams().n_features))
        grams.data = 1 + np.log(grams.data)
        return cls(vectors, grams)

    def mixed(self, shares: Any) -> "Texts":
        """Return a blend of these texts for each row of the sparse matrix `shares`."""
        blends = [torch.from_numpy(shares @ own.float().numpy()) for own in self.vectors]
        return Texts([normalize(own).half() for own in blends], shares @ self.grams)

    def take(self, rows: NDArray[Any]) -> "Texts":
        return Texts([own[torch.from_numpy(rows)] for own in self.vectors], self.grams[rows])


class ToolIndex:
    """Its `arrays` are all of its state. With `has_none`, its last tool is "none of these"."""

    def __init__(self, arrays: Arrays, *, has_none: bool) -> None:
        self.arrays, self.has_none = arrays, has_none
        self.size = arrays["traits"].shape[1]
        parts = (
            arrays["gram_values"].astype(np.float32),
            arrays["gram_tools"],
            arrays["gram_starts"],
        )
        self._wording = sparse.csr_matrix(parts, shape=(_grams().n_features, 2 * self.size))
        # SciPy would follow a damaged file's indices out of bounds.
        self._wording.check_format()

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        dense = {name: own for name, own in self.arrays.items() if not name.startswith("gram_")}
        return {
            name: torch.from_numpy(own.astype(np.float32 if own.dtype.kind == "f" else np.int64))
            for name, own in dense.items()
        }

    def affinity(self, vectors: list[Tensor]) -> Tensor:
        """Return each text's cosine with the mean example of the tool that it is most like."""
        own = self._tensors
        means = own["targets"][: self.size - self.has_none]
        return (_centred(vectors, own["mean"]) @ means.T).amax(1)

    def signals(self, requests: Texts) -> Tensor:
        """Return (requests, tools, signals), in the order of `SIGNALS`."""
        own = self._tensors
        asked = _centred(requests.vectors, own["mean"])
        whitened = normalize(asked @ own["whitening"])
        plain, vote, recalled = (asked @ own["targets"].T).split(self.size, 1)
        alike = whitened @ own["examples"].T
        # The first examples are the mean ones. A description is among the rest.
        match, alike = alike[:, : self.size], alike[:, self.size :]
        owners = own["example_tools"].expand_as(alike)
        nearest = torch.full_like(match, -1).scatter_reduce_(1, owners, alike, "amax")
        grams = _weighted(requests.grams, self.arrays["gram_rarity"]) @ self._wording
        wording, example_wording = torch.from_numpy(grams.toarray()).float().split(self.size, 1)
        frequency, described, tightness = own["traits"]
        is_none = (torch.arange(self.size) >= self.size - self.has_none).float()
        tools = slice(self.size - self.has_none)
        columns = torch.broadcast_tensors(
            match,
            match * tightness,
            _over_best(plain),
            nearest,
            _over_best(nearest),
            (vote.clamp(min=0) + 0.02).log(),
            recalled,
            wording.sqrt(),
            example_wording,
            frequency,
            described,
            tightness,
            is_none,
            is_none * nearest,
            is_none * match[:, tools].amax(1, keepdim=True),
            is_none * nearest[:, tools].amax(1, keepdim=True),
        )
        return torch.stack(columns, -1)


def build_index(
    tools: Texts, requests: Texts, rows: Tensor, labels: Tensor, *, has_none: bool
) -> ToolIndex:
    """Request `rows[i]` needs tool `labels[i]`. "None of these" comes after the last tool."""
    size = len(tools.vectors[0]) + has_none
    counts = torch.bincount(labels, minlength=size).float()
    tool_mean = torch.cat(tools.vectors, 1).float().mean(0)
    descriptions = _centred(tools.vectors, tool_mean)
    descriptions = torch.nn.functional.pad(descriptions, (0, 0, 0, int(has_none)))
    # Every tool weighs the same in the requests' mean, however often it is needed.
    shares = torch.zeros(len(requests.vectors[0])).index_add_(0, rows, 1 / counts[labels])
    weighed = torch.cat([shares @ own.float() for own in requests.vectors])
    mean = (weighed + 10 * tool_mean) / (shares.sum() + 10)
    examples = _centred([own[rows] for own in requests.vectors], mean)

    sums = torch.zeros_like(descriptions).index_add_(0, labels, examples)
    scatter = (examples.T @ examples + descriptions.T @ descriptions).double()
    whitening = _whitening(scatter, sums + descriptions, counts + 1)
    ridge = torch.linalg.cholesky(scatter + RIDGE * torch.eye(len(scatter)))
    votes = (sums + descriptions) @ torch.cholesky_inverse(ridge).float()
    recalled = descriptions @ (descriptions.T @ votes)
    fits = (sums * descriptions).sum(1)
    described = (fits + fits.sum() / max(len(labels), 1)) / (counts + 1)
    plain_means = normalize(sums + DESCRIPTION_WEIGHT * descriptions)

    examples, descriptions = normalize(examples @ whitening), normalize(descriptions @ whitening)
    sums = (DESCRIPTION_WEIGHT * descriptions).index_add_(0, labels, examples)
    tightness = sums.norm(dim=1) / (counts + DESCRIPTION_WEIGHT)
    kept = _spread_sample(labels, max(MAX_EXAMPLES, EXAMPLES_PER_TOOL * size))
    tensors = {
        "mean": mean,
        "whitening": whitening.half(),
        "targets": torch.cat([plain_means, votes, recalled]).half(),
        "examples": torch.cat([normalize(sums), descriptions, examples[kept]]).half(),
        "example_tools": torch.cat([torch.arange(size), labels[kept]]),
        "traits": torch.stack([counts.log1p(), described, tightness]),
    }
    arrays = {name: tensor.contiguous().numpy() for name, tensor in tensors.items()}
    arrays |= _wording(tools.grams, requests.grams[rows[kept].numpy()], labels[kept].numpy(), size)
    return ToolIndex(arrays, has_none=has_none)


def _centred(vectors: list[Tensor], mean: Tensor) -> Tensor:
    """Join the embedders' vectors into one of unit length, in which each has an equal part."""
    means = mean.split([own.shape[1] for own in vectors])
    parts = [normalize(own.float() - centre) for own, centre in zip(vectors, means, strict=True)]
    return torch.cat(parts, 1).div_(len(parts) ** 0.5)


def _over_best(similarities: Tensor) -> Tensor:
    return similarities / similarities.amax(1, keepdim=True).clamp(min=0.05)


def _whitening(scatter: Tensor, sums: Tensor, counts: Tensor) -> Tensor:
    """Scale down the directions in which a tool's examples vary, and those that tools share."""
    within = scatter - ((sums / counts[:, None]).T @ sums).double()
    shared = (normalize(sums).T @ normalize(sums)).double()
    identity = torch.eye(len(scatter), dtype=torch.float64)
    # With no examples `within` is rounding error, which must not be scaled up.
    covariance = sum(own * len(own) / own.trace().clamp(min=1) for own in (within, shared))
    factor = torch.linalg.cholesky(covariance + WHITENING_SHRINKAGE * identity)
    return torch.linalg.solve_triangular(factor, identity, upper=False).T.float()  # type: ignore[no-any-return]


def _spread_sample(labels: Tensor, limit: int) -> Tensor:
    """Return up to `limit` examples: every tool's first, then every tool's second, and so on."""
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    by_tool, order = labels[shuffled].sort(stable=True)
    turns = torch.arange(len(labels)) - torch.searchsorted(by_tool, by_tool)
    return shuffled[order[turns.argsort(stable=True)[:limit]]]


def _weighted(grams: Any, rarity: NDArray[Any]) -> Any:
    weighted = grams.copy()
    weighted.data *= rarity[weighted.indices]
    return _unit_rows(weighted)


def _wording(tools: Any, examples: Any, labels: NDArray[Any], size: int) -> Arrays:
    """Return TF-IDF weights, and each n-gram's weight in each tool's text and examples."""
    texts = sparse.vstack([tools, examples], format="csr")
    uses = np.bincount(texts.indices, minlength=texts.shape[1])
    rarity = (np.log((1 + texts.shape[0]) / (1 + uses)) + 1).astype(np.float16)
    own, every = np.arange(tools.shape[0]), np.arange(texts.shape[0])
    places = (np.concatenate([own, size + own, size + labels]), np.concatenate([own, every]))
    owners = sparse.csr_matrix((np.ones(len(places[0])), places), shape=(2 * size, len(every)))
    by_gram = _unit_rows(owners @ _weighted(texts, rarity)).T.tocsr()
    return {
        "gram_rarity": rarity,
        "gram_values": by_gram.data.astype(np.float16),
        "gram_tools": by_gram.indices,
        "gram_starts": by_gram.indptr,
    }
