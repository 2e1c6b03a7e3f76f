"""What the user chooses: how text is framed, how it is stored, and the rule for the sets."""

from dataclasses import dataclass
from numbers import Integral
from typing import Literal, TypeAlias, get_args

from cpopt.arrays import check_choice
from cpopt.ranks import exact_alpha
from croq.errors import CroqError

Method: TypeAlias = Literal["local", "fixed", "entropy", "knn", "knn-constant", "nucleus"]
Distance: TypeAlias = Literal["l2", "inner-product", "cosine"]
IndexKind: TypeAlias = Literal["auto", "exact", "clustered", "compressed"]

METHODS: tuple[Method, ...] = get_args(Method)
# The most that FAISS finds on a GPU.
MAX_NEIGHBOURS = 2048


def _make_plain(settings: object, **kinds: type) -> None:
    """NumPy's numbers suit neither FAISS nor JSON."""
    for name, kind in kinds.items():
        if (value := getattr(settings, name)) is not None:
            object.__setattr__(settings, name, kind(value))


def check_count(name: str, value: object, least: int, example: int) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise CroqError(f"{name}={value!r} is not a whole number from {least}. Try {example}.")


@dataclass(frozen=True)
class Framing:
    """What goes around a source or a prompt. The scores depend on it."""

    chat: bool = True
    prefix: str | None = None
    source_lang: str | None = None
    target_lang: str | None = None


@dataclass(frozen=True)
class Layout:
    """`dimensions=0` keeps the hidden states as they are, as the paper does."""

    dimensions: int = 64
    distance: Distance = "l2"
    index: IndexKind = "auto"
    seed: int = 0

    def __post_init__(self) -> None:
        check_count("dimensions", self.dimensions, 0, 64)
        check_count("seed", self.seed, 0, 0)
        check_choice("distance", self.distance, get_args(Distance))
        check_choice("index", self.index, get_args(IndexKind))
        _make_plain(self, dimensions=int, seed=int)


@dataclass(frozen=True)
class Rule:
    """All of this may change after a fit, without running the model on the text again."""

    method: Method = "local"
    alpha: float = 0.1
    neighbours: int = 100
    locality: float = 1.0
    knn_temperature: float | None = None

    def __post_init__(self) -> None:
        check_choice("method", self.method, METHODS)
        exact_alpha(self.alpha)
        check_count("neighbours", self.neighbours, 1, 100)
        if self.neighbours > MAX_NEIGHBOURS:
            raise CroqError(f"neighbours={self.neighbours} is over {MAX_NEIGHBOURS}. Try 100.")
        if not 0 <= self.locality <= 1:
            raise CroqError(f"locality={self.locality} is outside [0, 1]. Try 1.")
        if self.knn_temperature is not None and not self.knn_temperature > 0:
            raise CroqError(
                f"knn_temperature={self.knn_temperature} is not above 0. Leave it out, and it "
                "is found on the held-out text."
            )
        _make_plain(self, alpha=float, neighbours=int, locality=float, knn_temperature=float)
