"""Results as means over seeds, with p-values corrected for being tested together."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from cpopt.metrics import holm
from croq_bench.records import Row

LABELS = ("part", "dataset", "model", "options", "training", "limit", "device", "dtype", "method")
# Ratios are of means, and so are taken after the seeds are pooled.
_AGAINST = {"size": ("peer", "top-k")}


def means(rows: Sequence[Row], wanted: Callable[[Row], bool] = bool) -> list[Row]:
    """Return a row for each setting and method, with a column for each metric."""
    pooled: dict[tuple[Any, ...], dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for row in filter(wanted, _corrected(rows)):
        pooled[tuple(map(row.get, LABELS))][row["metric"]].append(row["value"])
    table = {
        key: dict(zip(LABELS, key, strict=True))
        | {"seeds": max(map(len, metrics.values()))}
        | {name: _mean(values) for name, values in metrics.items()}
        for key, metrics in pooled.items()
    }
    for key, row in table.items():
        for metric, methods in _AGAINST.items():
            for method in methods:
                if (other := table.get((*key[:-1], method))) and metric in row:
                    row[f"{metric} / {method}"] = row[metric] / other[metric]
    return sorted(
        table.values(),
        key=lambda row: [
            *map(str, map(row.get, LABELS[:3])),
            row["options"] or 0,
            row["training"],
        ],
    )


def _corrected(rows: Sequence[Row]) -> list[Row]:
    """Apply Holm's correction across a study's settings. An unfinished one counts as p = 1."""
    rows, families = list(map(dict, rows)), defaultdict(list)
    planned = max((row["value"] for row in rows if row["metric"] == "comparisons"), default=0)
    for row in rows:
        if row["part"] == "main" and row["metric"].endswith(" p"):
            names = ("method", "metric", "seed", "limit", "device", "dtype")
            families[tuple(map(row.get, names))].append(row)
    for family in families.values():
        raw = [row["value"] for row in family]
        for row, value in zip(family, holm(raw + [1] * (planned - len(raw))), strict=False):
            row["value"] = float(value)
    return rows


def _mean(values: list[Any]) -> float | str:
    return "; ".join(dict.fromkeys(values)) if isinstance(values[0], str) else fmean(values)
