"""`croq agent`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from croq.cli import options, running
from croq.errors import CroqError

app = Typer(help="Look into, fill and export a learning agent's turn log.", no_args_is_help=True)

Folder = Annotated[
    Path, Argument(metavar="FOLDER", help="The folder of ConformalToolMiddleware.learning.")
]


@app.command()
def status(folder: Folder, as_json: options.Json = False) -> None:
    """Show the phase, the audited coverage, the savings and the most missed tools."""
    from croq.reports.console import show_section
    from croq_agents.log import TurnLog
    from croq_agents.status import sections, status_of

    result = status_of(TurnLog(folder))
    if as_json:
        print(json.dumps(asdict(result), indent=2, ensure_ascii=False))
    else:
        for section in sections(result):
            show_section(section)


@app.command("import")
def import_conversations(
    folder: Folder,
    files: Annotated[
        list[Path],
        Argument(metavar="FILE...", help="JSON or JSON Lines of LangChain or OpenAI messages."),
    ],
    tools: Annotated[
        Path | None,
        Option(
            metavar="CATALOGUE",
            help="The tools that were on offer, where a conversation lists none. "
            "[default: those that the log saw last]",
        ),
    ] = None,
) -> None:
    """Take stored conversations, in which the agent saw all of its tools, as labels."""
    from croq.catalogue import Catalogue
    from croq.readers import read_catalogue
    from croq_agents.importing import labels_of
    from croq_agents.log import FILE, TurnLog
    from croq_agents.transcripts import read_conversations

    conversations = [own for file in files for own in read_conversations(file)]
    offered = None if tools is None else read_catalogue(tools)
    is_unknown = offered is None and not all(own.tools for own in conversations)
    if is_unknown and (folder / FILE).is_file() and (seen := TurnLog(folder).read()[2]):
        offered = Catalogue(seen.popitem()[1])
        running.log(f"Taking the {len(offered)} tools that the log saw last as those on offer.")
    imported = labels_of(conversations, offered)
    for reason, count in imported.skipped.items():
        running.log(f"Left out {count:,} turns that {reason}.")
    if imported.unknown:
        names = ", ".join(repr(name) for name, _ in imported.unknown.most_common(5))
        running.log(f"{len(imported.unknown)} called tools were not on offer, such as {names}.")
    if not imported.turns:
        raise CroqError("No turn can be imported. Give finished turns, and their tools.")
    if not any(turn.record.called for turn in imported.turns):
        running.log("No turn calls a tool. Check that the messages were saved with their calls.")
    log = TurnLog(folder, create=True)
    for key, catalogue in imported.offers.items():
        log.register(key, catalogue)
    latest = imported.latest(log.state().options.keep)
    if older := len(imported.turns) - len(latest):
        running.log(f"Left out the first {older:,} turns, which are more than the log keeps.")
    added, state, _ = log.add(latest)
    known = f"; {len(latest) - added:,} were in the log already" * (added < len(latest))
    print(f"Imported {added:,} turns{known}.")
    if state.epoch:
        running.log("This log has had a drift alarm, so imported turns train and do not calibrate.")


@app.command()
def export(
    folders: Annotated[
        list[Path], Argument(metavar="FOLDER...", help="The folders of one agent's hosts.")
    ],
    out: Annotated[Path, Option(metavar="FILE", help="Where to save the router.")],
    alpha: Annotated[
        float | None, Option(help="The share of turns that may miss a tool. [default: the logs']")
    ] = None,
    scorers: Annotated[
        list[str] | None,
        Option("--scorer", metavar="SPEC", help="As for `croq fit`. [default: the logs']"),
    ] = None,
    as_json: options.Json = False,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
) -> None:
    """Merge the logs, and fit one router file on them."""
    from croq.storage import check_archive_destination
    from croq_agents.labels import plan_lessons, read_labels
    from croq_agents.log import TurnLog
    from croq_agents.records import shared_options

    check_archive_destination(out)
    states, logs = zip(*(read_labels(TurnLog(folder)) for folder in folders), strict=True)
    alpha, scorers = shared_options([state.options for state in states], alpha, scorers)
    lessons = plan_lessons(logs, alpha, {name for own in states for name in own.options.pinned})
    lessons.check_enough(alpha)

    running.quieten_libraries()
    from croq.reports.terminal import print_fit
    from croq.runner import Runner
    from croq_agents.refit import Trainer

    trainer = Trainer(scorers, alpha, Runner(show_progress=True), device=device, dtype=dtype)
    summary = trainer.fit(lessons, out).summary
    running.log(f"Saved {out}.")
    if as_json:
        print(json.dumps(asdict(summary), indent=2, ensure_ascii=False))
    else:
        print_fit(summary)
