"""The speed suite's peers do the work that croq does. No test here judges a time."""

import json

import numpy as np
import pytest
import torch
from published import lay_out
from scipy.special import log_softmax
from tiny_models import SMALL_T5, noise
from token_models import lines

from croq import Croq
from croq.kernels import has_onednn
from croq.presentation import show
from croq.prompts import DEFAULT_PROMPT
from croq.runner import Runner
from croq.scorers.base import LOGITS_ONLY
from croq_bench.speed import clock, questions, steps
from croq_bench.speed.plain import Loop
from croq_bench.suites import speed
from ncp_tokens import ConformalSampler
from ncp_tokens.network import read
from ncp_tokens.texts import Corpus


@pytest.mark.parametrize("name", ["llama3", SMALL_T5])
def test_the_plain_loop_gets_croqs_logits(tiny, name):
    source, rows = tiny.get(name, name), list(map(show, noise(5)))
    (scorer,) = Croq(source, dtype="float32").scorers
    ours = [own.logits for own in Runner().read(scorer, rows, LOGITS_ONLY, "")]
    loop = Loop.of(source, "cpu", "float32", DEFAULT_PROMPT)
    theirs = loop([(own.text, own.options) for own in rows], 2)
    assert log_softmax(theirs, 1) == pytest.approx(np.array(ours), abs=5e-3)


def test_the_papers_recipe_gives_the_knn_sets(tiny):
    settings = {"method": "knn", "dimensions": 0, "dtype": "float32", "knn_temperature": 50}
    sampler = ConformalSampler(tiny["gpt2"], 0.5, **settings).fit(lines(200, 0))
    chunk, *_ = read(sampler.network, list(sampler.encoder.windows(Corpus(lines(5, 1)))))
    step = sampler, chunk.hidden, chunk.distributions.log_p
    ours, theirs = steps._ours(*step), steps.papers_recipe(*step)
    # Lines that begin alike tie as neighbours, and each search breaks ties its own way.
    assert torch.logical_xor(ours, theirs).sum(1).median() == 0 and not ours.all()


def test_a_race_is_against_the_fastest_peer(monkeypatch):
    monkeypatch.setattr(clock, "seconds", lambda way: way())
    found = dict(clock.race("x", {"ours": lambda: 1}, {"slow": lambda: 8, "fast": lambda: 3}, 3))
    assert found["x: ours"] == {"seconds": 1, "times faster": 3}


def test_the_parts_with_a_local_model_run(cli, tiny, tmp_path, monkeypatch):
    places = ("questions", [("mmlu", tiny["llama3"], 4)])
    monkeypatch.setattr(speed, "PARTS", {"prune": places, "prefix": places})
    monkeypatch.setattr(questions, "_harness", lambda loop: loop)
    folders = ["--data-dir", lay_out(tmp_path), "--out", tmp_path]
    rows = json.loads(cli("bench", "run", "speed", *folders, "--limit", 30, "--json").out)
    assert sum(row.get("seconds", 0) > 0 for row in rows) == (
        16 if has_onednn(torch.device("cpu")) else 12
    )
