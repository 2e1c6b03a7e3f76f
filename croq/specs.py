"""Turn the names that users give to scorers into scorers."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias, cast

from croq.errors import CroqError, excerpt
from croq.models import EncoderModel, Hardware, LocalModel
from croq.scorers.base import DEFAULT_EMBEDDERS, BaseScorer, Kind, Scorer
from croq.scorers.catalogue import CatalogueScorer
from croq.scorers.embedder import CosineScorer, Embedder
from croq.scorers.llm import LLMScorer
from croq.scorers.own import Function, FunctionScorer, GivenScorer, import_function
from croq.scorers.remote import RemoteScorer, RemoteWriter
from croq.scorers.reranker import Reranker
from croq.servers import CONCURRENCY, Server
from croq.storage import StrPath

Spec: TypeAlias = StrPath | Function


@dataclass(frozen=True)
class Named:
    """A scorer's kind and name. Only a user's spec carries a `function`, and never a file's."""

    kind: Kind
    name: str = ""
    function: Function | None = None


def listed(specs: Spec | Sequence[Spec] | None) -> list[Spec]:
    if specs is None:
        return []
    return [*specs] if isinstance(specs, list | tuple) else [cast(Spec, specs)]


def parse(spec: Spec) -> Named:
    if callable(spec):
        return Named("py", function=spec)
    if isinstance(spec, os.PathLike):
        return Named("llm", os.fspath(spec))
    if not isinstance(spec, str):
        raise CroqError(f"{excerpt(spec)} is no scorer. Give a model's name or a function.")
    match spec.partition(":"):
        case ("given", "", ""):
            return Named("given")
        case ("catalogue", "", ""):
            return Named("embed", DEFAULT_EMBEDDERS)
        case ("py", ":", path):
            return Named("py", function=import_function(path))
        case ("embed" | "rerank" | "openai" as kind, ":", name):
            if not name:
                raise CroqError(f"{spec!r} names no model. Write it like {kind}:NAME.")
            return Named(cast(Kind, kind), name)
    return Named("llm", spec)


@dataclass(kw_only=True)
class Opener:
    """Opens scorers with the settings that they share. A model named twice is loaded once."""

    has_catalogue: bool
    hardware: Hardware
    prompt: str | None = None
    quantize: str | None = None
    lower_is_better: bool = False
    base_url: str | None = field(default=None, repr=False)
    concurrency: int = CONCURRENCY
    _opened: dict[Named, list[BaseScorer]] = field(default_factory=dict)

    def scorer(
        self, named: Named, revision: str | None = None, fitted_on: str | None = None
    ) -> BaseScorer:
        if named.function is not None:
            return FunctionScorer(named.function, lower_is_better=self.lower_is_better)
        earlier = self._opened.setdefault(named, [])
        if earlier and revision is None:
            return earlier[0]
        opened = self._open(named, revision, fitted_on)
        same = next((own for own in earlier if own.fingerprint == opened.fingerprint), None)
        earlier.append(opened)
        return same or opened

    def chooser(
        self, named: Named, revision: str | None = None, fitted_on: str | None = None
    ) -> Scorer:
        if named.kind not in ("llm", "openai"):
            raise CroqError("The chooser must be an LLM. Give a local model, or openai:NAME.")
        if named.kind == "openai" and named not in self._opened:
            return RemoteWriter(named.name, self._server(fitted_on), self.prompt)
        return cast(Scorer, self.scorer(named, revision, fitted_on))

    def _server(self, fitted_on: str | None) -> Server:
        return Server(self.base_url, self.concurrency, fitted_on)

    def _open(self, named: Named, revision: str | None, fitted_on: str | None) -> BaseScorer:
        match named.kind:
            case "llm":
                model = LocalModel(
                    named.name, revision=revision, quantize=self.quantize, hardware=self.hardware
                )
                return LLMScorer(model, self.prompt)
            case "openai":
                return RemoteScorer(named.name, self._server(fitted_on), self.prompt)
            case "rerank":
                return Reranker(EncoderModel(named.name, revision=revision, hardware=self.hardware))
            case "embed":
                embedders = self._embedders(named.name, revision)
                return CatalogueScorer(embedders) if self.has_catalogue else CosineScorer(embedders)
            case "given":
                return GivenScorer(lower_is_better=self.lower_is_better)
        raise CroqError(
            f"The fit used the function {excerpt(named.name, 200)}, and a saved file holds no "
            "code. Pass it again: --scorer py:MODULE:FUNCTION, or Croq.load(path, scorer=f)."
        )

    def _embedders(self, joined: str, revision: str | None) -> list[Embedder]:
        names = [joined] if Path(joined).is_dir() else [own.strip() for own in joined.split(",")]
        revisions = revision.split(",") if revision else [None] * len(names)
        if len(revisions) != len(names):
            raise CroqError(f"embed:{joined} has {len(names)} models. Give a revision for each.")
        return [
            Embedder(EncoderModel(name, revision=own, hardware=self.hardware))
            for name, own in zip(names, revisions, strict=True)
        ]
