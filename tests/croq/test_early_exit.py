"""A pass that ends early gives the sets of a whole one."""

from collections import ChainMap

import numpy as np
import pytest
from tiny_models import deep_and_staged, half_easy

from croq import Croq
from croq.presentation import show
from croq.runner import Runner
from croq.thresholds import Thresholds

# A GPU would take these few questions in one batch, which ends only when all are sure.
EXACT = {"device": "cpu", "dtype": "float32"}


@pytest.fixture(scope="module", params=["llama3", "bart"])
def staged(tiny, request):
    with deep_and_staged():
        model = Croq(tiny[request.param], alpha=0.2, decide="reask", **EXACT)
        model.fit(half_easy(300))
    assert model.summary_.head.endswith("logits, early exit")
    return model


def test_easy_questions_skip_layers_and_get_the_same_scores(staged):
    questions = half_easy(40, seed=1) + half_easy(3, options=30, seed=2)
    chain, shown = staged.fit_.chain, list(map(show, questions))
    readings = Runner().read(staged.scorers[0], shown, chain.rounds[0].reach, "")
    ended = [own.logits is None for own in readings]
    assert 10 < sum(ended) < 40 and not any(ended[-3:])
    early, whole = (chain.score(shown, Runner(), full=full) for full in (False, True))
    for first, second in zip(early, whole, strict=True):
        assert first.scores == pytest.approx(second.scores, abs=0.05)
    sets = [own.indices for own in staged.prune(questions)]
    assert sets == [staged.prune(own).indices for own in questions]
    assert staged.evaluate(questions).mean_size == np.mean(list(map(len, sets)))


def test_a_short_pass_and_a_whole_ask_count_as_two_calls(staged, monkeypatch):
    questions = half_easy(30, seed=5)
    monkeypatch.setattr(Thresholds, "value", lambda *_: -np.inf)
    monkeypatch.setattr(staged.runner, "cache", None)
    before = staged.runner.computed
    staged.answer(questions)
    passes = staged.runner.computed - before
    assert 30 < passes < 60 and staged.evaluate(questions).llm_calls["default"] == passes


def test_short_passes_are_cached_and_serve_no_deeper_head(staged, tmp_path):
    questions, before = half_easy(30, seed=3), staged.runner.computed
    sets = staged.prune(questions)
    assert staged.runner.computed == before + 30
    staged.save(tmp_path / "fit")
    loaded = Croq.load(tmp_path / "fit", **EXACT)
    assert [own.indices for own in loaded.prune(questions)] == [own.indices for own in sets]
    assert loaded.runner.computed == 0
    scorer = loaded.scorers[0]
    readings = loaded.runner.read(scorer, list(map(show, questions)), scorer.full_reach, "")
    assert {own.reach for own in readings} == {scorer.full_reach}
    assert 0 < loaded.runner.computed < 30


def test_a_batch_of_unequal_passes_is_cached_as_each_went(staged, monkeypatch):
    scorer, shown = staged.scorers[0], list(map(show, half_easy(12, seed=4)))
    read = scorer.read
    with monkeypatch.context() as patch:
        # A Ray worker that is short of memory splits its job, and returns the parts as one.
        patch.setattr(scorer, "read", lambda *rows, **how: [ChainMap(*read(*rows, **how))])
        short = staged.runner.read(scorer, shown, staged.fit_.chain.rounds[0].reach, "")
    before = staged.runner.computed
    whole = staged.runner.read(scorer, shown, scorer.full_reach, "")
    assert {own.reach for own in whole} == {scorer.full_reach}
    assert 0 < staged.runner.computed - before == sum(own.logits is None for own in short) < 12


def test_a_named_head_never_ends_early(tiny):
    model = Croq(tiny["llama3"], alpha=0.2, dtype="float32", decide="reask", head="option")
    with deep_and_staged():
        assert model.fit(half_easy(300)).summary_.head.endswith("logits")
