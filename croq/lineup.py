"""The scorers and the chooser of a new fit, and whether they suit its settings."""

import difflib
from collections.abc import Sequence
from typing import Any, get_args

from cpopt.arrays import Need, check_choice
from cpopt.heads import HEAD_NAMES
from cpopt.ranks import exact_alpha
from croq.catalogue import Catalogue
from croq.decide import DECIDE_NAMES
from croq.errors import CroqError
from croq.scorers.base import BaseScorer, Scorer
from croq.scorers.remote import RemoteScorer
from croq.settings import Settings
from croq.specs import Opener, Spec, parse

DEFAULT_LLM = "google/flan-t5-base"


def open_lineup(
    opener: Opener,
    specs: Sequence[Spec],
    chooser: Spec | None,
    revision: str | None,
    chooser_revision: str | None,
) -> tuple[list[BaseScorer], Scorer | None]:
    """`revision` is that of the last scorer's model, in every round that uses it."""
    named = list(map(parse, specs or ["catalogue" if opener.has_catalogue else DEFAULT_LLM]))
    if revision and named[-1].kind not in ("llm", "embed", "rerank"):
        raise CroqError(f"revision={revision!r} is for models from the Hub. Leave it out.")
    scorers = [opener.scorer(own, revision if own == named[-1] else None) for own in named]
    if chooser is None and named[-1].kind not in ("llm", "openai"):
        return scorers, None
    asked = opener.chooser(named[-1] if chooser is None else parse(chooser), chooser_revision)
    if isinstance(asked, RemoteScorer):
        # A missing key or extra is better found now than after the training.
        _ = asked.server.client
    return scorers, asked


def checked_settings(**values: Any) -> Settings:
    exact_alpha(values["alpha"])
    for name, choices in {
        "head": HEAD_NAMES,
        "decide": DECIDE_NAMES,
        "need": get_args(Need),
    }.items():
        check_choice(name, values[name], choices)
    if values["seed"] < 0:
        raise CroqError(f"seed={values['seed']} is negative. Use 0 or more.")
    if (most := values["max_size"]) is not None and (most < 1 or most % 1):
        raise CroqError(f"max_size={most} is no number of options. Use 1 or more.")
    return Settings(**values)


def check_lineup(
    scorers: Sequence[BaseScorer],
    has_chooser: bool,
    tools: Catalogue | None,
    settings: Settings,
) -> None:
    if settings.head not in ("auto", "none", *(head for own in scorers for head in own.heads)):
        raise CroqError(f"head={settings.head!r} reads an LLM that these scorers lack. Use 'auto'.")
    if settings.decide == "reask" and not has_chooser:
        raise CroqError("decide='reask' needs an LLM to ask. Name one with --chooser (chooser=).")
    if settings.lower_is_better and not any(scorer.is_own for scorer in scorers):
        raise CroqError("lower_is_better is for a function or for given scores. Leave it out.")
    for name in settings.protect:
        if tools is None:
            raise CroqError("protect names tools of a catalogue. Give one with --tools (tools=).")
        if name not in tools.index:
            close = difflib.get_close_matches(name, tools.names, 1)
            remedy = f"Did you mean {close[0]!r}?" if close else "Give a tool's name."
            raise CroqError(f"protect names {name!r}, which is not in the catalogue. {remedy}")
    if settings.max_size is not None and settings.max_size <= len(settings.protect):
        raise CroqError(
            f"max_size={settings.max_size} leaves no room beside {len(settings.protect)} "
            "protected tools. Raise it."
        )
