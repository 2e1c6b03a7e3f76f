"""Turn a question into token ids that fit the window, with the place of each option."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice, takewhile
from string import ascii_uppercase
from typing import Any

import numpy as np

from cpopt.arrays import Ints
from croq.errors import CroqError, excerpt
from croq.presentation import Shown
from croq.prompts import REPLY_OPENING, Span, even_groups, fill
from croq.tokenizing import ControlTokens, added_tokens, chat_frame


@dataclass(frozen=True)
class Prompt:
    """Token ids, and the range of them that the question and then each option take.

    The first `shared` ids are those of the whole batch. They are run once, but each row gets a copy
    of their keys and values, so a quarter of them count toward its length in a batch.
    """

    ids: list[int]
    spans: list[Span]
    shared: int = 0

    def __len__(self) -> int:
        return len(self.ids) - self.shared + self.shared // 4


class PromptEncoder:
    """`labels` are the letters that the model can answer in one token, and `label_ids` those."""

    def __init__(self, tokenizer: Any, template: str, window: int, *, causal: bool) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise CroqError(
                f"{tokenizer.name_or_path} has no fast tokenizer, which croq needs to find each "
                "option's tokens. Use a model that ships a tokenizer.json."
            )
        self._tokenizer, self._template, self._window = tokenizer, template, window
        self._has_warned = False
        self._before, self._after, self._leading, self._trailing = self._frame(causal)
        self.labels, self.label_ids, lead_in = self._find_labels(causal)
        # Tokens that come before every letter, such as Phi-3's lone space.
        self.decoder_lead_in = [] if causal else lead_in
        self._trailing += lead_in if causal else []
        self._controls = ControlTokens(tokenizer, self._before + self._after)
        self.opening_length = self._count_opening_tokens()

    def _count_opening_tokens(self) -> int:
        """Count the tokens before the question, except whitespace, which may merge with it."""
        (prompt,) = self._encode_prompts([("a", ("a",))])
        opening = prompt.ids[: prompt.spans[0][0]]
        while opening and not self._tokenizer.decode(opening[-1:]).strip():
            opening.pop()
        return len(opening)

    def encode_questions(self, questions: Sequence[Shown]) -> list[list[Prompt]]:
        """Return for each question one prompt, or the fewest that hold its options in even groups.

        The questions are tokenised in one call, which uses every core.
        """
        groups = [
            even_groups(question.options, -(-len(question.options) // len(self.labels)))
            for question in questions
        ]
        pairs = list(zip(questions, groups, strict=True))
        prompts = iter(
            self._encode_prompts([(q.text, options) for q, group in pairs for options in group])
        )
        return [self._fit_window(q, list(islice(prompts, len(group)))) for q, group in pairs]

    def _fit_window(self, question: Shown, prompts: list[Prompt]) -> list[Prompt]:
        """Return `prompts`, or more and shorter ones if one exceeds the window."""
        options, count = question.options, len(prompts)
        while True:
            lengths = [len(prompt.ids) for prompt in prompts]
            if max(lengths) <= self._window:
                self._warn_if_unreadable(question, prompts)
                return prompts
            if count == len(options):
                raise CroqError(
                    f"{question.source.place}: the question with the one option "
                    f"{excerpt(options[np.argmax(lengths)], 30)} takes {max(lengths)} tokens, but "
                    f"the model reads {self._window}. Shorten it, or use a model with a longer "
                    "window."
                )
            count = min(len(options), max(count + 1, count * max(lengths) // self._window))
            groups = even_groups(options, count)
            prompts = self._encode_prompts([(question.text, group) for group in groups])

    def _warn_if_unreadable(self, question: Shown, prompts: list[Prompt]) -> None:
        """T5 turns whole scripts, and signs such as "<", into one unknown token."""
        unknown = self._tokenizer.unk_token_id
        if self._has_warned or not any(unknown in prompt.ids for prompt in prompts):
            return
        options = {tuple(own.ids[start:end]) for own in prompts for start, end in own.spans[1:]}
        asked = prompts[0].ids[slice(*prompts[0].spans[0])]
        if len(options) < len(set(question.options)) or asked.count(unknown) > len(asked) / 4:
            self._has_warned = True
            logging.getLogger("croq").warning(
                "%s: %s has no tokens for some of this text, so it cannot read the question or "
                "tell the options apart. Coverage still holds, with larger sets. If many "
                "questions are like it, use another model.",
                question.source.place,
                self._tokenizer.name_or_path,
            )

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False).input_ids)

    def _frame(self, causal: bool) -> tuple[str, str, list[int], list[int]]:
        """Return the text, and then the special tokens, that go before and after a message."""
        opening = REPLY_OPENING if causal else ""
        if self._tokenizer.chat_template:
            # A template writes its own BOS, so none is added.
            before, after = chat_frame(self._tokenizer, ["user"])
            return before, after + opening, [], []
        leading, trailing = added_tokens(self._tokenizer)
        return "", opening and f"\n{opening}", leading, [] if causal else trailing

    def _find_labels(self, causal: bool) -> tuple[str, list[int], list[int]]:
        """Tokenise each letter where it will stand, since "A" and " A" are different tokens."""
        if causal:
            start = len(self._ids(self._after))
            replies = [self._ids(f"{self._after} {letter}")[start:] for letter in ascii_uppercase]
        else:
            replies = self._tokenizer(text_target=list(ascii_uppercase)).input_ids
        shared = takewhile(lambda step: len(set(step)) == 1, zip(*replies, strict=False))
        lead_in = [step[0] for step in shared]
        tokens = {
            letter: token
            for letter, reply in zip(ascii_uppercase, replies, strict=True)
            for token in reply[len(lead_in) :][:1]
            if self._tokenizer.decode([token]).strip() == letter
        }
        if len(tokens) < 2:
            raise CroqError(
                f"{self._tokenizer.name_or_path} has no tokens for the letters A to Z, so it "
                "cannot name an option. Use another model."
            )
        return "".join(tokens), list(tokens.values()), lead_in

    def _encode_prompts(self, contents: Sequence[tuple[str, tuple[str, ...]]]) -> list[Prompt]:
        """Tokenise the prompt of each question text and its options."""
        layouts, texts, shift = [], [], len(self._before)
        for question, options in contents:
            filled = fill(self._template, question, options, self.labels)
            text = self._before + filled.text + self._after
            spans = [(start + shift, end + shift) for start, end in filled.spans]
            pieces = self._controls.pieces(text, spans)
            layouts.append((spans, [start for start, _ in pieces]))
            texts += [text[start:end] for start, end in pieces]
        encodings = iter(
            self._tokenizer(
                texts, add_special_tokens=False, return_attention_mask=False, verbose=False
            ).encodings
        )
        return [
            self._build_prompt(np.array(spans), [(start, next(encodings)) for start in starts])
            for spans, starts in layouts
        ]

    def _build_prompt(self, characters: Ints, pieces: list[tuple[int, Any]]) -> Prompt:
        """Join the (start, encoding) `pieces`, and map the spans of `characters` to tokens."""
        ids, offsets = list(self._leading), [np.zeros(2 * len(self._leading), dtype=int)]
        for start, encoding in pieces:
            ids += encoding.ids
            offsets.append(start + np.fromiter(chain.from_iterable(encoding.offsets), int))
        starts, ends = np.concatenate(offsets).reshape(-1, 2).T
        last = np.maximum(np.searchsorted(starts, characters[:, 1]), 1)
        # Text that the tokenizer drops entirely is represented by the token before it.
        first = np.minimum(np.searchsorted(ends, characters[:, 0], side="right"), last - 1)
        return Prompt(ids + self._trailing, list(zip(first.tolist(), last.tolist(), strict=True)))
