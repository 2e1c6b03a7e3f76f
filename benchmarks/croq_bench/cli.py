"""`croq bench`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from croq.cli import options
from croq.cli.running import log, quieten_libraries
from croq.errors import CroqError
from croq_bench.settings import Context, Filters, Setting
from croq_bench.suites import SUITES, name_of, settings_of

app = Typer(help="Measure croq beside its peers, on public data.", no_args_is_help=True)

Suite = Annotated[str, Argument(metavar="SUITE", help=f"A .toml file, or: {', '.join(SUITES)}.")]
Out = Annotated[Path, Option(metavar="DIR", help="Results go to DIR/SUITE.")]
Parts = Annotated[list[str] | None, Option(help="Only this part of the suite.")]
Datasets = Annotated[list[str] | None, Option(help="Only this data set.")]
Models = Annotated[list[str] | None, Option(help="Only this model.")]
Widths = Annotated[list[int] | None, Option("--options", metavar="N", help="Only with N options.")]
Seeds = Annotated[list[int] | None, Option(help="Only this seed.")]
RESULTS = Path("results")


def _filters(*wanted: list[Any] | None) -> Filters:
    return Filters(*(own or [] for own in wanted))


def _chosen(suite: str, filters: Filters) -> list[Setting]:
    if chosen := [own for own in settings_of(suite) if filters.admit(own.labels())]:
        return chosen
    raise CroqError(f"No setting passes those filters. See `croq bench list {suite}`.")


def _report(folder: Path, wanted: Callable[[dict[str, Any]], bool], as_json: bool) -> bool:
    """Write the files for all that is finished, and print what is wanted, if there is any."""
    from croq_bench.pooling import means
    from croq_bench.records import Records
    from croq_bench.report import markdown, write_report

    records = Records(folder)
    if table := means(records.all_rows(), wanted):
        write_report(records)
        print(json.dumps(table, indent=2) if as_json else markdown(table))
        log(f"Wrote report.html, report.md and results.csv in {folder}.")
    return bool(table)


@app.command("list")
def list_settings(
    suite: Annotated[str | None, Argument(metavar="[SUITE]")] = None,
    part: Parts = None,
    dataset: Datasets = None,
    model: Models = None,
    widths: Widths = None,
    as_json: options.Json = False,
) -> None:
    """List the suites, or one suite's settings."""
    from croq.reports.console import show, table

    rows: list[dict[str, Any]] = [{"suite": name, "about": text} for name, text in SUITES.items()]
    if suite:
        parts: dict[tuple[str, str, int | None], dict[str, None]] = {}
        for own in _chosen(suite, _filters(part, dataset, model, widths, None)):
            parts.setdefault((own.model, own.dataset, own.options), {})[own.part] = None
        names = ("model", "dataset", "options", "parts")
        rows = [dict(zip(names, (*key, " ".join(own)), strict=True)) for key, own in parts.items()]
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        cells = (["" if own is None else str(own) for own in row.values()] for row in rows)
        show(table(list(rows[0]), cells, numbers=False))


@app.command()
def run(
    suite: Suite,
    data_dir: Annotated[
        Path | None,
        Option(metavar="DIR", envvar="CROQ_DATA", help="The published files. [default: download]"),
    ] = None,
    out: Out = RESULTS,
    part: Parts = None,
    dataset: Datasets = None,
    model: Models = None,
    widths: Widths = None,
    seed: Seeds = None,
    limit: Annotated[
        int | None, Option(metavar="ROWS", min=1, help="At most this many rows in each split.")
    ] = None,
    as_json: options.Json = False,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    ray: options.Ray = None,
) -> None:
    """Run the settings that are not finished yet, and print the results."""
    from croq_bench import runner

    chosen = _chosen(suite, _filters(part, dataset, model, widths, seed))
    quieten_libraries()
    hardware = {"device": device, "dtype": dtype}
    context = Context(data_dir or Path(), limit, hardware, out / name_of(suite), ray)
    failures = runner.run(chosen, context, download=data_dir is None)
    labels = [own.labels() | {"limit": limit, **hardware} for own in chosen]
    _report(context.folder, lambda row: any(own.items() <= row.items() for own in labels), as_json)
    if failures:
        raise CroqError(
            "\n".join([f"{len(failures)} of {len(chosen)} settings failed:", *failures])
        )


@app.command()
def report(
    suite: Suite,
    out: Out = RESULTS,
    part: Parts = None,
    dataset: Datasets = None,
    model: Models = None,
    widths: Widths = None,
    seed: Seeds = None,
    as_json: options.Json = False,
) -> None:
    """Print the finished results, and write them as CSV, Markdown and a page."""
    folder = out / name_of(suite)
    if not _report(folder, _filters(part, dataset, model, widths, seed).admit, as_json):
        raise CroqError(f"{folder} has no such results. Run `croq bench run {suite}` first.")
