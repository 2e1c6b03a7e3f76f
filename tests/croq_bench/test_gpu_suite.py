"""The gpu suite, with small models on the CPU. No test here judges a time."""

import json

import pytest

from croq import example
from croq_bench.speed import gpu_questions, random_models


def test_gpu_suite_refuses_a_cpu(cli, tmp_path):
    run = cli("bench", "run", "gpu", "--data-dir", tmp_path, "--out", tmp_path, "--device", "cpu")
    assert run.code == 1
    assert "needs a CUDA GPU" in run.err


def test_build_questions_returns_distinct_labelled_questions():
    originals = example.questions()[:30]
    questions = gpu_questions.build_questions(originals, 70)
    assert len({question.question for question in questions}) == 70
    assert {len(set(question.options)) for question in questions} == {10}
    answers = [question.options[question.answer[0]] for question in questions]
    assert answers[30:60] == answers[:30]


def test_gpu_suite_counts_the_work_of_each_way(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(random_models, "DEVICE_TYPES", ("cpu",))
    monkeypatch.setitem(
        random_models.ARCHITECTURES, "Llama-3-8B", ("llama", (16, 32, 6, 2, 1, 8000))
    )
    monkeypatch.setattr("torch.compile", lambda function, **_: function)
    options = ["--data-dir", tmp_path, "--out", tmp_path, "--device", "cpu", "--limit", 60]
    run = cli("bench", "run", "gpu", "--model", "Llama-3-8B", *options, "--json")
    assert run.code == 0, run.err
    rows = json.loads(run.out)
    assert {row["part"] for row in rows} == {"prune", "fit", "generate"}
    work = {row["method"]: row["TFLOP/s"] * row["seconds"] for row in rows if "TFLOP/s" in row}
    every_layer = work["60 questions: prune, every layer"]
    assert 0.75 < every_layer / work["60 questions: compiled loop"] < 0.95
    assert work["60 questions: prune, half depth"] / every_layer == pytest.approx(0.43, abs=0.05)
