"""The report's plots, as SVG."""

from collections.abc import Callable
from functools import partial

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from croq.evaluate import Evaluation
from croq.reports.drawing import svg
from croq.reports.sections import measured_ways

OURS, RAW, AIM = "#1f6feb", "#9a6700", "#57606a"


def draw_all(result: Evaluation) -> dict[str, bytes]:
    plots: dict[str, Callable[..., None]] = {
        "Coverage against α": _coverage,
        "Set size against α": _size,
        "How large the sets are": _histogram,
    }
    if len(result.llm_calls) > 1:
        plots["Accuracy before and after pruning"] = _accuracy
    if result.by_rarity:
        plots["Coverage by how rare the tool is"] = _rarity
    return {title: svg(partial(plot, result=result)) for title, plot in plots.items()}


def _against_alpha(axes: Axes, result: Evaluation, name: str) -> None:
    alphas = [point.alpha for point in result.sweep]
    for prefix, label, colour in (("raw_", "Raw scores", RAW), ("", "This fit", OURS)):
        values = [getattr(point, prefix + name) for point in result.sweep]
        axes.plot(alphas, values, "o-", color=colour, label=label, markersize=3.5)
    axes.axvline(result.alpha, color=AIM, linewidth=0.8, linestyle=":", label="Fitted α")
    axes.set_xlabel("α, the share of questions allowed to lose their answer")
    axes.legend(frameon=False)


def _coverage(axes: Axes, result: Evaluation) -> None:
    alphas = [point.alpha for point in result.sweep]
    axes.plot(alphas, [1 - alpha for alpha in alphas], "--", color=AIM, label="1 − α")
    _against_alpha(axes, result, "coverage")
    axes.set_ylabel("Coverage")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _size(axes: Axes, result: Evaluation) -> None:
    _against_alpha(axes, result, "mean_size")
    axes.set(ylabel="Mean set size", ylim=(0, None))


def _histogram(axes: Axes, result: Evaluation) -> None:
    sizes = [int(own.name) for own in result.by_size]
    bars = axes.bar(sizes, [own.questions for own in result.by_size], color=OURS)
    if max(sizes) <= 15:
        axes.bar_label(bars, fontsize=8)
    axes.set(xlabel="Options kept", ylabel="Questions")
    # The axis runs to all of the options, unless that would leave the bars too thin to see.
    axes.set_xlim(min(*sizes, 1) - 0.6, max(*sizes, min(result.mean_options, 15)) + 0.6)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))


def _accuracy(axes: Axes, result: Evaluation) -> None:
    for way, (label, name) in measured_ways(result).items():
        colour = {"once": RAW, "reask": "#8fb8f5", "default": OURS}[way]
        value, (low, high) = getattr(result, name), result.intervals[name]
        bar = axes.bar(label, value, color=colour, yerr=[[value - low], [high - value]], capsize=4)
        axes.bar_label(bar, [f"{value:.1%}"], padding=2)
    axes.set(ylabel="Accuracy, with its 95% interval", ylim=(0, 1.08))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _rarity(axes: Axes, result: Evaluation) -> None:
    bands = result.by_rarity
    bars = axes.bar([own.name for own in bands], [own.coverage for own in bands], color=OURS)
    labels = [f"{own.coverage:.0%}\nof {own.needed}" for own in bands]
    axes.bar_label(bars, labels, label_type="center", color="white", fontsize=8)
    axes.axhline(1 - result.alpha, color=AIM, linestyle="--")
    axes.set(xlabel="The tool's training requests", ylabel="Kept when needed", ylim=(0, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
