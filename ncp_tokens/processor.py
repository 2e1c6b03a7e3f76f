"""The logits processor, for any call of transformers' `generate`."""

from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList

from croq.errors import CroqError
from ncp_tokens.distributions import Distributions
from ncp_tokens.history import RECENT
from ncp_tokens.methods import Predictor
from ncp_tokens.network import Tap

# generate() applies these after custom processors, and top_k is 50 unless it is told otherwise.
_WHOLE_SET = {
    "do_sample": True,
    "num_beams": 1,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": None,
    "top_h": None,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
}


class ConformalLogitsProcessor(LogitsProcessor):
    """Removes the tokens outside each step's set. `ConformalSampler.processor` makes one.

    The set comes from the model's own logits, whatever earlier processors did to them. If those
    forbid the whole set, as a forced language token does, their best token is kept.
    """

    def __init__(self, predictor: Predictor, network: Any) -> None:
        self._predictor, self._tap = predictor, Tap(network)
        self._sizes: list[Tensor] = []
        self._entropies: deque[Any] = deque(maxlen=RECENT)
        self._next_shape = (0, 0)

    def arguments(self, **others: Any) -> dict[str, Any]:
        """Return the keywords with which `generate` samples from the whole of each set."""
        self._next_shape = (0, 0)
        processors = LogitsProcessorList([*others.pop("logits_processor", ()), self])
        return _WHOLE_SET | others | {"logits_processor": processors}

    @property
    def set_sizes(self) -> Tensor:
        """The sizes in the latest call of `generate`, shaped (rows, steps)."""
        if not self._sizes:
            return torch.zeros(0, 0, dtype=torch.long)
        return torch.stack(self._sizes, 1).cpu()

    @property
    def latest_sizes(self) -> Tensor:
        return self._sizes[-1]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        passes, hidden, logits = self._tap.take()
        goes_on = input_ids.shape == self._next_shape
        if (
            hidden is None
            or logits is None
            or len(logits) != len(scores)
            or (goes_on and passes > 1)
        ):
            raise CroqError(
                "The processor needs one forward pass for each step. Make it with "
                "sampler.processor(model), for the model that generates, and use no assistant "
                "model, prompt lookup or guidance_scale."
            )
        hidden, logits = hidden[:, -1].detach(), logits[:, -1].detach()
        distributions = Distributions(logits)
        if not goes_on:
            self._sizes = []
            self._entropies.clear()
        self._entropies.append(distributions.moments["entropy"])
        known = hidden.float().cpu().numpy(), distributions, np.sum(self._entropies, 0) / RECENT
        cut = self._predictor.cut(self._predictor.store.positions(*known))
        kept = distributions.sets(cut).to(scores.device)
        self._next_shape = (len(input_ids), input_ids.shape[1] + 1)
        self._sizes.append(kept.sum(1))
        narrowed = torch.where(kept, scores, -torch.inf)
        best_scores, best_tokens = scores.max(1, keepdim=True)
        is_empty = narrowed.amax(1, keepdim=True) == -torch.inf
        best_scores = torch.where(is_empty, best_scores, narrowed.gather(1, best_tokens))
        return narrowed.scatter_(1, best_tokens, best_scores)
