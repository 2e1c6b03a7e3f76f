"""`croq eval`."""

import json
from dataclasses import asdict

from croq.cli import options, running
from croq.servers import CONCURRENCY


def evaluate(
    file: options.Fit,
    data: options.Data,
    as_json: options.Json = False,
    report: options.Report = None,
    once: options.Once = None,
    answer_format: options.AnswerFormat = "auto",
    columns: options.Columns = None,
    sheet: options.Sheet = None,
    tools: options.CurrentTools = None,
    scorer: options.FittedScorers = None,
    chooser: options.Chooser = None,
    prompt: options.Prompt = None,
    revision: options.Revision = None,
    quantize: options.Quantize = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    base_url: options.BaseUrl = None,
    concurrency: options.Concurrency = CONCURRENCY,
    ray: options.Ray = None,
    cache: options.UseCache = True,
) -> None:
    """Measure a fit on labelled questions that it has not seen."""
    from croq.reports.terminal import print_evaluation
    from croq.storage import check_page_destination

    check_page_destination(report, data, file, tools)
    model = running.open_fit(
        file,
        prompt,
        tools=tools,
        scorer=scorer,
        chooser=chooser,
        revision=revision,
        quantize=quantize,
        device=device,
        dtype=dtype,
        base_url=base_url,
        concurrency=concurrency,
        ray=ray,
        cache=cache,
    )
    reading = options.table_settings(columns, sheet)
    questions = running.read_labelled(data, model.tools, answer_format, **reading)
    evaluation = model.evaluate(questions, once=once)
    running.log_work(model)
    running.write_report(evaluation, data.name, report)
    if not as_json:
        print_evaluation(evaluation)
        return
    for note in evaluation.notes:
        running.log(note)
    print(json.dumps(asdict(evaluation), indent=2, ensure_ascii=False))
