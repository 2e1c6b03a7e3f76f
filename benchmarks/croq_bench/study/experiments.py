"""What changes with the distractors, alpha, the rounds, and the head's features and loss."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean
from typing import Any

from cpopt import Objective, metrics
from cpopt.ranks import rows_needed
from croq_bench.settings import Result
from croq_bench.study.bench import METHODS, Bench
from croq_bench.study.questions import with_fewer_distractors
from croq_bench.study.tallies import with_interval

ALPHAS = (0.01, 0.05, 0.1, 0.2, 0.35, 0.5)
ROUNDS = (1, 2, 3)
COMPARED = ("logits", "croq")
_FULL = Objective()
# The coverage term's weight is the product of two, so this leaves the size term next to none.
_NO_SIZE = replace(_FULL, surrogates=1e-6, penalty=1e6 * _FULL.penalty)
HEADS: dict[str, dict[str, Any]] = {
    "none: letter logits": {"head": "none"},
    "prior: without the letters' bias": {"head": "prior"},
    "mlp: the answer position's state": {"head": "mlp"},
    "option: each option's own states": {"head": "option"},
    "option, no log loss": {"head": "option", "objective": replace(_FULL, cross_entropy=0)},
    "option, no size term": {"head": "option", "objective": _NO_SIZE},
    "option, no coverage term": {"head": "option", "objective": replace(_FULL, penalty=0)},
    "option, log loss alone": {"head": "option", "objective": replace(_FULL, surrogates=0)},
}


def distractors(bench: Bench) -> Iterator[Result]:
    """Ask once, with some wrong options taken away at random. Raw scores' best is that answer."""
    fit = bench.fits(**METHODS["logits"])[0]
    rows = [row for fold in bench.folds if not fold.repeat for row in fold.test]
    for removed in range(options := len(rows[0].options)):
        fewer = [with_fewer_distractors(row, removed, bench.plan.seed) for row in rows]
        hits = [
            row.answer[0] == kept.best for row, kept in zip(fewer, fit.prune(fewer), strict=True)
        ]
        figures = with_interval("accuracy", metrics.proportion(hits))
        yield f"k = {removed}", {"k": removed, **figures, "chance": 1 / (options - removed)}


def _answered(bench: Bench, **settings: Any) -> dict[str, float]:
    wanted = ("coverage", "size", "once", "re-asked", "accuracy", "tokens", "floor")
    figures = bench.tally(**settings).figures()
    return {name: value for name, value in figures.items() if name.startswith(wanted)}


def alpha(bench: Bench) -> Iterator[Result]:
    calibrated = min(len(fold.calibrate) for fold in bench.folds)
    for name in COMPARED:
        for level in (own for own in ALPHAS if rows_needed(own) <= calibrated):
            yield (
                f"{name}, α = {level}",
                {"α": level} | _answered(bench, alpha=level, **METHODS[name]),
            )


def rounds(bench: Bench) -> Iterator[Result]:
    for count in ROUNDS:
        # Rebinding frees the last chain's weights before this one loads its own.
        model = bench.chain(count)
        for name in COMPARED:
            figures = _answered(bench, model=model, **METHODS[name])
            yield f"{name}, rounds = {count}", {"rounds": count} | figures


def ablation(bench: Bench) -> Iterator[Result]:
    for name, settings in HEADS.items():
        fits = bench.fits(decide="reask", **settings)
        yield name, bench.pruned(fits)
        if settings == {"head": "option"}:
            for trials in zip(*(fit.summary_.trials for fit in fits), strict=True):
                size, best = (
                    fmean(getattr(t, own) for t in trials) for own in ("mean_size", "accuracy")
                )
                yield f"{trials[0].head} (held out of training)", {"size": size, "best score": best}
