import csv
import json
import re
import subprocess
import sys

import openpyxl
import pytest
from tiny_models import SMALL_T5, noise, write_jsonl

from croq import Croq, Question, read_questions

NASTY = "<script>alert(1)</script> [bold]x[/bold] \x1b[31m {{ 7*7 }}"


@pytest.fixture
def folder(tmp_path, monkeypatch, tiny):
    """A working folder with labelled.jsonl, new.jsonl and fit.croq."""
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "labelled.jsonl", noise(60))
    write_jsonl(tmp_path / "new.jsonl", noise(30, seed=1))
    Croq(tiny["llama3"], head="none", decide="reask", alpha=0.3).fit(noise(60)).save("fit.croq")
    return tmp_path


def test_help_and_check_import_no_model_library(folder):
    for arguments in (["--help"], ["check", "labelled.jsonl"]):
        run = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "croq", *arguments],
            capture_output=True,
            text=True,
        )
        assert run.returncode == 0 and "typer" in run.stderr
        assert not re.search(r"\| +(torch|sklearn|transformers|pandas)$", run.stderr, re.MULTILINE)


def test_check_reports_and_remarks_but_succeeds(cli, folder):
    (folder / "q.csv").write_text("question,A,B,C,answer\nq,x,y,All of the above,c\nr,x,x,z,a\n")
    run = cli("check", "q.csv")
    assert run.code == 0
    assert re.search(r"refers to others +1", run.out) and re.search(r"twin options +1", run.out)
    assert "needs at least 19" in run.out
    assert [json.loads(line) for line in cli("check", "q.csv", "--rows").out.splitlines()] == [
        {"question": "q", "options": ["x", "y", "All of the above"], "answer": [2]},
        {"question": "r", "options": ["x", "x", "z"], "answer": [0]},
    ]


def test_fit_prints_its_split_and_passes_its_flags_on(cli, folder, tiny):
    (folder / "prompt.txt").write_text("{question}\n{options}\n")
    run = cli(
        *(
            "fit",
            "labelled.jsonl",
            "--calibrate",
            "new.jsonl",
            "--out",
            "f",
            "--scorer",
            tiny["phi3"],
        ),
        *("--chooser", tiny["gpt2"], "--alpha", 0.1, "--head", "mlp", "--cross-entropy", 0),
        *("--prompt", "prompt.txt", "--seed", 3, "--need", "all"),
    )
    assert "60 trained and 30 calibrated" in run.out and "95% cover 77.9%" in run.out
    model = Croq.load("f")
    settings = model.settings
    assert (settings.alpha, settings.head, settings.seed, settings.need) == (0.1, "mlp", 3, "all")
    assert settings.objective.cross_entropy == 0
    assert (model.scorers[0].prompt, model.chooser.scorer.model.name) == (
        "{question}\n{options}",
        tiny["gpt2"],
    )


def test_cross_validation(cli, folder, tiny):
    command = ["fit", "labelled.jsonl", "--out", "f", "--scorer", tiny["llama3"], "--head", "prior"]
    assert json.loads(cli(*command, "--cv", 3, "--json").out)["cross_validation"]["questions"] == 60
    assert "Cross-validated" in cli(*command, "--cv", 3).out


def test_prune_answer_and_eval_match_the_library(cli, folder):
    model = Croq.load("fit.croq")
    decisions = model.answer("new.jsonl")
    pruned, answered = (
        [json.loads(line) for line in cli(name, "fit.croq", "new.jsonl", "--json").out.splitlines()]
        for name in ("prune", "answer")
    )
    assert [row["indices"] for row in pruned] == [own.shortlist.indices for own in decisions]
    assert [row["index"] for row in answered] == [own.index for own in decisions]
    figures, result = (
        json.loads(cli("eval", "fit.croq", "new.jsonl", "--json").out),
        model.evaluate("new.jsonl"),
    )
    for name in (
        "questions",
        "coverage",
        "mean_size",
        "accuracy",
        "accuracy_once",
        "accuracy_reask",
    ):
        assert figures[name] == getattr(result, name)
    text = cli("eval", "fit.croq", "new.jsonl").out
    assert all(
        word in text for word in (f"{result.coverage:.1%}", "Re-asked", "LLM calls", "By set size")
    )


def test_ask_prints_users_text_as_text(cli, folder):
    run = cli("answer", "fit.croq", "--ask", NASTY, "--option", "[red]a", "--option", "[red]b")
    assert "[bold]x[/bold]" in run.out and "[red]" in run.out and "\x1b" not in run.out


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx", "jsonl", "json", "parquet"])
def test_out_keeps_the_rows_their_order_and_their_columns(cli, folder, suffix):
    from croq.readers import load_table

    (folder / "q.csv").write_text("note;Question;A;B\n007;Zwölf?;-5;1.50\n;Eins?;None;y\n", "utf-8")
    assert cli("answer", "fit.croq", "q.csv", "--out", f"out.{suffix}").code == 0
    assert read_questions(f"out.{suffix}") == read_questions("q.csv")
    rows = load_table(f"out.{suffix}").rows
    assert rows[0]["note"] == "007"
    assert [row["croq_answer"] for row in rows] == [
        d.option for d in Croq.load("fit.croq").answer("q.csv")
    ]


def test_out_writes_no_formula(cli, folder):
    write_jsonl(folder / "q.jsonl", [Question("=1+1", ["@x", "+y"], 0)])
    for name in ("out.csv", "out.xlsx"):
        cli("answer", "fit.croq", "q.jsonl", "--out", name)
    _, cells = csv.reader((folder / "out.csv").read_text().splitlines())
    assert cells[0] == "'=1+1" and not any(cell.startswith(("=", "@", "+")) for cell in cells)
    assert read_questions("out.csv") == read_questions("q.jsonl")
    cell = openpyxl.load_workbook("out.xlsx").active["A2"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")


def test_the_report_is_self_contained_and_escapes_the_missed_questions(cli, folder):
    write_jsonl(
        folder / "q.jsonl", [Question(NASTY + q.question, q.options, q.answer) for q in noise(30)]
    )
    assert cli("eval", "fit.croq", "q.jsonl", "--report", "page.html").code == 0
    page = (folder / "page.html").read_text("utf-8")
    assert page.count('src="data:image/svg+xml') == page.count("src=") == 4
    assert "<script" not in page and "href=" not in page
    assert "&lt;script&gt;" in page and "{{ 7*7 }}" in page


def test_cache_size_and_clear(cli, folder, empty_cache):
    cli("prune", "fit.croq", "new.jsonl")
    (empty_cache / "mine.txt").write_text("keep")
    assert int(cli("cache", "size").out.split()[0]) >= 30
    assert cli("cache", "clear").code == 0
    assert cli("cache", "size").out.startswith("0 entries")
    assert [path.name for path in empty_cache.iterdir()] == ["mine.txt"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("check absent.csv", "There is no file absent.csv"),
        ("prune absent.croq new.jsonl", "There is no file absent.croq"),
        ("prune new.jsonl new.jsonl", "is damaged, or is not a file that croq saved"),
        ("prune fit.croq", "Give either DATA"),
        ("prune fit.croq new.jsonl --out new.jsonl", "also an input"),
        ("prune fit.croq new.jsonl --out a.pdf", "Cannot tell a format"),
        ("prune fit.croq new.jsonl --quantize 8bit", "its quantize was"),
        ("prune fit.croq new.jsonl --device tpu9", "device='tpu9' is unknown"),
        ("eval fit.croq labelled.jsonl", "none is left"),
        ("fit new.jsonl --out f --scorer MODEL --alpha 0.01", "needs at least 99"),
        ("fit new.jsonl --out f --scorer MODEL --alpha 5", "outside (0, 1)"),
        ("fit new.jsonl --out f --scorer ./no/such/model", "There is no model"),
        ("fit new.jsonl --out f --scorer MODEL --prompt absent.txt", "neither a UTF-8 file"),
        ("fit new.jsonl --out labelled.jsonl", "would be lost"),
        ("eval fit.croq new.jsonl --report labelled.jsonl", "would be lost"),
        ("fit new.jsonl --out f --scorer MODEL --cv 2", "With one fold of 2 held out"),
        ("fit new.jsonl --out absent/f", "there is no folder absent"),
        ("fit new.jsonl --out new.jsonl", "also an input"),
    ],
)
def test_bad_input_gets_one_message(cli, folder, tiny, command, message):
    run = cli(*(tiny["llama3"] if word == "MODEL" else word for word in command.split()))
    assert (run.code, run.out) == (1, "")
    (line,) = run.err.splitlines()
    assert message in line


def test_the_demo(cli):
    run = cli("demo", "--scorer", SMALL_T5, "--limit", 80)
    assert run.code == 0
    assert all(
        word in run.out for word in ("model-written", "keep", "drop", "Coverage", "Asked once")
    )


def test_the_example_is_large_and_varied(requests):
    assert len({question.question for question in requests}) >= 600
    assert {len(set(question.options)) for question in requests} == {10}
    assert len({question.options[question.answer[0]] for question in requests}) == 60
