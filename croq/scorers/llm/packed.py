"""A forward pass over concatenated sequences, for decoders that are built like Llama.

The model's own code embeds the tokens, computes each layer, and applies the final norm and the
output layer. This module replaces only the loop over the layers, so that it can drop tokens
between them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from cpopt.arrays import Ints, Mask
from cpopt.devices import GraphedFunction, copy_to_device
from croq.scorers.llm.attention import IMPLEMENTATION, AttentionLayout, build_layout
from croq.scorers.llm.compiling import LayerCompiler, run_layer
from croq.scorers.llm.outputs import BatchOutputs, concatenate_ranges, normalize_states
from croq.scorers.llm.prefixes import rescales_positions
from croq.scorers.llm.stack import EndOfPassError, LayerStack, Prefix

# Tests match each to a plain forward pass. In others, tokens may interact outside of attention.
PACKED_MODEL_TYPES = ("gemma2", "granite", "llama", "mistral", "phi3", "qwen2", "qwen3", "smollm3")
MIN_PREFIX_LENGTH = 4
# A single question is padded to a multiple of this, so that few CUDA graphs serve all lengths.
GRAPH_LENGTH_STEP = 32
# Past this length, the kernels take longer than their launches.
MAX_GRAPH_LENGTH = 1024
# The last layer skips its unread tokens if they are this fraction. It then runs uncompiled.
MIN_UNREAD_FRACTION, MIN_UNREAD_FRACTION_COMPILED = 0.1, 0.5
# cuDNN is omitted, since it builds a plan for every new shape.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def supports_packing(config: Any) -> bool:
    is_causal = getattr(config, "is_causal", True)
    is_bidirectional = getattr(config, "use_bidirectional_attention", False)
    return config.model_type in PACKED_MODEL_TYPES and is_causal and not is_bidirectional


class _Tokens(NamedTuple):
    """The hidden states and rotary embeddings of packed tokens, each (1, tokens, width)."""

    hidden: Tensor
    cos: Tensor
    sin: Tensor

    def select(self, is_selected: Mask) -> "_Tokens":
        index = copy_to_device(np.flatnonzero(is_selected), self.hidden.device)
        return _Tokens(*(tensor.index_select(1, index) for tensor in self))


@dataclass
class _PrefixCache:
    """A prefix's keys and values in each layer, and the CUDA graphs that read them."""

    layers: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    # By the token count and the number of layers up to the end of the graph.
    graphs: dict[tuple[int, int], GraphedFunction] = field(default_factory=dict)
    memory_pool: Any = None

    def get_layer(self, index: int) -> tuple[Tensor, Tensor] | None:
        return self.layers[index] if self.layers else None


class _LayerLoop(nn.Module):
    """The only entry of the model's list of layers. It calls `function` in place of all."""

    attention_type = "full_attention"
    function: Callable[[_Tokens], Tensor]

    def forward(self, hidden: Tensor, *, position_embeddings: Any, **_: Any) -> Tensor:
        return self.function(_Tokens(hidden, *position_embeddings))


class PackedStack(LayerStack):
    def __init__(self, network: Any, label_ids: list[int], depth_layers: Sequence[int]) -> None:
        super().__init__(network, label_ids, depth_layers)
        self.min_prefix_length = None if rescales_positions(network.config) else MIN_PREFIX_LENGTH
        self.compiler = LayerCompiler(self.device)
        self.uses_graphs = self.device.type == "cuda"
        self.layers = list(network.model.layers)
        self._loop = _LayerLoop()
        network.model.layers = nn.ModuleList([self._loop])
        network.set_attn_implementation(IMPLEMENTATION)

    def compute_prefix(self, ids: list[int], depth_count: int) -> Prefix:
        prefix = Prefix(ids, cache=_PrefixCache())

        def record_keys(key: Tensor, value: Tensor) -> None:
            prefix.cache.layers.append((key.contiguous(), value.contiguous()))

        def run_layers(tokens: _Tokens) -> Tensor:
            layout = build_layout(self.network, 0, np.array([len(ids)]))._replace(
                record=record_keys
            )
            hidden = tokens.hidden
            for count, layer in enumerate(self.layers[: self.depth_layers[depth_count - 1]], 1):
                hidden = run_layer(layer, hidden, tokens.cos, tokens.sin, layout)
                if count in self.depth_layers:
                    prefix.states.append(normalize_states(hidden[0]))
            raise EndOfPassError

        if ids:
            self._run_tokens(np.array(ids), np.arange(len(ids)), run_layers)
        return prefix

    def run_batch(
        self, rows: list[list[int]], prefix: Prefix, outputs: BatchOutputs
    ) -> Tensor | None:
        lengths = np.array(list(map(len, rows)))
        ids = np.fromiter(chain.from_iterable(rows), np.int64)
        positions = concatenate_ranges(np.full_like(lengths, len(prefix.ids)), lengths)
        is_graphed = self.uses_graphs and len(rows) == 1 and len(ids) <= MAX_GRAPH_LENGTH
        if is_graphed:
            # No token attends to those on its right. Repeated positions cannot trigger LongRoPE.
            padding = (0, -len(ids) % GRAPH_LENGTH_STEP)
            ids, positions = np.pad(ids, padding, "edge"), np.pad(positions, padding, "edge")
        run_layers = partial(self._run_depths, lengths, prefix, outputs, is_graphed)
        return self._run_tokens(ids, positions, run_layers)

    def _run_tokens(
        self, ids: Ints, positions: Ints, run_layers: Callable[[_Tokens], Tensor]
    ) -> Tensor | None:
        inputs = copy_to_device(np.stack([ids, positions]), self.device)
        self._loop.function = run_layers
        try:
            with sdpa_kernel(_BACKENDS):
                return self._run_network(
                    input_ids=inputs[:1], position_ids=inputs[1:], use_cache=False
                )
        finally:
            del self._loop.function

    def _run_depths(
        self,
        lengths: Ints,
        prefix: Prefix,
        outputs: BatchOutputs,
        is_graphed: bool,
        tokens: _Tokens,
    ) -> Tensor:
        """Return the last layer's output (rows, 1, width) at each row's answer position."""
        reach = outputs.reach
        stops = self.depth_layers if reach.logits else self.depth_layers[: reach.depths]
        layout, start, starts = None, 0, lengths.cumsum() - lengths
        for depth, stop in enumerate(stops):
            if is_graphed:
                (hidden,) = self._get_graph(range(start, stop), tokens, prefix)(*tokens)
            else:
                open_lengths = lengths[outputs.is_open]
                layout = layout or build_layout(self.network, len(prefix.ids), open_lengths)
                is_read = None
                if stop == stops[-1]:
                    is_read = self._find_read_tokens(outputs, depth, starts, lengths)
                whole_layers = range(start, stop if is_read is None else stop - 1)
                (hidden,) = self._run_layers(whole_layers, prefix.cache, layout, *tokens)
                if is_read is not None:
                    tokens = tokens._replace(hidden=hidden)
                    hidden = self._run_read_tokens(stop - 1, tokens, is_read, open_lengths, prefix)
            tokens, start = tokens._replace(hidden=hidden), stop
            if depth >= reach.depths:
                continue
            outputs.add_depth(hidden[0], starts)
            if not outputs.is_open.any():
                raise EndOfPassError
            if lengths[~outputs.is_open].any():
                tokens = tokens.select(outputs.is_open.repeat(lengths))
                lengths = lengths * outputs.is_open
                layout, starts = None, lengths.cumsum() - lengths
        if not reach.logits:
            raise EndOfPassError
        # A row that has exited gets another row's token, and its logits are discarded.
        answer_index = copy_to_device(np.maximum(starts + lengths - 1, 0), self.device)
        return tokens.hidden[0, answer_index, None]

    def _run_layers(
        self,
        indices: range,
        cache: _PrefixCache,
        layout: AttentionLayout,
        hidden: Tensor,
        cos: Tensor,
        sin: Tensor,
    ) -> list[Tensor]:
        for index in indices:
            layer_layout = layout._replace(cached=cache.get_layer(index))
            hidden = self.compiler.run_layer(self.layers[index], hidden, cos, sin, layer_layout)
        return [hidden]

    def _get_graph(self, indices: range, tokens: _Tokens, prefix: Prefix) -> GraphedFunction:
        cache: _PrefixCache = prefix.cache
        token_count = tokens.hidden.shape[1]
        if (key := (token_count, indices.stop)) not in cache.graphs:
            if cache.memory_pool is None and self.device.type == "cuda":
                cache.memory_pool = torch.cuda.graph_pool_handle()
            layout = build_layout(self.network, len(prefix.ids), np.array([token_count]))
            # A reference to `cache` itself would be a cycle, and delay freeing the graphs.
            function = partial(self._run_layers, indices, _PrefixCache(cache.layers), layout)
            cache.graphs[key] = GraphedFunction(function, self.device, cache.memory_pool)
        return cache.graphs[key]

    def _find_read_tokens(
        self, outputs: BatchOutputs, depth: int, starts: Ints, lengths: Ints
    ) -> Mask | None:
        """Return the tokens whose output of the last layer is read, or None to run all."""
        is_read = np.zeros(lengths.sum(), dtype=bool)
        if depth < outputs.reach.depths:
            is_read[outputs.get_pooled_tokens(starts)[0]] = True
        # The answer position or, without logits, the end of the last option.
        is_read[(starts + lengths - 1)[outputs.is_open]] = True
        is_compiled = self.compiler.is_enabled(int(outputs.is_open.sum()))
        min_unread = MIN_UNREAD_FRACTION_COMPILED if is_compiled else MIN_UNREAD_FRACTION
        return is_read if 1 - is_read.mean() >= min_unread else None

    def _run_read_tokens(
        self, index: int, tokens: _Tokens, is_read: Mask, lengths: Ints, prefix: Prefix
    ) -> Tensor:
        """Run layer `index` on the `is_read` tokens. The others yield only keys and values."""
        layout = build_layout(self.network, len(prefix.ids), lengths, is_read)
        parts = prefix.cache.layers[index : index + 1]

        def record_keys(key: Tensor, value: Tensor) -> None:
            parts.append((key, value))
            raise EndOfPassError

        try:
            unread = tokens.select(~is_read)
            run_layer(self.layers[index], *unread, layout._replace(record=record_keys))
        except EndOfPassError:
            keys, values = zip(*parts, strict=True)
            layout = layout._replace(cached=(torch.cat(keys), torch.cat(values)))
        output = run_layer(self.layers[index], *tokens.select(is_read), layout)
        read_index = copy_to_device(np.flatnonzero(is_read), self.device)
        return tokens.hidden.index_copy_(1, read_index, output)
