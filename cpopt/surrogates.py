"""The CP-OPT objective (Vishwakarma et al., 2025): set size and coverage, made smooth."""

from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from cpopt.arrays import Need


def smooth_size(scores: Tensor, threshold: Tensor, slope: float) -> Tensor:
    """Return each row's set size, from scores (..., n, options) and a threshold (...)."""
    return torch.sigmoid(slope * (scores - threshold[..., None, None])).sum(-1)


def smooth_coverage(right_scores: Tensor, threshold: Tensor, slope: float) -> Tensor:
    """Return how far each row is covered, from its right option's score (..., n)."""
    return torch.sigmoid(slope * (right_scores - threshold[..., None]))


def needed_scores(scores: Tensor, right: Tensor, need: Need) -> Tensor:
    """`cpopt.arrays.right_scores`, with a gradient."""
    if need == "any":
        return scores.masked_fill(~right, -torch.inf).amax(-1)
    return scores.masked_fill(~right, torch.inf).amin(-1)


@dataclass(frozen=True, kw_only=True)
class Objective:
    """surrogates * (size + penalty * (coverage - 1 + alpha)^2) + cross_entropy * log loss.

    `cross_entropy=0` is the paper's objective. `slope` is that of the sigmoid on
    log-probabilities that stands in for "score >= threshold"; a sharp one has no gradient.
    """

    surrogates: float = 1.0
    cross_entropy: float = 10.0
    penalty: float = 1000.0
    slope: float = 2.0

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not 0 <= value < float("inf"):
                raise ValueError(f"{name}={value} must be a finite number, 0 or more.")
        if not self.slope or not (self.surrogates or self.cross_entropy):
            raise ValueError("slope, and one of surrogates and cross_entropy, must be above 0.")

    def __call__(
        self,
        scores: Tensor,
        right: Tensor,
        threshold: Tensor,
        weights: Tensor,
        alpha: float,
        need: Need,
    ) -> Tensor:
        """Return the loss (...) of log-probabilities (..., n, options).

        `weights` (..., n) sum to 1 over the rows. The loss is divided by the sum of the two
        term weights, so that one learning rate suits any mix.
        """
        size = (smooth_size(scores, threshold, self.slope) * weights).sum(-1)
        covered = smooth_coverage(needed_scores(scores, right, need), threshold, self.slope)
        gap = (covered * weights).sum(-1) - (1 - alpha)
        if need == "any":
            log_loss = -scores.masked_fill(~right, -torch.inf).logsumexp(-1)
        else:
            log_loss = -scores.masked_fill(~right, 0).sum(-1) / right.sum(-1)
        loss = self.surrogates * (size + self.penalty * gap**2)
        loss = loss + self.cross_entropy * (log_loss * weights).sum(-1)
        return loss / (self.surrogates + self.cross_entropy)

    def balanced_threshold(self, right_scores: Tensor, alpha: float) -> Tensor:
        """Return the threshold at which the smooth coverage of (n,) scores is 1 - alpha."""
        low, high = right_scores.min() - 20 / self.slope, right_scores.max() + 20 / self.slope
        for _ in range(24):
            middle = (low + high) / 2
            is_covered = smooth_coverage(right_scores, middle, self.slope).mean() > 1 - alpha
            low, high = torch.where(is_covered, middle, low), torch.where(is_covered, high, middle)
        return low
