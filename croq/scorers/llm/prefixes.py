"""Find the prefixes that prompts share."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise, takewhile
from operator import eq
from typing import Any

from croq.scorers.llm.encoding import Prompt

# Questions count as beginning alike from this many tokens on.
LEAST_QUESTION_TOKENS = 64


def families(
    prompts: Mapping[int, Prompt], worth: int, opening_length: int, min_length: int
) -> list[dict[int, Prompt]]:
    """Group the prompts by a prefix, and note its length in each.

    The template's opening, of `opening_length` tokens, is always shared. Questions that begin alike
    share more if that saves `worth` tokens, since each group is batched alone. Options are never
    shared, nor is a prefix under `min_length`.
    """
    heads = {key: own.ids[: own.spans[1][0]] for key, own in prompts.items()}
    order = sorted(prompts, key=heads.__getitem__)
    runs: list[tuple[list[int], list[int]]] = [(order[:1], [])]
    for last, key in pairwise(order):
        common = sum(takewhile(bool, map(eq, heads[last], heads[key])))
        if common >= prompts[key].spans[0][0] + LEAST_QUESTION_TOKENS:
            runs[-1][0].append(key)
            runs[-1][1].append(common)
        else:
            runs.append(([key], []))
    lengths = {key: min(own.spans[0][0], opening_length) for key, own in prompts.items()}
    for keys, commons in runs:
        if commons and len(commons) * (min(commons) - lengths[keys[0]]) >= worth:
            lengths |= dict.fromkeys(keys, min(commons))
    found: dict[tuple[int, ...], dict[int, Prompt]] = defaultdict(dict)
    for key, prompt in prompts.items():
        shared = lengths[key] if lengths[key] >= min_length else 0
        found[tuple(prompt.ids[:shared])][key] = replace(prompt, shared=shared)
    return list(found.values())


def rescales_positions(config: Any) -> bool:
    """Whether the embedding of every position changes once a prompt is long enough."""
    rope = str(getattr(config, "rope_parameters", ""))
    return "longrope" in rope or "dynamic" in rope
