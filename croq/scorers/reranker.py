"""Score each pair of a question and an option with a cross-encoder."""

import json
import threading
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import torch

from croq.errors import CroqError
from croq.models import EncoderModel
from croq.presentation import Shown
from croq.scorers.base import Batch, Fingerprint, Plan, Reach, Reading, Scorer, values_of
from croq.scorers.windows import passages, windows

BATCH_PAIRS = 32
# Questions finish, and reach the cache, this many at a time.
STEP_QUESTIONS = 32
CACHE_VERSION = 1


class Reranker(Scorer):
    """A pair beyond the window scores as the best pair of its pieces."""

    def __init__(self, model: EncoderModel) -> None:
        self.model = model
        self._lock = threading.Lock()

    @property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint("rerank", self.model.name, self.model.revision)

    @property
    def cache_key(self) -> str:
        return json.dumps(["rerank", CACHE_VERSION, self.model.revision, *self.model.arithmetic])

    @cached_property
    def network(self) -> Any:
        network = self.model.load("CrossEncoder")
        trained_as = " ".join(network.config.architectures or ())
        if network.num_labels != 1 or not (
            "Classification" in trained_as or "Causal" in trained_as
        ):
            raise CroqError(
                f"{self.model.name} was not trained to give a pair of texts one score. Use a "
                "reranker, such as cross-encoder/ms-marco-MiniLM-L6-v2, or embed:NAME."
            )
        return network

    def batches(self, questions: Sequence[Shown], reach: Reach) -> list[Plan]:
        numbers = list(range(len(questions)))
        return [
            (numbers[start : start + STEP_QUESTIONS], {}) for start in numbers[::STEP_QUESTIONS]
        ]

    def read(self, questions: Sequence[Shown], reach: Reach) -> Iterator[Batch]:
        for batch, _ in self.batches(questions, reach):
            step = [questions[index] for index in batch]
            with self._lock:
                scores = self._score(step)
            parts = np.split(scores, np.cumsum([len(own.options) for own in step])[:-1])
            yield {
                index: Reading(logits=own, option_values=values_of(own))
                for index, own in zip(batch, parts, strict=True)
            }

    def _score(self, questions: Sequence[Shown]) -> Any:
        network = self.network
        half = network.max_seq_length // 2 - 4
        texts = {text for own in questions for text in (own.text, *own.options)}
        cut = {text: windows(text, network.tokenizer, half) for text in texts}
        for text in {own.text for own in questions if len(cut[own.text]) > 1}:
            # In a full window, one sentence that asks something would be drowned.
            parts = dict.fromkeys(passages(text))
            cut[text] = [own for part in parts for own in windows(part, network.tokenizer, half)]
        pairs = [[*product(cut[q.text], cut[option])] for q in questions for option in q.options]
        logits = network.predict(
            [pair for own in pairs for pair in own],
            batch_size=BATCH_PAIRS,
            activation_fn=torch.nn.Identity(),
            convert_to_tensor=True,
            show_progress_bar=False,
        )
        starts = np.cumsum([0, *map(len, pairs[:-1])])
        return np.maximum.reduceat(logits.float().cpu().numpy(), starts)
