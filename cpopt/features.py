"""What a head may read about each question and its options."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from cpopt.arrays import Ints, Mask, finite_rows, flatten, present, refuse_rows

_PER_OPTION = {"logits": 2, "scores": 2, "letters": 2, "option_values": 3, "option_states": 4}
_PER_QUESTION = {"question_states": 3, "context": 2}
_IS_FINE: dict[str, Callable[[Any], Any]] = {
    "logits": lambda values: values < np.inf,
    "scores": lambda values: ~np.isnan(values),
}


def get_feature(arrays: Mapping[str, Any], name: str) -> Any:
    if name not in arrays:
        raise ValueError(f"This head reads {name}. Pass Features({name}=...).")
    return arrays[name]


class Features:
    """Any of these arrays, for n questions. A per-option one may be a list of ragged rows.

    - `logits` (n, options): a model's raw scores. The `none` and `prior` heads read only these.
    - `scores` (n, options): in place of logits, scores that the `none` head returns as they are.
    - `letters` (n, options): the label under which each option was shown; by default its place.
    - `option_values` (n, options, values): numbers that describe each option, for `option`.
    - `option_states` (n, options, depths, width): hidden states or embeddings, for `option`,
      from the shallowest to the deepest.
    - `question_states` (n, depths, width): the question's states, in the same spaces.
    - `context` (n, width): one vector a question, for `mlp`.

    With no per-option array, `n_options` says how many options each question has.
    Per-option arrays are held flat, one entry an option, so that ragged rows cost no padding.
    """

    def __init__(
        self,
        *,
        logits: Any = None,
        scores: Any = None,
        letters: Any = None,
        option_values: Any = None,
        option_states: Any = None,
        question_states: Any = None,
        context: Any = None,
        n_options: int | None = None,
    ) -> None:
        self.arrays: dict[str, NDArray[Any]] = {}
        counts: dict[str, Ints] = {}
        per_option = (logits, scores, letters, option_values, option_states)
        for (name, ndim), rows in zip(_PER_OPTION.items(), per_option, strict=True):
            if rows is not None:
                self.arrays[name], counts[name] = flatten(rows, name, ndim)
        if not counts and context is not None and n_options:
            counts["context"] = np.full(len(context), n_options)
        if not counts:
            raise ValueError("Features needs a per-option array, or context and n_options.")
        (first, self.counts), *others = counts.items()
        for name, own in others:
            self._check_rows(name, len(own), first)
            refuse_rows(own != self.counts, f"{name} and {first} differ in options in row {{row}}.")
        per_question = (question_states, context)
        for (name, ndim), rows in zip(_PER_QUESTION.items(), per_question, strict=True):
            if rows is not None:
                self.arrays[name] = np.asarray(rows)
                if self.arrays[name].ndim != ndim:
                    raise ValueError(f"{name} has shape {np.shape(rows)}. It must be {ndim}-D.")
                self._check_rows(name, len(rows), first)
        self._check_values()

    def _check_rows(self, name: str, rows: int, other: str) -> None:
        if rows != len(self):
            raise ValueError(f"{name} has {rows} rows, but {other} has {len(self)}.")

    def _check_values(self) -> None:
        for name, array in self.arrays.items():
            if array.dtype.kind not in "biuf":
                raise ValueError(f"{name} holds {array.dtype} values. It must hold numbers.")
            bad = ~(_IS_FINE[name](array) if name in _IS_FINE else finite_rows(array))
            if name in _PER_OPTION:
                bad = np.bincount(self.owners, bad) > 0
            refuse_rows(bad, f"{name} is NaN or infinite in row {{row}}. Fix or remove that row.")
        if "question_states" in self and "option_states" in self:
            shapes = self["question_states"].shape[1:], self["option_states"].shape[1:]
            if shapes[0] != shapes[1]:
                raise ValueError(
                    f"question_states has (depths, width) {shapes[0]}, but option_states has "
                    f"{shapes[1]}. They must match."
                )

    def __len__(self) -> int:
        return len(self.counts)

    def __contains__(self, name: str) -> bool:
        return name in self.arrays

    def __getitem__(self, name: str) -> NDArray[Any]:
        return np.asarray(get_feature(self.arrays, name))

    @property
    def valid(self) -> Mask:
        """The cells of (n, most options) that are options."""
        return present(self.counts)

    @property
    def owners(self) -> Ints:
        """The question of each option."""
        return np.repeat(np.arange(len(self)), self.counts)

    @property
    def letters(self) -> Ints:
        return self.arrays["letters"] if "letters" in self else np.nonzero(self.valid)[1]

    def take(self, rows: Ints) -> Self:
        """Return the features of some questions."""
        taken = copy.copy(self)
        taken.counts = self.counts[rows]
        starts = (self.counts.cumsum() - self.counts)[rows]
        options = starts[taken.owners] + np.nonzero(taken.valid)[1]
        taken.arrays = {
            name: array[options if name in _PER_OPTION else rows]
            for name, array in self.arrays.items()
        }
        return taken
