"""Closed-form probes that boil one depth's wide states down to five numbers an option.

- own: a ridge regression from the option's state to being right.
- match: the cosine of the option's and the question's states, after whitening.
- memory: the option's likeness to what was right for similar training questions, by a ridge
  regression from the question's state to its right option's.
- nearest: the same, from the one training example that is most alike in question and option.
- familiarity: how often options like this one were right in training. It tells a poor memory
  signal that rests on many examples from one that rests on none.

A training row's signals come from fits that left its fold out. The network that combines them
therefore trusts each as far as it holds on new rows.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from cpopt.heads.base import FOLDS, Task, Weights, check_width, spread
from cpopt.heads.tensors import TensorFeatures, as_tensor

RANK = 384
MAX_EXAMPLES = 2048
OWN_RIDGE_PER_DIMENSION = 1.0
MEMORY_RIDGE = 2.0
WHITENING_SHRINKAGE = 0.5
# Wider states get their principal axes by subspace iteration, with some extra axes for accuracy.
MAX_EXACT_WIDTH, SUBSPACE_ITERATIONS, EXTRA_AXES = 1024, 3, 128


def fit_probes(task: Task, depth: int, *, keeps_examples: bool) -> tuple[Weights, Tensor]:
    """Return one depth's weights, and the held-out signals (options, signals)."""
    features, device, valid = task.tensors, task.device, task.features.valid
    owners, folds = features.owners, torch.from_numpy(task.folds).to(device)
    right = as_tensor((task.right / task.right.sum(1, keepdims=True))[valid], device)
    target = features.center_options(right[:, None])
    options = features.get_states("option_states", depth)
    contrasts = features.center_options(options)
    scale = spread(contrasts)
    ridge = OWN_RIDGE_PER_DIMENSION * options.shape[1]
    own, own_signal = _ridge(contrasts / scale, target, folds[owners], ridge)
    weights = {"own": own / scale[:, None]}
    if "question_states" not in features:
        return weights, own_signal

    questions = features.get_states("question_states", depth)
    weights |= _fit_whitening(questions, options)
    questions, options = _whiten(weights, questions, options)
    right_option_states = features.reduce_options(target * options, "sum")
    weights["memory"], recalled = _ridge(questions, right_option_states, folds, MEMORY_RIDGE)
    rights = torch.from_numpy(task.right[valid]).nonzero()[:, 0]
    order = torch.randperm(len(rights), generator=torch.Generator().manual_seed(task.seed))
    examples = rights[order[: MAX_EXAMPLES * keeps_examples]].to(device)
    weights["example_questions"] = questions[owners[examples]].half()
    weights["example_options"] = options[examples].half()
    signals = options.new_empty(len(options), 4)
    for fold in range(FOLDS):
        held, others = folds[owners] == fold, folds[owners[examples]] != fold
        rows = owners[held]
        signals[held] = _compare(weights, questions[rows], recalled[rows], options[held], others)
    return weights, torch.cat([own_signal, signals], 1)


def apply_probes(weights: Weights, features: TensorFeatures, depth: int) -> Tensor:
    """Return one depth's signals (options, signals) for new rows."""
    options = features.get_states("option_states", depth)
    check_width("option_states", options.shape[1], len(weights["own"]))
    own_signal = features.center_options(options) @ weights["own"]
    if "memory" not in weights:
        return own_signal
    questions, options = _whiten(weights, features.get_states("question_states", depth), options)
    owners = features.owners
    recalled = questions @ weights["memory"]
    signals = _compare(weights, questions[owners], recalled[owners], options, slice(None))
    return torch.cat([own_signal, signals], 1)


def _compare(
    weights: Weights, questions: Tensor, recalled: Tensor, options: Tensor, examples: Tensor | slice
) -> Tensor:
    """Return match, memory, nearest and familiarity, from one row of each input an option."""
    cosines = torch.stack([(questions * options).sum(1), (recalled * options).sum(1)], 1)
    if not len(weights["example_options"]):
        return torch.cat([cosines, torch.zeros_like(cosines)], 1)
    example_questions = weights["example_questions"][examples].float()
    example_options = weights["example_options"][examples].float()
    from_examples = []
    for asked, offered in zip(questions.split(4096), options.split(4096), strict=True):
        alike = (offered @ example_options.T).clamp(min=0).square()
        nearest = (alike * (asked @ example_questions.T)).amax(1)
        from_examples.append(torch.stack([nearest, (alike.square().mean(1) + 1e-4).log()], 1))
    return torch.cat([cosines, torch.cat(from_examples)], 1)


def _fit_whitening(questions: Tensor, options: Tensor) -> Weights:
    covariance = torch.atleast_2d(questions.T.cov(correction=0) + options.T.cov(correction=0))
    variances, axes = find_principal_axes(covariance)
    shrunk = (variances + WHITENING_SHRINKAGE * covariance.diagonal().mean()).clamp(min=1e-12)
    return {
        "question_mean": questions.mean(0),
        "option_mean": options.mean(0),
        "basis": (axes / shrunk.sqrt()).contiguous(),
    }


def find_principal_axes(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `RANK` largest eigenvalues in rising order, and their eigenvectors as columns."""
    if len(covariance) <= MAX_EXACT_WIDTH:
        variances, axes = torch.linalg.eigh(covariance)
    else:
        generator = torch.Generator().manual_seed(0)
        basis = torch.randn(len(covariance), RANK + EXTRA_AXES, generator=generator).to(covariance)
        for _ in range(SUBSPACE_ITERATIONS):
            basis = torch.linalg.qr(covariance @ basis).Q
        variances, rotation = torch.linalg.eigh(basis.T @ covariance @ basis)
        axes = basis @ rotation
    return variances[-RANK:], axes[:, -RANK:]


def _whiten(weights: Weights, questions: Tensor, options: Tensor) -> tuple[Tensor, Tensor]:
    return (
        normalize((questions - weights["question_mean"]) @ weights["basis"]),
        normalize((options - weights["option_mean"]) @ weights["basis"]),
    )


def _ridge(inputs: Tensor, targets: Tensor, folds: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """Return the coefficients fitted on every row, and each row's out-of-fold prediction."""
    parts = [(inputs[folds == fold], targets[folds == fold]) for fold in range(FOLDS)]
    grams = torch.stack([x.T @ x for x, _ in parts]).double()
    crosses = torch.stack([x.T @ y for x, y in parts]).double()
    gram, cross = grams.sum(0), crosses.sum(0)
    gram.diagonal().add_(ridge)

    def solve(left: Tensor, right: Tensor) -> Tensor:
        return torch.cholesky_solve(right, torch.linalg.cholesky(left)).float().contiguous()

    held_out = torch.empty_like(targets)
    for fold, (x, _) in enumerate(parts):
        held_out[folds == fold] = x @ solve(gram - grams[fold], cross - crosses[fold])
    return solve(gram, cross), held_out
