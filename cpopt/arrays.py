"""Check users' scores and labels, and bring them to one padded shape."""

from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.floating[Any]]
Ints: TypeAlias = NDArray[np.integer[Any]]
Mask: TypeAlias = NDArray[np.bool_]
Need: TypeAlias = Literal["any", "all"]


def refuse_rows(bad: Mask | np.bool_, message: str) -> None:
    """Raise `message`, with `{row}` filled in, if anything along the first axis is bad."""
    if bad.any():
        raise ValueError(message.format(row=np.argwhere(bad)[0, 0]))


def finite_rows(array: NDArray[Any]) -> Mask:
    """Return which entries along the first axis hold no NaN and no infinity."""
    rows = array.reshape(len(array), -1)
    if rows.dtype != np.float16:
        return np.asarray(np.isfinite(rows).all(1))
    # NumPy tests float16 one value at a time. Of each sign, the largest codes are the bad ones.
    positive, negative = (rows.view(kind).max(1, initial=0) for kind in (np.int16, np.uint16))
    return np.asarray((positive < 0x7C00) & (negative < 0xFC00))


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name}={value!r} is unknown. Choose from {', '.join(choices)}.")


def present(counts: Ints) -> Mask:
    """Return a mask (n, most options) of the cells that are options and not padding."""
    return np.arange(counts.max(initial=0)) < counts[:, None]


def pad(flat: NDArray[Any], valid: Mask, fill: Any) -> NDArray[Any]:
    """Spread one entry per option over (n, most options, ...)."""
    padded = np.full(valid.shape + flat.shape[1:], fill, dtype=flat.dtype)
    padded[valid] = flat
    return padded


def flatten(rows: Any, name: str, ndim: int) -> tuple[NDArray[Any], Ints]:
    """Return one entry per option and each row's count, from an array or a list of rows."""
    if isinstance(rows, list | tuple):
        parts = [np.asarray(row) for row in rows]
        shaped = all(p.ndim == ndim - 1 and p.shape[1:] == parts[0].shape[1:] for p in parts)
        if shaped and parts:
            counts = np.array([len(part) for part in parts])
            refuse_rows(counts == 0, f"{name} has no options in row {{row}}. Remove that row.")
            return np.concatenate(parts), counts
    else:
        dense = np.asarray(rows)
        if dense.dtype == object and dense.ndim == 1:
            return flatten(list(dense), name, ndim)
        if dense.ndim == ndim and dense.size:
            return dense.reshape(-1, *dense.shape[2:]), np.full(len(dense), dense.shape[1])
    shape = ", ".join(["rows", "options", *["..."][: ndim - 2]])
    raise ValueError(f"{name} must be a non-empty {ndim}-D array ({shape}), or a list of its rows.")


def check_scores(scores: Any, mask: Any = None) -> tuple[Floats, Mask]:
    """Return scores (n, most options), padded with -inf, and the mask of real options."""
    flat, counts = flatten(scores, "scores", 2)
    flat = flat if flat.dtype == np.float32 else flat.astype(np.float64, copy=False)
    if counts.min() == counts.max():
        values = flat.reshape(len(counts), -1)
        valid: Mask = np.broadcast_to(np.True_, values.shape)
    else:
        valid = present(counts)
        values = pad(flat, valid, -np.inf)
    if mask is not None:
        if np.shape(mask) != valid.shape:
            raise ValueError(f"mask has shape {np.shape(mask)}. It must match {valid.shape}.")
        valid = valid & np.asarray(mask, dtype=bool)
        refuse_rows(~valid.any(1), "mask leaves no option in row {row}. Remove that row.")
        values = np.where(valid, values, -np.inf)
    if np.isnan(values.max()):
        refuse_rows(
            np.isnan(values),
            "scores is NaN in row {row}. Use -inf for the worst score, or mask= for absent ones.",
        )
    return values, valid


def check_labels(y: Any, valid: Mask) -> Mask:
    """Return the right options as a mask, from an index, a list of indices or a mask a row."""
    right = np.zeros(valid.shape, dtype=bool)
    right[_checked_options(y, valid)] = True
    return right


def labelled_scores(scores: Floats, y: Any, valid: Mask, need: Need) -> Floats:
    """`right_scores` straight from the labels, which reads one score for each."""
    check_choice("need", need, get_args(Need))
    rows, options = _checked_options(y, valid)
    starts = np.flatnonzero(np.diff(rows, prepend=-1))
    return (np.maximum if need == "any" else np.minimum).reduceat(scores[rows, options], starts)


def _checked_options(y: Any, valid: Mask) -> tuple[Ints, Ints]:
    if len(y) != len(valid):
        raise ValueError(f"y has {len(y)} rows, but there are {len(valid)}. Pass one label a row.")
    rows, options = right_options(y, valid.shape[1])
    known = (options >= 0) & (options < valid.shape[1])
    known[known] = valid[rows[known], options[known]]
    if not known.all():
        row, option = rows[~known][0], options[~known][0]
        raise ValueError(
            f"y is {option} in row {row}, which has {valid[row].sum()} options. "
            "Use indices that count from 0."
        )
    is_unlabelled = np.bincount(rows, minlength=len(valid)) == 0
    refuse_rows(is_unlabelled, "y has no right option in row {row}. Label or remove that row.")
    return rows, options


def right_options(y: Any, width: int | None = None) -> tuple[Ints, Ints]:
    """Return the row and the index of every right option."""
    if not isinstance(y, list | tuple):
        y = np.asarray(y)
        if y.dtype.kind in "iu" and y.ndim == 1:
            return np.arange(len(y)), y
    parts = [np.atleast_1d(list(row) if isinstance(row, set) else row) for row in y]
    is_mask = all(part.dtype == bool and len(part) > 1 for part in parts) or all(
        len(part) == (width or len(parts[0])) > 1 and set(part.tolist()) <= {0, 1} for part in parts
    )
    if is_mask:
        parts = [np.flatnonzero(part) for part in parts]
    options = np.concatenate(parts)
    if options.dtype.kind not in "biuf" or not np.array_equal(options, np.floor(options)):
        raise ValueError("y must hold option indices, counting from 0. Encode the labels first.")
    return np.repeat(np.arange(len(parts)), [len(part) for part in parts]), options.astype(int)


def right_scores(scores: Floats, right: Mask, need: Need) -> Floats:
    """Return the score that each row must reach: its best right option's, or its worst's."""
    check_choice("need", need, get_args(Need))
    if need == "any":
        return np.asarray(scores.max(1, where=right, initial=-np.inf))
    return np.asarray(scores.min(1, where=right, initial=np.inf))


def encode(labels: Any, n: int, name: str) -> Ints:
    """Number each distinct label in order of appearance. None makes every row distinct."""
    if labels is None:
        return np.arange(n)
    if len(labels) != n:
        raise ValueError(f"{name} has {len(labels)} rows, but there are {n}. Pass one a row.")
    codes: dict[Any, int] = {}
    return np.array([codes.setdefault(label, len(codes)) for label in labels], dtype=int)
