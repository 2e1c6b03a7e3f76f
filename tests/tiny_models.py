"""Real architectures at toy size, with tokenizers that have the real ones' quirks."""

import json
import random
import string
from contextlib import contextmanager
from unittest.mock import patch

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from cpopt.heads import selection, staged
from croq import Question

SMALL_T5 = "google/flan-t5-small"
SMALL_CAUSAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_WRITER = "distilbert/distilgpt2"
SMALL_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
SMALL_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WINDOW = 512

SPECIALS = ["<pad>", "<s>", "</s>", "<|turn|>", "<|end|>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n"
    "{% endfor %}<|turn|>assistant\n"
)
NO_SYSTEM_ROLE = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
ARCHITECTURES = {
    "phi3": (transformers.Phi3Config, SHAPE | {"sliding_window": 48}, TEMPLATE),
    "llama3": (transformers.LlamaConfig, SHAPE | {"rope_parameters": LLAMA3_ROPE}, TEMPLATE),
    # The caps are low and the window short, so that leaving any of them out shows.
    "gemma2": (
        transformers.Gemma2Config,
        SHAPE
        | {
            "head_dim": 8,
            "query_pre_attn_scalar": 8,
            "sliding_window": 48,
            "attn_logit_softcapping": 1.0,
            "final_logit_softcapping": 2.0,
        },
        NO_SYSTEM_ROLE + TEMPLATE,
    ),
    "gpt2": (transformers.GPT2Config, {"n_embd": 32, "n_layer": 3, "n_head": 4}, None),
    "bart": (
        transformers.BartConfig,
        {
            "d_model": 32,
            "encoder_layers": 2,
            "decoder_layers": 3,
            "encoder_ffn_dim": 64,
            "decoder_ffn_dim": 64,
            "init_std": 0.3,
        },
        None,
    ),
}
WORDS = ["river", "stone", "cloud", "amber", "north", "piano", "lemon", "tiger", "salt", "wool"]


def tokenizer_for(name, template):
    text = [" ".join(WORDS), "Choose the best option. Question: Options: Answer with the letter of"]
    if name != "phi3":
        # Without these merges, a space token comes before each letter, as in Phi-3.
        text.append(" " + " ".join(string.ascii_uppercase))
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=SPECIALS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([part.lower() if name == "phi3" else part for part in text], trainer)
    core.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>" if name == "bart" else "<s> $A",
        special_tokens=[("<s>", 1), ("</s>", 2)],
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def build(name, folder, seed=0):
    kind, shape, template = ARCHITECTURES[name]
    tokenizer = tokenizer_for(name, template)
    tokens = {"vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = kind(**shape, **tokens, max_position_embeddings=WINDOW)
    torch.manual_seed(seed)
    auto = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    network = getattr(transformers, auto).from_config(config)
    if name == "bart":
        network.final_logits_bias.normal_()
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def noise(count, options=4, seed=0, answer=None, **names):
    """Questions whose answers nothing can predict."""
    rng = random.Random(seed)

    def phrase():
        return f"{' '.join(rng.choices(WORDS, k=rng.randint(1, 4)))} {rng.randrange(10**5)}"

    return [
        Question(
            phrase(),
            [phrase() for _ in range(options)],
            rng.randrange(options) if answer is None else answer,
            **names,
        )
        for _ in range(count)
    ]


def half_easy(count, options=6, seed=0):
    """Two right options in three have a word of their own. The rest are like the wrong ones."""
    questions = noise(count, options, seed)
    for number, own in enumerate(questions):
        if number % 3:
            marked = [*own.options]
            marked[own.answer[0]] = f"Choose Choose Choose {number}"
            questions[number] = Question(own.question, marked, own.answer)
    return questions


@contextmanager
def deep_and_staged():
    """A random model's depths are all alike, so have `auto` take the deepest, with early exits."""

    def measure(candidate, _):
        return 1 if "logits" in candidate.head.describe() else 9, 1

    with (
        patch.object(selection, "_measure", measure),
        patch.multiple(staged, LEAST_ROWS=0, TRUSTED_ROWS=1, LEAST_SAVING=0.01),
    ):
        yield


def write_jsonl(path, questions):
    rows = (
        {"question": q.question, "options": q.options, "answer": q.options[q.answer[0]]}
        for q in questions
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
