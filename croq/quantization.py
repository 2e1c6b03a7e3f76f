"""Linear layers that multiply 8-bit values: int8 on x86 processors, and fp8 on GPUs.

Each token has its own scale, so that no score depends on the rest of its batch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from croq.errors import CroqError
from croq.kernels import PackedLinear, has_onednn, swap_layers

# With 127, the sum of two products would overflow the 16 bits that AVX2 keeps it in.
INT8_WEIGHT_MAX = 63
# E4M3 turns values far above 448 into NaN. This leaves room for the rounding of the scale.
FP8_MAX = 440
# Ada, Hopper and later GPUs multiply fp8 matrices whose dimensions are multiples of 16.
FP8_MIN_CAPABILITY, FP8_ALIGNMENT = (8, 9), 16


class Int8Linear(PackedLinear):
    def _pack(self) -> Any:
        scales = _compute_int8_scales(weight := self.weight.float(), INT8_WEIGHT_MAX)
        self.scales, self.zeros = scales[:, 0], torch.zeros(len(weight), dtype=torch.long)
        return torch.ops.onednn.qlinear_prepack((weight / scales).round_().to(torch.int8), None)

    def _multiply(self, states: Tensor) -> Any:
        scales = _compute_int8_scales(values := states.detach().float(), 127)
        whole = (values / scales).add_(128.5).to(torch.uint8)
        factors = (whole, 1.0, 128, self.weight, self.scales, self.zeros)
        outputs = torch.ops.onednn.qlinear_pointwise(
            *factors, None, 1.0, 0, torch.float32, "none", [], ""
        ).mul_(scales)
        return (outputs if self.bias is None else outputs.add_(self.bias)).to(states.dtype)


def _compute_int8_scales(rows: Tensor, max_value: int) -> Tensor:
    return torch.maximum(rows.amax(-1, True), -rows.amin(-1, True)).clamp_(min=1e-12) / max_value


def quantize_to_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return (rows, width) values in E4M3, and the float32 scales (rows, 1) that restore them."""
    rows = rows.bfloat16()
    magnitudes = torch.linalg.vector_norm(rows, torch.inf, dim=-1, keepdim=True)
    scales = magnitudes.clamp(min=1e-12) / FP8_MAX
    return (rows / scales).to(torch.float8_e4m3fn), scales.float()


class Fp8Linear(nn.Module):
    """Multiplies E4M3 activations by E4M3 weights, which have a scale for each output."""

    def __init__(self, plain: nn.Linear, device: torch.device) -> None:
        super().__init__()
        self.weight, self.scales = quantize_to_fp8(plain.weight.data.to(device))
        self.bias = plain.bias
        self.out_features, self.in_features = plain.weight.shape

    def forward(self, states: Tensor) -> Tensor:
        outputs = self.multiply(*quantize_to_fp8(states.flatten(0, -2))).to(states.dtype)
        outputs = torch.unflatten(outputs, 0, states.shape[:-1])
        return outputs if self.bias is None else outputs + self.bias

    def multiply(self, values: Tensor, scales: Tensor) -> Tensor:
        factors = values, self.weight.T, scales, self.scales.T
        return torch._scaled_mm(*factors, out_dtype=torch.bfloat16, use_fast_accum=True)


def has_fp8(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= FP8_MIN_CAPABILITY


def check_quantization(quantize: str | None, device: torch.device) -> None:
    if quantize == "int8" and not has_onednn(device):
        raise CroqError(
            f"quantize='int8' runs only on an x86 processor with AVX2, and not on this "
            f"{device.type}. Use --device cpu on one, or fit without --quantize."
        )
    if quantize == "fp8" and not has_fp8(device):
        raise CroqError(
            "quantize='fp8' runs only on an NVIDIA GPU of compute capability 8.9 or later, such "
            f"as an L4, RTX 4090 or H100, and not on this {device.type} device. Use such a GPU, "
            "or fit without --quantize."
        )


def quantize_network(network: Any, quantize: str | None, device: torch.device) -> None:
    """Apply "int8" or "fp8", except to the output layer and those that the model keeps precise."""
    builders: dict[str | None, Callable[[nn.Linear], nn.Module]] = {
        "int8": Int8Linear,
        "fp8": partial(Fp8Linear, device=device),
    }
    if quantize not in builders:
        return
    spared, output = set(network._keep_in_fp32_modules or ()), network.get_output_embeddings()

    def build_quantized(name: str, layer: nn.Module) -> nn.Module | None:
        if type(layer) is not nn.Linear or layer is output or spared & set(name.split(".")):
            return None
        if quantize == "fp8" and any(size % FP8_ALIGNMENT for size in layer.weight.shape):
            return None
        return builders[quantize](layer)

    swap_layers(network, build_quantized)
