"""Next-token distributions, and the sets cut from them. Higher scores are better, as in cpopt."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from cpopt.arrays import Floats
from cpopt.devices import start_copy_to_host
from croq.errors import CroqError


@dataclass(frozen=True)
class Cut:
    """A set for each position: the tokens with at least this log p, or more than this `rest`.

    A token's rest is the mass of the tokens that are no likelier, itself included.
    """

    scale: Literal["log_p", "rest"]
    thresholds: Floats | float


class Distributions:
    """Holds log-probabilities shaped (positions, vocabulary)."""

    def __init__(self, logits: Tensor) -> None:
        if logits.dtype.itemsize < 4:
            logits = logits.float().sub_(_tie_breaks(logits.shape[1], logits.device))
        self.log_p = logits.log_softmax(-1, dtype=torch.float32)
        self.best = self.log_p.amax(-1)
        if self.best.isnan().any():
            raise CroqError("The model returned NaN. Use --dtype float32.")

    @cached_property
    def _p(self) -> Tensor:
        return self.log_p.exp()

    @cached_property
    def moments(self) -> dict[str, Floats]:
        """The mean and the standard deviation of -log p."""
        terms = self._p * self.log_p
        entropy = -terms.sum(-1)
        variance = terms.mul_(self.log_p).sum(-1) - entropy**2
        return _arrays(entropy=entropy, deviation=variance.clamp(min=0).sqrt())

    def scores(self, tokens: Tensor) -> dict[str, Floats]:
        """Return the tokens' log p and rest, and whether each is the likeliest."""
        own = self.log_p.gather(1, tokens[:, None])
        no_likelier = torch.le(self.log_p, own, out=torch.empty_like(self._p))
        rest = no_likelier.mul_(self._p).sum(-1)
        return _arrays(log_p=own[:, 0], rest=rest, is_best=own[:, 0] == self.best)

    @cached_property
    def _rising(self) -> Tensor:
        if self.log_p.is_cpu:  # NumPy sorts many times faster there.
            return torch.from_numpy(np.sort(self.log_p.numpy()))
        return self.log_p.sort().values

    @cached_property
    def _rests(self) -> Tensor:
        return self._rising.exp().cumsum(-1)

    def cutoffs(self, cut: Cut) -> Tensor:
        """Return the lowest log p in each set, shaped (positions, 1). No set is empty."""
        values = torch.tensor(np.float32(cut.thresholds), device=self.best.device)
        values = values.expand(len(self.best))[:, None].contiguous()
        if cut.scale == "log_p":
            return torch.minimum(values, self.best[:, None])
        first = torch.searchsorted(self._rests, values, right=True)
        return self._rising.gather(1, first.clamp(max=self.log_p.shape[1] - 1))

    def sets(self, cut: Cut) -> Tensor:
        return self.log_p >= self.cutoffs(cut)

    def measure(self, cut: Cut, tokens: Tensor) -> dict[str, Floats]:
        """Return each set's size and its q, and whether it holds its token.

        q is the paper's quantile for a cut on the rest, and otherwise the set's mass.
        """
        cutoffs = self.cutoffs(cut)
        first = torch.searchsorted(self._rising, cutoffs)
        left_out = (self._rests.gather(1, first) - self._rising.gather(1, first).exp())[:, 0]
        found = _arrays(
            size=self.log_p.shape[1] - first[:, 0],
            hit=(self.log_p.gather(1, tokens[:, None]) >= cutoffs)[:, 0],
            q=1 - left_out,
        )
        if cut.scale == "rest":
            found["q"][:] = 1 - np.maximum(cut.thresholds, 0)
        return found


@cache
def _tie_breaks(vocabulary: int, device: torch.device) -> Tensor:
    """In half precision, thousands of logits tie, and would enter a set together."""
    return torch.linspace(0, 2**-9, vocabulary, device=device)


def _arrays(**tensors: Tensor) -> dict[str, Floats]:
    return start_copy_to_host(tensors)()
