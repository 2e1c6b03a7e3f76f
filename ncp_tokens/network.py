"""Run a transformers model over known text, and catch its last hidden states."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cpopt.arrays import Floats, Ints
from croq.batching import Batcher
from croq.errors import CroqError
from ncp_tokens.distributions import Distributions
from ncp_tokens.encoding import Window

# On a CPU, so many log-probabilities stay in its cache through several passes.
CPU_CHUNK, GPU_CHUNK = 2**19, 2**26


class Tap:
    """Catches what each forward pass of this thread gives the output layer, and its logits."""

    def __init__(self, network: Any) -> None:
        caught = self.caught = threading.local()

        def before_head(_: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
            # The output layer is costly, so it gets only the positions that are wanted.
            wanted = getattr(caught, "wanted", None)
            caught.hidden = inputs[0] if wanted is None else inputs[0][wanted][None]
            return (caught.hidden,)

        def after(_: Any, __: Any, output: Any) -> None:
            caught.logits = getattr(output, "logits", None)
            caught.passes = getattr(caught, "passes", 0) + 1

        if isinstance(head := network.get_output_embeddings(), torch.nn.Embedding | None):
            raise CroqError(f"{type(network).__name__} has no output layer. Use another model.")
        for hook in (
            head.register_forward_pre_hook(before_head),
            network.register_forward_hook(after),
        ):
            weakref.finalize(self, hook.remove)

    def take(self) -> tuple[int, Any, Any]:
        """Return how many passes ran since the last call, and the latest's states and logits."""
        caught = vars(self.caught)
        return caught.pop("passes", 0), caught.pop("hidden", None), caught.pop("logits", None)


@dataclass(frozen=True)
class Chunk:
    """Some positions, whose `places` count through all of the windows' positions in order."""

    places: Ints
    hidden: Floats
    distributions: Distributions
    tokens: Tensor


class Columns(dict[str, Any]):
    """Arrays that chunks fill in. Keeping each chunk's own would fragment memory by gigabytes."""

    def __init__(self, windows: Sequence[Window]) -> None:
        self._count = sum(window.positions for window in windows)

    def fill(self, chunk: Chunk, columns: Mapping[str, Any]) -> None:
        for name, values in columns.items():
            if name not in self:
                self[name] = np.empty((self._count, *values.shape[1:]), values.dtype)
            self[name][chunk.places] = values


def joined(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


# Is told of the windows that are done.
Progress: TypeAlias = Callable[[Iterable[Window]], None]


def read(
    network: Any, windows: Sequence[Window], done: Progress | None = None, least_rows: int = 1
) -> Iterator[Chunk]:
    """Yield every position of the windows, in the order that batches best."""
    ends = np.cumsum([window.positions for window in windows])
    batches = Batcher(network.device).run(dict(enumerate(windows)), partial(_forward, network))
    for batch, (hidden, logits, tokens) in batches:
        places = np.concatenate([np.arange(-windows[n].positions, 0) + ends[n] for n in batch])
        step = max((CPU_CHUNK if logits.is_cpu else GPU_CHUNK) // logits.shape[1], least_rows)
        for start in range(0, len(places), step):
            part = slice(start, start + step)
            yield Chunk(places[part], hidden[part], Distributions(logits[part]), tokens[part])
        if done:
            done(windows[number] for number in batch)


def filler_of(config: Any) -> int:
    return max(getattr(config, "pad_token_id", None) or 0, 0)


def padded(rows: Sequence[Sequence[int]], network: Any, side: str = "right") -> dict[str, Tensor]:
    # M2M100 numbers the positions by where the padding token is not.
    filler = filler_of(network.config)
    ids = [torch.tensor(row, dtype=torch.long, device=network.device) for row in rows]
    return {
        "input_ids": pad_sequence(ids, True, filler, side),
        "attention_mask": pad_sequence(list(map(torch.ones_like, ids)), True, 0, side),
    }


@torch.inference_mode()
def _forward(network: Any, windows: Sequence[Window]) -> tuple[Floats, Tensor, Tensor]:
    ids, is_real = padded([window.ids for window in windows], network).values()
    firsts = torch.tensor([[window.first] for window in windows], device=ids.device)
    wanted = (is_real.bool() & (torch.arange(ids.shape[1], device=ids.device) >= firsts))[:, 1:]
    # Padding on the right needs no mask, since no token looks ahead.
    inputs = {"input_ids": ids[:, :-1], "attention_mask": torch.ones_like(ids[:, :-1])}
    if network.config.is_encoder_decoder:
        inputs = padded([window.source for window in windows], network)
        inputs["decoder_input_ids"] = ids[:, :-1].contiguous()
    tap = Tap(network)
    tap.caught.wanted = wanted
    try:
        logits = network(**inputs, use_cache=False).logits
        return tap.caught.hidden[0].float().cpu().numpy(), logits[0], ids[:, 1:][wanted]
    finally:
        vars(tap.caught).clear()
