"""Reduce a batch's hidden states to readings on the device, and copy them back once."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, rms_norm

from cpopt.arrays import Ints, Mask
from cpopt.devices import copy_to_device, get_float64_device, start_copy_to_host
from cpopt.heads.tensors import TensorFeatures
from croq.scorers.base import Reach, Reading
from croq.scorers.llm.encoding import Prompt

# Waits for a batch. The reading of a prompt whose outputs are not finite is None.
PendingReadings: TypeAlias = Callable[[], list[Reading | None]]


def concatenate_ranges(starts: Ints, lengths: Ints) -> Ints:
    """Return `start, ..., start + length - 1` for each range in turn."""
    offsets = lengths.cumsum() - lengths
    return np.asarray(np.arange(lengths.sum()) + np.repeat(starts - offsets, lengths))


def normalize_states(states: Tensor) -> Tensor:
    """Give every token the same weight in a mean, and a magnitude that float16 can store."""
    return rms_norm(states.float(), states.shape[-1:], eps=1e-12)


class BatchOutputs:
    """Receives the hidden states of one batch at each depth.

    Args:
        prompts: The rows of the batch. They have the same `shared` prefix.
        reach: What to compute. Its head's weights are on `get_float64_device(device)`.
        prefix_states: The prefix's normalised hidden states (tokens, width) at each depth.
        device: The model's device.

    Attributes:
        is_open: Which rows have not exited early.
    """

    def __init__(
        self,
        prompts: Sequence[Prompt],
        reach: Reach,
        prefix_states: Sequence[Tensor],
        device: torch.device,
    ) -> None:
        self.reach, self._prompts, self._device = reach, prompts, device
        self._prefix_states, self._prefix_length = prefix_states, prompts[0].shared
        self.is_open: Mask = np.ones(len(prompts), dtype=bool)
        self._depth_counts = np.zeros(len(prompts), dtype=int)
        self._option_counts = np.array([len(prompt.spans) - 1 for prompt in prompts])
        # The spans of all questions come first, and then those of all options.
        rows = np.arange(len(prompts))
        self._span_rows = np.concatenate([rows, rows.repeat(self._option_counts)])
        self._spans = np.concatenate(
            [[prompt.spans[0] for prompt in prompts], *(prompt.spans[1:] for prompt in prompts)]
        )
        self._states: Tensor | None = None
        self._features = TensorFeatures(self._option_counts, {}, get_float64_device(device))

    def get_pooled_tokens(self, row_starts: Ints) -> tuple[Ints, Ints]:
        """Return the token indices of the open rows' spans, and the count in each span.

        `row_starts` is the index of each row's first token after the prefix.
        """
        starts, ends = np.maximum(self._spans - self._prefix_length, 0).T
        lengths = (ends - starts) * self.is_open[self._span_rows]
        return concatenate_ranges(starts + row_starts[self._span_rows], lengths), lengths

    def add_depth(self, hidden: Tensor, row_starts: Ints) -> None:
        """Pool `hidden` (tokens, width), and update `is_open` if the head has early exits."""
        depth = int(self._depth_counts.max())
        if self._states is None:
            shape = (len(self._spans), self.reach.depths, hidden.shape[-1])
            self._states = hidden.new_zeros(shape, dtype=torch.float16)
        pooled = self._pool_tokens(normalize_states(hidden), *self.get_pooled_tokens(row_starts))
        starts, ends = np.minimum(self._spans, self._prefix_length).T
        if (lengths := ends - starts).any():
            tokens = concatenate_ranges(starts, lengths)
            pooled += self._pool_tokens(self._prefix_states[depth], tokens, lengths)
        self._states[:, depth] = pooled
        self._depth_counts += self.is_open
        row_count = len(self._prompts)
        self._features.arrays["question_states"] = self._states[:row_count, : depth + 1]
        self._features.arrays["option_states"] = self._states[row_count:, : depth + 1]
        is_last = depth + 1 == self.reach.depths and not self.reach.logits
        if self.reach.head and self.reach.can_exit_early and not is_last:
            # The only synchronisation in a forward pass.
            self.is_open &= ~self.reach.head.is_sure(self._features).cpu().numpy()

    def _pool_tokens(self, states: Tensor, tokens: Ints, lengths: Ints) -> Tensor:
        """Return the part of each span's mean that its `lengths` of `tokens` contribute."""
        weights = np.repeat(1 / np.diff(self._spans)[:, 0], lengths).astype(np.float32)
        return embedding_bag(
            copy_to_device(tokens, self._device),
            states,
            copy_to_device(lengths.cumsum() - lengths, self._device),
            mode="sum",
            per_sample_weights=copy_to_device(weights, self._device),
        )

    def start_copy(self, logits: Tensor | None, answer_states: Tensor | None) -> PendingReadings:
        """Queue the head and the copy to the host.

        Args:
            logits: (rows, labels), or None if the pass ended before the output layer.
            answer_states: (rows, width), the input of the output layer.
        """
        features, results = self._features, dict[str, Tensor]()
        if self._states is not None:
            # Normalised states are bounded, so their sum is finite unless one of them is not.
            results["span_sums"] = self._states.sum((1, 2), dtype=torch.float32)
            if self.reach.returns_states:
                results["states"] = self._states
        if logits is not None and answer_states is not None:
            results["logits"] = logits
            features.arrays["logits"] = features.flatten_options(logits.to(features.device))
            features.arrays["context"] = normalize_states(answer_states).half()
            if self.reach.returns_states:
                results["context"] = features.arrays["context"]
        if self.reach.head and not self.reach.returns_states:
            results["head_scores"] = self.reach.head.compute_scores(features)
        wait_for_arrays = start_copy_to_host(results)
        return lambda: self._split_rows(wait_for_arrays())

    def _split_rows(self, arrays: dict[str, Any]) -> list[Reading | None]:
        is_finite = np.ones(len(self._prompts), dtype=bool)
        if "span_sums" in arrays:
            is_finite[self._span_rows[~np.isfinite(arrays["span_sums"])]] = False
        if "logits" in arrays:
            is_finite &= np.isfinite(arrays["logits"]).all(1) | ~self.is_open
        readings: list[Reading | None] = []
        first_option = len(self._prompts)
        for row, prompt in enumerate(self._prompts):
            option_count, fields = len(prompt.spans) - 1, {}
            if "states" in arrays:
                states = arrays["states"][:, : self._depth_counts[row]]
                fields["question_states"] = states[row]
                fields["option_states"] = states[first_option : first_option + option_count]
            if "logits" in arrays and self.is_open[row]:
                fields["logits"] = arrays["logits"][row, :option_count]
                if "context" in arrays:
                    fields["context"] = arrays["context"][row]
            if "head_scores" in arrays:
                fields["head_scores"] = arrays["head_scores"][row, :option_count]
            reading = Reading(len(prompt.ids), np.arange(option_count), **fields)
            readings.append(reading if is_finite[row] else None)
            first_option += option_count
        return readings
