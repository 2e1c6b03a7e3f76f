"""Read documents, and their sources, in a stream."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any, TypeAlias

from croq.errors import CroqError
from croq.storage import StrPath

# A file with one document a line, strings, or rows with a "text" (as sources, a "source").
Texts: TypeAlias = StrPath | Iterable[str] | Iterable[Mapping[str, Any]]

MAX_CHARACTERS = 10**7
_NOT_PLAIN = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".xlsx", ".docx", ".pdf")


@dataclass(frozen=True)
class Document:
    text: str
    source: str | None
    place: str


class Corpus:
    """`count` is the number of documents, unless they come from a stream of unknown length."""

    def __init__(self, texts: Texts, sources: Texts | None = None) -> None:
        self._texts, self._sources = texts, sources
        self.name = _name(texts, "texts")
        # Reading is quick beside the model, so a bad last line is found before any work.
        given = [texts] if sources is None else [texts, sources]
        is_repeatable = all(_is_file(own) or _is_listed(own) for own in given)
        self.count = sum(1 for _ in self) if is_repeatable else None

    def __iter__(self) -> Iterator[Document]:
        lines = _lines(self._texts, "texts", "text")
        sources = () if self._sources is None else _lines(self._sources, "sources", "source")
        found = 0
        for index, (text, source) in enumerate(zip_longest(lines, sources, fillvalue="")):
            place = _place(self._texts, "texts", index)
            if self._sources is not None and bool(text) != bool(source):
                other = _place(self._sources, "sources", index)
                full, empty = (place, other) if text else (other, place)
                raise CroqError(
                    f"{full} has text, but {empty} is blank or missing. Each text needs its "
                    "source at the same place: check that they are aligned."
                )
            if text:
                found += 1
                yield Document(text, source or None, place)
        if not found:
            raise CroqError(f"{self.name} is empty. Give some text, one document a line.")


def _is_file(texts: object) -> bool:
    return isinstance(texts, str | os.PathLike)


def _is_listed(texts: object) -> bool:
    return isinstance(texts, Sized) and not isinstance(texts, Iterator)


def _name(texts: Texts, parameter: str) -> str:
    return str(texts) if _is_file(texts) else parameter


def _place(texts: Texts, parameter: str, index: int) -> str:
    return f"{texts}, line {index + 1}" if _is_file(texts) else f"{parameter}[{index}]"


def _lines(texts: Any, parameter: str, field: str) -> Iterator[str]:
    if (
        isinstance(texts, Mapping)
        or hasattr(texts, "columns")
        or not (_is_file(texts) or isinstance(texts, Iterable))
    ):
        raise CroqError(f"{parameter} is a {type(texts).__name__}. Pass one column of strings.")
    for index, row in enumerate(_file_lines(Path(texts)) if _is_file(texts) else texts):
        line = row.get(field) if isinstance(row, Mapping) else row
        if not isinstance(line, str):
            problem = f"is neither a string nor a row with a {field!r}. Pass one of those"
        elif len(line) > MAX_CHARACTERS:
            problem = f"has over {MAX_CHARACTERS:,} characters. Split it into documents"
        elif "\0" in line:
            problem = "holds a zero byte. Save it as UTF-8 text"
        else:
            yield line.strip()
            continue
        raise CroqError(f"{_place(texts, parameter, index)} {problem}.")


def _file_lines(path: Path) -> Iterator[str]:
    # Unlike Path's own test, this one takes text that is too long to be a name.
    if not os.path.isfile(path):  # noqa: PTH113
        hint = " In Python, pass text in a list." * (" " in path.name or not path.name)
        raise CroqError(f"There is no file {str(path)[:200]}. Check the path.{hint}")
    if path.suffix.lower() in _NOT_PLAIN:
        raise CroqError(f"{path} is not plain text. Save it as .txt, one document a line.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from iter(partial(file.readline, MAX_CHARACTERS + 1), "")
    except UnicodeDecodeError as error:
        raise CroqError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
