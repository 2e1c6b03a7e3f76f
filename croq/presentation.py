"""A question as a model sees it: twins merged, and the options in an order of our own.

Where the answer stands in a user's file is often no accident. Sorting by a hash of the text
makes every result independent of that order, in training, calibration and use alike.
"""

import hashlib
import re
from dataclasses import dataclass, replace

from croq.catalogue import Catalogue
from croq.questions import Question, Request

NONE_OPTION = "(no tool): None of the tools is needed, or none of them can do this."

_QUANTIFIER = r"(?:all|none|both|neither|either|any|each|one|two|some)"
_LETTER = r"(?:\(?[a-h]\)|[a-h]\b\.?)"
_JOINT = r"\s*(?:,\s*(?:and|or)|,|and|&|or|nor|but\s+not)\s*"
_LETTERS = rf"{_LETTER}(?:\s{_LETTER})*(?:{_JOINT}{_LETTER})+"
_NOUN = r"(?:options?|answers?|choices?|statements?|alternatives?|responses?)"
_ANYWHERE = ("above", "below", "foregoing", "preceding", "previous", "option", "choice", "answer")
_REFERS = re.compile(
    rf"""
    \b{_QUANTIFIER}\s+(?:of\s+)?(?:the\s+)?(?:{_NOUN}\s+)?(?:(?:listed|given)\s+)?
        (?:above|below|foregoing|preceding|previous(?=\W*$|\s+{_NOUN}))\b(?![-\s]*(?:\d|\$|average|normal|the\b|zero))
    | \bof\s+the\s+above\b
    | ^\W*{_QUANTIFIER}\s+(?:of\s+)?(?:these|those|them|(?:the\s+)?(?:other\s+)?{_NOUN})\b
    | ^\W*(?:both|neither|(?:all|both|none|neither)\s+(?:{_NOUN}\s+)?(?:is|are)\s+\w+)\W*$
    | ^\W*(?:(?:both|neither|either|only)\s+)?(?:{_NOUN}\s+)?{_LETTERS}
        (?:\s+(?:only|both|above|(?:is|are)\s+\w+(?:\s+\w+)?))?\W*$
    | \b(?:options|choices|answers)\s+(?:{_LETTERS}|\d\s*(?:,|and|&)\s*\d)
    | ^\W*(?:same\s+as\s+(?:{_NOUN}\s+)?{_LETTER}|only\s+\([a-h]\))\W*$
    """,
    re.IGNORECASE | re.VERBOSE,
)


def refers_to_others(option: str) -> bool:
    """Whether an option, like "All of the above" or "Both A and C", depends on the order."""
    if len(option) >= 200:
        return False
    # A search is slow, and without one of these words only the start can match.
    find = _REFERS.search if any(map(option.lower().__contains__, _ANYWHERE)) else _REFERS.match
    return find(option) is not None


def well_formed(text: str) -> str:
    """Replace lone surrogates, such as half an emoji from a truncated log."""
    return text.encode(errors="replace").decode()


def digest(*texts: str) -> bytes:
    return hashlib.blake2b("\0".join(texts).encode(errors="replace"), digest_size=16).digest()


@dataclass(frozen=True)
class Shown:
    """`options[i]` stands for the `labels` at `origins[i]`, and `right` indexes `options`.

    `labels` are the user's own options, or the tools' names. A request starts in its catalogue's
    order, which `is_sorted` tells; `none` is the index of its option for "none of these".
    """

    source: Question | Request
    text: str
    options: tuple[str, ...]
    origins: tuple[tuple[int, ...], ...]
    labels: tuple[str, ...]
    right: list[int]
    fixed_order: bool = False
    is_sorted: bool = True
    none: int | None = None

    @property
    def needs_none(self) -> bool:
        return isinstance(self.source, Request) and self.source.tools == ()

    def in_order(self, indices: list[int]) -> list[int]:
        """Return the indices in the order in which an LLM is to see those options."""
        if self.is_sorted:
            return indices
        return sorted(indices, key=lambda index: digest(self.text, self.options[index]))

    def only(self, kept: list[int]) -> "Shown":
        """Return the question with these of its options, in this order."""
        place = {index: number for number, index in enumerate(kept)}
        return replace(
            self,
            options=tuple(self.options[index] for index in kept),
            origins=tuple(self.origins[index] for index in kept),
            right=[place[index] for index in self.right if index in place],
            is_sorted=True,
            none=None if self.none is None else place.get(self.none),
        )


def show(question: Question) -> Shown:
    text, *options = (well_formed(own).strip() for own in (question.question, *question.options))
    twins: dict[str, tuple[int, ...]] = {}
    for index, option in enumerate(options):
        twins[option] = (*twins.get(option, ()), index)
    # With two options there is nothing for "none of these" to depend on but the other one.
    fixed_order = len(options) > 2 and any(map(refers_to_others, options))
    if not fixed_order:
        options = sorted(twins, key=lambda option: digest(text, option))
    origins = tuple(twins[option] for option in options)
    answer = set(question.answer)
    right = [index for index, own in enumerate(origins) if answer.intersection(own)]
    return Shown(question, text, tuple(options), origins, question.options, right, fixed_order)


class Menu:
    """A catalogue as options, built once and shared by all of its requests."""

    def __init__(self, catalogue: Catalogue, *, has_none: bool) -> None:
        self.catalogue = catalogue
        self.none = len(catalogue) if has_none else None
        self.options = (*(tool.option for tool in catalogue), *[NONE_OPTION] * has_none)
        self._origins = tuple((index,) for index in range(len(self.options)))

    def show(self, request: Request) -> Shown:
        """A tool that the catalogue lacks is left out of `right`."""
        index = self.catalogue.index
        right = sorted(index[name] for name in request.tools or () if name in index)
        if request.tools == () and self.none is not None:
            right = [self.none]
        return Shown(
            request,
            well_formed(request.question).strip(),
            self.options,
            self._origins,
            self.catalogue.names,
            right,
            is_sorted=False,
            none=self.none,
        )
