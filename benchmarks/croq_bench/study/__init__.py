"""The study of "Prune 'n Predict" (Vishwakarma et al., 2025), for any models and questions."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from croq_bench.settings import Context, Result, Setting, run_part
from croq_bench.study.plan import Plan


def settings_for(plan: Plan) -> Iterator[Setting]:
    """A model's settings follow each other, and the comparison comes before the experiments."""
    run, inputs = partial(_run, plan), partial(_inputs, plan)
    places = [("main", dataset, options) for dataset in plan.datasets for options in plan.options]
    for model in plan.models:
        more = [own for own in plan.experiments if model in (own.models or plan.models)]
        for part, dataset, options in places + [(o.part, o.dataset, o.options) for o in more]:
            yield Setting(part, dataset, model, options, 0, plan.seed, run, inputs)


def _run(plan: Plan, setting: Setting, context: Context) -> Iterator[Result]:
    from croq_bench.study.bench import Bench

    module = "comparison" if setting.part == "main" else "experiments"
    return run_part(f"study.{module}", setting.part, Bench(plan, setting, context))


def _inputs(plan: Plan, setting: Setting, context: Context) -> dict[str, Any]:
    from croq_bench.study.bench import Bench

    return Bench(plan, setting, context).inputs()
