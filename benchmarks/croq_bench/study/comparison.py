"""The three methods on one setting, and on its options alone."""

from collections import Counter
from collections.abc import Iterator

from croq_bench.settings import Result
from croq_bench.study.bench import METHODS, Bench
from croq_bench.study.questions import without_question


def main(bench: Bench) -> Iterator[Result]:
    tallies = {name: bench.tally(**settings) for name, settings in METHODS.items()}
    control = bench.edited(without_question)
    for name, tally in tallies.items():
        hidden = control.pruned(control.fits(None, **METHODS[name] | {"decide": "reask"}))
        ((head, _),) = Counter(fit.summary_.head for fit in tally.fits).most_common(1)
        yield (
            name,
            tally.figures()
            | tally.tests(tallies["logits"])
            | {f"control {metric}": value for metric, value in hidden.items()}
            | {"head": head, "comparisons": bench.plan.comparisons},
        )
