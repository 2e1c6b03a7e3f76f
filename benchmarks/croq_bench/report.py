"""Saved results as a tidy CSV file, Markdown tables and a page."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from croq.reports.console import Section
from croq.reports.drawing import svg, write_html
from croq.reports.export import write_rows
from croq.storage import atomic_write
from croq_bench.pooling import LABELS, means
from croq_bench.records import Records, Row
from croq_bench.study import views
from croq_bench.study.plots import plots_of


def write_table(records: Records) -> None:
    write_rows(records.folder / "results.csv", records.all_rows())


def markdown(table: Sequence[Row], pictures: str = "") -> str:
    lead = "".join(f"- {line}\n" for line in views.headline(table)[0])
    tables = map(_markdown, [*views.sections(table), *_parts(table)])
    return "\n".join(filter(None, [lead, pictures, *tables]))


def write_report(records: Records) -> None:
    write_table(records)
    folder, table = records.folder, means(records.all_rows())
    (headline, holds), made = views.headline(table), list(_circumstances(records.all_runs()))
    plots = {title: svg(plot) for title, plot in plots_of(table).items()}
    write_html(
        folder / "report.html",
        "croq_bench/report.html.jinja",
        title=f"The {folder.name} suite",
        headline=headline or [f"{len(records.keys())} settings are finished."],
        holds=holds,
        plots=plots,
        sections=[*views.sections(table), *_parts(table), *made],
    )
    names = {title: f"{title.lower().replace(' ', '-')}.svg" for title in plots}
    pictures = "".join(f"![{title}]({name})\n" for title, name in names.items())
    text = [f"# The {folder.name} suite\n", markdown(table, pictures), *map(_markdown, made)]
    files = {names[title]: drawn for title, drawn in plots.items()}
    files["report.md"] = "\n".join(text).encode()
    for name, content in files.items():
        with atomic_write(folder / name) as file:
            file.write(content)


def _parts(table: Sequence[Row]) -> Iterator[Section]:
    """Yield a table for each part. Labels that all of its rows share go in its caption."""
    for part in dict.fromkeys(row["part"] for row in table if row["part"] != "main"):
        rows = [row for row in table if row["part"] == part]
        names = list(dict.fromkeys(name for row in rows for name in row))[1:]
        shared = [
            name
            for name in (*LABELS[1:-1], "seeds")
            if all(row[name] == rows[0][name] for row in rows)
        ]
        names = [n for n in names if n not in shared and not n.endswith((" low", " high"))]
        about = ", ".join(f"{name} {rows[0][name]}" for name in shared if rows[0][name])
        yield Section(part, names, [[_cell(row, name) for name in names] for row in rows], about)


def _circumstances(runs: Iterable[dict[str, Any]]) -> Iterator[Section]:
    counts = Counter(
        (run["hardware"], ", ".join(map(" ".join, run["versions"].items()))) for run in runs
    )
    if counts:
        rows = [[*key, str(count)] for key, count in counts.items()]
        yield Section("Hardware and versions", ["Hardware", "Versions", "Settings"], rows)


def _cell(row: Row, name: str) -> str:
    if f"{name} low" in row:
        value, low, high = (_number(row[name + end]) for end in ("", " low", " high"))
        return f"{value} ({low}–{high})"
    return _number(row.get(name))


def _number(value: object) -> str:
    if not isinstance(value, float):
        return "" if value is None else str(value)
    if value >= 100 or value.is_integer():
        return f"{value:,.0f}"
    return f"{value:.2f}" if value > 1 else f"{value:.3f}" if abs(value) >= 0.01 else f"{value:.2g}"


def _markdown(section: Section) -> str:
    def text(cell: str) -> str:
        return re.sub(r"[\\|<\[*`]", r"\\\g<0>", " ".join(cell.split()))

    rows = [section.header, ["---"] * len(section.header), *section.rows]
    lines = (f"| {' | '.join(map(text, row))} |\n" for row in rows)
    caption = f"{text(section.caption)}\n\n" * bool(section.caption)
    return f"## {section.title}\n\n{caption}{''.join(lines)}"
