"""One small function, shared by all options, that scores each from its own features."""

from functools import cached_property

import torch
from torch import Tensor

from cpopt.heads.base import FOLDS, Candidate, Head, Task, Weights, check_width, spread
from cpopt.heads.borrowing import borrows_answers
from cpopt.heads.logits import fit_letter_prior, floored_logits, letter_bias
from cpopt.heads.probes import apply_probes, fit_probes
from cpopt.heads.tensors import TensorFeatures, as_tensor
from cpopt.heads.training import hidden_layer, through_hidden_layer, train

HIDDEN = 16
# Weight decay is this over the number of rows: a fixed prior, which more data outweighs.
DECAY_ROWS = 10


class OptionHead(Head):
    """Reads the option values, the probes of the leading depths and, if they help, the logits."""

    name = "option"

    @cached_property
    def depths(self) -> int:
        return len({name.split(".")[0] for name in self.weights if "." in name})

    @property
    def reads_logits(self) -> bool:
        return "prior" in self.weights

    def describe(self) -> str:
        parts = [self.name]
        parts += [f"{self.depths} depth{'s' * (self.depths > 1)}"] * (self.depths > 0)
        parts += ["logits"] * self.reads_logits + ["hidden layer"] * ("hidden" in self.weights)
        return ", ".join(parts)

    @cached_property
    def _probes(self) -> list[Weights]:
        """The probe weights of each depth."""
        probes: list[Weights] = [{} for _ in range(self.depths)]
        for name, tensor in self.weights.items():
            depth, _, probe_name = name.rpartition(".")
            if depth:
                probes[int(depth)][probe_name] = tensor
        return probes

    def _outputs(self, features: TensorFeatures) -> Tensor:
        columns = []
        if fitted := int(self.weights["values"]):
            columns.append(features.get_values("option_values"))
            check_width("option_values", columns[0].shape[1], fitted)
        for depth, probes in enumerate(self._probes):
            if (key := id(probes["own"])) not in features.probe_signals:
                features.probe_signals[key] = apply_probes(probes, features, depth)
            columns.append(features.probe_signals[key])
        if self.reads_logits:
            columns.append(_unbiased_logits(self.weights["prior"], features))
        inputs = (torch.cat(columns, 1) - self.weights["mean"]) / self.weights["scale"]
        return _network(self.weights, features.pad_options(inputs)).mean(0)


def _unbiased_logits(prior: Tensor, features: TensorFeatures) -> Tensor:
    return (floored_logits(features) - letter_bias(prior, features))[:, None]


def _network(weights: Weights, inputs: Tensor) -> Tensor:
    flat = inputs.flatten(0, 1)
    outputs = weights["linear"] @ flat.T
    if "hidden" in weights:
        outputs = outputs + through_hidden_layer(weights, flat)[..., 0]
    return outputs.view(FOLDS, *inputs.shape[:2])


def _fit(
    task: Task,
    columns: list[Tensor],
    fixed: Weights,
    *,
    hidden: bool = False,
    borrows: bool = False,
) -> Candidate:
    inputs = torch.cat(columns, 1)
    mean = inputs.mean(0)
    scale, width = spread(inputs - mean), inputs.shape[1]
    start = {"linear": torch.zeros(FOLDS, width)}
    if hidden:
        start |= hidden_layer(width, HIDDEN, 1, task.seed)
    known = torch.zeros_like(mean)
    if task.start is not None:
        known[: len(task.start)] = as_tensor(task.start, task.device) * scale[: len(task.start)]
    least = torch.full_like(mean, -torch.inf)
    if borrows:
        # The probes have met a row's answer as a wrong option elsewhere, so a low signal tells.
        least[int(fixed["values"]) :] = 0

    def corrected(own: Weights) -> Weights:
        return own | {"linear": (own["linear"] + known).clamp(min=least)}

    weights, held_out = train(
        lambda own, batch: _network(corrected(own), batch),
        start,
        [task.tensors.pad_options((inputs - mean) / scale)],
        task,
        learning_rate=0.2 / max(width, 4) ** 0.5,
        weight_decay=DECAY_ROWS / len(task.features),
    )
    return Candidate(
        OptionHead(corrected(weights) | fixed | {"mean": mean, "scale": scale}), held_out
    )


def fit_option(task: Task) -> list[Candidate]:
    """Return heads that read more and more of the features, the cheapest first."""
    features = task.tensors
    columns: list[Tensor] = []
    fixed = {"values": torch.tensor(0)}
    candidates = []
    if "option_values" in features or "option_states" not in features:
        columns.append(features.get_values("option_values"))
        fixed["values"] = torch.tensor(columns[0].shape[1])
        candidates.append(_fit(task, columns, fixed))
    borrows = "option_states" in features and borrows_answers(task)
    for depth in range(features.depth_count):
        weights, signals = fit_probes(task, depth, keeps_examples=not borrows)
        fixed |= {f"{depth}.{name}": tensor for name, tensor in weights.items()}
        columns.append(signals)
        candidates.append(_fit(task, columns, fixed, borrows=borrows))
    # With known weights, the logits are those weights at work, and would add nothing.
    if "logits" in features and task.start is None:
        fixed["prior"] = fit_letter_prior(task).to(task.device)
        columns.append(_unbiased_logits(fixed["prior"], features))
        candidates.append(_fit(task, columns, fixed, borrows=borrows))
    if "option_values" in features and not (task.linear or borrows):
        # Probes are already tuned to act linearly; a user's own values may not be.
        candidates.append(_fit(task, columns, fixed, hidden=True))
    return candidates
