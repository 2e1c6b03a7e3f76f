"""Sets from the weighted APS scores of nearest neighbours (Ulmer, Zerva and Martins, 2024)."""

import numpy as np

from cpopt.arrays import Floats
from cpopt.quantiles import weighted_threshold
from ncp_tokens.settings import Rule
from ncp_tokens.store import Positions, Store

CLIMBS, STEP = 20, 0.1
# The temperatures tried, as multiples of the neighbours' mean distance.
COLDEST, HOTTEST = 0.01, 25


def thresholds(positions: Positions, rule: Rule, temperature: float) -> Floats:
    """Return one minus the paper's quantile: -inf where the neighbours weigh too little."""
    distances, rows = positions.neighbours(rule.neighbours)
    log_weights = np.where(rows < 0, -np.inf, -np.nan_to_num(distances).astype(float) / temperature)
    # The new position weighs 1 and has the worst score. It is scaled with the rest, since the
    # weight of an inner product would overflow.
    log_weights = np.column_stack([log_weights, np.zeros(len(rows))])
    scores = np.column_stack([positions.store.aps[rows], np.full(len(rows), -np.inf)])
    weights = np.exp(log_weights - log_weights.max(1, keepdims=True))
    return weighted_threshold(scores, weights, rule.alpha, test_weight=0)


def mean_distance(store: Store, neighbours: int) -> float:
    distances, rows = store.tuning[0].neighbours(neighbours)
    return float(np.abs(distances[rows >= 0]).mean()) or 1.0


def climb(store: Store, rule: Rule) -> float:
    """Return the temperature whose held-out coverage is nearest to 1 - alpha, by hill climbing."""
    positions, every = store.tuning
    rest, is_best = store.held_out["rest"][every], store.held_out["is_best"][every]

    def gap(temperature: float) -> float:
        hits = is_best | (rest > thresholds(positions, rule, temperature))
        return abs(float(hits.mean()) - (1 - rule.alpha))

    low, high = mean_distance(store, rule.neighbours) * np.array([COLDEST, HOTTEST])
    best = (gap((low + high) / 2), (low + high) / 2)
    for draw in np.random.default_rng(0).standard_normal(CLIMBS):
        tried = float(np.clip(best[1] + STEP * (high - low) * draw, low, high))
        best = min(best, (gap(tried), tried), key=lambda pair: pair[0])
    return float(best[1])
