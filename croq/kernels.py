"""Swap a network's layers for faster ones that compute the same values, up to rounding."""

import threading
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm
from transformers.activations import NewGELUActivation

_PACKING = {torch.float32: "avx2", torch.bfloat16: "avx512_bf16"}
# These compute `weight * normalize(states)` in about eight kernels.
_RMS_NORMS = tuple(
    f"{model}RMSNorm"
    for model in ("Granite", "Llama", "Mistral", "Phi3", "Qwen2", "Qwen3", "SmolLM3")
)
# Linear layers that read the same input, in the order in which their parent calls them.
_ATTENTION_PROJECTIONS = ("q_proj", "k_proj", "v_proj")
_MLP_PROJECTIONS = ("gate_proj", "up_proj")


class PackedLinear(nn.Module):
    """Keeps its weights in oneDNN's layout, into which a plain layer copies them at every call."""

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.weight: Tensor = plain.weight.data
        self.bias = plain.bias
        self.out_features, self.in_features = plain.weight.shape
        self._lock = threading.Lock()

    def forward(self, states: Tensor) -> Any:
        # Not sooner: some layers are never reached, and some models read the plain weights.
        with self._lock:
            if not self.weight.is_mkldnn:
                self.weight = self._pack()
        return self._multiply(states)

    def _pack(self) -> Any:
        return torch.ops.mkldnn._reorder_linear_weight(self.weight)

    def _multiply(self, states: Tensor) -> Any:
        return torch.ops.mkldnn._linear_pointwise(states, self.weight, self.bias, "none", [], "")


class _FusedRMSNorm(nn.Module):
    """With `is_offset`, as in Gemma, the scale is 1 + weight."""

    def __init__(self, weight: Tensor, eps: float, *, is_offset: bool) -> None:
        super().__init__()
        self.weight, self._eps, self._is_offset = weight, eps, is_offset

    def forward(self, states: Tensor) -> Tensor:
        if not self._is_offset:
            return rms_norm(states, self.weight.shape, self.weight, self._eps)
        normalized = rms_norm(states, self.weight.shape, None, self._eps)
        # In bfloat16, 1 + weight would lose most of the weight's digits.
        return torch.addcmul(normalized, normalized, self.weight)


class _MergedLinear(nn.Module):
    """Several linear layers in one matrix product. It holds their outputs until they are read."""

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        super().__init__()
        self.sizes = [layer.out_features for layer in layers]
        self.linear = nn.Linear(layers[0].in_features, sum(self.sizes), bias=False, device="meta")
        for name in ("weight", "bias"):
            if getattr(layers[0], name) is not None:
                merged = torch.cat([getattr(layer, name) for layer in layers])
                setattr(self.linear, name, nn.Parameter(merged, requires_grad=False))
        self.outputs: Sequence[Tensor] = ()


class _MergedLinearPart(nn.Module):
    """Replaces one of the merged layers. The first part computes the outputs of all."""

    def __init__(self, merged: _MergedLinear, index: int) -> None:
        super().__init__()
        self.merged, self._index = merged, index

    def forward(self, states: Tensor) -> Tensor:
        merged = self.merged
        if self._index == 0:
            merged.outputs = merged.linear(states).split(merged.sizes, -1)
        output = merged.outputs[self._index]
        if self._index == len(merged.sizes) - 1:
            merged.outputs = ()
        return output


def has_onednn(device: torch.device, instructions: str = "avx2") -> bool:
    is_built = device.type == "cpu" and torch.backends.mkldnn.is_available()
    return is_built and bool(torch.cpu.get_capabilities().get(instructions))


def swap_layers(network: nn.Module, build: Callable[[str, nn.Module], nn.Module | None]) -> None:
    """Replace each layer for whose name and module `build` returns another."""
    for name in [name for name, _ in network.named_modules(remove_duplicate=False)]:
        if (layer := build(name, network.get_submodule(name))) is not None:
            network.set_submodule(name, layer)


def merge_linear_layers(network: nn.Module, *, includes_mlp: bool) -> None:
    """Merge the projections of each attention layer and, with `includes_mlp`, of each MLP.

    Merging an MLP's pays only if their input is quantised, which then happens once.
    """
    groups: list[Sequence[str]] = [_ATTENTION_PROJECTIONS]
    if includes_mlp:
        groups.append(_MLP_PROJECTIONS)
    parents = [module for module in network.modules() if not isinstance(module, nn.Linear)]
    for parent, names in product(parents, groups):
        layers: list[Any] = [getattr(parent, name, None) for name in names]
        if all(type(layer) is nn.Linear for layer in layers):
            merged = _MergedLinear(layers)
            for index, name in enumerate(names):
                setattr(parent, name, _MergedLinearPart(merged, index))


def fuse_elementwise_layers(network: nn.Module) -> None:
    """Replace norms and activations that transformers spells out in many kernels."""

    def build_fused(_: str, layer: Any) -> nn.Module | None:
        if isinstance(layer, NewGELUActivation):
            return nn.GELU(approximate="tanh")
        if type(layer).__name__ in _RMS_NORMS:
            return _FusedRMSNorm(layer.weight, layer.variance_epsilon, is_offset=False)
        if type(layer).__name__ == "Gemma2RMSNorm":
            return _FusedRMSNorm(layer.weight, layer.eps, is_offset=True)
        return None

    swap_layers(network, build_fused)


def pack_weights(network: nn.Module) -> None:
    """On x86, pack the linear layers. The network can no longer be moved or compiled."""

    def build_packed(_: str, layer: nn.Module) -> nn.Module | None:
        if type(layer) is nn.Linear and (needs := _PACKING.get(layer.weight.dtype)):
            return PackedLinear(layer) if has_onednn(layer.weight.device, needs) else None
        return None

    swap_layers(network, build_packed)
