"""What the packed and the padded forward passes have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from croq.scorers.llm.outputs import BatchOutputs


class EndOfPassError(Exception):
    """Ends a forward pass before the output layer."""


@dataclass
class Prefix:
    """Shared token ids, their normalised hidden states at each depth, and their keys and values."""

    ids: list[int]
    states: list[Tensor] = field(default_factory=list)
    cache: Any = None


class LabelLayer(nn.Module):
    """The output layer's rows for the labels, applied at each row's answer position."""

    def __init__(self, full: Any, label_ids: list[int]) -> None:
        super().__init__()
        # float32, since bfloat16 logits are coarse enough to tie.
        self.weight = full.weight[label_ids].float()
        self.bias = None if full.bias is None else full.bias[label_ids].float()
        # None stands for the last position of every row.
        self.positions: Tensor | None = None
        self.answer_states = torch.empty(0)

    def forward(self, states: Tensor) -> Tensor:
        if self.positions is None:
            self.answer_states = states[:, -1].float()
        else:
            rows = torch.arange(len(states), device=states.device)
            self.answer_states = states[rows, self.positions].float()
        return linear(self.answer_states, self.weight, self.bias)[:, None]


class LayerStack(ABC):
    """Runs a network's layers. It takes over `network`, which can no longer generate text.

    The output layer is reduced to the label tokens. Whatever the model does around that layer,
    such as Gemma-2's soft cap, still runs.

    Attributes:
        layers: All of the layers that read the prompt.
        depth_layers: The number of layers up to each depth.
        min_prefix_length: The shortest prefix worth sharing, or None if none can be shared.
    """

    layers: Sequence[nn.Module]
    min_prefix_length: int | None

    def __init__(self, network: Any, label_ids: list[int], depth_layers: Sequence[int]) -> None:
        self.network, self.depth_layers = network, depth_layers
        self.device: torch.device = network.device
        self.labels = LabelLayer(full := network.get_output_embeddings(), label_ids)
        name = next(name for name, module in network.named_modules() if module is full)
        network.set_submodule(name, self.labels)
        if hasattr(network, "final_logits_bias"):
            network.final_logits_bias = network.final_logits_bias[:, label_ids]

    @abstractmethod
    def compute_prefix(self, ids: list[int], depth_count: int) -> Prefix:
        """Run `ids` through the first `depth_count` depths."""

    @abstractmethod
    def run_batch(
        self, rows: list[list[int]], prefix: Prefix, outputs: BatchOutputs
    ) -> Tensor | None:
        """Pass each depth to `outputs`, and return the label logits if the pass reaches them."""

    def _run_network(self, **inputs: Any) -> Tensor | None:
        with suppress(EndOfPassError):
            logits: Tensor = self.network(**inputs).logits
            return logits[:, 0]
        return None
