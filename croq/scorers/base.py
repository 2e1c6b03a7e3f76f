"""What a scorer is asked for, and what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax

from cpopt.arrays import Floats
from cpopt.features import Features
from croq.presentation import Shown

if TYPE_CHECKING:
    from cpopt.heads import Head

Kind: TypeAlias = Literal["llm", "openai", "embed", "rerank", "py", "given"]
# What the scorer named "catalogue" embeds with.
DEFAULT_EMBEDDERS = (
    "sentence-transformers/all-MiniLM-L6-v2,"
    "intfloat/e5-small-v2,"
    "sentence-transformers/all-mpnet-base-v2"
)


@dataclass(frozen=True)
class Fingerprint:
    """What a calibration depends on. It is saved, and checked on loading.

    `server` is only ever compared and quoted: no request goes to a server that a file names.
    """

    kind: Kind
    model: str = ""
    revision: str = ""
    prompt: str | None = None
    quantize: str | None = None
    server: str | None = None

    @property
    def spec(self) -> str:
        """The scorer as a user would name it."""
        if (self.kind, self.model) == ("embed", DEFAULT_EMBEDDERS):
            return "catalogue"
        return self.model if self.kind == "llm" else f"{self.kind}:{self.model}".rstrip(":")


@dataclass(frozen=True)
class Reach:
    """How much of a forward pass is wanted: states at the leading `depths`, and the logits.

    `head` ends a question's pass early, if it has exits. With `returns_states=False` it also runs
    on the model's device, and a reading may hold `head_scores` in place of any hidden states.
    """

    depths: int
    logits: bool
    head: "Head | None" = field(default=None, compare=False)
    returns_states: bool = True

    @property
    def can_exit_early(self) -> bool:
        return self.head is not None and self.head.has_early_exit


LOGITS_ONLY = Reach(depths=0, logits=True)


@dataclass(frozen=True)
class Reading:
    """One question's outputs, as in `cpopt.Features`, and the LLM prompt tokens that they took.

    An LLM's reading has `letters`, and each 0 among them begins another prompt.
    """

    tokens: int = 0
    letters: NDArray[Any] | None = None
    logits: NDArray[Any] | None = None
    scores: NDArray[Any] | None = None
    context: NDArray[Any] | None = None
    option_values: NDArray[Any] | None = None
    option_states: NDArray[Any] | None = None
    question_states: NDArray[Any] | None = None
    head_scores: NDArray[Any] | None = None

    @property
    def calls(self) -> int:
        return 0 if self.letters is None else int((self.letters == 0).sum())

    @property
    def reach(self) -> Reach:
        """How far its pass went."""
        depths = 0 if self.option_states is None else self.option_states.shape[1]
        return Reach(depths, self.logits is not None)

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {name: own for name, own in vars(self).items() if isinstance(own, np.ndarray)}

    def within(self, reach: Reach) -> "Reading":
        """Return the part that `reach` asks for."""
        cut: dict[str, Any] = {} if reach.logits else {"logits": None, "context": None}
        cut |= {"option_states": None, "question_states": None}
        if reach.depths and self.option_states is not None and self.question_states is not None:
            cut["option_states"] = self.option_states[:, : reach.depths]
            cut["question_states"] = self.question_states[: reach.depths]
        return replace(self, **cut)


# Finished questions, by their position in the request.
Batch: TypeAlias = dict[int, Reading]
# The positions that are read together, and the keywords with which `read` does so for them alone.
Plan: TypeAlias = tuple[list[int], dict[str, int]]


class BaseScorer(ABC):
    """`heads` are those that it can feed, besides "none". A user's own gives no logits."""

    heads: ClassVar[tuple[str, ...]] = ("option",)
    is_own: ClassVar[bool] = False

    @property
    @abstractmethod
    def fingerprint(self) -> Fingerprint: ...

    @property
    def full_reach(self) -> Reach:
        """Everything that it can return."""
        return LOGITS_ONLY

    @property
    def head_device(self) -> str:
        """The torch device on which a head is trained and run on its outputs."""
        return "cpu"


class Scorer(BaseScorer):
    """A scorer that reads each question together with its options."""

    @property
    def cache_key(self) -> str | None:
        """What the exact outputs depend on, besides the question. None keeps them uncached."""
        return None

    @abstractmethod
    def read(self, questions: Sequence[Shown], reach: Reach) -> Iterator[Batch]:
        """Yield the readings as they finish, in any order."""


def as_features(readings: Sequence[Reading]) -> Features:
    rows = [reading.arrays() for reading in readings]
    columns: dict[str, Any] = {name: [row[name] for row in rows] for name in rows[0]}
    if "letters" not in columns and "logits" in columns:
        columns["letters"] = [np.zeros(len(own), dtype=np.int8) for own in columns["logits"]]
    return Features(**columns)


def share_among_groups(logits: Sequence[Floats]) -> list[Floats]:
    """Groups of options cannot be compared, so each gets the share of probability of its size."""
    total = sum(map(len, logits))
    return [log_softmax(own.astype(float)) + np.log(len(own) / total) for own in logits]


def values_of(scores: Floats) -> NDArray[np.float32]:
    """Describe scores of unknown scale for the `option` head, which learns which view helps."""
    finite = scores[np.isfinite(scores)]
    low, high = (finite.min(), finite.max()) if len(finite) else (0.0, 0.0)
    bounded = np.clip(scores, low, high).clip(-1e15, 1e15)
    gaps = bounded - bounded.max()
    ranks = np.searchsorted(np.sort(-scores), -scores) + 1
    columns = [
        gaps,
        gaps / (gaps.std() or 1),
        np.log(ranks),
        np.log(np.maximum(bounded, 1e-12)) * (low >= 0),
        np.sign(scores) * np.isinf(scores),
    ]
    return np.stack(columns, 1).astype(np.float32)
