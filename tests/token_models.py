"""OPT and M2M100 at toy size, and text for them."""

import io
import json
import random

import sentencepiece
import torch
import transformers
from tiny_models import WORDS, tokenizer_for

WINDOW = 256


def lines(count, seed=0, words=(3, 12)):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(*words))) for _ in range(count)]


def build_opt(folder):
    """Like OPT-350m, it projects its last state down before the output layer."""
    tokenizer = tokenizer_for("opt", None)
    config = transformers.OPTConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        word_embed_proj_dim=16,
        ffn_dim=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        do_layer_norm_before=False,
        max_position_embeddings=WINDOW,
        init_std=0.3,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
    )
    torch.manual_seed(0)
    transformers.OPTForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def build_m2m100(folder):
    """With the real tokenizer class, and the real checkpoint's five beams."""
    folder.mkdir()
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines(200)),
        model_writer=trained,
        vocab_size=40,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    (folder / "pieces.model").write_bytes(trained.getvalue())
    pieces = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    names = ["<s>", "<pad>", "</s>", "<unk>", *map(pieces.id_to_piece, range(3, len(pieces)))]
    (folder / "words.json").write_text(json.dumps({name: n for n, name in enumerate(names)}))
    tokenizer = transformers.M2M100Tokenizer(folder / "words.json", str(folder / "pieces.model"))
    config = transformers.M2M100Config(
        vocab_size=len(names) + 108,
        d_model=32,
        encoder_layers=2,
        decoder_layers=2,
        encoder_ffn_dim=64,
        decoder_ffn_dim=64,
        encoder_attention_heads=4,
        decoder_attention_heads=4,
        max_position_embeddings=512,
        init_std=0.3,
    )
    torch.manual_seed(0)
    network = transformers.M2M100ForConditionalGeneration(config)
    network.generation_config.num_beams = 5
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
