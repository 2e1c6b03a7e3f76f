"""Ray looks up outside addresses, so it runs only in a network namespace with loopback alone."""

import json
from pathlib import Path

import pytest
from tiny_models import half_easy, noise, write_jsonl

from croq import Question
from croq.cli.options import with_ray_address


def test_two_nodes_give_the_sets_of_one_process_though_a_worker_is_killed(
    isolated, tiny, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    alike = [Question("amber " * 90 + q.question, q.options, q.answer) for q in noise(20, seed=1)]
    rows = half_easy(130) + noise(2, options=30) + alike
    data = write_jsonl(tmp_path / "data.jsonl", rows)
    done = isolated(Path(__file__).with_name("on_two_nodes.py"), tiny["llama3"], data)
    found = json.loads(done.stdout.splitlines()[-1])
    assert found["on ray"] == found["alone"] and len({len(own) for own, _ in found["alone"]}) > 1
    assert found["nodes"] == 2 and found["passes here"] == 0
    assert done.stderr.count("A Ray worker died") == 1
    assert "takes" in found["error"] and "tokens" in found["error"]


def test_a_cluster_that_croq_starts_cannot_ask_where_it_runs(isolated):
    found = json.loads(isolated(Path(__file__).with_name("on_own_cluster.py")).stdout)
    assert found == {"usage module": False, "worker": True}


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("fit data.csv --ray", "fit data.csv --ray=local"),
        ("fit --ray data.csv", "fit --ray=local data.csv"),
        ("fit --ray --out a:1", "fit --ray=local --out a:1"),
        ("fit --ray head:6379", "fit --ray head:6379"),
        ("fit --ray ray://head", "fit --ray ray://head"),
        ("fit --ray auto", "fit --ray auto"),
    ],
)
def test_the_address_is_optional(typed, meant):
    assert with_ray_address(typed.split()) == meant.split()
