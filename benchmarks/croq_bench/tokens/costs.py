"""The time that generating and building take, beside plain transformers."""

import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import numpy as np
import torch

from croq.batching import Batcher
from croq.cli.running import quieten_libraries
from croq_bench.settings import Context, Result, Setting
from croq_bench.timing import in_own_process, peak_bytes
from croq_bench.tokens.studies import ALPHA, fitted, study_of
from ncp_tokens import ConformalSampler
from ncp_tokens.generation import model_inputs
from ncp_tokens.index import Index
from ncp_tokens.network import padded
from ncp_tokens.shards import sharded
from ncp_tokens.texts import Corpus

VECTORS, NEW_TOKENS, REPEATS, PROMPT_WORDS = 10**6, 48, 5, 25


def enlarge_store(sampler: ConformalSampler, count: int) -> None:
    """Fill the index with real keys, repeated with noise, in place of more text."""
    store, rng = sampler.store_, np.random.default_rng(0)
    real = store.index.faiss.reconstruct_n()
    rows = rng.integers(len(real), size=count)
    noise = rng.standard_normal((count, real.shape[1]), dtype=np.float32)
    keys = real[rows] + 0.3 * real.std(0) * noise
    store.index = Index.sized(count, real.shape[1], sampler.layout)
    store.index.train(keys[: store.index.training_keys])
    store.index.add(keys)
    store.index.search_on(sampler.model.device)
    store.aps, store.excess = store.aps[rows], store.excess[rows]


def _ways(sampler: ConformalSampler, prompts: list[str]) -> dict[str, Callable[[], int]]:
    """Each generates once, and returns its number of steps."""
    network, encoder = sampler.network, sampler.encoder

    def through_generate(**settings: Any) -> int:
        inputs = model_inputs(network, encoder, list(map(encoder.prompt, prompts)))
        outputs = network.generate(**inputs, **settings, max_new_tokens=NEW_TOKENS)
        sampler.tokenizer.batch_decode(outputs)
        return int(outputs.shape[1] - inputs["input_ids"].shape[1])

    def through_sampler() -> int:
        found = sampler.sample(prompts, max_new_tokens=NEW_TOKENS)
        return max(len(own.tokens) for own in found)

    return {
        "plain": lambda: through_generate(do_sample=True, top_p=0.9),
        "sampler": through_sampler,
        "processor": lambda: through_generate(**sampler.processor().arguments()),
    }


def speed(setting: Setting, context: Context) -> Iterator[Result]:
    """The ways take turns, and the first round only warms up."""
    sampler, texts = fitted(setting, context), study_of(setting, context).test.texts
    enlarge_store(sampler, min(VECTORS, 100 * (context.limit or VECTORS)))
    longest = sorted(texts, key=len, reverse=True)
    prompts = [" ".join(text.split()[:PROMPT_WORDS]) for text in longest]
    for batch in (1, 16):
        ways = _ways(sampler, prompts[:batch])
        rates: dict[str, list[float]] = {name: [] for name in ways}
        for _ in range(1 + REPEATS):
            for name, way in ways.items():
                began = time.perf_counter()
                rates[name].append(batch * way() / (time.perf_counter() - began))
        for name, own in rates.items():
            figures = {
                "vectors": float(len(sampler.store_.aps)),
                "tokens a second": median(own[1:]),
            }
            yield (
                f"batch {batch}: {name}",
                figures | {"ratio": median(own[1:]) / median(rates["plain"][1:])},
            )


def build(setting: Setting, context: Context) -> Iterator[Result]:
    texts = study_of(setting, context).fitted.texts
    for name, part in {"a tenth": texts[: len(texts) // 10 + 2], "all": texts}.items():
        job = setting.model, dict(context.hardware), part
        figures = in_own_process(_build, *job) | in_own_process(_passes, *job)
        yield name, figures | {"ratio": figures["fit, s"] / figures["forward passes, s"]}


@torch.inference_mode()
def _bare(sampler: ConformalSampler, texts: list[str]) -> float:
    """Return the seconds that the forward passes alone take, in the same batches."""
    network, seconds = sampler.network, 0.0

    def forward(batch: Any) -> float:
        ids = padded([window.ids[:-1] for window in batch], network)["input_ids"]
        began = time.perf_counter()
        network(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[
            0, 0, 0
        ].item()
        return time.perf_counter() - began

    for shard in sharded(sampler.encoder.windows(Corpus(texts))):
        for _, batch_seconds in Batcher(network.device).run(dict(enumerate(shard)), forward):
            seconds += batch_seconds
    return seconds


def _warmed(model: str, hardware: dict[str, Any], texts: list[str]) -> ConformalSampler:
    quieten_libraries()
    sampler = ConformalSampler(model, ALPHA, cache=False, **hardware)
    _bare(sampler, texts[:5])
    return sampler


def _passes(model: str, hardware: dict[str, Any], texts: list[str]) -> dict[str, float]:
    seconds = _bare(_warmed(model, hardware, texts), texts)
    return {"forward passes, s": seconds, "their peak memory, MB": peak_bytes() / 1e6}


def _build(model: str, hardware: dict[str, Any], texts: list[str]) -> dict[str, float]:
    sampler, began = _warmed(model, hardware, texts), time.perf_counter()
    store = sampler.fit(texts).store_
    return {
        "fit, s": time.perf_counter() - began,
        "tokens": float(len(store.aps) + len(store.calibration.keys)),
        "peak memory, MB": peak_bytes() / 1e6,
        "index, MB": len(store.aps) * (store.index.faiss.code_size + 8) / 1e6,
    }
