"""Start a batch's forward pass, which computes only what is read, without waiting for it."""

import threading
from collections.abc import Sequence
from dataclasses import replace

import torch

from cpopt.devices import get_float64_device, is_fast_gpu
from cpopt.heads import Head
from croq.kernels import fuse_elementwise_layers, pack_weights
from croq.models import LocalModel
from croq.scorers.base import Reach
from croq.scorers.llm.compiling import get_compile_mode
from croq.scorers.llm.encoding import Prompt, PromptEncoder
from croq.scorers.llm.outputs import BatchOutputs, PendingReadings
from croq.scorers.llm.packed import PackedStack, supports_packing
from croq.scorers.llm.padded import PaddedStack
from croq.scorers.llm.prefixes import rescales_positions
from croq.scorers.llm.stack import LayerStack, Prefix


class ModelRunner:
    """Loads `model`. `depth_layers` is the number of layers up to each depth."""

    def __init__(
        self, model: LocalModel, encoder: PromptEncoder, depth_layers: Sequence[int]
    ) -> None:
        is_optimized = model.device.type == "cpu" or is_fast_gpu(model.device)
        self.is_packed = is_optimized and supports_packing(model.config)
        network = model.load(merge_projections=self.is_packed)
        if is_optimized:
            fuse_elementwise_layers(network)
        if not self.is_packed or get_compile_mode() != "always":
            pack_weights(network)
        self.stack: LayerStack = (
            PackedStack(network, encoder.label_ids, depth_layers)
            if self.is_packed
            else PaddedStack(network, encoder.label_ids, depth_layers, encoder.decoder_lead_in)
        )
        self._model = model
        self._prefix: Prefix | None = None
        self._head: Head | None = None
        self._device_head: Head | None = None
        # The stack holds one batch's state.
        self._lock = threading.Lock()

    def add_work(self, prompts: Sequence[Prompt], reach: Reach) -> None:
        """Announce prompts that are about to run, so that a long job is compiled from its start."""
        if isinstance(self.stack, PackedStack):
            layer_count = self.stack.depth_layers[self._count_depths(reach) - 1]
            width = self._model.text_config.hidden_size
            self.stack.compiler.add_work(sum(map(len, prompts)) * layer_count * width)

    @torch.inference_mode()
    def start_batch(self, prompts: Sequence[Prompt], reach: Reach) -> PendingReadings:
        """Run prompts that have the same `shared` prefix."""
        start, model, device = prompts[0].shared, self._model, self.stack.device
        # In a causal model, what follows the options matters only to the logits.
        is_whole = reach.logits or model.is_encoder_decoder or rescales_positions(model.text_config)
        rows = [prompt.ids[start : None if is_whole else prompt.spans[-1][1]] for prompt in prompts]
        with self._lock, torch.accelerator.device_index(device.index):
            prefix = self._get_prefix(prompts[0].ids[:start], self._count_depths(reach))
            reach = replace(reach, head=self._get_device_head(reach.head))
            outputs = BatchOutputs(prompts, reach, prefix.states, device)
            logits = self.stack.run_batch(rows, prefix, outputs)
            return outputs.start_copy(logits, self.stack.labels.answer_states)

    def _count_depths(self, reach: Reach) -> int:
        return len(self.stack.depth_layers) if reach.logits else reach.depths

    def _get_prefix(self, ids: list[int], depth_count: int) -> Prefix:
        """Only the latest is kept, which serves both a family's batches and single questions."""
        prefix = self._prefix
        if prefix is None or prefix.ids != ids or (ids and len(prefix.states) < depth_count):
            self._prefix = prefix = None
            self._prefix = prefix = self.stack.compute_prefix(ids, depth_count)
        return prefix

    def _get_device_head(self, head: Head | None) -> Head | None:
        if head is None:
            return None
        if head is not self._head:
            self._device_head = head.copy_to(get_float64_device(self.stack.device))
            self._head = head
        return self._device_head
