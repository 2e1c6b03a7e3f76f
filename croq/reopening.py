"""Open the scorers of a saved fit, and refuse any that differs from the fitted one."""

from collections.abc import Sequence
from dataclasses import replace

from croq import probes
from croq.errors import CroqError, excerpt
from croq.models import FOLDER_REVISION
from croq.saved import SavedFit
from croq.scorers.base import BaseScorer, Fingerprint, Scorer
from croq.scorers.own import FunctionScorer
from croq.specs import Named, Opener, Spec, parse


def reopen(
    file: SavedFit,
    opener: Opener,
    scorers: Sequence[Spec],
    chooser: Spec | None,
    revision: str | None,
) -> tuple[list[BaseScorer], Scorer | None]:
    """`scorers` stand for the fitted ones of their kind, in order. `revision` is the last one's."""
    rounds, asked = file.manifest.rounds, file.manifest.chooser
    for own in (*(round_.scorer for round_ in rounds), asked):
        if own and own.kind in ("llm", "openai"):
            opener = _with_fitted_settings(file, opener, own)
    waiting = list(map(parse, scorers))
    opened: list[BaseScorer] = []
    shared: dict[Fingerprint, BaseScorer] = {}
    for round_ in rounds:
        fitted = round_.scorer
        has_own = any(own.kind == fitted.kind for own in waiting)
        if has_own or fitted not in shared:
            named = _take(file, "scorer", fitted, waiting)
            pinned = revision if revision and round_ is rounds[-1] else fitted.revision
            shared[fitted] = opener.scorer(named, pinned, fitted.server)
        opened.append(scorer := shared[fitted])
        if isinstance(scorer, FunctionScorer):
            probes.check(scorer, round_.probes, fitted.spec)
        else:
            _check_same(file, "scorer", fitted, scorer.fingerprint)
    _check_all_taken(file, "scorer", waiting)

    waiting = [] if chooser is None else [parse(chooser)]
    reopened = None
    if asked is not None:
        named = _take(file, "chooser", asked, waiting)
        reopened = shared.get(asked) or opener.chooser(named, asked.revision, asked.server)
        _check_same(file, "chooser", asked, reopened.fingerprint)
    _check_all_taken(file, "chooser", waiting)
    assert reopened is None or isinstance(reopened, Scorer)
    return opened, reopened


def _with_fitted_settings(file: SavedFit, opener: Opener, llm: Fingerprint) -> Opener:
    """Take the prompt and the quantisation from the file, and refuse others before any download."""
    prompt, quantize = opener.prompt or llm.prompt, opener.quantize or llm.quantize
    given = replace(llm, prompt=prompt, quantize=quantize if llm.kind == "llm" else None)
    _check_same(file, "scorer", llm, given)
    return replace(opener, prompt=prompt, quantize=quantize)


def _take(file: SavedFit, role: str, fitted: Fingerprint, waiting: list[Named]) -> Named:
    """Return the user's next spec of this kind, or else the name in the file."""
    named = next((own for own in waiting if own.kind == fitted.kind), None)
    if named is None:
        return Named(fitted.kind, fitted.model)
    waiting.remove(named)
    if named.function is None:
        _check_same(file, role, fitted, replace(fitted, model=named.name))
    return named


def _check_all_taken(file: SavedFit, role: str, waiting: list[Named]) -> None:
    if waiting:
        name = waiting[0].name or waiting[0].kind
        raise CroqError(f"{file.path} has no {role} like {name!r}. Leave it out, or fit again.")


def _check_same(file: SavedFit, role: str, fitted: Fingerprint, given: Fingerprint) -> None:
    """A folder is known by its content, which is its revision, and so may move. So may a server."""
    free = {"server", "model"} if FOLDER_REVISION in fitted.revision else {"server"}
    differences = [
        f"its {name} was {excerpt(was, 200)}, and is now {excerpt(now, 200)}"
        for name, was in vars(fitted).items()
        if (now := getattr(given, name)) != was and name not in free
    ]
    if differences:
        raise CroqError(
            f"{file.path} was fitted with another {role}: {'; '.join(differences)}. The fit "
            "would not hold. Use the same settings, or fit again."
        )
