"""Run the docs' examples, with a small model and a cut of the example data."""

import re
import shlex
from importlib import import_module
from pathlib import Path

import pytest
from tiny_models import SMALL_EMBEDDER, SMALL_T5, SMALL_WRITER
from typer.main import get_command

from croq import Request, example, read_catalogue, specs
from croq.cli import app
from croq_bench.scripted import ScriptedModel, asking, tools_of

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXPORT = "croq demo --export example"


class Refunding(ScriptedModel):
    """Stands in for the reader's chat model."""

    def _generate(self, messages, *arguments, **bound):
        request = asking(Request(messages[0].text, "refund_payment"))
        return super()._generate([request, *messages[1:]], **bound)


def examples(page):
    text = page.read_text("utf-8").replace("google/flan-t5-base", SMALL_T5)
    text = text.replace("openai-community/gpt2", SMALL_WRITER)
    return re.findall(r"^```(bash|python)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, cli, tmp_path, monkeypatch, request):
    def run(line):
        program, *arguments = shlex.split(line + " --limit 120" * (line == EXPORT))
        result = cli(*arguments)
        assert (program, result.code) == ("croq", 0), result.err

    monkeypatch.chdir(tmp_path)
    if page.name != "README.md":
        monkeypatch.setattr(specs, "DEFAULT_EMBEDDERS", SMALL_EMBEDDER)
    code = "".join(block for _, block in examples(page))
    if "cache clear" in code:
        request.getfixturevalue("empty_cache")
    if EXPORT not in code:
        run(EXPORT)
    names = {"llm": Refunding(), "tools": tools_of(read_catalogue(example.tools()))}
    for language, block in examples(page):
        if language == "python":
            exec(block, names)
        else:
            for line in block.splitlines():
                run(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w/.]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
        assert anchor in ["", *(heading.lower().replace(" ", "-") for heading in headings)]


def test_the_reference_names_every_export_and_command():
    text = (ROOT / "docs/reference.md").read_text("utf-8")
    packages = ("cpopt", "croq", "croq_agents", "ncp_tokens")
    names = [name for package in packages for name in import_module(package).__all__]
    for name, command in get_command(app).commands.items():
        names += [f"croq {name} {own}".strip() for own in getattr(command, "commands", [""])]
    assert [name for name in names if f"`{name}`" not in text] == []
