import csv
import json

import numpy as np
import pytest
from tiny_models import SMALL_EMBEDDER

from croq import example, specs
from croq_bench import baselines, data
from croq_bench.data import draw


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The demo's requests, laid out as MetaTool's files are."""
    root = tmp_path_factory.mktemp("data")
    (root / "metatool").mkdir()
    (root / "metatool/plugin_des.json").write_text(json.dumps(example.tools()))
    (root / "metatool/multi_tool_query_golden.json").write_text("[]")
    files = example.files_to_try()
    with (root / "metatool/all_clean_data.csv").open("w", newline="", encoding="utf-8") as file:
        rows = (row.values() for row in files["requests.csv"] + files["new-requests.csv"])
        csv.writer(file).writerows([["Query", "Tool"], *rows])
    return root


def test_a_run_resumes_and_reports(cli, folder, tmp_path, monkeypatch):
    from croq_bench.suites import routing

    monkeypatch.setattr(specs, "DEFAULT_EMBEDDERS", SMALL_EMBEDDER)
    monkeypatch.setattr(routing, "CALIBRATE", 100)
    chosen = [own for own in routing.settings() if (own.part, own.training) == ("sizes", 200)]
    monkeypatch.setattr(routing, "settings", lambda: chosen)
    run = ["bench", "run", "routing", "--data-dir", folder, "--out", tmp_path, "--json"]
    assert "0 of 1 settings are done" in cli(*run, "--seed", 0).err
    second = cli(*run, "--seed", 0, "--seed", 1)
    assert "1 of 2 settings are done" in second.err
    table = {row["method"]: row for row in json.loads(second.out)}
    assert table.keys() == {"croq", "peer", "peer, our embedders", "top-k", "BM25"}
    assert all(row["seeds"] == 2 and row["seeds covered"] == 1 for row in table.values())
    assert table["croq"]["size"] < table["top-k"]["size"] < table["BM25"]["size"]
    with (tmp_path / "routing/results.csv").open() as file:
        tidy = [
            row
            for row in csv.DictReader(file)
            if (row["method"], row["metric"]) == ("croq", "size")
        ]
    assert np.mean([float(row["value"]) for row in tidy]) == pytest.approx(table["croq"]["size"])
    assert "| croq |" in cli("bench", "report", "routing", "--out", tmp_path).out


def test_the_agents_suite_sets_croq_beside_tool_search(cli, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(specs, "DEFAULT_EMBEDDERS", SMALL_EMBEDDER)
    monkeypatch.setattr(data, "draw", lambda rows, *_: draw(rows, 100, 100, 40, 0))
    run = ["bench", "run", "agents", "--data-dir", folder, "--out", tmp_path, "--json"]
    table = {
        row["method"]: row for row in json.loads(cli(*run, "--part", "fitted", "--seed", 0).out)
    }
    ours, search = table["croq"], table["ToolSearchMiddleware, BM25, k=5"]
    assert ours["seeds covered"] == ours["served in the end"] == 1
    assert (
        ours["miss rate"] < search["miss rate"]
        and ours["extra LLM calls"] < search["extra LLM calls"]
    )


def test_the_agents_suite_learns_on_public_data(cli, public_data, tmp_path, monkeypatch):
    monkeypatch.setattr(specs, "DEFAULT_EMBEDDERS", SMALL_EMBEDDER)
    run = ["bench", "run", "agents", "--data-dir", public_data, "--out", tmp_path, "--json"]
    (row,) = json.loads(cli(*run, "--part", "learning", "--seed", 0, "--limit", 170).out)
    assert row["pruning starts"] < 150 and row["most tools"] == 128 and row["seeds covered"] == 1


def test_listing_and_filters(cli):
    listed = json.loads(cli("bench", "list", "routing", "--json").out)
    assert {"metatool", "clinc150", "bfcl"} <= {row["dataset"] for row in listed}
    filters = ["--model", "flan-t5-base", "--options", 4, "--json"]
    (only,) = json.loads(cli("bench", "list", "multiple-choice", *filters).out)
    assert (only["model"], only["dataset"], only["options"]) == ("google/flan-t5-base", "mmlu", 4)
    assert "No setting passes" in cli("bench", "list", "routing", "--dataset", "x").err


def test_missing_data_is_refused_before_any_work(cli, folder, tmp_path):
    run = cli("bench", "run", "routing", "--data-dir", folder, "--out", tmp_path / "out")
    assert "clinc150/data_full.json" in run.err and not (tmp_path / "out").exists()


def test_bm25_matches_a_worked_example():
    scores = baselines.bm25(["cat cat dog", "dog"], ["cat"])
    assert scores[0] == pytest.approx([np.log(2) * 2 * 2.5 / (2 + 1.5 * (0.25 + 0.75 * 1.5)), 0])


@pytest.mark.parametrize("name", data.ROUTING)
def test_the_splits_of_the_public_data_share_no_request(public_data, name):
    tools, requests = data.ROUTING[name](public_data)
    splits = data.draw(requests, 150, 150, 3000, seed=0)
    texts = [own.question for own in splits.train + splits.calibrate + splits.test]
    assert len(set(texts)) == len(texts) > 450
    assert {tool for own in requests for tool in own.tools} <= set(tools.names)
