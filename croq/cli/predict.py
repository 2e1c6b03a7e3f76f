"""`croq prune` and `croq answer`, which take the same arguments."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from croq.cli import options, running
from croq.errors import CroqError
from croq.servers import CONCURRENCY

if TYPE_CHECKING:
    from croq.catalogue import Catalogue
    from croq.readers import Table


_USAGE = (
    'Give either DATA or --ask "TEXT". Unless the fit has a catalogue, --ask needs an --option '
    '"TEXT" for each option.'
)


def _read(
    data: Path, tools: "Catalogue | None", settings: dict[str, Any]
) -> "tuple[Table, list[Any]]":
    from croq.readers import load_table, questions_of, requests_of
    from croq.readers.columns import REQUESTS

    if tools is None:
        table = load_table(data, **settings)
        return table, questions_of(table, "ignore")[0]
    table = load_table(data, REQUESTS, **settings)
    return table, requests_of(table, tools, labelled=False)


def _asked(
    text: str, choices: list[str] | None, stratum: str | None, tools: "Catalogue | None"
) -> "tuple[Table, list[Any]]":
    from croq.questions import Question, Request
    from croq.readers import Table
    from croq.readers.columns import REQUESTS

    if tools is None and choices:
        table = Table("--ask", [{"question": text, "options": choices}], ["--ask"])
        return table, [Question(text, choices, stratum=stratum, origin="--ask")]
    if tools is None or choices:
        raise CroqError(_USAGE + " This fit has one, so leave --option out." * bool(choices))
    table = Table("--ask", [{"question": text}], ["--ask"], REQUESTS)
    return table, [Request(text, stratum=stratum, origin="--ask")]


def _command(name: str, summary: str) -> Callable[..., None]:
    def run(
        file: options.Fit,
        data: Annotated[
            Path | None, Argument(metavar="[DATA]", help="Questions; they need no answers.")
        ] = None,
        ask: Annotated[
            str | None, Option(metavar="TEXT", help="One question, in place of DATA.")
        ] = None,
        choices: Annotated[
            list[str] | None,
            Option("--option", metavar="TEXT", help="An option for --ask. Give it once for each."),
        ] = None,
        stratum: Annotated[str | None, Option(help="The stratum of --ask.")] = None,
        as_json: options.Json = False,
        out: Annotated[
            Path | None, Option(metavar="TABLE", help="Write DATA's rows with the results added.")
        ] = None,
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
        from croq.reports import export, terminal

        if out:
            export.check_table_path(out, data, file, tools)
        if (data is None) == (ask is None) or (data and (choices or stratum is not None)):
            raise CroqError(_USAGE)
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
        if data:
            table, questions = _read(data, model.tools, options.table_settings(columns, sheet))
        else:
            table, questions = _asked(str(ask), choices, stratum, model.tools)
        method = getattr(model, name)
        results = method(questions) if data else [method(questions[0])]
        if out:
            export.write_table(out, table, results)
            running.log(f"Wrote {len(results)} rows to {out}.")
        if as_json:
            for question, result in zip(questions, results, strict=True):
                print(json.dumps(export.as_record(question, result), ensure_ascii=False))
        elif not out:
            head = model.fit_.chain.rounds[-1].head.name
            are_own = model.scorers[-1].is_own and head == "none"
            terminal.print_results(questions, results, model.tools, as_shares=not are_own)

    run.__name__, run.__doc__ = name, summary
    return run


prune = _command("prune", "Cut each question's options down to its shortlist.")
answer = _command("answer", "Prune each question, ask again where that helps, and pick one option.")
