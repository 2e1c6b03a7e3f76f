"""Train a small network on the CP-OPT objective, once for each fold and all at once.

Member f of the ensemble never sees fold f, so every training row has a held-out score. Those
scores stop the training and compare the heads. The fitted head averages the members.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from cpopt.arrays import Floats
from cpopt.devices import GraphedFunction, copy_to_device
from cpopt.heads.base import FOLDS, Task, Weights, log_probabilities
from cpopt.surrogates import needed_scores

# Maps weights and per-row inputs to outputs (members, rows, options).
Network: TypeAlias = Callable[..., Tensor]

BATCH_ROWS = 1024
MAX_STEPS = 500
STEPS_PER_CHECK = 5
PATIENCE = 5
MIN_GAIN = 1e-3
THRESHOLD_RATE = 0.05


def hidden_layer(inputs: int, hidden: int, outputs: int, seed: int) -> Weights:
    """Return weights for `through_hidden_layer` that start by adding nothing."""
    generator = torch.Generator().manual_seed(seed)
    return {
        "hidden": torch.randn(FOLDS, inputs, hidden, generator=generator) / inputs**0.5,
        "hidden_bias": torch.zeros(FOLDS, 1, hidden),
        "output": torch.zeros(FOLDS, hidden, outputs),
        "output_bias": torch.zeros(FOLDS, 1, outputs),
    }


def through_hidden_layer(weights: Weights, inputs: Tensor) -> Tensor:
    """Map (rows, inputs) to (members, rows, outputs)."""
    hidden = torch.nn.functional.gelu(inputs @ weights["hidden"] + weights["hidden_bias"])
    return hidden @ weights["output"] + weights["output_bias"]


@torch.enable_grad()
def train(
    network: Network,
    start: Weights,
    inputs: Sequence[Tensor],
    task: Task,
    *,
    learning_rate: float,
    weight_decay: float,
) -> tuple[Weights, Floats]:
    """Return the weights with the least held-out loss, and their held-out log-probabilities."""
    device = task.device
    start = {name: tensor.to(device) for name, tensor in start.items()}
    weights = {name: tensor.clone().requires_grad_() for name, tensor in start.items()}
    right, folds = torch.from_numpy(task.right).to(device), torch.from_numpy(task.folds).to(device)
    padding = ~task.tensors.valid
    every_row = torch.arange(len(right), device=device)
    trains = (folds != torch.arange(FOLDS, device=device)[:, None]).float()

    def member_scores(rows: Tensor) -> Tensor:
        outputs = network(weights, *(tensor[rows] for tensor in inputs))
        return outputs.masked_fill(padding[rows], -1e9).log_softmax(-1)

    @torch.no_grad()
    def evaluate_held_out() -> tuple[Tensor, Tensor, Tensor]:
        scores = torch.cat(
            [
                member_scores(rows)[folds[rows], every_row[: len(rows)]]
                for rows in every_row.split(BATCH_ROWS)
            ]
        )
        needed = needed_scores(scores, right, task.need)
        balanced = task.objective.balanced_threshold(needed, task.alpha)
        share = torch.full((len(right),), 1 / len(right), device=device)
        loss = task.objective(scores, right, balanced, share, task.alpha, task.need)
        return loss, scores, balanced

    # A step is about a hundred small kernels, so on a GPU its time is that of launching them.
    evaluate = GraphedFunction(evaluate_held_out, device)
    initial_loss, held_out, balanced = evaluate()
    best_loss = float(initial_loss)
    best, stale = start, 0
    threshold = balanced.repeat(FOLDS).requires_grad_()
    optimiser = torch.optim.Adam(
        [
            {"params": weights.values(), "lr": learning_rate, "weight_decay": weight_decay},
            {"params": [threshold], "lr": THRESHOLD_RATE},
        ],
        betas=(0.8, 0.99),
        fused=True,
    )

    def update_weights(rows: Tensor) -> list[Tensor]:
        share = trains[:, rows] / trains[:, rows].sum(1, keepdim=True).clamp(min=1)
        scores = member_scores(rows)
        loss = task.objective(scores, right[rows], threshold, share, task.alpha, task.need)
        loss.sum().backward()
        for group in optimiser.param_groups:
            # Adam requires this during a capture, and warns of it at any other time.
            group["capturable"] = rows.is_cuda and torch.cuda.is_current_stream_capturing()
        optimiser.step()
        optimiser.zero_grad()
        return []

    step = GraphedFunction(update_weights, device)
    generator = torch.Generator().manual_seed(task.seed)
    for _ in range(MAX_STEPS // STEPS_PER_CHECK):
        for _ in range(STEPS_PER_CHECK):
            rows = torch.randperm(len(right), generator=generator)[:BATCH_ROWS]
            step(copy_to_device(rows.numpy(), device))
        loss, scores, _ = evaluate()
        new_loss = float(loss)
        stale = 0 if new_loss < best_loss * (1 - MIN_GAIN) else stale + 1
        if new_loss < best_loss:
            best_loss, held_out = new_loss, scores
            best = {name: tensor.detach().clone() for name, tensor in weights.items()}
        if stale == PATIENCE:
            break
    return best, log_probabilities(held_out, task.tensors.valid).cpu().numpy()
