"""A forward pass over padded rows, through hooks, for any model that cannot be packed."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import chain, count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from cpopt.arrays import Mask, pad, present
from cpopt.devices import copy_to_device
from croq.errors import CroqError
from croq.scorers.llm.outputs import BatchOutputs, normalize_states
from croq.scorers.llm.prefixes import rescales_positions
from croq.scorers.llm.stack import EndOfPassError, LayerStack, Prefix

# A shorter prefix saves less than attending to it costs.
MIN_PREFIX_LENGTH = 16
# The layers of these models take the batch as the first dimension of every tensor.
ROW_DROPPING_MODEL_TYPES = ("bart", "mt5", "t5")


class PaddedStack(LayerStack):
    def __init__(
        self,
        network: Any,
        label_ids: list[int],
        depth_layers: Sequence[int],
        decoder_lead_in: list[int],
    ) -> None:
        self._cache_argument = _find_cache_argument(network)
        self.min_prefix_length = MIN_PREFIX_LENGTH if self._cache_argument else None
        super().__init__(network, label_ids, depth_layers)
        self._decoder_ids: list[int] | None = None
        if network.config.is_encoder_decoder:
            self._decoder_ids = [network.generation_config.decoder_start_token_id, *decoder_lead_in]
        reader = network.get_encoder() if self._decoder_ids else network
        self.layers = list(_find_layers(reader, depth_layers[-1]))

    def compute_prefix(self, ids: list[int], depth_count: int) -> Prefix:
        prefix, filled = Prefix(ids), DynamicCache()

        def receive_depth(hidden: Tensor, depth: int) -> None:
            prefix.states.append(normalize_states(hidden[0]))
            if depth + 1 == depth_count:
                raise EndOfPassError

        if ids:
            self._run_rows([ids], filled, depth_count, receive_depth)
            prefix.cache = Cache(layers=[_SharedLayer(layer) for layer in filled.layers])
        return prefix

    def run_batch(
        self, rows: list[list[int]], prefix: Prefix, outputs: BatchOutputs
    ) -> Tensor | None:
        reach = outputs.reach

        def receive_depth(hidden: Tensor, depth: int) -> None:
            outputs.add_depth(hidden.flatten(0, 1), np.arange(len(rows)) * hidden.shape[1])
            if not outputs.is_open.any() or (depth + 1 == reach.depths and not reach.logits):
                raise EndOfPassError

        with ExitStack() as hooks:
            if reach.can_exit_early and self.network.config.model_type in ROW_DROPPING_MODEL_TYPES:
                for layer in self.layers:
                    _skip_exited_rows(layer, lambda: outputs.is_open, hooks)
            return self._run_rows(rows, prefix.cache, reach.depths, receive_depth)

    def _run_rows(
        self,
        rows: list[list[int]],
        cache: Cache | None,
        depth_count: int,
        receive_depth: Callable[[Tensor, int], None],
    ) -> Tensor | None:
        lengths = np.array(list(map(len, rows)))
        is_token = present(lengths)
        ids = pad(np.fromiter(chain.from_iterable(rows), np.int64), is_token, 0)
        # In a causal model no token sees the padding to its right, so no mask is needed.
        arrays = {"input_ids": ids}
        if self._decoder_ids:
            arrays["attention_mask"] = is_token
            arrays["decoder_input_ids"] = np.tile(self._decoder_ids, (len(rows), 1))
        else:
            self.labels.positions = copy_to_device(lengths - 1, self.device)
        inputs: dict[str, Any] = {
            name: copy_to_device(array, self.device) for name, array in arrays.items()
        }
        if cache is not None:
            inputs[str(self._cache_argument)] = cache
        depths = count()

        def on_output(_layer: nn.Module, _inputs: object, output: Any) -> None:
            receive_depth(output if isinstance(output, Tensor) else output[0], next(depths))

        with ExitStack() as hooks:
            for layer_count in self.depth_layers[:depth_count]:
                hooks.enter_context(self.layers[layer_count - 1].register_forward_hook(on_output))
            return self._run_network(**inputs, use_cache=cache is not None)


def _skip_exited_rows(layer: nn.Module, get_is_open: Callable[[], Mask], hooks: ExitStack) -> None:
    """Run `layer` on the open rows. In its output, an exited row is a copy of an open one."""

    def select_rows(value: Any, index: Any, row_count: int) -> Any:
        if isinstance(value, tuple):
            return tuple(select_rows(item, index, row_count) for item in value)
        if isinstance(value, dict):
            return {name: select_rows(item, index, row_count) for name, item in value.items()}
        if isinstance(value, Tensor) and value.ndim > 1 and len(value) == row_count:
            return value[copy_to_device(index, value.device)]
        return value

    def drop_rows(_layer: nn.Module, *inputs: Any) -> Any:
        is_open = get_is_open()
        return None if is_open.all() else select_rows(inputs, is_open.nonzero()[0], len(is_open))

    def restore_rows(_layer: nn.Module, _inputs: object, output: Any) -> Any:
        is_open = get_is_open()
        sources = np.maximum(is_open.cumsum() - 1, 0)
        return None if is_open.all() else select_rows(output, sources, int(is_open.sum()))

    hooks.enter_context(layer.register_forward_pre_hook(drop_rows, with_kwargs=True))
    hooks.enter_context(layer.register_forward_hook(restore_rows))


def _find_layers(stack: nn.Module, layer_count: int) -> nn.ModuleList:
    lists = [m for m in stack.modules() if isinstance(m, nn.ModuleList) and len(m) == layer_count]
    if not lists:
        raise CroqError(
            f"Cannot find the {layer_count} layers of {type(stack).__name__}. Use another model."
        )
    # A model that also reads images lists its vision layers first.
    return max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()))


def _find_cache_argument(network: Any) -> str | None:
    """Return the keyword that takes a prefix's keys and values, if those are all of its state."""
    config = network.config.get_text_config()
    if network.config.is_encoder_decoder or rescales_positions(config):
        return None
    kinds = {type(layer) for layer in DynamicCache(config=config).layers}
    if not kinds <= {DynamicLayer, DynamicSlidingWindowLayer}:
        return None
    names = inspect.signature(network.forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in names), None)


class _SharedLayer(DynamicLayer):
    """Serves one prefix to a whole batch, and keeps nothing of the batch."""

    def __init__(self, filled: Any) -> None:
        vars(self).update(vars(filled))

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        pairs: Any = (self.keys, key_states), (self.values, value_states)
        return tuple(torch.cat([old.expand(len(new), -1, -1, -1), new], -2) for old, new in pairs)
