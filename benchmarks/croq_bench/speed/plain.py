"""A plain batched transformers loop. It imports nothing of croq's, and also runs as a script."""

import json
import sys
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

import torch
import transformers


class Loop:
    """Sorts by length, pads each batch, and computes only the last position's logits."""

    def __init__(self, network: Any, tokenizer: Any, template: str) -> None:
        self.network, self.tokenizer, self.template = network, tokenizer, template
        self.is_causal = not network.config.is_encoder_decoder
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.padding_side = "left" if self.is_causal else "right"
        self.labels = [" " * self.is_causal + letter for letter in ascii_uppercase]
        self._ids = [tokenizer.encode(own, add_special_tokens=False)[-1] for own in self.labels]

    @classmethod
    def of(cls, name: str, device: str, dtype: str, template: str) -> "Loop":
        is_causal = not transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
        loader: Any = getattr(transformers, f"AutoModelFor{'Causal' if is_causal else 'Seq2Seq'}LM")
        network = loader.from_pretrained(name, dtype=dtype).to(device)
        return cls(network, transformers.AutoTokenizer.from_pretrained(name), template)

    def prompt(self, question: str, options: Sequence[str]) -> str:
        listed = "\n".join(
            f"{a}. {text}" for a, text in zip(ascii_uppercase, options, strict=False)
        )
        text = self.template.format(question=question, options=listed)
        if self.tokenizer.chat_template:
            chat = [{"role": "user", "content": text}]
            text = self.tokenizer.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=True
            )
        return str(text + "Answer:" * self.is_causal)

    @torch.inference_mode()
    def __call__(self, rows: Sequence[tuple[str, Sequence[str]]], batch: int) -> list[list[float]]:
        texts, found = [self.prompt(*row) for row in rows], dict[int, list[float]]()
        encoded = self.tokenizer(
            texts, add_special_tokens=not self.tokenizer.chat_template
        ).input_ids
        order = sorted(range(len(rows)), key=lambda number: -len(encoded[number]))
        for start in range(0, len(order), batch):
            numbers = order[start : start + batch]
            inputs = self.tokenizer.pad(
                {"input_ids": [encoded[n] for n in numbers]}, return_tensors="pt"
            )
            inputs = {**inputs.to(self.network.device), "use_cache": False}
            if self.is_causal:
                inputs["logits_to_keep"] = 1
            else:
                first = self.network.generation_config.decoder_start_token_id
                inputs["decoder_input_ids"] = torch.full_like(inputs["input_ids"][:, :1], first)
            logits = self.network(**inputs).logits[:, -1, self._ids].float().tolist()
            found |= {n: own[: len(rows[n][1])] for n, own in zip(numbers, logits, strict=True)}
        return [found[number] for number in range(len(rows))]


if __name__ == "__main__":
    path, batch_size, *settings = sys.argv[1:]
    with open(path, encoding="utf-8") as file:  # noqa: PTH123
        questions = [(row["question"], row["options"]) for row in map(json.loads, file)]
    print(Loop.of(*settings)(questions, int(batch_size)))
