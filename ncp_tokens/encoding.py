"""Turn documents and prompts into token ids, the same way when fitting and when generating."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import eq
from typing import TypeAlias, cast

import jinja2
import numpy as np
import xxhash

from croq.errors import CroqError, excerpt, first_line
from croq.models import LocalModel
from croq.presentation import well_formed
from croq.tokenizing import ControlTokens, added_tokens, chat_frame
from ncp_tokens.settings import Framing
from ncp_tokens.texts import Document

# Text, or a conversation of messages with a "role" and a "content".
Prompt: TypeAlias = str | Sequence[Mapping[str, str]]

# A window's logits take its length times the vocabulary.
MAX_WINDOW = 2048


def is_one_prompt(prompt: object) -> bool:
    """Tell text or a conversation from a list of them."""
    match prompt:
        case str() | [Mapping(), *_]:
            return True
    return not isinstance(prompt, Iterable) or isinstance(prompt, Mapping)


@dataclass(frozen=True)
class Window:
    """The `ids` from `first` on are predicted. `source` is what an encoder reads."""

    ids: list[int]
    first: int
    source: Sequence[int] = ()
    document: int = 0
    is_last: bool = True

    def __len__(self) -> int:
        return len(self.ids) + len(self.source)

    @property
    def positions(self) -> int:
        return len(self.ids) - self.first

    @cached_property
    def digest(self) -> int:
        ids = np.array([self.first, len(self.source), *self.source, *self.ids], dtype="<u4")
        return xxhash.xxh3_64_intdigest(ids.tobytes())


class Encoder:
    """Prompts are framed as the fit's sources were or, if it had none, as its texts."""

    def __init__(self, model: LocalModel, framing: Framing, has_sources: bool) -> None:
        self.model, self.tokenizer = model, model.tokenizer
        self.framing, self.has_sources = framing, has_sources
        self._has_template = bool(self.tokenizer.chat_template) and not model.is_encoder_decoder
        self.is_chat = self._has_template and framing.chat and has_sources
        task_prefix = self._set_languages(framing.source_lang, framing.target_lang)
        self._prefix = task_prefix if framing.prefix is None else framing.prefix
        self._leading, self._trailing = added_tokens(self.tokenizer)
        self._controls = ControlTokens(self.tokenizer, str(self.tokenizer.chat_template or ""))

    def _set_languages(self, source: str | None, target: str | None) -> str:
        """Return the words that name the task, for a model that has no language tokens."""
        tokenizer, name = self.tokenizer, self.model.name
        if hasattr(tokenizer, "src_lang"):
            if not (source and target):
                raise CroqError(f"{name} needs both languages. Give --source-lang, --target-lang.")
            known = getattr(tokenizer, "lang_code_to_id", None) or tokenizer.get_vocab()
            if unknown := {source, target}.difference(known):
                raise CroqError(f"{name} has no language {min(unknown)!r}. See its model card.")
            tokenizer.src_lang, tokenizer.tgt_lang = source, target
        elif source or target:
            tasks = getattr(self.model.config, "task_specific_params", None) or {}
            if task := tasks.get(f"translation_{source}_to_{target}"):
                return str(task.get("prefix", ""))
            raise CroqError(
                f"{name} has no setting for {source} to {target}. Leave the languages out, and "
                "name the task with --prefix."
            )
        return ""

    @cached_property
    def decoder_start(self) -> list[int]:
        """What the decoder is given and does not choose, such as M2M100's language token."""
        if not self.model.is_encoder_decoder:
            return []
        if (start := getattr(self.model.config, "decoder_start_token_id", None)) is None:
            raise CroqError(f"{self.model.name} has no decoder_start_token_id. Use another model.")
        return [start, *added_tokens(self.tokenizer, "text_target")[0]]

    @cached_property
    def end_of_turn(self) -> list[int]:
        if not self._has_template:
            return []
        after = chat_frame(self.tokenizer, ["user", "assistant"], opens_reply=False)[-1]
        added = self.tokenizer.added_tokens_decoder
        return [own for own in self._ids([after.strip()], [])[:1] if own in added]

    @property
    def ending(self) -> list[int]:
        """The token that ends a reply or a translation."""
        if self.is_chat and self.end_of_turn:
            return self.end_of_turn
        return [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]

    def _ids(self, frame: Sequence[str], contents: Sequence[str]) -> list[int]:
        """Tokenize the users' `contents`, set between the parts of the `frame`."""
        text, spans = frame[0], []
        for content, after in zip(contents, frame[1:], strict=True):
            spans.append((len(text), len(text) + len(content)))
            # A lone surrogate, as a shell makes of a bad byte, would stop the tokenizer.
            text += well_formed(content) + after
        pieces = [text[start:end] for start, end in self._controls.pieces(text, spans)]
        encoded = self.tokenizer(pieces, add_special_tokens=False, verbose=False).input_ids
        return [token for piece in encoded for token in piece]

    def plain(self, text: str) -> list[int]:
        return self._ids(["", ""], [text])

    def _conversation(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        if not self._has_template:
            raise CroqError(f"{self.model.name} has no chat template. Give the prompt as text.")
        for message in messages:
            match message:
                case {"role": str(), "content": str()}:
                    continue
            raise CroqError('Each message needs a "role" and a "content", both as text.')
        try:
            frame = chat_frame(self.tokenizer, [message["role"] for message in messages])
        except jinja2.TemplateError as error:
            raise CroqError(
                f"{self.model.name} refuses these messages ({first_line(error)}). Change the roles."
            ) from error
        contents = [message["content"] for message in messages]
        return self._ids(frame, [*contents[:-1], self._prefix + contents[-1]])

    def prompt(self, prompt: Prompt) -> list[int]:
        """Return what a causal model continues, or what an encoder reads."""
        if not isinstance(prompt, str):
            if not (isinstance(prompt, Sequence) and prompt and is_one_prompt(prompt)):
                raise CroqError(f"The prompt {excerpt(prompt)} is neither text nor messages.")
            return self._conversation(cast(Sequence[Mapping[str, str]], prompt))
        if self.is_chat:
            return self._conversation([{"role": "user", "content": prompt}])
        ids = self._leading + self.plain(self._prefix + prompt)
        if self.model.is_encoder_decoder:
            return ids + self._trailing
        if not ids and self.tokenizer.bos_token_id is None:
            raise CroqError(f"The prompt is empty, and {self.model.name} needs one. Give a word.")
        return ids or [self.tokenizer.bos_token_id]

    def opening(self, text: str, source: Prompt | None, place: str) -> Window:
        """Return the text after its source, if it has one, without the token that ends it."""
        if self.model.is_encoder_decoder:
            if source is None:
                raise CroqError(
                    f"{self.model.name} is an encoder-decoder model, so each text needs a source. "
                    "Give --source, or in Python the sources."
                )
            start, read = self.decoder_start, self.prompt(source)
            self.check_length(len(read), f"The source of {place}")
            return Window(start + self.plain(text), len(start), read)
        if source is None:
            lead, ids = (self._leading + self.plain(self._prefix + own) for own in ("", text))
            return Window(ids, max(sum(map(eq, lead, ids)), 1))
        lead = self.prompt(source)
        self.check_length(len(lead), f"The source of {place}")
        space = " " * bool(text and isinstance(source, str) and not self.is_chat)
        return Window(lead + self.plain(space + text), len(lead))

    def check_length(self, tokens: int, what: str) -> None:
        if tokens > self.model.window:
            raise CroqError(
                f"{what} takes {tokens:,} tokens, but {self.model.name} reads "
                f"{self.model.window:,}. Shorten it, or split it."
            )

    def windows(self, documents: Iterable[Document]) -> Iterator[Window]:
        """Each token is predicted once. A later window repeats a quarter of the last as context."""
        size = min(self.model.window, MAX_WINDOW)
        for number, document in enumerate(documents):
            whole = self.opening(document.text, document.source, document.place)
            ids, first = whole.ids + self.ending * (document.source is not None), whole.first
            if self.model.is_encoder_decoder:
                self.check_length(len(ids), document.place)
                yield Window(ids, first, whole.source, number)
                continue
            while first < len(ids):
                start = 0 if first < size * 3 // 4 else first - size // 4
                start = max(min(start, len(ids) - size), 0)
                # Some models need their first token, such as BOS, in every window.
                lead = self._leading if start else []
                window = lead + ids[start + len(lead) : start + size]
                yield Window(window, first - start, (), number, start + size >= len(ids))
                first = start + size
