"""`croq demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from croq.cli import options, running

SHOWN = 4


def demo(
    scorer: Annotated[
        str | None, Option(metavar="SPEC", help="The scorer. [default: google/flan-t5-base]")
    ] = None,
    alpha: options.Alpha = 0.05,
    report: options.Report = None,
    export: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Only write the example's files, to try the commands on."),
    ] = None,
    limit: Annotated[
        int | None, Option(metavar="N", min=1, help="Use only the first N requests.")
    ] = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    cache: options.UseCache = True,
) -> None:
    """Fit, prune and re-ask with a real model, on an example that ships with croq."""
    from croq import example
    from croq.reports import console, terminal
    from croq.reports.export import write_files
    from croq.storage import check_page_destination

    labelled, new = example.split(limit)
    if export:
        export.mkdir(parents=True, exist_ok=True)
        for path in write_files(export, example.files_to_try(limit)):
            running.log(f"Wrote {path}.")
        return
    check_page_destination(report)
    console.show(example.ABOUT)
    model = running.estimator()(
        scorer,
        alpha=alpha,
        device=device,
        dtype=dtype,
        cache=cache,
        progress=True,
    )
    console.show(
        f"{model.scorers[0].fingerprint.spec} learns from {len(labelled)} requests, and is "
        f"tested on {len(new)} others.\n"
    )
    evaluation = model.fit(labelled).evaluate(new)
    terminal.print_fit(model.summary_)
    terminal.print_before_and_after(new[:SHOWN], model.answer(new[:SHOWN]))
    terminal.print_evaluation(evaluation)
    running.write_report(evaluation, "the model-written example", report)
    console.show("Next: `croq check your-questions.csv`, or `croq demo --export example`.")
