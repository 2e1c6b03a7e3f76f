"""Causal attention over packed sequences, as an attention implementation for transformers.

Every other operation of a decoder layer acts on one token at a time, so the sequences of a batch
are concatenated without padding. Here alone they are gathered into rows.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from cpopt.arrays import Ints, Mask, present
from cpopt.devices import copy_to_device

IMPLEMENTATION = "croq_packed"
# Up to this fraction of a row, placeholder queries for the prefix cost less than an explicit mask.
MAX_PLACEHOLDER_FRACTION = 0.25
# The CPU's causal kernel skips nothing in short rows. They get a mask, and queries in blocks.
CPU_MAX_MASKED_KEYS, CPU_QUERY_BLOCK = 1024, 64


class AttentionLayout(NamedTuple):
    """Passed to a decoder layer in place of its attention mask.

    Attributes:
        query_index: (rows, queries) indices into the layer's input tokens.
        key_index: (rows, keys) indices into the cached tokens followed by the input tokens.
        output_index: For each input token, its index in the flattened (rows, queries).
        mask: The additive causal mask, or None if `is_causal=True` is equivalent.
        window_mask: The same for layers with a sliding window.
        is_contiguous: Whether the queries of each row are its last keys.
        cached: The keys and values (tokens, heads, width) of tokens that are not in the input.
        record: Receives the keys and values of the input tokens.
    """

    query_index: Tensor
    key_index: Tensor
    output_index: Tensor
    mask: Tensor | None
    window_mask: Tensor | None
    is_contiguous: bool
    cached: tuple[Tensor, Tensor] | None = None
    record: Callable[[Tensor, Tensor], None] | None = None


def build_layout(
    network: Any, prefix_length: int, row_lengths: Ints, is_query: Mask | None = None
) -> AttentionLayout:
    """Return the layout of rows that follow one cached prefix.

    Args:
        network: Gives the device, the dtype, the sliding window and the soft cap.
        prefix_length: The number of tokens in the prefix.
        row_lengths: The number of tokens after the prefix in each row.
        is_query: Which of the packed tokens are the layer's input; by default, all. The others
            must be cached after the prefix, in order.
    """
    device, window = network.device, getattr(network.config, "sliding_window", None)
    key_index = _build_padded_index(row_lengths)
    key_count = prefix_length + key_index.shape[1]
    query_counts, positions = row_lengths, np.arange(prefix_length, key_count)[None]
    query_index = key_index
    if is_query is not None:
        token_rows, token_positions = np.nonzero(present(row_lengths))
        query_counts = np.bincount(token_rows[is_query], minlength=len(row_lengths))
        query_index = _build_padded_index(query_counts)
        positions = prefix_length + token_positions[is_query][query_index]
        key_index = np.argsort(np.argsort(is_query, kind="stable"))[key_index]
    prefix_index = np.tile(np.arange(prefix_length), (len(row_lengths), 1))
    key_index = np.concatenate([prefix_index, prefix_length + key_index], 1)
    is_output = present(query_counts)

    def build_mask(max_distance: int) -> Tensor:
        keys = torch.arange(key_count, device=device)
        queries = copy_to_device(positions, device)[:, None, :, None]
        is_hidden = (keys > queries) | (keys <= queries - max_distance)
        return torch.zeros_like(is_hidden, dtype=network.dtype).masked_fill_(is_hidden, -torch.inf)

    mask = window_mask = None
    exceeds_window = window is not None and key_count > window
    if (
        is_query is not None
        or exceeds_window
        or getattr(network.config, "attn_logit_softcapping", None)
        or prefix_length > MAX_PLACEHOLDER_FRACTION * key_count
        or (device.type == "cpu" and key_count <= CPU_MAX_MASKED_KEYS)
    ):
        mask = window_mask = build_mask(key_count)
        if window is not None and exceeds_window:
            window_mask = build_mask(window)
    else:
        # `is_causal=True` aligns the first query with the first key.
        query_index = np.pad(query_index, ((0, 0), (prefix_length, 0)), mode="edge")
        is_output = np.pad(is_output, ((0, 0), (prefix_length, 0)))
    return AttentionLayout(
        copy_to_device(query_index, device),
        copy_to_device(key_index, device),
        copy_to_device(np.flatnonzero(is_output), device),
        mask,
        window_mask,
        is_contiguous=is_query is None,
    )


def _build_padded_index(lengths: Ints) -> Ints:
    """Pad each row with its own last token, so that a NaN never reaches another row."""
    columns = np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)
    return np.asarray((lengths.cumsum() - lengths)[:, None] + columns)


def _gather_rows(tokens: Tensor, index: Tensor) -> Tensor:
    """Map (tokens, heads, width) to (rows, heads, row length, width)."""
    rows = torch.unflatten(tokens.index_select(0, index.flatten()), 0, index.shape)
    return rows.transpose(1, 2)


def attend_packed(
    _module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: AttentionLayout,
    *,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Map queries, keys and values (1, heads, tokens, width) to (1, tokens, heads, width)."""
    key, value = key[0].transpose(0, 1), value[0].transpose(0, 1)
    if layout.record is not None:
        layout.record(key, value)
    if layout.cached is not None:
        key, value = torch.cat([layout.cached[0], key]), torch.cat([layout.cached[1], value])
    query = _gather_rows(query[0].transpose(0, 1), layout.query_index)
    key, value = _gather_rows(key, layout.key_index), _gather_rows(value, layout.key_index)
    mask = layout.mask if sliding_window is None else layout.window_mask
    group_size = query.shape[1] // key.shape[1]
    # On a GPU, only flash attention takes grouped queries, and it takes no mask and no float32.
    needs_all_heads = not query.is_cpu and (mask is not None or query.dtype == torch.float32)
    if group_size > 1 and (softcap or needs_all_heads):
        key, value = key.repeat_interleave(group_size, 1), value.repeat_interleave(group_size, 1)
    attend = partial(_attend_rows, scaling=scaling, softcap=softcap)
    if mask is not None and query.is_cpu and layout.is_contiguous and not is_compiling():
        blocks = []
        for start in range(0, query.shape[2], CPU_QUERY_BLOCK):
            queries = slice(start, start + CPU_QUERY_BLOCK)
            keys = slice(key.shape[2] - query.shape[2] + queries.stop)
            inputs = query[:, :, queries], key[:, :, keys], value[:, :, keys]
            blocks.append(attend(*inputs, mask[:, :, queries, keys]))
        output = torch.cat(blocks, 1)
    else:
        output = attend(query, key, value, mask)
    return output.flatten(0, 1).index_select(0, layout.output_index)[None], None


def _attend_rows(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scaling: float,
    softcap: float | None,
) -> Tensor:
    """Map inputs (rows, heads, length, width) to (rows, queries, heads, width)."""
    if softcap:
        assert mask is not None
        logits = torch.tanh(query @ key.mT * (scaling / softcap))
        output = torch.add(mask, logits, alpha=softcap).softmax(-1) @ value
    else:
        output = scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=scaling, enable_gqa=True
        )
    return output.transpose(1, 2)


AttentionInterface.register(IMPLEMENTATION, attend_packed)
