"""One setting's model and questions, and the fits made from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any

from cpopt import Objective
from croq import Croq, Question
from croq.presentation import digest
from croq_bench.settings import Context, Setting
from croq_bench.study.plan import PUBLISHED, Plan
from croq_bench.study.questions import BASE_OPTIONS, Fold, folds_of
from croq_bench.study.sources import items_of
from croq_bench.study.tallies import Tally, set_figures

METHODS: dict[str, dict[str, Any]] = {
    "logits": {"head": "none", "decide": "reask"},
    "CP-OPT": {"head": "mlp", "objective": Objective(cross_entropy=0), "decide": "reask"},
    "croq": {},
}

_folds = lru_cache(16)(lambda dataset, folder, *rest: folds_of(items_of(dataset, folder), *rest))


@dataclass
class Bench:
    plan: Plan
    setting: Setting
    context: Context

    @cached_property
    def folds(self) -> list[Fold]:
        plan, dataset, options = self.plan, self.setting.dataset, self.setting.options
        own = BASE_OPTIONS if dataset in PUBLISHED else options
        folder, limit = self.context.data_dir, self.context.limit
        return _folds(dataset, folder, options, own, plan.rows, plan.seed, limit)

    @cached_property
    def model(self) -> Croq:
        return self.chain(1)

    def chain(self, rounds: int) -> Croq:
        return Croq(
            [self.setting.model] * rounds,
            alpha=self.plan.alpha,
            seed=self.plan.seed,
            quantize=self.plan.quantize,
            **self.context.running,
        )

    def inputs(self) -> dict[str, Any]:
        """Reach the data and the model, with no forward pass, and say what they are."""
        texts = [
            text
            for fold in self.folds
            for part in (fold.train, fold.calibrate, fold.test)
            for row in part
            for text in (row.question, *row.options, f"{row.answer} of {len(part)}")
        ]
        return {
            "questions": digest(*texts).hex(),
            "weights": [self.model.scorers[0].fingerprint.revision, self.plan.quantize],
            "alpha": self.plan.alpha,
        }

    def edited(self, edit: Callable[[Question], Question]) -> "Bench":
        """Return the same model on changed questions."""
        other = replace(self)
        other.model = self.model
        other.folds = [
            Fold([*map(edit, f.train)], [*map(edit, f.calibrate)], [*map(edit, f.test)], f.repeat)
            for f in self.folds
        ]
        return other

    def fits(self, model: Croq | None = None, **settings: Any) -> list[Croq]:
        return [
            (model or self.model).using(**settings).fit(fold.train, calibrate=fold.calibrate)
            for fold in self.folds
        ]

    def tally(self, model: Croq | None = None, **settings: Any) -> Tally:
        """Prune and answer every test question."""
        fits = self.fits(model, **settings)
        outcomes = [fit.outcomes(fold.test) for fit, fold in zip(fits, self.folds, strict=True)]
        return Tally(fits, outcomes)

    def pruned(self, fits: Sequence[Croq]) -> dict[str, float]:
        """Measure the sets and their best scores, which needs no second ask."""
        sets = [fit.prune(fold.test) for fit, fold in zip(fits, self.folds, strict=True)]
        return set_figures([row for fold in self.folds for row in fold.test], [*chain(*sets)])
