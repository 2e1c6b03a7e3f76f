"""Cut long text into pieces, so that a model with a short window reads all of it."""

import re
from itertools import pairwise
from typing import Any

# A request up to this long is one passage. A longer one is cut into passages of about the second.
WHOLE_CHARACTERS = 600
PASSAGE_CHARACTERS = 200
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\n\s*")  # noqa: RUF001


def passages(text: str) -> list[str]:
    """Return runs of whole sentences. The first and the last, so often the ask, stand alone."""
    if len(text) <= WHOLE_CHARACTERS:
        return [text]
    sentences = list(filter(str.strip, _SENTENCE_END.split(text)))
    runs: list[str] = []
    for sentence in sentences[1:-1]:
        if runs and len(runs[-1]) + len(sentence) < PASSAGE_CHARACTERS:
            runs[-1] += f" {sentence}"
        else:
            runs.append(sentence)
    return [sentences[0], *runs, *sentences[1:][-1:]]


def windows(text: str, tokenizer: Any, limit: int) -> list[str]:
    """Return the fewest even pieces of the text that have under `limit` tokens each."""
    # No token is shorter than a byte, which spares short texts from being tokenised twice.
    if len(text.encode()) < limit:
        return [text]
    spans = tokenizer(
        text, add_special_tokens=False, return_offsets_mapping=True, truncation=False, verbose=False
    ).offset_mapping
    # A word cut in two may take more tokens than it did whole.
    count = -(-len(spans) // max(limit - 8, 1))
    cuts = [spans[len(spans) * part // count][0] for part in range(1, count)]
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
