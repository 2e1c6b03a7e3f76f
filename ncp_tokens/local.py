"""Sets from a threshold on log p that follows the position, calibrated on held-out text."""

from collections.abc import Sequence

import numpy as np

from cpopt.arrays import Floats
from cpopt.quantiles import conformal_threshold, weighted_threshold
from ncp_tokens.settings import Rule
from ncp_tokens.store import Positions, Store

# The terms' weights. They decide the sets' sizes and how even coverage is, but not its average.
ENTROPY, DEVIATION, NEIGHBOURS, UNUSUAL_ENTROPY, UNUSUAL_DISTANCE = 0.9, 1.0, 0.25, 1.0, 1.0
# So many of the held-out positions have a usual recent entropy, and a usual distance.
USUAL_SHARE = 0.99
# A position's own threshold may miss alpha (1 - alpha) times this more often than alpha.
SLACK = 1 / 6


def _remoteness(positions: Positions, rule: Rule) -> Floats:
    distances, rows = positions.neighbours(rule.neighbours)
    total = distances.sum(1, where=rows >= 0)
    return np.asarray(total / np.maximum((rows >= 0).sum(1), 1))


def _reach(positions: Positions, rule: Rule, usual: Sequence[float]) -> Floats:
    """Guess, up to a constant, how far down in log p each set must reach."""
    distances, rows = positions.neighbours(rule.neighbours)
    is_found = rows >= 0
    gaps = np.where(is_found, distances - np.nan_to_num(distances[:, :1]), 0)
    weights = is_found * np.exp(-gaps / (2 * gaps.mean(1, keepdims=True) + 1e-30))
    quantile = weighted_threshold(positions.store.excess[rows], weights, rule.alpha, test_weight=0)
    usual_entropy, usual_distance, spread = usual
    reach = (
        ENTROPY * positions.entropy
        + DEVIATION * positions.deviation
        - NEIGHBOURS * np.maximum(quantile, -1e3)
        + UNUSUAL_ENTROPY * np.maximum(positions.recent - usual_entropy, 0)
        + UNUSUAL_DISTANCE * np.maximum(_remoteness(positions, rule) - usual_distance, 0) / spread
    )
    return np.asarray(rule.locality * reach)


def held_out_log_p(store: Store) -> Floats:
    """The likeliest token is always kept, so it passes any threshold."""
    return np.where(store.held_out["is_best"], np.inf, store.held_out["log_p"])


def calibrate(store: Store, rule: Rule) -> list[float]:
    """Return the positions' own offset, the common threshold, and what is usual.

    Own thresholds keep unsure positions covered, where a token costs thousands. The common one
    then buys the rest of the coverage where it is cheapest. Each takes half of the positions.
    """
    log_p = held_out_log_p(store)
    remoteness = _remoteness(store.calibration, rule)[::2]
    usual = [
        float(np.quantile(store.calibration.recent[::2], USUAL_SHARE)),
        float(np.quantile(remoteness, USUAL_SHARE)),
        float(remoteness.std()) or 1.0,
    ]
    parts = store.calibration.parts(rule.neighbours)
    own = log_p + np.concatenate([_reach(part, rule, usual) for part in parts])
    offset = conformal_threshold(own[::2], rule.alpha * (1 + SLACK * (1 - rule.alpha)))
    common = conformal_threshold(np.where(own >= offset, np.inf, log_p)[1::2], rule.alpha)
    return [offset, common, *usual]


def thresholds(positions: Positions, rule: Rule, found: Sequence[float]) -> Floats:
    offset, common, *usual = found
    return np.asarray(np.minimum(offset - _reach(positions, rule, usual), common))
