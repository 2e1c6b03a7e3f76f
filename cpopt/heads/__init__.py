"""Heads: learned functions from features to scores that keep the sets small."""

from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray

from cpopt.arrays import check_choice
from cpopt.heads.base import Head
from cpopt.heads.logits import PriorHead, RawHead
from cpopt.heads.mlp import MLPHead
from cpopt.heads.option import OptionHead
from cpopt.heads.selection import HEAD_NAMES, Trial, fit_head
from cpopt.heads.staged import StagedHead

__all__ = ["HEAD_NAMES", "Head", "RawHead", "Trial", "fit_head", "head_arrays", "restore_head"]

_KINDS: dict[str, type[Head]] = {
    kind.name: kind for kind in (RawHead, PriorHead, MLPHead, OptionHead, StagedHead)
}


def head_arrays(head: Head) -> dict[str, NDArray[Any]]:
    """Return what `restore_head` needs besides the head's name."""
    return {name: tensor.numpy() for name, tensor in head.weights.items()}


def restore_head(name: str, arrays: Mapping[str, NDArray[Any]]) -> Head:
    check_choice("head", name, tuple(_KINDS))
    return _KINDS[name]({key: torch.tensor(array) for key, array in arrays.items()})
