"""Text embedders, and the scorers that compare their vectors."""

import json
import re
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from croq.errors import CroqError, excerpt
from croq.models import EncoderModel
from croq.presentation import Shown
from croq.scorers.base import BaseScorer, Batch, Fingerprint, Plan, Reach, Reading
from croq.scorers.windows import windows

BATCH_TEXTS = 64
# Texts finish, and reach the cache, this many at a time.
STEP_TEXTS = 512
# About this many pairs of a question and an option are compared at once.
CHUNK_COMPARISONS = 2**18
# Cosines times this make fair logits.
SHARPNESS = 20.0
# Raise this when the same settings would give other vectors.
CACHE_VERSION = 1


class Embedder:
    """Embeds requests and options alike. A text beyond the window is the mean of its pieces."""

    def __init__(self, model: EncoderModel) -> None:
        self.model = model
        # A fast tokenizer holds its truncation setting as shared state.
        self._lock = threading.Lock()

    @cached_property
    def cache_key(self) -> str:
        model = self.model
        # A commit settles the prefix. The same content may lie in folders of any name.
        prefix = [self.prefix] * model.is_folder
        return json.dumps(["embed", CACHE_VERSION, model.revision, *model.arithmetic, *prefix])

    @cached_property
    def network(self) -> Any:
        return self.model.load("SentenceTransformer")

    @cached_property
    def prefix(self) -> str:
        # E5 needs this prefix, and its files do not say so.
        is_e5 = re.search(r"\be5-(?:small|base|large)(?:-v2)?$", self.model.name)
        return "query: " if is_e5 else ""

    def batches(self, texts: Sequence[str]) -> list[Plan]:
        order = sorted(range(len(texts)), key=lambda index: -len(texts[index]))
        return [
            (order[start : start + STEP_TEXTS], {}) for start in range(0, len(order), STEP_TEXTS)
        ]

    def read(self, texts: Sequence[str]) -> Iterator[Batch]:
        """Yield each text's unit vector as its `context`, the longest texts first."""
        for step, _ in self.batches(texts):
            with self._lock:
                vectors = self._encode([texts[index] for index in step])
            if len(bad := np.flatnonzero(~np.isfinite(vectors).all(1))):
                text = excerpt(texts[step[bad[0]]])
                raise CroqError(f"{self.model.name} returned NaN for {text}. Use --dtype float32.")
            yield {index: Reading(context=own) for index, own in zip(step, vectors, strict=True)}

    def _encode(self, texts: list[str]) -> NDArray[Any]:
        network = self.network
        limit = network.max_seq_length - 8
        pieces = [windows(text, network.tokenizer, limit) for text in texts]
        encoded = network.encode(
            [self.prefix + piece for own in pieces for piece in own],
            batch_size=BATCH_TEXTS,
            convert_to_tensor=True,
            show_progress_bar=False,
        )
        owners = torch.repeat_interleave(torch.tensor(list(map(len, pieces))))
        sums = torch.zeros(len(texts), encoded.shape[1])
        return normalize(sums.index_add(0, owners, normalize(encoded.float().cpu()))).half().numpy()


# Returns a vector for each text, through the cache if there is one.
Embed: TypeAlias = Callable[[Embedder, Sequence[str]], NDArray[np.float16]]


class EmbeddingScorer(BaseScorer):
    """Compares vectors, so that each text is embedded once however often it occurs."""

    def __init__(self, embedders: Sequence[Embedder]) -> None:
        self.embedders = embedders

    @property
    def fingerprint(self) -> Fingerprint:
        models = [embedder.model for embedder in self.embedders]
        names, revisions = zip(*((model.name, model.revision) for model in models), strict=True)
        prefixes = ",".join(embedder.prefix for embedder in self.embedders)
        return Fingerprint("embed", ",".join(names), ",".join(revisions), prefixes)

    @abstractmethod
    def compare(self, questions: Sequence[Shown], embed: Embed) -> list[Reading]: ...

    def _vectors(self, texts: Sequence[str], embed: Embed) -> list[Tensor]:
        return [torch.from_numpy(embed(embedder, texts)) for embedder in self.embedders]


class CosineScorer(EmbeddingScorer):
    """For questions with options of their own. The `option` head also reads the vectors."""

    @property
    def full_reach(self) -> Reach:
        return Reach(depths=1, logits=True)

    def compare(self, questions: Sequence[Shown], embed: Embed) -> list[Reading]:
        texts = list(dict.fromkeys(text for own in questions for text in (own.text, *own.options)))
        vectors = normalize(torch.cat(self._vectors(texts, embed), 1).float()).half().numpy()
        place = {text: index for index, text in enumerate(texts)}
        readings = []
        for question in questions:
            asked = vectors[place[question.text]]
            offered = vectors[[place[option] for option in question.options]]
            readings.append(
                Reading(
                    logits=SHARPNESS * offered.astype(np.float32) @ asked.astype(np.float32),
                    option_states=offered[:, None],
                    question_states=asked[None],
                )
            )
        return readings
