"""The study's summary and tables, from saved figures alone."""

from collections.abc import Iterator, Sequence
from pathlib import PurePath
from statistics import fmean, median
from typing import TypeAlias

from croq.reports.console import Section
from croq_bench.records import Row

# One setting's row for each method.
Compared: TypeAlias = dict[str, Row]

LEVEL, MANY_OPTIONS = 0.05, 10
METHODS = ("logits", "CP-OPT", "croq")


def short_name(name: str) -> str:
    return PurePath(name).name.removesuffix("-Instruct")


def _condition(row: Row) -> str:
    """Name what sets a quick try, or a run on other hardware, apart from the default run."""
    named = (name for name in ("limit", "device", "dtype") if row.get(name) not in (None, "auto"))
    return ", ".join(f"{name} {row[name]}" for name in named)


def model_label(row: Row) -> str:
    return ", ".join(filter(None, [short_name(row["model"]), _condition(row)]))


def compared(table: Sequence[Row]) -> list[Compared]:
    found: dict[tuple[object, ...], Compared] = {}
    for row in filter(lambda own: own["part"] == "main", table):
        key = row["dataset"], row["model"], row["options"], _condition(row)
        found.setdefault(key, {})[row["method"]] = row
    return list(found.values())


def _verdict(own: Compared, method: str, metric: str) -> str:
    """Return + or − if the method is significantly better or worse than logits."""
    row, gap = own[method], own[method][metric] - own["logits"][metric]
    if row.get(f"{metric} p", 1) >= LEVEL:
        return ""
    return "+" if (gap < 0) == (metric == "size") else "−"


def headline(table: Sequence[Row]) -> tuple[list[str], bool]:
    """Return the findings, and whether coverage holds throughout."""
    lines, settings = [], compared(table)
    for condition in sorted({_condition(own["croq"]) for own in settings}):
        found = _findings([own for own in settings if _condition(own["croq"]) == condition])
        lines += [f"With {condition}: " * bool(condition) + line for line in found]
    return lines, all(own["croq"]["coverage"] >= own["croq"]["floor"] for own in settings)


def _findings(settings: Sequence[Compared]) -> list[str]:
    ours = [own["croq"] for own in settings]
    holding = sum(row["coverage"] >= row["floor"] for row in ours)
    planned = max(row["comparisons"] for row in ours)
    lines = [
        f"{len(ours)} of {planned:.0f} settings. croq's coverage holds in "
        f"{holding}, and its mean is {fmean(row['coverage'] for row in ours):.3f}."
    ]
    for metric in ("size", "accuracy"):
        verdicts = [_verdict(own, "croq", metric) for own in settings]
        lines.append(
            f"In {metric}, it is significantly better than logits in {verdicts.count('+')}, and "
            f"worse in {verdicts.count('−')}."
        )
    wide = [own for own in settings if own["croq"]["options"] >= MANY_OPTIONS]
    for method in METHODS if wide else ():
        pairs = [(own[method], own["logits"]) for own in wide]
        size, hidden_size = (
            median(row[name] / raw[name] - 1 for row, raw in pairs)
            for name in ("size", "control size")
        )
        gain = median(row["gain"] for row, _ in pairs)
        hidden = median(row["control best score"] - raw["control best score"] for row, raw in pairs)
        line = f"{method}, median of the {len(wide)} with {MANY_OPTIONS} or more options: "
        line += f"{100 * gain:+z.1f} points over asking once"
        if method != "logits":
            line += f", and sets {size:+z.0%} against logits. With the question hidden: "
            line += f"{100 * hidden:+z.1f} points and {hidden_size:+z.0%}"
        lines.append(f"{line}.")
    return lines


def sections(table: Sequence[Row]) -> Iterator[Section]:
    settings = compared(table)
    if not settings:
        return
    labels = ["Data", "Model", "Options"]

    def named(own: Compared) -> list[str]:
        row = own["croq"]
        return [short_name(row["dataset"]), model_label(row), str(row["options"])]

    def cell(own: Compared, method: str, metric: str, scale: float, digits: int) -> str:
        row = own[method]
        value, low, high = (
            f"{scale * row[metric + end]:.{digits}f}" for end in ("", " low", " high")
        )
        mark = _verdict(own, method, metric) if metric in ("size", "accuracy") else ""
        mark += "*" * (metric == "accuracy" and row["gain p"] < LEVEL)
        return f"{value} ({low}–{high}) {mark}".strip()

    marks = "+ and − mark a significant win or loss against logits"
    yield Section(
        "Coverage",
        [*labels, "Train, calibrate, test", "Floor", *METHODS],
        [
            [
                *named(own),
                ", ".join(
                    f"{own['croq'][f'{n} rows']:.0f}" for n in ("training", "calibration", "test")
                ),
                f"{own['croq']['floor']:.3f}",
                *(cell(own, method, "coverage", 1, 3) for method in METHODS),
            ]
            for own in settings
        ],
        "Brackets hold 95% intervals. A coverage under the floor is more than bad luck.",
    )
    yield Section(
        "Set size",
        [*labels, *METHODS, "Control: logits", "Control: croq"],
        [
            [
                *named(own),
                *(cell(own, method, "size", 1, 2) for method in METHODS),
                *(f"{own[method]['control size']:.2f}" for method in ("logits", "croq")),
            ]
            for own in settings
        ],
        f"{marks}, after Holm's correction. The control sees the options and not the question.",
    )
    yield Section(
        "Accuracy, %",
        [*labels, "Once", *METHODS, "Control: once", "Control: croq"],
        [
            [
                *named(own),
                f"{100 * own['croq']['once']:.1f}",
                *(cell(own, method, "accuracy", 100, 1) for method in METHODS),
                *(
                    f"{100 * own[method]['control best score']:.1f}"
                    for method in ("logits", "croq")
                ),
            ]
            for own in settings
        ],
        f"{marks}, and * a significant difference from asking once, after Holm's correction.",
    )
