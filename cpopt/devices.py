"""Transfers that do not block the host, and CUDA graphs. On a CPU, each is a plain call."""

import logging
import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

CPU = torch.device("cpu")
FAST_GPU_VARIABLE = "CROQ_FAST_GPU"


def is_fast_gpu(device: torch.device) -> bool:
    """Whether the CUDA-specific paths are enabled. They are opt-in until they have run on a GPU."""
    return device.type == "cuda" and os.environ.get(FAST_GPU_VARIABLE) == "1"


def get_float64_device(model_device: torch.device) -> torch.device:
    """Return where float64 work, such as a head, runs on a model's outputs. MPS has no float64."""
    return model_device if is_fast_gpu(model_device) else CPU


def copy_to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Return a small `array` on `device`, without waiting for the kernels queued there."""
    tensor = torch.from_numpy(array)
    if not is_fast_gpu(device):
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def start_copy_to_host(tensors: dict[str, Tensor]) -> Callable[[], dict[str, NDArray[Any]]]:
    """Queue a copy of `tensors`, which share a device. Return a function that waits for it."""
    device = next(iter(tensors.values())).device
    is_async = is_fast_gpu(device)
    copies = {name: tensor.to(CPU, non_blocking=is_async) for name, tensor in tensors.items()}
    event = torch.cuda.current_stream(device).record_event() if is_async else None

    def wait_for_arrays() -> dict[str, NDArray[Any]]:
        if event is None:
            return {name: tensor.numpy() for name, tensor in copies.items()}
        event.synchronize()
        # Page-locked memory is slow to allocate, so the caller must not retain it.
        return {name: tensor.numpy().copy() for name, tensor in copies.items()}

    return wait_for_arrays


@cache
def _get_capture_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


class GraphedFunction:
    """Replays `function` as a CUDA graph, which launches all of its kernels in one call.

    The first call runs `function` directly, as the warm-up that a capture requires. The second
    captures it. If the capture fails, or `device` is not a CUDA device, every call is direct.

    Args:
        function: Takes tensors of fixed shapes, returns a sequence of tensors, and never
            synchronises with the host.
        device: The device on which `function` runs.
        memory_pool: Shared by graphs that never run concurrently.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Tensor]],
        device: torch.device,
        memory_pool: Any = None,
    ) -> None:
        self._function, self._device, self._memory_pool = function, device, memory_pool
        self._call_count = 0
        self._graph: Any = None
        self._inputs: Sequence[Tensor] = ()
        self._outputs: Sequence[Tensor] = ()

    @property
    def is_captured(self) -> bool:
        return self._graph is not None

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        self._call_count += 1
        if self._call_count == 2 and self._device.type == "cuda":
            self._capture_graph(inputs)
        if not self.is_captured:
            return self._function(*inputs)
        if inputs:
            torch._foreach_copy_(list(self._inputs), list(inputs))
        self._graph.replay()
        # The next replay of any graph in the memory pool may overwrite the outputs.
        return [output.clone() for output in self._outputs]

    def _capture_graph(self, inputs: Sequence[Tensor]) -> None:
        graph = torch.cuda.CUDAGraph()
        self._inputs = [tensor.clone() for tensor in inputs]
        try:
            # `torch.cuda.graph` would also empty the allocator's cache, which is slow.
            with torch.cuda.stream(_get_capture_stream(self._device)):
                # This allocates the random generator's state, which other captures also write.
                with torch.inference_mode(False):
                    graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
                try:
                    self._outputs = self._function(*self._inputs)
                finally:
                    graph.capture_end()
        except RuntimeError as error:
            logging.getLogger("croq").info("Running without a CUDA graph: %s", error)
        else:
            self._graph = graph
