"""The ways to generate that are compared."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from croq_bench.settings import Context, Setting
from croq_bench.tokens.studies import fitted, study_of
from ncp_tokens import ConformalSampler
from ncp_tokens.generation import by_length, model_inputs

BASELINES: dict[str, dict[str, Any]] = {
    "greedy": {},
    "5-beams": {"num_beams": 5},
    "top-10": {"do_sample": True, "top_k": 10},
    "top-p": {"do_sample": True, "top_k": 0, "top_p": 0.9},
}
CONFORMAL = ("local", "fixed", "entropy", "knn", "knn-constant")
SEEDS, BATCH, TRANSLATION_TEMPERATURE = 5, 128, 0.1


def runs() -> list[tuple[str, int]]:
    """Return each method with each of its seeds. A deterministic one has one."""
    return [
        (method, seed)
        for method in (*BASELINES, *CONFORMAL)
        for seed in range(SEEDS if method in CONFORMAL or "do_sample" in BASELINES[method] else 1)
    ]


def decoder(
    setting: Setting, context: Context, prompts: Sequence[str]
) -> Callable[[str, int], list[str]]:
    """Return a function from a method and a seed to its outputs. Stores are made when needed."""
    study, sampler = study_of(setting, context), cache(partial(fitted, setting, context))
    temperature = TRANSLATION_TEMPERATURE if study.languages else 1.0
    shared = {"max_new_tokens": study.new_tokens}

    def decode(method: str, seed: int) -> list[str]:
        if method in BASELINES:
            warmth = {"temperature": temperature} if "do_sample" in BASELINES[method] else {}
            return _plain(sampler(None), prompts, seed, BASELINES[method] | shared | warmth)
        chosen = sampler("l2" if method.startswith("knn") else None).using(method=method)
        return chosen.generate(
            list(prompts), seed=seed, temperature=temperature, batch_size=BATCH, **shared
        )

    return decode


def _plain(
    sampler: ConformalSampler, prompts: Sequence[str], seed: int, settings: dict[str, Any]
) -> list[str]:
    network, encoder = sampler.network, sampler.encoder
    encoded, texts = list(map(encoder.prompt, prompts)), {}
    torch.manual_seed(seed)
    for batch in by_length(encoded, BATCH // settings.get("num_beams", 1)):
        inputs = model_inputs(network, encoder, [encoded[number] for number in batch])
        given = len(encoder.decoder_start) or inputs["input_ids"].shape[1]
        outputs = network.generate(**inputs, **settings)[:, given:]
        for number, ids in zip(batch, outputs.tolist(), strict=True):
            ends = [place for place, own in enumerate(ids) if own in inputs["eos_token_id"]]
            kept = ids[: min(ends, default=None)]
            texts[number] = sampler.tokenizer.decode(kept, skip_special_tokens=True)
    return [texts[number] for number in range(len(prompts))]
