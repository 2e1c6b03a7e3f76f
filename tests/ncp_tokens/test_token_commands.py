"""`croq tokens`."""

import json

import pytest
from token_models import lines

from ncp_tokens import ConformalSampler
from ncp_tokens.settings import METHODS


@pytest.fixture
def folder(tmp_path, monkeypatch, cli, writers):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("a.txt", "b.txt")):
        (tmp_path / name).write_text("\n".join(lines(200, seed)))
    done = cli("tokens", "fit", "a.txt", "--model", writers["opt"], "--out", "s", "--alpha", 0.3)
    assert done.code == 0 and "held out" in done.out
    return tmp_path


def test_eval_gives_the_librarys_figures_and_a_page(folder, cli):
    found = json.loads(cli("tokens", "eval", "s", "b.txt", "--json", "--report", "r.html").out)
    expected = ConformalSampler.load("s").evaluate("b.txt")
    for name in ("coverage", "mean_size", "worst_entropy_coverage", "ssc", "ecg"):
        assert found[name] == getattr(expected, name)
    assert found["alpha"] == 0.3 and set(found["methods"]) == set(METHODS)
    assert (folder / "r.html").read_text().count("<img") == 2
    table = cli("tokens", "eval", "s", "b.txt", "--method", "KNN", "--alpha", 0.5).out
    assert "aim of 50%" in table and "nucleus" not in table


def test_generate_shades_and_keeps_text_as_text(folder, cli):
    prompt = "<script>[red]{{x}}\x1b[2J"
    command = ("tokens", "generate", "s", "--prompt", prompt, "--seed", 2)
    found = json.loads(cli(*command, "--json").out)
    expected = ConformalSampler.load("s").sample(prompt, seed=2)
    assert (found["text"], found["set_sizes"]) == (expected.text, expected.set_sizes)
    assert "\x1b" not in cli(*command).out
    shaded = cli(*command, "--shade", "--report", "p.html")
    assert shaded.out.startswith("<script>[red]{{x}}") and "\x1b[2J" not in shaded.out
    assert "48;5;" in shaded.out and "Tokens in the set" in shaded.err
    page = (folder / "p.html").read_text()
    assert "<script>" not in page
    assert all(f'"Set size {own.set_size}"' in page for own in expected.tokens if own.text)


def test_translation_takes_sources_and_languages(folder, cli, writers):
    fit = (
        "tokens",
        "fit",
        "a.txt",
        "--source",
        "b.txt",
        "--model",
        writers["m2m100"],
        "--out",
        "t",
    )
    assert cli(*fit, "--source-lang", "ja", "--target-lang", "en").code == 0
    assert "--source" in cli("tokens", "eval", "t", "b.txt").err
    assert cli("tokens", "eval", "t", "b.txt", "--source", "a.txt", "--method", "local").code == 0
    done = cli("tokens", "generate", "t", "--prompt", "RIVER", "--max-new-tokens", 5)
    assert done.code == 0 and "RIVER" not in done.out


def test_no_command_loses_a_file(folder, cli, writers):
    (folder / "news.de").write_text("Fluss")
    for command in (
        ("fit", "a.txt", "--model", writers["opt"], "--out", "news.de"),
        ("fit", "a.txt", "--model", writers["opt"], "--out", "a.txt"),
        ("eval", "s", "b.txt", "--report", "news.de"),
        ("generate", "s", "--prompt", "a", "--report", "s"),
    ):
        assert "would be lost" in cli("tokens", *command).err
    assert (folder / "news.de").read_text() == "Fluss"
