"""Coverage and set size: as fitted, under noise, and for other alphas and neighbours."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, get_args

import numpy as np
import torch

from croq_bench.settings import Context, Result, Setting
from croq_bench.tokens.studies import ALPHA, Text, fitted, study_of
from ncp_tokens import ConformalSampler, Evaluation, compare
from ncp_tokens.knn import mean_distance
from ncp_tokens.settings import Distance

VARIANCES = (0, 0.025, 0.05, 0.075, 0.1)
ALPHAS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
NEIGHBOURS = (10, 25, 50, 75, 100, 200, 300, 500)
# Multiples of the neighbours' mean distance, and the coverage that the best of them must reach.
TEMPERATURES, ENOUGH = np.logspace(-3, 3, 13), 1 - ALPHA - 0.01
# Noise and the ablations take every so many test documents.
THINNING = 3


def _measured(samplers: Mapping[str, ConformalSampler], text: Text) -> dict[str, Evaluation]:
    return compare(samplers, text.texts, text.sources)


def _figures(result: Evaluation) -> dict[str, float]:
    return {
        "tokens": float(result.tokens),
        "coverage": result.coverage,
        "mean size": result.mean_size,
        "width": result.width,
        "worst fifth": result.worst_entropy_coverage,
        "SSC": result.ssc,
        "ECG": result.ecg,
    }


def _without_neighbours(default: ConformalSampler) -> dict[str, ConformalSampler]:
    return {method: default.using(method=method) for method in ("fixed", "entropy", "nucleus")}


def coverage(setting: Setting, context: Context) -> Iterator[Result]:
    study, default = study_of(setting, context), fitted(setting, context)
    stores = {distance: fitted(setting, context, distance) for distance in get_args(Distance)}
    stores["reduced keys"] = default.using(method="knn")
    candidates = {
        f"{name} {number}": sampler.using(knn_temperature=float(temperature))
        for name, sampler in stores.items()
        for number, temperature in enumerate(TEMPERATURES * mean_distance(sampler.store_, 100))
    }
    tried = _measured(candidates, study.validation)
    ranked = sorted(tried, key=lambda n: (max(ENOUGH - tried[n].coverage, 0), tried[n].mean_size))
    samplers = {"local": default, "local, locality 0.5": default.using(locality=0.5)}
    samplers |= _without_neighbours(default)
    for name, sampler in stores.items():
        best = next(own for own in ranked if own.startswith(name))
        samplers[f"knn, {name}, best T"] = candidates[best]
        samplers[f"knn, {name}, climbed T"] = sampler
        samplers[f"knn-constant, {name}"] = sampler.using(method="knn-constant")
    baseline = f"knn, {ranked[0].rpartition(' ')[0]}, best T"
    for title, text in study.tests.items():
        results = _measured(samplers, text)
        for name, result in results.items():
            ratio = result.mean_size / results[baseline].mean_size
            yield f"{title}: {name}", _figures(result) | {"size / best knn": ratio}


@contextmanager
def _noise(network: Any, variance: float) -> Iterator[None]:
    """On the input embeddings of a causal model, and on the last state of a decoder."""
    generator = torch.Generator().manual_seed(0)

    def noisy(states: torch.Tensor) -> torch.Tensor:
        return states + torch.normal(0, variance**0.5, states.shape, generator=generator).to(states)

    def on_decoder(_: Any, __: Any, output: Any) -> None:
        output.last_hidden_state = noisy(output.last_hidden_state)

    if network.config.is_encoder_decoder:
        hook = network.get_decoder().register_forward_hook(on_decoder)
    else:
        hook = network.get_input_embeddings().register_forward_hook(lambda *own: noisy(own[2]))
    with hook:
        yield


def shift(setting: Setting, context: Context) -> Iterator[Result]:
    default = fitted(setting, context)
    samplers = {"local": default, "knn": fitted(setting, context, "l2")}
    samplers |= _without_neighbours(default)
    for variance in VARIANCES:
        with _noise(default.network, variance):
            results = _measured(samplers, study_of(setting, context).test[::THINNING])
        for name, result in results.items():
            more = {"mean q": result.mean_q, "mean entropy": result.mean_entropy}
            more |= {} if result.spearman is None else {"Spearman": result.spearman}
            yield f"variance {variance}: {name}", _figures(result) | more


def ablations(setting: Setting, context: Context) -> Iterator[Result]:
    methods = {"local": fitted(setting, context), "knn": fitted(setting, context, "l2")}
    samplers: dict[str, ConformalSampler] = {}
    for name, sampler in methods.items():
        samplers |= {f"{name}, α = {alpha}": sampler.using(alpha=alpha) for alpha in ALPHAS}
        samplers |= {f"{name}, K = {k}": sampler.using(neighbours=k) for k in NEIGHBOURS}
    for name, result in _measured(samplers, study_of(setting, context).test[::THINNING]).items():
        yield name, _figures(result)
