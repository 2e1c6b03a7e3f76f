"""`croq fit`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from croq.cli import options, running
from croq.errors import CroqError
from croq.servers import CONCURRENCY


def fit(
    data: options.Data,
    out: Annotated[Path, Option(metavar="FILE", help="Where to save the fit.")],
    calibrate: Annotated[
        Path | None, Option(metavar="DATA", help="Calibrate on these, and train on all of DATA.")
    ] = None,
    tools: options.Tools = None,
    scorers: Annotated[
        list[str] | None,
        Option(
            "--scorer",
            metavar="SPEC",
            help="A local LLM, catalogue, embed:NAME, rerank:NAME, openai:NAME, py:MODULE:FUNCTION "
            "or given. Repeat it for rounds. "
            "[default: google/flan-t5-base; with --tools, catalogue]",
        ),
    ] = None,
    chooser: options.Chooser = None,
    alpha: options.Alpha = 0.05,
    head: Annotated[
        Literal["auto", "option", "mlp", "prior", "none"],
        Option(help="What turns the model's outputs into scores; none is the raw logits."),
    ] = "auto",
    decide: Annotated[
        Literal["auto", "reask"],
        Option(help="reask leaves the answer to the second ask; auto learns how far to trust it."),
    ] = "auto",
    need: Annotated[
        Literal["any", "all"] | None,
        Option(help="Which of several right options to keep. [default: any; with --tools, all]"),
    ] = None,
    max_size: Annotated[
        int | None, Option(metavar="K", min=1, help="Keep at most K options, or refuse to fit.")
    ] = None,
    protect: Annotated[
        list[str] | None, Option(metavar="TOOL", help="Give this tool a guarantee of its own.")
    ] = None,
    lower_is_better: Annotated[
        bool, Option("--lower-is-better", help="Your function or given scores are costs.")
    ] = False,
    cv: Annotated[
        int | None, Option(metavar="K", min=2, help="Also print a K-fold cross-validation.")
    ] = None,
    once: options.Once = None,
    report: options.Report = None,
    cross_entropy: Annotated[
        float | None, Option(help="Weight of the log loss in training; 0 is the paper's objective.")
    ] = None,
    surrogates: Annotated[
        float | None, Option(help="Weight of the size and coverage terms in training.")
    ] = None,
    penalty: Annotated[float | None, Option(help="Weight of coverage against size.")] = None,
    slope: Annotated[float | None, Option(help="Sharpness of the smooth threshold.")] = None,
    seed: Annotated[int, Option(min=0, help="Seeds the split and the training.")] = 0,
    as_json: options.Json = False,
    answer_format: options.AnswerFormat = "auto",
    columns: options.Columns = None,
    sheet: options.Sheet = None,
    prompt: options.Prompt = None,
    revision: options.Revision = None,
    chooser_revision: Annotated[str | None, Option(help="The same, for the chooser.")] = None,
    quantize: options.Quantize = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    base_url: options.BaseUrl = None,
    concurrency: options.Concurrency = CONCURRENCY,
    ray: options.Ray = None,
    cache: options.UseCache = True,
) -> None:
    """Learn from labelled questions how to prune new ones."""
    from croq.readers import read_catalogue
    from croq.storage import check_archive_destination, check_page_destination

    if cv and calibrate:
        raise CroqError("--cv makes its own splits. Leave out --calibrate, or use `croq eval`.")
    if report and not cv:
        raise CroqError("--report draws an evaluation. Add --cv 5, or use `croq eval`.")
    check_archive_destination(out, data, calibrate, tools)
    check_page_destination(report, data, out, tools)
    reading = options.table_settings(columns, sheet)
    catalogue = read_catalogue(tools) if tools else None
    questions, calibration = (
        own and running.read_labelled(own, catalogue, answer_format, **reading)
        for own in (data, calibrate)
    )

    from cpopt.surrogates import Objective
    from croq.reports.terminal import print_evaluation, print_fit

    terms = {
        "cross_entropy": cross_entropy,
        "surrogates": surrogates,
        "penalty": penalty,
        "slope": slope,
    }
    model = running.estimator()(
        scorers,
        tools=catalogue,
        alpha=alpha,
        chooser=chooser,
        head=head,
        decide=decide,
        need=need,
        max_size=max_size,
        protect=protect or (),
        lower_is_better=lower_is_better,
        objective=Objective(**{name: value for name, value in terms.items() if value is not None}),
        prompt=options.prompt_text(prompt),
        revision=revision,
        chooser_revision=chooser_revision,
        quantize=quantize,
        device=device,
        dtype=dtype,
        seed=seed,
        base_url=base_url,
        concurrency=concurrency,
        ray=ray,
        cache=cache,
        progress=True,
    )
    # First, so that folds which are too small are refused before anything is saved.
    evaluation = model.cross_validate(questions, cv, once=once) if cv else None
    model.fit(questions, calibrate=calibration).save(out)
    running.log_work(model)
    running.log(f"Saved {out}.")
    if not as_json:
        print_fit(model.summary_)
    result = asdict(model.summary_)
    if evaluation:
        running.write_report(evaluation, data.name, report)
        result["cross_validation"] = asdict(evaluation)
        if not as_json:
            print_evaluation(evaluation)
    if as_json:
        print(json.dumps(result, indent=2, ensure_ascii=False))
