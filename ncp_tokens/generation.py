"""Sample from each step's set, with a random stream of its own for each row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from cpopt.devices import copy_to_device, get_float64_device
from croq.errors import CroqError
from ncp_tokens.encoding import Encoder
from ncp_tokens.methods import Predictor
from ncp_tokens.network import filler_of, padded
from ncp_tokens.processor import ConformalLogitsProcessor
from ncp_tokens.settings import check_count

# The most new tokens by default: to continue a text, and for a reply, which ends by itself.
CONTINUATION_TOKENS, REPLY_TOKENS = 50, 256
# A character takes at most so many tokens.
_CHARACTER_TOKENS = 4


@dataclass(frozen=True)
class Token:
    """`text` is what the token adds. It is empty for an ending, or for part of a character."""

    id: int
    text: str
    set_size: int


@dataclass(frozen=True)
class Generation:
    """The new tokens alone, without the prompt."""

    tokens: list[Token] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)

    @property
    def set_sizes(self) -> list[int]:
        return [token.set_size for token in self.tokens]


OnToken: TypeAlias = Callable[[Token], None] | None


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int | None
    temperature: float
    batch_size: int
    seed: int

    def __post_init__(self) -> None:
        if self.max_new_tokens is not None:
            check_count("max_new_tokens", self.max_new_tokens, 1, CONTINUATION_TOKENS)
        check_count("batch_size", self.batch_size, 1, 16)
        check_count("seed", self.seed, 0, 0)
        if not 1e-6 <= self.temperature <= 1e6:
            raise CroqError(f"temperature={self.temperature} is outside [1e-6, 1e6]. Try 1.")

    def steps(self, encoder: Encoder, prompts: Sequence[list[int]], is_reply: bool) -> int:
        """Return the most new tokens, which must fit the model's window with every prompt."""
        longest = max(map(len, prompts), default=0)
        encoder.check_length(longest, "The prompt")
        used = len(encoder.decoder_start) or longest
        usual = REPLY_TOKENS if is_reply else CONTINUATION_TOKENS
        steps = self.max_new_tokens or max(min(usual, encoder.model.window - used), 1)
        encoder.check_length(used + steps, f"With max_new_tokens={steps}, the text")
        return steps


class Speller:
    """Decodes each token after the last few, since its spaces and bytes depend on them."""

    def __init__(self, tokenizer: Any, before: Sequence[int]) -> None:
        self._tokenizer, self._context = tokenizer, list(before[-_CHARACTER_TOKENS:])
        self._waiting: list[int] = []
        # After a character that is cut in two, some decoders garble every byte that follows.
        while self._text(self._context).startswith("\ufffd"):
            del self._context[0]

    def _text(self, ids: list[int]) -> str:
        return str(
            self._tokenizer.decode(
                ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
        )

    def peek(self, token: int) -> str:
        whole = self._text([*self._context, *self._waiting, token])
        return whole[len(self._text(self._context)) :]

    def add(self, token: int) -> str:
        text = self.peek(token)
        self._waiting.append(token)
        is_partial = text.endswith("\ufffd") and len(self._waiting) < 4 * _CHARACTER_TOKENS
        if is_partial or not text:
            return ""
        self._context, self._waiting = self._waiting, []
        return text


@dataclass
class _Row:
    rng: np.random.Generator
    speller: Speller
    generation: Generation = field(default_factory=Generation)
    is_finished: bool = False


@dataclass
class _Draw(LogitsProcessor):
    """Leaves one token in each row for a greedy `generate`, which would use torch's global seed."""

    sets: ConformalLogitsProcessor
    rows: list[_Row]
    temperature: float
    endings: list[int]
    on_token: OnToken

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        narrowed = self.sets(input_ids, scores)
        narrowed = (narrowed - narrowed.amax(1, keepdim=True)) / self.temperature
        # Only the chosen tokens leave the device.
        device = get_float64_device(scores.device)
        mass = narrowed.exp().to(device).cumsum(1, dtype=torch.float64)
        draws = copy_to_device(np.array([[row.rng.random()] for row in self.rows]), device)
        chosen = torch.searchsorted(mass, draws * mass[:, -1:], right=True)
        sizes = self.sets.latest_sizes.tolist()
        for row, token, size in zip(self.rows, chosen[:, 0].tolist(), sizes, strict=True):
            if not row.is_finished:
                row.is_finished = token in self.endings
                text = "" if row.is_finished else row.speller.add(token)
                row.generation.tokens.append(Token(token, text, size))
                if self.on_token:
                    self.on_token(row.generation.tokens[-1])
        return narrowed.fill_(-torch.inf).scatter_(1, chosen.to(scores.device), 0)


def without_preferences(network: Any) -> Any:
    """Drop a checkpoint's beams, penalties and forced tokens, which would skew the sampling."""
    own = network.generation_config
    names = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
    network.generation_config = GenerationConfig(**{name: getattr(own, name) for name in names})
    return network


def model_inputs(network: Any, encoder: Encoder, prompts: Sequence[list[int]]) -> dict[str, Any]:
    """Return the keywords that start `generate` on these prompts, and that end its rows."""
    start, own = encoder.decoder_start, network.generation_config.eos_token_id
    inputs: dict[str, Any] = padded(prompts, network, "right" if start else "left")
    if start:
        inputs["decoder_input_ids"] = torch.tensor([start] * len(prompts), device=network.device)
    endings = sorted(
        {*encoder.ending, *encoder.end_of_turn, *np.ravel([] if own is None else own).tolist()}
    )
    return inputs | {
        "eos_token_id": endings or None,
        "pad_token_id": filler_of(network.generation_config),
    }


def sample(
    predictor: Predictor,
    network: Any,
    encoder: Encoder,
    prompts: Sequence[list[int]],
    sampling: Sampling,
    steps: int,
    on_token: OnToken,
) -> list[Generation]:
    rows = [
        _Row(
            np.random.default_rng([sampling.seed, number]),
            Speller(encoder.tokenizer, () if encoder.decoder_start else prompt),
        )
        for number, prompt in enumerate(prompts)
    ]
    for batch in by_length(prompts, sampling.batch_size):
        inputs = model_inputs(network, encoder, [prompts[number] for number in batch])
        draw = _Draw(
            ConformalLogitsProcessor(predictor, network),
            [rows[number] for number in batch],
            sampling.temperature,
            inputs["eos_token_id"] or [],
            on_token,
        )
        with torch.inference_mode():
            processors = LogitsProcessorList([draw])
            network.generate(**inputs, max_new_tokens=steps, logits_processor=processors)
    return [row.generation for row in rows]


def by_length(prompts: Sequence[list[int]], size: int) -> list[list[int]]:
    order = sorted(range(len(prompts)), key=lambda number: -len(prompts[number]))
    return [order[start : start + size] for start in range(0, len(order), size)]
