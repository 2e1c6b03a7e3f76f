"""Compile the decoder layers once there is enough work to repay the compile time."""

import logging
import os
from typing import Any

import torch
from torch import Tensor, nn

from croq.batching import is_out_of_memory
from croq.errors import CroqError, first_line
from croq.scorers.llm.attention import AttentionLayout

COMPILE_MODES = ("auto", "always", "never")
# Tokens x layers x hidden width. Fusion saves memory traffic in proportion to this: about
# 100 bytes each, which at 2 TB/s repays 20 seconds of compiling at this count.
BREAK_EVEN_ACTIVATIONS = 4e11
# Each architecture and mask type is a variant, and torch's limit of 8 is for a whole process.
MAX_VARIANTS = 64


def get_compile_mode() -> str:
    mode = os.environ.get("CROQ_COMPILE", "").strip().lower() or "auto"
    if mode not in COMPILE_MODES:
        raise CroqError(
            f"CROQ_COMPILE={mode} is unknown. Use {', '.join(COMPILE_MODES)}, or unset it."
        )
    return mode


def run_layer(
    layer: nn.Module, hidden: Tensor, cos: Tensor, sin: Tensor, layout: AttentionLayout
) -> Any:
    return layer(hidden, position_embeddings=(cos, sin), attention_mask=layout)


class LayerCompiler:
    """One compilation serves every layer and batch shape. `CROQ_COMPILE` sets the mode."""

    def __init__(self, device: torch.device) -> None:
        self.mode = get_compile_mode()
        self._device = device
        self._activation_count = 0
        self._compiled: Any = None

    def add_work(self, activation_count: int) -> None:
        """Count work that is about to run. The rule reads no clock, so a run is reproducible."""
        self._activation_count += activation_count

    def is_enabled(self, row_count: int) -> bool:
        if self.mode != "auto":
            return self.mode == "always"
        # A single question may be a live request, which must not wait for the compiler.
        is_gpu_batch = self._device.type == "cuda" and row_count > 1
        return is_gpu_batch and self._activation_count >= BREAK_EVEN_ACTIVATIONS

    def run_layer(
        self, layer: nn.Module, hidden: Tensor, cos: Tensor, sin: Tensor, layout: AttentionLayout
    ) -> Any:
        if self.is_enabled(len(layout.key_index)):
            try:
                return self._run_compiled(layer, hidden, cos, sin, layout)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self.mode = "never"
                logging.getLogger("croq").warning(
                    "torch.compile failed, so the layers run uncompiled: %s", first_line(error)
                )
        return run_layer(layer, hidden, cos, sin, layout)

    def _run_compiled(
        self, layer: nn.Module, hidden: Tensor, cos: Tensor, sin: Tensor, layout: AttentionLayout
    ) -> Any:
        if self._compiled is None:
            self._compiled = torch.compile(run_layer, fullgraph=True)
        mark_dynamic = torch._dynamo.maybe_mark_dynamic
        for tensor in (hidden, cos, sin):
            mark_dynamic(tensor, 1)
        for index in (layout.query_index, layout.key_index, layout.output_index):
            mark_dynamic(index, list(range(index.ndim)))
        for mask in (layout.mask, layout.window_mask):
            if mask is not None:
                mark_dynamic(mask, [2, 3])
        with torch._dynamo.config.patch(recompile_limit=MAX_VARIANTS):
            return self._compiled(layer, hidden, cos, sin, layout)
