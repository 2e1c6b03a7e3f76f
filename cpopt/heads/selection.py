"""Fit the candidate heads, and choose one by held-out set size within the training rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cpopt.arrays import Floats, Ints, Need, check_choice, check_labels, encode, right_scores
from cpopt.devices import CPU
from cpopt.features import Features
from cpopt.heads.base import FOLDS, Candidate, Head, Task
from cpopt.heads.logits import fit_prior, fit_raw
from cpopt.heads.mlp import fit_mlp
from cpopt.heads.option import OptionHead, fit_option
from cpopt.heads.staged import with_exits
from cpopt.splits import MIN_TRAINING_GROUPS, assign_folds
from cpopt.surrogates import Objective

# Each head's fitter, and the features of which it needs one. The cheapest to run comes first.
_FITTERS = {
    "option": (fit_option, ("option_states", "option_values")),
    "prior": (fit_prior, ("logits",)),
    "mlp": (fit_mlp, ("context",)),
    "none": (fit_raw, ("logits", "scores")),
}
HEAD_NAMES = ("auto", *_FITTERS)

# A cheaper head wins if its sets and its accuracy are within these of the best head's.
SIZE_SLACK = 0.02
ACCURACY_SLACK = 0.005
# With few rows, sizes at alpha rest on a handful of misses, so higher error rates count too.
MIN_RANKS = 30
RESAMPLES = 50
MAX_RESAMPLED_ROWS = 5000


@dataclass(frozen=True)
class Trial:
    """How one candidate did on training rows that it was not fitted on."""

    head: str
    mean_size: float
    accuracy: float
    chosen: bool


def fit_head(
    name: str,
    features: Features,
    y: Any,
    *,
    alpha: float,
    need: Need = "any",
    groups: Any = None,
    objective: Objective | None = None,
    seed: int = 0,
) -> tuple[Head, list[Trial]]:
    """Return the fitted head and what was tried. These rows must not calibrate it."""
    task = make_task(features, y, alpha, need, groups, objective, seed)
    chosen, trials = choose_head(name, task)
    return chosen.head, trials


def make_task(
    features: Features,
    y: Any,
    alpha: float,
    need: Need,
    groups: Any,
    objective: Objective | None,
    seed: int,
) -> Task:
    codes = encode(groups, len(features), "groups")
    if codes.max() + 1 < MIN_TRAINING_GROUPS:
        raise ValueError(
            f"A head needs at least {MIN_TRAINING_GROUPS} independent training rows, but there "
            f"are {codes.max() + 1}. Add rows, or use head='none'."
        )
    right, folds = check_labels(y, features.valid), assign_folds(codes, FOLDS, seed)
    return Task(features, right, folds, alpha, need, objective or Objective(), seed)


def choose_head(name: str, task: Task) -> tuple[Candidate, list[Trial]]:
    """Return the best head of that name on the CPU, its held-out scores, and the trials."""
    check_choice("head", name, HEAD_NAMES)
    candidates = [
        candidate
        for own, (fit, reads) in _FITTERS.items()
        if own == name or (name == "auto" and any(array in task.features for array in reads))
        for candidate in fit(task)
    ] or fit_raw(task)
    sizes, accuracies = np.array([_measure(own, task) for own in candidates]).T
    good = sizes <= sizes.min() * (1 + SIZE_SLACK)
    chosen = candidates[np.argmax(good & (accuracies >= accuracies[good].max() - ACCURACY_SLACK))]
    if candidates[-1].head.name == "none" and not _beats(chosen, candidates[-1], task):
        chosen = candidates[-1]
    tried = list(zip(candidates, sizes, accuracies, strict=True))
    # An exit is decided from the states alone.
    may_exit = name == "auto" and task.staged and "option_values" not in task.features
    if may_exit and isinstance(chosen.head, OptionHead):
        whole, best = next(measured for own, *measured in tried if own is chosen)
        for staged in with_exits(chosen, candidates, task.alpha):
            size, accuracy = _measure(staged, task)
            if size <= whole * (1 + SIZE_SLACK) and accuracy >= best - ACCURACY_SLACK:
                tried.append((chosen := staged, size, accuracy))
                break
    return replace(chosen, head=chosen.head.copy_to(CPU)), [
        Trial(candidate.head.describe(), float(size), float(accuracy), candidate is chosen)
        for candidate, size, accuracy in tried
    ]


def _measure(candidate: Candidate, task: Task) -> tuple[float, float]:
    """Return the held-out set size and accuracy."""
    scores, rows = candidate.held_out, np.arange(len(task.features))
    return _set_size(scores, task, rows), float(task.right[rows, scores.argmax(1)].mean())


def _set_size(scores: Floats, task: Task, rows: Ints) -> float:
    """Return the mean set size over error rates around alpha; one threshold alone is noisy."""
    scores, valid = scores[rows], task.features.valid[rows]
    needed = np.sort(right_scores(scores, task.right[rows], task.need))
    rank = task.alpha * (len(rows) + 1)
    ranks = np.linspace(rank / 2, max(1.5 * rank, min(MIN_RANKS, len(rows) / 3)), 9)
    thresholds = needed[np.clip(ranks.astype(int), 1, len(rows)) - 1]
    sizes = [np.maximum(((scores >= t) & valid).sum(1), 1).mean() for t in thresholds]
    return float(np.mean(sizes))


def _beats(candidate: Candidate, raw: Candidate, task: Task) -> bool:
    """Whether its sets are smaller by more than a standard error: the best of many is lucky."""
    n = len(task.features)
    draws = np.random.default_rng(task.seed).integers(
        n, size=(RESAMPLES, min(n, MAX_RESAMPLED_ROWS))
    )
    gains = [
        _set_size(raw.held_out, task, rows) - _set_size(candidate.held_out, task, rows)
        for rows in draws
    ]
    return bool(np.mean(gains) > np.std(gains))
