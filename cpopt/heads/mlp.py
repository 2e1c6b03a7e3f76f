"""The paper's head: an MLP on the answer position's state and logits, one output a letter."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from cpopt.heads.base import Candidate, Head, Task, Weights, check_width, spread
from cpopt.heads.logits import floored_logits
from cpopt.heads.tensors import TensorFeatures
from cpopt.heads.training import hidden_layer, through_hidden_layer, train

HIDDEN = 64


class MLPHead(Head):
    """Adds its outputs to the logits, so it starts from them and serves unseen letters."""

    name = "mlp"

    @property
    def reads_logits(self) -> bool:
        return bool(self.weights["reads_logits"])

    def _outputs(self, features: TensorFeatures) -> Tensor:
        letters = self.weights["output"].shape[-1]
        inputs, logits = _inputs(features, letters, self.reads_logits)
        check_width("context", inputs.shape[1] - letters, len(self.weights["mean"]) - letters)
        inputs = (inputs - self.weights["mean"]) / self.weights["scale"]
        return _network(self.weights, inputs, logits).mean(0)


def _inputs(features: TensorFeatures, letters: int, reads_logits: bool) -> tuple[Tensor, Tensor]:
    logits = torch.zeros(features.shape, device=features.device)
    if reads_logits:
        logits = features.pad_options(floored_logits(features))
    return torch.cat([features.get_values("context"), _to_width(logits, letters)], 1), logits


def _to_width(values: Tensor, width: int) -> Tensor:
    return pad(values, (0, width - values.shape[-1]))


def _network(weights: Weights, inputs: Tensor, logits: Tensor) -> Tensor:
    return logits + _to_width(through_hidden_layer(weights, inputs), logits.shape[-1])


def fit_mlp(task: Task) -> list[Candidate]:
    letters, reads_logits = task.right.shape[1], "logits" in task.features
    inputs, logits = _inputs(task.tensors, letters, reads_logits)
    mean = inputs.mean(0)
    scale = spread(inputs - mean)
    weights, held_out = train(
        _network,
        hidden_layer(inputs.shape[1], HIDDEN, letters, task.seed),
        [(inputs - mean) / scale, logits],
        task,
        # Adam moves every weight alike, so a wide input needs smaller steps.
        learning_rate=0.1 / max(inputs.shape[1], 16) ** 0.5,
        weight_decay=1e-3,
    )
    fixed = {"mean": mean, "scale": scale, "reads_logits": torch.tensor(reads_logits)}
    return [Candidate(MLPHead(weights | fixed), held_out)]
