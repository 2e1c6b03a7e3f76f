"""The command line. Commands import what they need when run, so that --help starts quickly."""

import atexit
import gc
import io
import os
import sys

import typer

from croq.cli import cache, check, demo, evaluate, fit, options, predict
from croq_agents import cli as agent
from croq_bench import cli as bench
from ncp_tokens import cli as tokens

app = typer.Typer(
    help="Prune an LLM's options to a small set that holds the right one, then ask again.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(demo.demo)
app.command()(check.check)
app.command()(fit.fit)
app.command()(predict.prune)
app.command()(predict.answer)
app.command("eval")(evaluate.evaluate)
app.add_typer(cache.app, name="cache")
app.add_typer(agent.app, name="agent")
app.add_typer(tokens.app, name="tokens")
app.add_typer(bench.app, name="bench")


def main() -> None:
    # Imports make a million objects that live to the end. Searching them for garbage takes seconds.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    try:
        app(options.with_ray_address(sys.argv[1:]), prog_name="croq")
    except (ValueError, OSError) as error:
        if os.environ.get("CROQ_DEBUG"):
            raise
        sys.exit(f"Error: {error}")
