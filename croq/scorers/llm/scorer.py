"""Score options with a local LLM, in one forward pass a question."""

import json
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from cpopt.devices import get_float64_device, is_fast_gpu
from croq.batching import Batcher
from croq.errors import CroqError
from croq.models import LocalModel
from croq.presentation import Shown
from croq.prompts import DEFAULT_PROMPT, check_prompt
from croq.scorers.base import Batch, Fingerprint, Plan, Reach, Reading, Scorer, share_among_groups
from croq.scorers.llm.encoding import Prompt, PromptEncoder
from croq.scorers.llm.model_runner import ModelRunner
from croq.scorers.llm.outputs import PendingReadings
from croq.scorers.llm.prefixes import families

DEPTHS = 6
# A padded batch may end early only if all of its questions can, and this much keeps a CPU busy.
EARLY_EXIT_TOKENS = 192
# A GPU starts on this many questions, and the rest are tokenised while it runs them.
FIRST_SLICE_QUESTIONS = 64
# Raise this when the same settings would give other readings.
CACHE_VERSION = 1


class LLMScorer(Scorer):
    """Returns the label logits, and the mean state of each option's tokens at a few depths."""

    heads = ("option", "prior", "mlp")

    def __init__(self, model: LocalModel, prompt: str | None = None) -> None:
        self.model = model
        self.prompt = DEFAULT_PROMPT if prompt is None else prompt
        check_prompt(self.prompt, causal=not model.is_encoder_decoder)
        total = model.text_config.num_hidden_layers
        self.layers = sorted({-(-total * step // DEPTHS) for step in range(1, DEPTHS + 1)})
        self.batcher = Batcher(model.device)
        self._exit_batcher = Batcher(model.device, EARLY_EXIT_TOKENS)

    @property
    def fingerprint(self) -> Fingerprint:
        model = self.model
        return Fingerprint("llm", model.name, model.revision, self.prompt, model.quantize)

    @property
    def cache_key(self) -> str:
        names = ("model", "revision", "prompt", "quantize")
        settings = {name: getattr(self.fingerprint, name) for name in names}
        return json.dumps([CACHE_VERSION, settings, *self.model.arithmetic])

    @property
    def full_reach(self) -> Reach:
        return Reach(len(self.layers), logits=True)

    @cached_property
    def encoder(self) -> PromptEncoder:
        causal = not self.model.is_encoder_decoder
        return PromptEncoder(self.model.tokenizer, self.prompt, self.model.window, causal=causal)

    @property
    def head_device(self) -> str:
        return str(get_float64_device(self.model.device))

    @cached_property
    def model_runner(self) -> ModelRunner:
        return ModelRunner(self.model, self.encoder, self.layers)

    def batches(self, questions: Sequence[Shown], reach: Reach) -> list[Plan]:
        plans: list[Plan] = []
        for single, grouped in self._encode_slices(questions):
            plans += [
                (keys, {"shared": family[keys[0]].shared})
                for family in self._group_by_prefix(single)
                for keys in self._get_batcher(reach).batches(family)
            ]
            plans += [([index], {}) for index in grouped]
        return plans

    def read(
        self, questions: Sequence[Shown], reach: Reach, shared: int | None = None
    ) -> Iterator[Batch]:
        """`shared` is from a plan of `batches`, and `questions` are then that plan's."""
        started = self._start_batches(questions, reach, shared)
        # A GPU has the next batch queued while the host handles this one's readings.
        queue_length = 1 if is_fast_gpu(self.model.device) else 0
        queue: deque[Callable[[], Batch]] = deque()
        for wait_for_batch in started:
            queue.append(wait_for_batch)
            if len(queue) > queue_length:
                yield queue.popleft()()
        yield from (wait_for_batch() for wait_for_batch in queue)

    def _encode_slices(
        self, questions: Sequence[Shown], *, is_planned: bool = False
    ) -> Iterator[tuple[dict[int, Prompt], dict[int, list[Prompt]]]]:
        """Yield, lazily, the questions that take one prompt and those that take several."""
        edges = [0, len(questions)]
        is_long = len(questions) > 2 * FIRST_SLICE_QUESTIONS
        if is_fast_gpu(self.model.device) and is_long and not is_planned:
            edges.insert(1, FIRST_SLICE_QUESTIONS)
        for start, end in pairwise(edges):
            encoded = dict(enumerate(self.encoder.encode_questions(questions[start:end]), start))
            single = {index: prompts[0] for index, prompts in encoded.items() if len(prompts) == 1}
            yield single, {index: encoded[index] for index in encoded if index not in single}

    def _start_batches(
        self, questions: Sequence[Shown], reach: Reach, shared: int | None
    ) -> Iterator[Callable[[], Batch]]:
        """Start each batch in turn, and yield a function that waits for its readings."""

        def wait_for_questions(indices: list[int], pending: PendingReadings) -> Batch:
            pairs = zip(indices, pending(), strict=True)
            return {index: self._join([reading], questions[index]) for index, reading in pairs}

        def wait_for_groups(index: int, started: list[tuple[list[int], PendingReadings]]) -> Batch:
            parts: dict[int, Reading | None] = {}
            for keys, pending in started:
                parts.update(zip(keys, pending(), strict=True))
            return {index: self._join([parts[key] for key in sorted(parts)], questions[index])}

        for single, grouped in self._encode_slices(questions, is_planned=shared is not None):
            for indices, pending in self._start_prompts(single, reach, shared):
                yield partial(wait_for_questions, indices, pending)
            for index, prompts in grouped.items():
                # The head needs all of a question's options, so it runs after they are joined.
                without_head = Reach(reach.depths, reach.logits)
                started = list(self._start_prompts(dict(enumerate(prompts)), without_head))
                yield partial(wait_for_groups, index, started)

    def _start_prompts(
        self, prompts: dict[int, Prompt], reach: Reach, shared: int | None = None
    ) -> Iterator[tuple[list[int], PendingReadings]]:
        if shared is None:
            groups = self._group_by_prefix(prompts)
        else:
            groups = [{key: replace(prompt, shared=shared) for key, prompt in prompts.items()}]
        self.model_runner.add_work([prompt for group in groups for prompt in group.values()], reach)
        start_batch = partial(self.model_runner.start_batch, reach=reach)
        for group in groups:
            yield from self._get_batcher(reach).run(group, start_batch)

    def _get_batcher(self, reach: Reach) -> Batcher:
        needs_small_batches = reach.can_exit_early and not self.model_runner.is_packed
        return self._exit_batcher if needs_small_batches else self.batcher

    def _group_by_prefix(self, prompts: dict[int, Prompt]) -> list[dict[int, Prompt]]:
        if prompts and (min_length := self.model_runner.stack.min_prefix_length):
            worth = self.batcher.budget // 2
            return families(prompts, worth, self.encoder.opening_length, min_length)
        # LongRoPE rescales every position of a batch once one prompt passes this length.
        rope = getattr(self.model.text_config, "rope_parameters", None) or {}
        switch = rope.get("original_max_position_embeddings") or self.model.window
        short = {key: own for key, own in prompts.items() if len(own) <= switch}
        return [short, {key: own for key, own in prompts.items() if key not in short}]

    def _join(self, parts: list[Reading | None], question: Shown) -> Reading:
        """Join the readings of a question's groups of options."""
        readings = [part for part in parts if part is not None]
        if len(readings) < len(parts):
            raise CroqError(
                f"{question.source.place}: {self.model.name} returned NaN or infinity in "
                f"{self.model.dtype}. Use --dtype float32."
            )
        rows = [reading.arrays() for reading in readings]
        joined = {}
        for name in rows[0]:
            arrays = [row[name] for row in rows]
            if name == "logits":
                arrays = share_among_groups(arrays)
            if len(arrays) == 1:
                joined[name] = arrays[0]
            elif name in ("context", "question_states"):
                joined[name] = np.mean(arrays, axis=0)
            else:
                joined[name] = np.concatenate(arrays)
        return Reading(sum(reading.tokens for reading in readings), **joined)
