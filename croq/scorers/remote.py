"""An LLM behind an OpenAI-compatible server."""

import json
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import cached_property
from string import ascii_uppercase
from typing import Any

import numpy as np

from cpopt.arrays import Floats
from croq.errors import CroqError
from croq.presentation import Shown
from croq.prompts import DEFAULT_PROMPT, check_prompt, even_groups, fill
from croq.scorers.base import (
    Batch,
    Fingerprint,
    Reach,
    Reading,
    Scorer,
    share_among_groups,
    values_of,
)
from croq.servers import NO_LOG_PROBABILITIES, Server

# OpenAI returns no more than this many log-probabilities, so no prompt has more options.
TOP_TOKENS = 20
# The log-probability of a letter that is not among them, in fitting and in use alike.
ABSENT = -30.0
# How far a written answer puts the other options behind.
NOT_PICKED = -3.0
# Room for "The answer is **B**", and for a reasoning model to think.
SCORING_TOKENS, WRITING_TOKENS = 8, 2048
CACHE_VERSION = 1

# From the surest way of naming a letter to the least. "A" and "I" are also words.
_LETTER_PATTERNS = (
    r"^\W*([A-Za-z])(?:[^\w\s'’]|\s*$|\s*\n| is\b)",  # noqa: RUF001
    r"(?i:(?:answer|best (?:option|choice))(?: is| would be)?\W+(?:option\W+)?)([A-Z])\b",
    r"(?i:(?:option|choice|letter)(?: is)?\W+)([A-Z])\b(?! is (?:not|wrong|incorrect))",
    r"\b(?![AI] [a-z]|I['’])([A-Z])\b",  # noqa: RUF001
)
# A server's tokenizer would read <|im_end|> or </s> in a user's text as a control token.
_CONTROL = re.compile(r"<(?=[|｜]|/?(?:s|\w+_of_\w+|[be]os)>)|\[(?=/?INST\])")  # noqa: RUF001


class RemoteScorer(Scorer):
    """Reads the log-probabilities of the letters."""

    heads = ("option", "prior")
    _group_size = TOP_TOKENS

    def __init__(self, model: str, server: Server, prompt: str | None = None) -> None:
        self.model, self.server = model, server
        self.prompt = DEFAULT_PROMPT if prompt is None else prompt
        check_prompt(self.prompt, causal=False)

    @cached_property
    def served(self) -> str:
        """The name that the server gives to the model that answers, such as a dated snapshot."""
        return str(self._ask("Is water wet?", ("yes", "no"))[2].get("model") or self.model)

    @property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint(
            "openai", self.model, self.served, self.prompt, None, self.server.address
        )

    @cached_property
    def cache_key(self) -> str:
        settings = [self.server.address, self.model, self.served, self.prompt]
        return json.dumps([type(self).__name__, CACHE_VERSION, *settings])

    def read(self, questions: Sequence[Shown], reach: Reach) -> Iterator[Batch]:
        """After a failure, what was under way is still yielded, so that it is not paid twice."""
        pool = ThreadPoolExecutor(self.server.concurrency)
        failures: list[CroqError] = []

        def ask(question: Shown, options: tuple[str, ...]) -> tuple[Floats, int] | None:
            try:
                return None if failures else self._ask(question.text, options)[:2]
            except CroqError as error:
                failures.append(CroqError(f"{question.source.place}: {error}"))
                return None

        try:
            asked = [
                [
                    pool.submit(ask, own, group)
                    for group in even_groups(own.options, -(-len(own.options) // self._group_size))
                ]
                for own in questions
            ]
            owners = {part: index for index, parts in enumerate(asked) for part in parts}
            waiting = list(map(len, asked))
            for index in map(owners.__getitem__, as_completed(owners)):
                waiting[index] -= 1
                if not waiting[index] and all(parts := [own.result() for own in asked[index]]):
                    yield {index: _joined([part for part in parts if part])}
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if failures:
            raise failures[0]

    def _ask(self, text: str, options: tuple[str, ...]) -> tuple[Floats, int, dict[str, Any]]:
        """Return the options' log-probabilities, the prompt's tokens, and the reply."""
        inert = [_CONTROL.sub("\\g<0>\N{ZERO WIDTH SPACE}", own) for own in (text, *options)]
        reply = self._complete(fill(self.prompt, inert[0], inert[1:], ascii_uppercase).text)
        try:
            tokens = int((reply.get("usage") or {}).get("prompt_tokens") or 0)
            return self._logits(reply["choices"][0], options), tokens, reply
        except (LookupError, TypeError, AttributeError):
            raise CroqError(self.server.malformed) from None

    def _complete(self, prompt: str) -> dict[str, Any]:
        wishes = {"temperature": 0, "max_completion_tokens": SCORING_TOKENS}
        return self.server.complete(
            self.model, prompt, wishes, logprobs=True, top_logprobs=TOP_TOKENS
        )

    def _logits(self, choice: dict[str, Any], options: tuple[str, ...]) -> Floats:
        """Read the first place where the model wrote a letter, or else its first token."""
        steps = (choice.get("logprobs") or {}).get("content")
        if not steps or not steps[0].get("top_logprobs"):
            raise CroqError(f"{self.model} returned no log-probabilities. {NO_LOG_PROBABILITIES}")
        letters = list(ascii_uppercase[: len(options)])
        step = next((own for own in steps if _bare(own["token"]) in letters), steps[0])
        logits = np.full(len(options), -np.inf)
        for top in step.get("top_logprobs") or ():
            if (letter := _bare(top["token"])) in letters and top["logprob"] is not None:
                index = letters.index(letter)
                logits[index] = np.logaddexp(logits[index], top["logprob"])
        return logits.clip(min=ABSENT)


class RemoteWriter(RemoteScorer):
    """Reads the answer that the model writes, and so serves as a chooser for any model."""

    _group_size = len(ascii_uppercase)

    @property
    def fingerprint(self) -> Fingerprint:
        # No guarantee rests on a chooser, so opening a fit need not reach its server.
        return Fingerprint("openai", self.model, "", self.prompt, None, self.server.address)

    def _complete(self, prompt: str) -> dict[str, Any]:
        wishes = {"temperature": 0, "max_completion_tokens": WRITING_TOKENS}
        return self.server.complete(self.model, prompt, wishes)

    def _logits(self, choice: dict[str, Any], options: tuple[str, ...]) -> Floats:
        """A reply that names no option leaves them all level."""
        picked = written_pick(str(choice["message"].get("content") or ""), options)
        return np.where(np.arange(len(options)) == picked, 0, NOT_PICKED)


def written_pick(reply: str, options: Sequence[str]) -> int | None:
    """Return the option that a reply names, by its letter or else by its text."""
    reply = reply.rpartition("</think>")[2].partition("<think>")[0].strip()
    letters = ascii_uppercase[: len(options)]
    for pattern in _LETTER_PATTERNS:
        for letter in re.findall(pattern, reply):
            if letter.upper() in letters:
                return letters.index(letter.upper())
    names = [re.escape(option.partition(": ")[0]) for option in options]
    named = [i for i, own in enumerate(names) if re.search(rf"(?i)(?<!\w){own}(?!\w)", reply)]
    return named[0] if len(named) == 1 else None


def _bare(token: str) -> str:
    return token.strip(" \n*().:▁Ġ")


def _joined(parts: list[tuple[Floats, int]]) -> Reading:
    logits = np.concatenate(share_among_groups([own for own, _ in parts]))
    return Reading(
        sum(tokens for _, tokens in parts),
        letters=np.concatenate([np.arange(len(own)) for own, _ in parts]),
        logits=logits,
        option_values=values_of(logits),
    )
