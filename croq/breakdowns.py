"""What an average over questions leaves out: each round's part, and each tool's."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from croq.outcomes import Outcomes

# Tools are banded by their number of training requests, from each of these up to the next.
RARITY_BANDS = (0, 1, 3, 10, 30)


@dataclass(frozen=True)
class RoundResult:
    """The mean number of options that a round left, and its cost over all questions."""

    scorer: str
    options_left: float
    llm_calls: int
    prompt_tokens: int
    seconds: float = field(compare=False)


@dataclass(frozen=True)
class ToolResult:
    """How often some tools were `needed`, and the share of those times that they were kept."""

    name: str
    tools: int
    needed: int
    coverage: float


def by_round(folds: Sequence[Outcomes]) -> list[RoundResult]:
    rows = [row for fold in folds for row in fold.rows]
    left = np.mean([[*(step.options for step in row.steps[1:]), row.size] for row in rows], axis=0)
    return [
        RoundResult(
            round_.scorer.fingerprint.spec,
            float(left[number]),
            sum(row.steps[number].calls for row in rows),
            sum(row.steps[number].tokens for row in rows),
            sum(row.steps[number].seconds for row in rows),
        )
        for number, round_ in enumerate(folds[0].chain.rounds)
    ]


def by_tool(
    folds: Sequence[Outcomes], examples: Sequence[Mapping[str, int]]
) -> tuple[list[ToolResult], list[ToolResult]]:
    """Return each tool's result, the most missed first, and those of each band of rarity."""
    names = [f"{a}" if b == a + 1 else f"{a} to {b - 1}" for a, b in pairwise(RARITY_BANDS)]
    bands: dict[str, list[tuple[str, bool]]] = {
        name: [] for name in (*names, f"{RARITY_BANDS[-1]} or more")
    }
    tools = defaultdict(list)
    for fold, counts in zip(folds, examples, strict=True):
        for row in fold.rows:
            for index in set(row.question.right) - {row.question.none}:
                use = (name := row.question.labels[index], bool(row.kept[index]))
                tools[name].append(use)
                band = np.searchsorted(RARITY_BANDS, counts.get(name, 0), side="right") - 1
                bands[[*bands][band]].append(use)
    each, banded = (
        [
            ToolResult(name, len(dict(uses)), len(uses), sum(kept for _, kept in uses) / len(uses))
            for name, uses in own.items()
            if uses
        ]
        for own in (tools, bands)
    )
    return sorted(each, key=lambda own: (round(own.needed * (own.coverage - 1)), own.name)), banded
