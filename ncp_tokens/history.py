"""How unsure the model has been lately. One hard token is usual, and a run of them is not."""

import numpy as np

from cpopt.arrays import Floats, Ints

RECENT = 8


def ages_in(lengths: Ints | list[int]) -> Ints:
    """Number the positions within each of these windows, from 0."""
    return np.concatenate([np.arange(own) for own in lengths])


def recent_entropy(entropy: Floats, ages: Ints, places: Ints) -> Floats:
    """Return the mean over each place and those before it. Before a window, it counts as 0."""
    back = np.arange(RECENT)
    earlier = entropy[np.maximum(places[:, None] - back, 0)]
    return np.asarray(np.where(back <= ages[places, None], earlier, 0).mean(1))
