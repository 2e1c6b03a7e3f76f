"""Plots as SVG, in HTML pages that need no other file and run no script."""

import io
from base64 import b64encode
from collections.abc import Callable
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import jinja2

from croq.storage import StrPath, atomic_write

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def svg(plot: "Callable[[Axes], None]") -> bytes:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5, 3.3), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    plot(axes)
    drawn = io.BytesIO()
    # With no date and no random ids, the same results give the same file.
    with rc_context({"svg.hashsalt": "croq"}):
        figure.savefig(drawn, format="svg", metadata={"Date": None})
    return drawn.getvalue()


def write_html(path: StrPath, template: str, **values: Any) -> None:
    """`template` is "package/file", and may extend "croq.reports/base.html.jinja"."""

    def source(name: str) -> str:
        package, _, file = name.partition("/")
        return files(package).joinpath(file).read_text("utf-8")

    pages = jinja2.Environment(
        loader=jinja2.FunctionLoader(source), autoescape=True, undefined=jinja2.StrictUndefined
    )
    pages.filters["base64"] = lambda data: b64encode(data).decode()
    with atomic_write(path) as file:
        file.write(pages.get_template(template).render(values).encode(errors="replace"))
