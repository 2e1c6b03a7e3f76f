"""The heads that read the logits alone."""

import torch
from torch import Tensor

from cpopt.heads.base import LOG_FLOOR, Candidate, Head, Task
from cpopt.heads.tensors import TensorFeatures


class RawHead(Head):
    """The softmax of the logits, or else the scores as they are."""

    name = "none"

    def compute_scores(self, features: TensorFeatures) -> Tensor:
        if "scores" in features:
            return features.pad_options(features.get_exact_values("scores"), -torch.inf)
        return super().compute_scores(features)

    def _outputs(self, features: TensorFeatures) -> Tensor:
        return features.pad_options(features.get_exact_values("logits"))


class PriorHead(Head):
    """The softmax of the logits, less the model's liking for each letter."""

    name = "prior"

    def _outputs(self, features: TensorFeatures) -> Tensor:
        bias = letter_bias(self.weights["prior"], features)
        return features.pad_options(features.get_exact_values("logits") - bias)


def floored_logits(features: TensorFeatures) -> Tensor:
    """Return one finite log-probability for each option."""
    scores = features.flatten_options(RawHead().compute_scores(features))
    return scores.clamp(min=LOG_FLOOR).float()


def letter_bias(prior: Tensor, features: TensorFeatures) -> Tensor:
    """Return the bias of each option's letter; a letter that training never showed has none."""
    letters = features.letters
    return torch.where(letters < len(prior), prior[letters.clamp(max=len(prior) - 1)], 0)


def fit_letter_prior(task: Task) -> Tensor:
    """Regress the logits on the letter and the question, on the CPU. No label is needed."""
    features = TensorFeatures.from_features(task.features)
    logits, letters = floored_logits(features), features.letters
    shown = torch.bincount(letters).clamp(min=1)
    prior = torch.zeros(len(shown))
    # One pass is exact when every question has the same letters; the rest serve ragged ones.
    for _ in range(20):
        residuals = features.center_options((logits - prior[letters])[:, None])
        prior += torch.bincount(letters, residuals[:, 0]) / shown
    return prior


def fit_raw(task: Task) -> list[Candidate]:
    return [Candidate(RawHead(), RawHead().scores(task.features))]


def fit_prior(task: Task) -> list[Candidate]:
    if not task.features.letters.any():
        return []
    head = PriorHead({"prior": fit_letter_prior(task)})
    return [Candidate(head, head.scores(task.features))]
