"""What a tokenizer puts around a user's text, and how that text stays text."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from croq.errors import CroqError
from croq.prompts import Span

_MARK = "CROQ MESSAGE"
# Some chat templates print today's date, which would change the scores from day to day.
_TEMPLATE_DATE = "26 Jul 2024"


def chat_frame(tokenizer: Any, roles: Sequence[str], *, opens_reply: bool = True) -> list[str]:
    """Return what the chat template writes before, between and after messages of these roles."""
    frame: list[str] = tokenizer.apply_chat_template(
        [{"role": role, "content": _MARK} for role in roles],
        tokenize=False,
        add_generation_prompt=opens_reply,
        enable_thinking=False,
        date_string=_TEMPLATE_DATE,
        strftime_now=lambda _: _TEMPLATE_DATE,
    ).split(_MARK, len(roles))
    if len(frame) <= len(roles):
        raise CroqError(
            f"The chat template of {tokenizer.name_or_path} drops or rewrites the "
            "user's message. Use a model whose template takes plain text."
        )
    return frame


def added_tokens(tokenizer: Any, side: str = "text") -> tuple[list[int], list[int]]:
    """Return the special tokens that go before and after a "text" or a "text_target"."""
    probe = tokenizer(**{side: _MARK}, return_special_tokens_mask=True)
    added, ids = probe.special_tokens_mask, list(probe.input_ids)
    return ids[: added.index(0)], ids[len(ids) - added[::-1].index(0) :]


class ControlTokens:
    """The special tokens, and the added ones that `frame` uses."""

    def __init__(self, tokenizer: Any, frame: str) -> None:
        controls = [
            re.escape(token.content)
            for token in tokenizer.added_tokens_decoder.values()
            if token.special or (token.content.strip() and token.content in frame)
        ]
        self._start = re.compile(f"(?={'|'.join(controls)})" if controls else "(?!)")

    def pieces(self, text: str, users: Sequence[Span]) -> list[Span]:
        """Cut inside each control token that the `users` parts spell, which keeps it text."""
        starts = (match.start() for match in self._start.finditer(text))
        cuts = [place + 1 for place in starts if any(start <= place < end for start, end in users)]
        return list(pairwise([0, *cuts, len(text)]))
