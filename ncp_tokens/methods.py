"""Each method's calibration, and the sets that follow from it."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from cpopt.quantiles import conformal_threshold, stratum_threshold
from cpopt.ranks import rows_needed
from croq.errors import CroqError
from ncp_tokens import knn, local
from ncp_tokens.distributions import Cut
from ncp_tokens.settings import Rule
from ncp_tokens.store import Positions, Store

ENTROPY_BINS = 10


@dataclass(frozen=True)
class Predictor:
    """A store and a rule, with the few numbers that calibration found for them."""

    store: Store
    rule: Rule
    found: list[float]

    @classmethod
    def of(cls, store: Store, rule: Rule) -> Self:
        if rule not in store.calibrated:
            store.calibrated[rule] = _calibrate(store, rule)
        return cls(store, rule, store.calibrated[rule])

    def cut(self, positions: Positions) -> Cut:
        match self.rule.method:
            case "local":
                return Cut("log_p", local.thresholds(positions, self.rule, self.found))
            case "fixed":
                return Cut("log_p", self.found[0])
            case "entropy":
                edges, thresholds = np.split(np.array(self.found), [len(self.found) // 2])
                return Cut("rest", thresholds[np.searchsorted(edges, positions.entropy)])
            case "knn" | "knn-constant":
                return Cut("rest", knn.thresholds(positions, self.rule, *self.found))
            case "nucleus":
                return Cut("rest", self.rule.alpha)


def _calibrate(store: Store, rule: Rule) -> list[float]:
    count, needed = len(store.calibration.keys), 2 * rows_needed(rule.alpha)
    if count < needed and rule.method != "nucleus":
        raise CroqError(
            f"alpha={rule.alpha} needs {needed:,} held-out tokens, and there are {count:,}: about "
            "a fifth of the text. Fit on more text, or raise alpha."
        )
    match rule.method:
        case "local":
            return local.calibrate(store, rule)
        case "fixed":
            return [conformal_threshold(local.held_out_log_p(store), rule.alpha)]
        case "entropy":
            return _entropy_bins(store, rule.alpha, int(np.clip(count // needed, 1, ENTROPY_BINS)))
        case "knn":
            return [rule.knn_temperature or knn.climb(store, rule)]
        case "knn-constant":
            return [np.inf]
        case "nucleus":
            return []


def _entropy_bins(store: Store, alpha: float, bins: int) -> list[float]:
    """Return the edges between the bins, and then each one's threshold (Ravfogel et al., 2023)."""
    entropy, rest = store.held_out["entropy"], store.held_out["rest"]
    edges = np.quantile(entropy, np.arange(1, bins) / bins)
    owners = np.searchsorted(edges, entropy)
    return [*edges.tolist(), *(stratum_threshold(rest[owners == n], alpha) for n in range(bins))]
