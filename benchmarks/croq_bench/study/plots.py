"""The study's plots, from saved figures alone."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, TypeAlias

from croq_bench.records import Row
from croq_bench.study.views import METHODS, Compared, compared, model_label, short_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Plot: TypeAlias = "Callable[[Axes], None]"

COLOURS = dict(zip(METHODS, ("#8c959f", "#bf8700", "#1f6feb"), strict=True))
MARKERS = "os^Dv"


def plots_of(table: Sequence[Row]) -> dict[str, Plot]:
    found: dict[str, Plot] = {}
    if settings := compared(table):
        found["Set size"] = partial(_by_setting, settings, "size")
        found["Accuracy gain"] = partial(_by_setting, settings, "gain")
    curves = {
        "Accuracy with distractors removed": ("distractors", "k", "accuracy"),
        "Accuracy by alpha": ("alpha", "α", "accuracy"),
        "Set size by alpha": ("alpha", "α", "size"),
        "Accuracy by rounds": ("rounds", "rounds", "accuracy"),
    }
    for title, (part, across, metric) in curves.items():
        if rows := [row for row in table if row["part"] == part]:
            found[title] = partial(_curves, rows, across, metric)
    return found


def _by_setting(settings: Sequence[Compared], metric: str, axes: "Axes") -> None:
    """A column for each data set and number of options, and in it a mark for each model."""
    columns = sorted({(own["croq"]["dataset"], own["croq"]["options"]) for own in settings})
    models = list(dict.fromkeys(model_label(own["croq"]) for own in settings))
    for own in settings:
        row, place = own["croq"], models.index(model_label(own["croq"]))
        x = columns.index((row["dataset"], row["options"])) + 0.7 * (
            (place + 0.5) / len(models) - 0.5
        )
        marker, scale = (
            MARKERS[place % len(MARKERS)],
            100 / (row["options"] if metric == "size" else 1),
        )
        for method, colour in COLOURS.items():
            axes.plot(x, scale * own[method][metric], marker, color=colour, markersize=4)
        hidden = row["control best score"] - own["logits"]["control best score"]
        hidden = row["control size"] if metric == "size" else hidden
        axes.plot(x, scale * hidden, marker, color=COLOURS["croq"], markersize=4, fillstyle="none")
    for method, colour in COLOURS.items():
        axes.plot([], [], "o", color=colour, label=method)
    axes.plot([], [], "o", color=COLOURS["croq"], fillstyle="none", label="croq, question hidden")
    for place, model in enumerate(models):
        axes.plot([], [], MARKERS[place % len(MARKERS)], color="black", label=_literal(model))
    axes.set_xticks(range(len(columns)), [str(options) for _, options in columns])
    datasets = {name: [n for n, own in enumerate(columns) if own[0] == name] for name, _ in columns}
    below = axes.secondary_xaxis(-0.1)
    below.set_xticks(list(map(fmean, datasets.values())), list(map(_literal, datasets)))
    below.tick_params(length=0)
    below.spines["bottom"].set_visible(False)
    axes.set_ylabel("Options kept, %" if metric == "size" else "Points over asking once")
    axes.axhline(0, color="#d1d9e0", linewidth=1, zorder=0)
    axes.legend(
        frameon=False,
        fontsize=7,
        ncols=4,
        loc="lower center",
        bbox_to_anchor=(0.45, 1),
        columnspacing=0.8,
        handletextpad=0.1,
    )


def _curves(rows: Sequence[Row], across: str, metric: str, axes: "Axes") -> None:
    lines: dict[str, list[Row]] = {}
    has_several = len({(row["dataset"], row["options"]) for row in rows}) > 1
    for row in sorted(rows, key=lambda own: own[across]):
        name = [_literal(model_label(row)), *row["method"].split(", ")[:-1]]
        name += [f"{_literal(row['dataset'])} {row['options']}"] * has_several
        lines.setdefault(", ".join(name), []).append(row)
    scale = 100 if metric == "accuracy" else 1
    for label, own in lines.items():
        x = [row[across] for row in own]
        y, low, high = ([scale * row[metric + end] for row in own] for end in ("", " low", " high"))
        (line,) = axes.plot(x, y, "o-", markersize=3, label=label)
        axes.fill_between(x, low, high, color=line.get_color(), alpha=0.12, linewidth=0)
    if "chance" in own[0]:
        axes.plot(x, [100 * row["chance"] for row in own], ":", color="black", label="chance")
    if across != "α":
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.set_xlabel({"k": "Distractors removed", "α": "α", "rounds": "Pruning rounds"}[across])
    axes.set_ylabel("Accuracy, %" if metric == "accuracy" else "Options kept")
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False, fontsize=8)


def _literal(name: str) -> str:
    """matplotlib reads text between dollar signs as mathematics."""
    return short_name(name).replace("$", r"\$")
