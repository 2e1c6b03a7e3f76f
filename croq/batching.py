"""Length-sorted batches under a token budget that shrinks when memory runs out."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import TypeVar

import torch

from croq.errors import CroqError

Prompt = TypeVar("Prompt", bound=Sized)
Result = TypeVar("Result")

# A CPU is fastest while a batch's activations stay in its caches.
CPU_BATCH_TOKENS = 1024
GPU_BATCH_TOKENS = 16384

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory")


class Batcher:
    def __init__(self, device: torch.device, cpu_tokens: int = CPU_BATCH_TOKENS) -> None:
        self.budget = cpu_tokens if device.type == "cpu" else GPU_BATCH_TOKENS

    def batches(self, prompts: Mapping[int, Sized]) -> Iterator[list[int]]:
        """Yield the keys of each batch.

        Rounding depends on a batch's shape. Batches are cut from the longest prompt down, so a
        run that resumes with the prompts left over forms the same ones.
        """
        waiting = sorted(prompts, key=lambda key: -len(prompts[key]))
        while waiting:
            keys = waiting[: max(self.budget // len(prompts[waiting[0]]), 1)]
            del waiting[: len(keys)]
            yield keys

    def run(
        self, prompts: Mapping[int, Prompt], forward: Callable[[Sequence[Prompt]], Result]
    ) -> Iterator[tuple[list[int], Result]]:
        """Yield the keys of each batch, and what `forward` returns for its prompts."""
        for keys in self.batches(prompts):
            try:
                result = forward([prompts[key] for key in keys])
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
            else:
                yield keys, result
                continue
            # The retry is outside of the handler, whose traceback holds the batch's tensors.
            if len(keys) == 1:
                raise CroqError(
                    "Out of memory on a single prompt. Use --quantize 4bit, a smaller model or "
                    "another --device."
                )
            self.budget = len(keys) * len(prompts[keys[0]]) // 2
            gc.collect()
            yield from self.run({key: prompts[key] for key in keys}, forward)


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    # The CPU and MPS allocators raise no error class of their own.
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _OUT_OF_MEMORY)
