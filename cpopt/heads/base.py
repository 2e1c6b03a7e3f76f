"""What every head is, and what it is trained on."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Self, TypeAlias

import torch
from torch import Tensor

from cpopt.arrays import Floats, Ints, Mask, Need
from cpopt.devices import CPU
from cpopt.features import Features
from cpopt.heads.tensors import TensorFeatures
from cpopt.surrogates import Objective

Weights: TypeAlias = dict[str, Tensor]

FOLDS = 5
# A learned head reads no log-probability below this, so that -inf cannot reach a gradient.
LOG_FLOOR = -30.0


@dataclass(frozen=True)
class Task:
    """Labelled training rows, each in one of `FOLDS` folds, and what to learn from them.

    `linear` rules out a hidden layer, for a head that must also score options unlike these.
    `start` holds known weights for the leading option values, which training only corrects.
    `staged` says that the states are computed a depth at a time, so that a head may stop early.
    `option_ids` are equal for the same option in two rows; by default its states must be.
    `device` is where training runs: the CPU or a CUDA device.
    """

    features: Features
    right: Mask
    folds: Ints
    alpha: float
    need: Need
    objective: Objective
    seed: int
    linear: bool = False
    start: Floats | None = None
    staged: bool = False
    option_ids: Ints | None = None
    device: torch.device = CPU

    @cached_property
    def tensors(self) -> TensorFeatures:
        return TensorFeatures.from_features(self.features, self.device)


@dataclass(frozen=True)
class Head(ABC):
    """A fitted function from features to log-probabilities. Its weights are all of its state."""

    name: ClassVar[str]
    # Whether `is_sure` can end a forward pass early.
    has_early_exit: ClassVar[bool] = False
    weights: Weights = field(default_factory=dict, repr=False)

    @property
    def depths(self) -> int:
        """How many of the leading depths of the states it reads."""
        return 0

    @property
    def reads_logits(self) -> bool:
        return True

    def is_sure(self, features: TensorFeatures) -> Tensor:
        """Return which questions need no deeper states than the deepest in `features`."""
        return torch.zeros_like(features.valid[:, 0])

    def needs_logits(self, features: TensorFeatures) -> Tensor:
        """Return which questions need their forward pass to run to the end."""
        return torch.full_like(features.valid[:, 0], self.reads_logits)

    def describe(self) -> str:
        return self.name

    def copy_to(self, device: torch.device) -> Self:
        """Return this head with its weights on `device`. Scalars are settings, and stay."""
        weights = {
            name: tensor.to(device) if tensor.ndim else tensor
            for name, tensor in self.weights.items()
        }
        return type(self)(weights)

    def scores(self, features: Features) -> Floats:
        """Return log-probabilities (n, most options), padded with -inf."""
        return self.compute_scores(TensorFeatures.from_features(features)).numpy()

    @torch.no_grad()
    def compute_scores(self, features: TensorFeatures) -> Tensor:
        """`scores` on the device that holds the weights and `features`."""
        return log_probabilities(self._outputs(features), features.valid)

    @abstractmethod
    def _outputs(self, features: TensorFeatures) -> Tensor:
        """Return unnormalised scores (n, most options)."""


@dataclass(frozen=True)
class Candidate:
    """A head, and its scores for training rows that it was not fitted on."""

    head: Head
    held_out: Floats


def log_probabilities(outputs: Tensor, valid: Tensor) -> Tensor:
    scores = outputs.double().masked_fill(~valid, -torch.inf).log_softmax(-1)
    # A row that is -inf throughout has no softmax; its options stay tied for last.
    return scores.masked_fill(scores.isnan(), -torch.inf)


def spread(values: Tensor) -> Tensor:
    """Return each column's root mean square, or 1 for a column that is zero up to rounding."""
    size = values.square().mean(0).sqrt()
    return torch.where(size > 1e-7, size, 1.0)


def check_width(name: str, found: int, fitted: int) -> None:
    if found != fitted:
        raise ValueError(f"{name} has width {found}, but the head was fitted on {fitted}.")
