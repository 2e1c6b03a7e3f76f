"""The 27-setting study, on its real architectures at toy size and on made-up data."""

import csv
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
from published import lay_out
from tiny_models import noise, write_jsonl

from croq.cache import Cache
from croq.presentation import refers_to_others
from croq.scorers.llm.model_runner import ModelRunner
from croq_bench import suites
from croq_bench.pooling import means
from croq_bench.study import comparison, experiments, questions, settings_for, tallies
from croq_bench.study.plan import Rows, read_plan
from croq_bench.study.questions import folds_of
from croq_bench.study.sources import gist, items_of

PAPER = Path(suites.__file__).with_name("paper.toml")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return lay_out(tmp_path_factory.mktemp("published"))


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(tallies, "DRAWS", 50)
    monkeypatch.setattr(questions, "FOLDS", 2)
    monkeypatch.setattr(questions, "REPEATS", 1)


def suite_file(path, models, more="", rows=32):
    path.write_text(
        f"models = {json.dumps(models)}\n"
        f"rows = {{ train = {rows}, calibrate = 20, test = 15 }}\n{more}"
    )
    return path


@pytest.mark.parametrize("name", ["paper", "small"])
def test_27_settings_are_listed(cli, name):
    listed = json.loads(cli("bench", "list", name, "--json").out)
    assert len(listed) == 27 and {row["options"] for row in listed} == {4, 10, 15}


def test_paper_runs_on_its_three_architectures(cli, tiny, folder, tmp_path, quick, monkeypatch):
    text = PAPER.read_text().replace("= 4000", "= 32").replace("= 1000", "= 20")
    for name, own in zip(read_plan(PAPER).models, ("phi3", "llama3", "gemma2"), strict=True):
        text = text.replace(name, tiny[own])
    (suite := tmp_path / "paper.toml").write_text(text)
    monkeypatch.setattr(experiments, "ALPHAS", (0.01, 0.5))
    monkeypatch.setattr(experiments, "ROUNDS", (2,))
    run = ["bench", "run", suite, "--data-dir", folder, "--out", tmp_path]
    # Each architecture, data set and number of options runs once, and then each experiment.
    for model, dataset, options in (("phi3", "mmlu", 4), ("llama3", "toolalpaca", 10)):
        assert not cli(*run, "--model", model, "--dataset", dataset, "--options", options).code
    assert not cli(*run, "--model", "gemma2", "--dataset", "truthfulqa", "--options", 15).code
    parts = ["--part", "alpha", "--part", "rounds", "--part", "ablation"]
    assert not cli(*run, "--model", "phi3", *parts).code

    suite.unlink()
    table = json.loads(cli("bench", "report", suite, "--out", tmp_path, "--json").out)
    assert {row["part"] for row in table} == {"main", "distractors", "alpha", "rounds", "ablation"}
    main = [row for row in table if row["part"] == "main"]
    assert [row["head"] for row in main if row["method"] != "croq"] == ["none", "mlp"] * 3
    assert all(row["floor"] <= row["coverage"] and row["control size"] >= 1 for row in main)
    assert all(row["size low"] <= row["size"] <= row["size high"] for row in main)
    removed = {row["k"]: row["accuracy"] for row in table if row["part"] == "distractors"}
    assert list(removed) == list(range(15)) and removed[0] < removed[14] == 1
    assert (tmp_path / "paper/report.html").read_text().count("<img") == 6
    assert "3 of 27 settings" in (tmp_path / "paper/report.md").read_text()
    with (tmp_path / "paper/results.csv").open(encoding="utf-8-sig") as file:
        assert {"part", "model", "seed", "method", "metric", "value"} < {*next(csv.reader(file))}
    made = json.loads(next(tmp_path.glob("paper/runs/*")).read_text())
    assert (
        made["versions"]["torch"] and made["setting"]["seed"] == 0 and "float" in made["hardware"]
    )


def test_all_that_is_out_of_reach_is_named_before_any_pass(
    cli, tiny, folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(ModelRunner, "start_batch", lambda *_, **__: pytest.fail("a pass ran"))
    empty = [tmp_path / "first", tmp_path / "second"]
    for path in empty:
        path.mkdir()
    suite = suite_file(tmp_path / "own.toml", [tiny["phi3"], *map(str, empty)])
    run = cli("bench", "run", suite, "--data-dir", folder, "--out", tmp_path)
    assert run.code == 1 and all(f"{path} has no config.json" in run.err for path in empty)


def test_a_failed_setting_stops_no_other(cli, tiny, tmp_path, quick, monkeypatch):
    write_jsonl(tmp_path / "<b>own.jsonl", noise(620))
    more = 'datasets = ["<b>own.jsonl"]\noptions = [2, 3, 5]'
    suite = suite_file(tmp_path / "own.toml", [tiny["gpt2"]], more)
    main = comparison.main
    with monkeypatch.context() as patch:
        patch.setattr(comparison, "main", lambda b: main(b) if b.setting.options != 3 else 1 / 0)
        first = cli("bench", "run", suite, "--out", tmp_path)
    assert first.code == 1 and "1 of 3 settings failed" in first.err and "2 of 3" in first.out
    assert "ZeroDivisionError" in first.err and " left\n" in first.err
    assert "<b>" not in (tmp_path / "own/report.html").read_text()
    second = cli("bench", "run", suite, "--out", tmp_path)
    assert not second.code and "2 of 3 settings are done" in second.err

    quick_try = cli("bench", "run", suite, "--out", tmp_path, "--options", 2, "--limit", 30)
    assert "With limit 30: 1 of 3 settings" in quick_try.out
    assert "- 3 of 3 settings" in (tmp_path / "own/report.md").read_text()

    suite.write_text(suite.read_text() + "\nalpha = 0.2")
    assert "made with other alpha" in cli("bench", "run", suite, "--out", tmp_path).err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('model = ["a"]', "models: Field required"),
        ('models = ["a"]\noptions = [1]', "options.0"),
        ('models = ["a"]\ndatasets = ["gone.csv"]', "there is no file"),
        ("models = [", "Give a TOML file"),
    ],
)
def test_a_faulty_suite_file_is_explained(cli, tmp_path, text, message):
    (tmp_path / "own.toml").write_text(text)
    assert message in cli("bench", "list", tmp_path / "own.toml").err


def test_p_values_are_corrected_for_settings_not_yet_run():
    labels = next(settings_for(read_plan(PAPER))).labels() | {"method": "croq"}
    rows = [
        labels | {"options": options, "metric": metric, "value": value}
        for options, p in ((4, 0.001), (10, 0.002))
        for metric, value in (("size p", p), ("comparisons", 27))
    ]
    assert [row["size p"] for row in means(rows)] == pytest.approx([0.027, 0.052])
    assert means(rows, lambda row: row["options"] == 10)[0]["size p"] == pytest.approx(0.052)


@pytest.mark.parametrize("dataset", ["mmlu", "truthfulqa", "toolalpaca"])
def test_questions_are_honest(public_data, dataset):
    items = items_of(dataset, public_data)
    source = {(own.question, own.right): own for own in items}
    narrow, wide = (folds_of(items, n, 4, Rows(), 0, None)[0] for n in (4, 15))
    assert len(wide.test) >= 300 or dataset == "toolalpaca"
    assert len({row.id for row in wide.train + wide.calibrate + wide.test}) == sum(
        map(len, (wide.train, wide.calibrate, wide.test))
    )
    rows = wide.train + wide.calibrate + wide.test
    splits = [wide.train, wide.calibrate, wide.test] if dataset != "toolalpaca" else [rows]
    fewer = {row.id: row for row in narrow.train + narrow.calibrate + narrow.test}
    for split in splits:
        answers = {row.options[row.answer[0]] for row in split}
        for row in split:
            item = source[row.question, row.options[row.answer[0]]]
            right = {gist(own) for own in (item.right, *item.also_right)}
            assert len(set(map(gist, row.options))) == 15
            assert sum(gist(own) in right for own in row.options) == 1
            assert not any(map(refers_to_others, row.options))
            assert set(fewer[row.id].options) < set(row.options)
            added = set(row.options) - set(item.wrong)
            assert added <= answers and not any("no comment" in own.lower() for own in added)
    assert len({row.answer for row in rows}) == 15


def test_toolalpaca_asks_for_the_first_call_and_reads_the_training_file(tmp_path):
    lay_out(tmp_path)
    api = {
        "Name": "Pets",
        "Function_Projection": dict.fromkeys(["find", "feed", "walk"]),
        "Function_Description": {"find": "Find a pet.\nParameters: {}", "components": "no tool"},
        "Instances": [
            {"input": "Feed Rex", "intermediate_steps": [[["find", "{}"], ""], [["feed", ""], ""]]},
            {"input": "Which one?", "intermediate_steps": [[["getDetails", "{}"], ""]]},
            {"error": "timed out"},
        ],
    }
    (tmp_path / "toolalpaca/train_data.json").write_text(json.dumps([api]))
    (item,) = (own for own in items_of("toolalpaca", tmp_path) if "Pets" in own.question)
    assert item.question == "API: Pets\nInstruction: Feed Rex"
    assert (item.right, item.also_right) == ("find: Find a pet.", ("feed",))


COUNTING = """
import sys
from croq.cli import main
from croq.scorers.llm.model_runner import ModelRunner
run = ModelRunner.start_batch
def counted(self, prompts, reach):
    print(len(prompts), file=open("passes", "a"), flush=True)
    return run(self, prompts, reach)
ModelRunner.start_batch = counted
main()
"""


def test_a_killed_run_repeats_at_most_one_batch(
    cli, tiny, folder, tmp_path, empty_cache, monkeypatch
):
    suite = suite_file(tmp_path / "own.toml", [tiny["gpt2"]], 'datasets = ["mmlu"]', rows=100)
    run = ["bench", "run", suite, "--data-dir", folder, "--options", "10", "--json"]
    with subprocess.Popen([sys.executable, "-c", COUNTING, *run], cwd=tmp_path) as process:
        while process.poll() is None and Cache().entries() < 30:
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -9
    started = list(map(int, (tmp_path / "passes").read_text().split()))

    sizes, forward = [], ModelRunner.start_batch
    monkeypatch.setattr(
        ModelRunner,
        "start_batch",
        lambda own, p, reach: sizes.append(len(p)) or forward(own, p, reach),
    )
    resumed = cli(*run, "--out", tmp_path / "results").out
    twice, sizes[:] = sum(started) + sum(sizes), []
    Cache().clear()
    assert cli(*run, "--out", tmp_path / "again").out == resumed
    assert twice - sum(sizes) in (0, started[-1])
