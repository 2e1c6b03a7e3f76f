"""An evaluation as one HTML page."""

from croq.evaluate import Evaluation
from croq.reports.drawing import write_html
from croq.reports.plots import draw_all
from croq.reports.sections import evaluation_sections, headline
from croq.storage import StrPath

MAX_MISSES = 200


def write_page(path: StrPath, result: Evaluation, title: str) -> None:
    write_html(
        path,
        "croq.reports/page.html.jinja",
        title=title,
        headline=headline(result),
        holds=result.coverage_holds,
        sections=evaluation_sections(result),
        plots=draw_all(result),
        misses=result.misses[:MAX_MISSES],
        missed=len(result.misses),
    )
