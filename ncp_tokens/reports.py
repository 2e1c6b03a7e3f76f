"""Evaluations as tables, and as a page with plots."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from croq.reports.console import Section
from croq.reports.drawing import svg, write_html
from croq.storage import StrPath
from ncp_tokens.evaluation import Evaluation

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A bin of fewer tokens would draw mostly noise.
_LEAST_PLOTTED = 20
# The calibration's own luck, beyond the interval's.
_LEEWAY = 0.01


def holds(result: Evaluation) -> bool:
    return result.coverage_interval[1] >= 1 - result.alpha - _LEEWAY


def headline(result: Evaluation) -> list[str]:
    low, high = result.coverage_interval
    lines = [
        f"The {result.method} sets held {result.coverage:.1%} of {result.tokens:,} tokens (95% "
        f"interval {low:.1%} to {high:.1%}), for an aim of {100 * (1 - result.alpha):g}%. "
        f"They had {result.mean_size:,.1f} tokens on average."
    ]
    if not holds(result):
        lines.append("That falls short. Fit on text that is more like this.")
    if result.left_out:
        lines.append(f"Left out {result.left_out:,} tokens of text that the fit had read.")
    return lines


def section(results: Mapping[str, Evaluation]) -> Section:
    header = ["Method", "Coverage", "Mean size", "Median", "Worst fifth", "SSC", "ECG"]
    rows = [
        [
            name,
            f"{own.coverage:.1%}",
            f"{own.mean_size:,.1f}",
            f"{own.median_size:,.0f}",
            f"{own.worst_entropy_coverage:.1%}",
            f"{own.ssc:.1%}",
            f"{own.ecg:.4f}",
        ]
        for name, own in results.items()
    ]
    caption = (
        "Worst fifth is the lowest coverage among fifths of the positions by entropy. Over 75 "
        "bins of set size, SSC is the lowest coverage and ECG the mean shortfall."
    )
    return Section("Methods", header, rows, caption)


def _coverage(axes: "Axes", results: Mapping[str, Evaluation], by_size: bool) -> None:
    from matplotlib.ticker import PercentFormatter

    for place, (name, result) in enumerate(results.items()):
        if by_size:
            shown = [own for own in result.by_size if own.tokens >= _LEAST_PLOTTED]
            across = [(own.low * own.high) ** 0.5 for own in shown]
        else:
            shown, across = result.by_entropy, list(range(len(result.by_entropy)))
            axes.set_xticks(across, [f"{own.low:.1f}–{own.high:.1f}" for own in shown])
        style: Any = (
            {"linewidth": 1, "markersize": 2.5} if place else {"linewidth": 2.5, "zorder": 3}
        )
        axes.plot(across, [own.coverage for own in shown], "o-", label=name, **style)
    axes.axhline(1 - result.alpha, color="#57606a", linestyle="--", linewidth=1, label="1 − α")
    if by_size:
        axes.set(xscale="log", xlabel=f"Set size, in bins of {_LEAST_PLOTTED} positions or more")
    else:
        axes.set_xlabel("Entropy in nats, by fifths of the positions")
    axes.set_ylabel("Coverage")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(
        frameon=False, fontsize="small", ncols=4, loc="lower left", bbox_to_anchor=(-0.1, 1)
    )


def write_page(path: StrPath, results: Mapping[str, Evaluation], title: str) -> None:
    """The first result is the page's subject."""
    first = next(iter(results.values()))
    plots = {
        f"Coverage by {name}": svg(partial(_coverage, results=results, by_size=name == "set size"))
        for name in ("set size", "entropy")
    }
    write_html(
        path,
        "croq.reports/base.html.jinja",
        title=title,
        headline=headline(first),
        holds=holds(first),
        plots=plots,
        sections=[section(results)],
    )
