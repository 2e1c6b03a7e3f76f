"""One step's token sets, from the hidden states and logits on."""

from collections.abc import Iterator
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import torch

from croq_bench.settings import Context, Result, Setting
from croq_bench.speed.clock import race
from croq_bench.tokens.studies import fitted, study_of
from ncp_tokens import ConformalSampler
from ncp_tokens.distributions import Distributions
from ncp_tokens.network import read
from ncp_tokens.texts import Corpus

DOCUMENTS, ROUNDS = 20, 101


def _ours(sampler: ConformalSampler, hidden: Any, logits: torch.Tensor) -> torch.Tensor:
    predictor, shown = sampler.predictor_, Distributions(logits)
    return shown.sets(
        predictor.cut(predictor.store.positions(hidden, shown, shown.moments["entropy"]))
    )


def papers_recipe(sampler: ConformalSampler, hidden: Any, logits: torch.Tensor) -> torch.Tensor:
    """Whole keys, a search for each row, and a sort of the vocabulary."""
    store, (temperature,), quantiles = sampler.store_, sampler.predictor_.found, []
    for key in hidden:
        (distances,), (rows,) = store.index.search(key[None], sampler.rule.neighbours)
        weights, masses = np.exp(-distances / temperature), 1 - store.aps[rows]
        order = masses.argsort()
        enough = weights[order].cumsum() / (1 + weights.sum()) >= 1 - sampler.rule.alpha
        quantiles.append([masses[order][enough.argmax()] if enough.any() else np.inf])
    falling, tokens = logits.softmax(-1).sort(descending=True)
    kept = falling.cumsum(-1) - falling < torch.tensor(quantiles, device=logits.device)
    return torch.empty_like(kept).scatter_(1, tokens, kept)


def step(setting: Setting, context: Context) -> Iterator[Result]:
    default, papers = fitted(setting, context), fitted(setting, context, "l2")
    texts = Corpus(study_of(setting, context).test.texts[:DOCUMENTS])
    chunks = list(read(default.network, list(default.encoder.windows(texts))))
    hidden = np.concatenate([own.hidden for own in chunks])
    logits = torch.cat([own.distributions.log_p for own in chunks])
    for batch in (1, 16):
        rng = np.random.default_rng(setting.seed)
        steps = [
            (hidden[rows], logits[rows]) for rows in rng.integers(len(hidden), size=(ROUNDS, batch))
        ]
        ours, theirs = (
            partial(lambda way, waiting: way(*next(waiting)), way, cycle(steps))
            for way in (partial(_ours, default), partial(papers_recipe, papers))
        )
        yield from race(f"batch {batch}", {"local": ours}, {"the paper's recipe": theirs}, ROUNDS)
