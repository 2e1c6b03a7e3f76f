"""Full-size architectures with random weights: the times are real, and nothing is downloaded."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from string import ascii_uppercase
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

from cpopt.devices import FAST_GPU_VARIABLE
from croq import example
from croq.errors import CroqError
from croq.models import Hardware, LocalModel, choose_device, choose_dtype
from croq.prompts import DEFAULT_PROMPT
from croq_bench.settings import Context

SIZE_NAMES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
ARCHITECTURES = {
    "Phi-3-mini": ("phi3", (3072, 8192, 32, 32, 32, 32064)),
    "Llama-3-8B": ("llama", (4096, 14336, 32, 32, 8, 128256)),
    "Gemma-2-9B": ("gemma2", (3584, 14336, 42, 16, 8, 256000)),
}
DEVICE_TYPES = ("cuda",)
# As many tokens as Llama-3's template puts around a message.
CHAT_TEMPLATE = (
    "<s>{% for m in messages %}<|role|>{{ m.role }}<|text|>\n\n{{ m.content }}<|end|>{% endfor %}"
    "<|role|>assistant<|text|>\n\n"
)


@dataclass(frozen=True)
class RandomModel:
    """croq loads `directory` as a copy of `network`."""

    directory: str
    network: Any
    tokenizer: Any

    def copy_network(self) -> Any:
        """Return new modules that share the weights."""
        shared = {id(parameter): parameter for parameter in self.network.parameters()}
        return copy.deepcopy(self.network, shared)


def _train_tokenizer() -> Any:
    texts = [text for row in example.questions() for text in (row.question, *row.options)]
    texts += [f"{DEFAULT_PROMPT} Answer: {' '.join(ascii_uppercase)}", "user", "assistant"] * 100
    trained = ByteLevelBPETokenizer()
    special_tokens = ["<pad>", "<s>", "</s>", "<|role|>", "<|text|>", "<|end|>"]
    trained.train_from_iterator(texts, 8000, 1, show_progress=False, special_tokens=special_tokens)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        chat_template=CHAT_TEMPLATE,
    )


@contextmanager
def open_random_model(name: str, context: Context) -> Iterator[RandomModel]:
    hardware = Hardware(**context.hardware)
    device = choose_device(hardware.device)
    if device.type not in DEVICE_TYPES:
        raise CroqError(f"The gpu suite needs a CUDA GPU, and the device is {device}.")
    model_type, sizes = ARCHITECTURES[name]
    settings = dict(zip(SIZE_NAMES, sizes, strict=True))
    config = transformers.AutoConfig.for_model(
        model_type, **settings, pad_token_id=0, bos_token_id=1, eos_token_id=2
    )
    torch.manual_seed(0)
    with device:
        network = transformers.AutoModelForCausalLM.from_config(
            config,
            dtype=choose_dtype(hardware.dtype, device),
            # The fused kernel would drop Gemma-2's cap on attention logits.
            attn_implementation="eager" if model_type == "gemma2" else "sdpa",
        )
    with TemporaryDirectory() as directory:
        model = RandomModel(directory, network.eval(), _train_tokenizer())
        config.save_pretrained(directory)
        model.tokenizer.save_pretrained(directory)
        with (
            patch.object(LocalModel, "read_network", model.copy_network),
            patch.dict(os.environ, {FAST_GPU_VARIABLE: "1"}),
        ):
            yield model
