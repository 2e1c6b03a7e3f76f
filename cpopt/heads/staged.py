"""A head that scores each question from the first depth at which it is sure of the answer.

The rule is fixed before calibration and looks at one question alone, so the guarantee is as for
any other head. What it saves is the rest of that question's forward pass.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cpopt.heads.base import Candidate, Head
from cpopt.heads.option import OptionHead
from cpopt.heads.tensors import TensorFeatures

# A stage is sure if it leaves the other options at most this share of alpha. Heads from few rows
# are overconfident, at rates too low for those rows to reveal, so the share is also held under
# (rows / TRUSTED_ROWS)², and with under LEAST_ROWS there are no exits.
MOST_DOUBT, TRUSTED_ROWS, LEAST_ROWS = 0.5, 1000, 300
# Parts of that share to try in turn, until one does no harm on the training rows.
TIGHTENINGS = (1, 0.5, 0.25)
# Stopping early needs small batches, which must be worth their cost.
LEAST_SAVING = 0.2
# A pass ends only if rounding cannot make `scores` ask for the depths that it left out.
MARGIN = 1e-4


class StagedHead(Head):
    """Holds the last `OptionHead`'s weights, and under "0/", "1/" and so on each stage's.

    The stages share its probes.
    """

    name = "staged"
    has_early_exit = True

    @cached_property
    def last(self) -> OptionHead:
        return OptionHead({name: own for name, own in self.weights.items() if "/" not in name})

    @cached_property
    def stages(self) -> list[OptionHead]:
        weights, probes, stages = self.weights.items(), dict[str, Tensor](), list[OptionHead]()
        while f"{(depth := len(stages))}/linear" in self.weights:
            probes |= {name: own for name, own in weights if name.startswith(f"{depth}.")}
            own = {k.partition("/")[2]: v for k, v in weights if k.startswith(f"{depth}/")}
            stages.append(OptionHead(probes | own))
        return stages

    @property
    def depths(self) -> int:
        return self.last.depths

    @property
    def reads_logits(self) -> bool:
        return self.last.reads_logits

    def describe(self) -> str:
        return f"{self.last.describe()}, early exit"

    def is_sure(self, features: TensorFeatures) -> Tensor:
        if features.depth_count > len(self.stages):
            return super().is_sure(features)
        return self._can_exit(self.stages[features.depth_count - 1], features)

    def needs_logits(self, features: TensorFeatures) -> Tensor:
        is_needed = super().needs_logits(features)
        for stage in self.stages if self.reads_logits else ():
            is_needed &= ~self._can_exit(stage, features)
        return is_needed

    def _can_exit(self, stage: OptionHead, features: TensorFeatures) -> Tensor:
        return stage.compute_scores(features).amax(1) >= float(self.weights["sure"]) + MARGIN

    def _outputs(self, features: TensorFeatures) -> Tensor:
        """If the pass ended early, every question is sure at one of the depths in `features`."""
        heads = self.stages[: features.depth_count]
        if features.depth_count >= self.depths and ("logits" in features or not self.reads_logits):
            heads.append(self.last)
        outputs = heads.pop().compute_scores(features)
        for stage in reversed(heads):
            scores = stage.compute_scores(features)
            is_sure = scores.amax(1, keepdim=True) >= float(self.weights["sure"])
            outputs = torch.where(is_sure, scores, outputs)
        return outputs


def with_exits(last: Candidate, others: Sequence[Candidate], alpha: float) -> Iterator[Candidate]:
    """Yield `last` behind the shallower option heads among `others`, the cheapest way first."""
    stages = [
        own
        for own in others
        if not own.head.reads_logits and own.head.depths < last.head.depths + last.head.reads_logits
    ]
    weights = last.head.weights | {
        f"{depth}/{name}": tensor
        for depth, stage in enumerate(stages)
        for name, tensor in stage.head.weights.items()
        if "." not in name
    }
    rows = len(last.held_out)
    doubt = alpha * min(MOST_DOUBT, (rows / TRUSTED_ROWS) ** 2)
    for part in TIGHTENINGS if rows >= LEAST_ROWS else ():
        level = math.log1p(-part * doubt)
        held_out, depths = last.held_out.copy(), np.full(rows, last.head.depths)
        for stage in reversed(stages):
            sure = stage.held_out.max(1) >= level
            held_out[sure], depths[sure] = stage.held_out[sure], stage.head.depths
        if depths.mean() <= (1 - LEAST_SAVING) * last.head.depths:
            yield Candidate(StagedHead(weights | {"sure": torch.tensor(level)}), held_out)
