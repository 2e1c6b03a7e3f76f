import math
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tiny_models import SMALL_T5, noise

from cpopt.metrics import coverage_floor
from croq import Croq, CroqError, Question, thresholds


@pytest.fixture(scope="module")
def fitted(requests):
    """A default fit of a real model; the next 160 requests are left for testing."""
    return Croq(SMALL_T5).fit(requests[:420])


def shuffled(question, rng):
    options = rng.sample(question.options, len(question.options))
    return Question(question.question, options, question.options[question.answer[0]])


def test_the_default_fit_of_a_real_model_is_smaller_and_more_accurate(fitted, requests):
    result = fitted.evaluate(requests[420:580])
    assert result.coverage >= coverage_floor(210, 160, 0.05)
    assert result.mean_size < 0.7 * result.raw_mean_size
    assert result.accuracy > result.accuracy_once + 0.15
    assert max(result.p_values.values()) < 0.01


def test_the_evaluation_describes_what_prune_and_answer_return(fitted, requests):
    test = requests[420:580]
    result, decisions = fitted.evaluate(test), fitted.answer(test)
    pairs = list(zip(test, decisions, strict=True))
    assert [decision.shortlist for decision in decisions] == fitted.prune(test)
    assert result.accuracy == np.mean([d.index in q.answer for q, d in pairs])
    assert result.coverage == np.mean([q.answer[0] in d.shortlist.indices for q, d in pairs])
    assert result.mean_size == np.mean([len(d.shortlist) for d in decisions])
    assert len(result.misses) == round(160 * (1 - result.coverage))
    assert all(d.option == q.options[d.index] in d.shortlist.options for q, d in pairs)
    (point,) = (point for point in result.sweep if point.alpha == 0.05)
    assert (point.coverage, point.mean_size) == pytest.approx((result.coverage, result.mean_size))
    assert sum(own.questions for own in result.by_size) == result.llm_calls["once"] == 160


def test_the_raw_figures_are_those_of_a_fit_without_a_head(requests):
    train, calibrate, test = requests[:210], requests[210:420], requests[420:460]
    result = (
        Croq(SMALL_T5, head="prior", decide="reask").fit(train, calibrate=calibrate).evaluate(test)
    )
    raw = Croq(SMALL_T5, head="none", decide="reask").fit(calibrate).prune(test)
    assert result.raw_mean_size == pytest.approx(np.mean([len(kept) for kept in raw]))


@pytest.mark.parametrize("head", ["none", "prior", "mlp", "option"])
def test_a_file_with_the_answer_always_first_covers_shuffled_questions(requests, head):
    first = [
        Question(q.question, sorted(q.options, key=q.options[q.answer[0]].__ne__), 0)
        for q in requests[:420]
    ]
    model = Croq(SMALL_T5, head=head, decide="reask").fit(first)
    test = [shuffled(question, random.Random(n)) for n, question in enumerate(requests[420:580])]
    hits = [q.answer[0] in kept.indices for q, kept in zip(test, model.prune(test), strict=True)]
    assert np.mean(hits) >= coverage_floor(model.summary_.calibration, 160, 0.05)


@pytest.mark.parametrize("head", ["mlp", "option"])
def test_random_labels_are_covered(tiny, head):
    model = Croq(tiny["llama3"], head=head, alpha=0.2).fit(noise(400))
    assert model.evaluate(noise(400, seed=1)).coverage >= coverage_floor(200, 400, 0.2)


def test_another_dtype_still_covers(fitted, requests, tmp_path):
    fitted.save(tmp_path / "fit")
    other = "float32" if "bfloat16" in fitted.scorers[0].cache_key else "bfloat16"
    test = requests[420:435]
    pairs = zip(
        fitted.prune(test), Croq.load(tmp_path / "fit", dtype=other).prune(test), strict=True
    )
    assert sum(len(set(a.indices) ^ set(b.indices)) for a, b in pairs) <= 0.02 * 10 * len(test)


def test_reasking_shows_only_the_kept_options_and_skips_what_it_can(tiny, empty_cache):
    model = Croq(tiny["llama3"], head="none", decide="reask", alpha=0.4, dtype="float32")
    model.fit(noise(60, 3))
    test, before = noise(80, 3, seed=1), model.runner.computed
    decisions = model.answer(test)
    rules = {len(decision.shortlist): decision.rule for decision in decisions}
    assert rules == {1: "singleton", 2: "reask", 3: "once"}
    reasked = [(q, d) for q, d in zip(test, decisions, strict=True) if d.rule == "reask"]
    assert model.runner.computed - before == 80 + len(reasked)
    assert model.evaluate(test).llm_calls == {"once": 80} | dict.fromkeys(
        ["reask", "default"], 80 + len(reasked)
    )
    for question, decision in reasked:
        shorter = model.prune(Question(question.question, decision.shortlist.options))
        assert decision.option == shorter.options[np.argmax(shorter.scores)]


def test_auto_trusts_a_better_chooser_and_ignores_a_worse_one(tiny, tmp_path):
    colours = ["red", "green", "blue", "yellow", "black", "white"]
    easy = [
        Question(f"Box {n} is {colours[n % 6]}. What colour is box {n}?", colours, n % 6)
        for n in range(120)
    ]
    Croq(tiny["llama3"], chooser=SMALL_T5, head="none").fit(easy[:60]).save(tmp_path / "fit")
    helped = Croq.load(tmp_path / "fit")
    result = helped.evaluate(easy[60:])
    assert helped.summary_.weight > 0
    assert result.accuracy > 0.6
    assert result.llm_calls["default"] > 100
    alone = Croq(SMALL_T5, chooser=tiny["llama3"], head="none", alpha=0.02).fit(easy[:60])
    assert alone.summary_.weight == 0
    assert {decision.rule for decision in alone.answer(easy[60:])} <= {"score", "singleton"}


@pytest.fixture(scope="module")
def toy(tiny):
    return Croq(tiny["llama3"], head="option", decide="reask", alpha=0.3).fit(noise(120))


def test_shortlists_are_never_empty_and_say_why(toy):
    (question,) = noise(1, 300, seed=1)
    shortlist = toy.prune(question)
    assert (len(shortlist), shortlist.reason) == (1, thresholds.BEST_ONLY)
    assert toy.answer(Question("Only one?", ["yes"])).rule == "singleton"
    assert toy.prune([]) == toy.answer([]) == []


def test_twins_are_kept_or_dropped_together(toy):
    for question in noise(10, seed=1):
        kept = toy.prune(
            Question(question.question, [*question.options, question.options[0]])
        ).indices
        assert (0 in kept) == (4 in kept)


def test_a_question_that_refers_to_its_options_is_not_reasked(toy):
    questions = [Question(q.question, [*q.options[:3], "Both A and C"]) for q in noise(30, seed=1)]
    decisions = toy.answer(questions)
    assert any(1 < len(decision.shortlist) < 4 for decision in decisions)
    assert {decision.rule for decision in decisions} <= {"once", "singleton"}


def test_fixed_order_questions_with_the_answer_first_are_never_pruned(tiny):
    def fixed(seed):
        return [
            Question(q.question, [*q.options[:3], "None of the above"], 0)
            for q in noise(30, seed=seed)
        ]

    model = Croq(tiny["llama3"], head="mlp", alpha=0.3).fit(noise(60) + fixed(1))
    assert model.summary_.training + model.summary_.calibration == 60
    assert {(len(kept), kept.reason) for kept in model.prune(fixed(2))} == {
        (4, thresholds.FIXED_ORDER)
    }


def test_strata_have_thresholds_of_their_own(tiny):
    def mixed(count, seed):
        return noise(count, 2, seed, stratum="short") + noise(count, 12, seed + 1, stratum="long")

    model = Croq(tiny["llama3"], head="none", alpha=0.1)
    model.fit(mixed(150, 0) + noise(3, seed=9, stratum="rare"))
    for own in model.evaluate(mixed(150, 2)).by_stratum:
        assert coverage_floor(150, 150, 0.1) <= own.coverage < 0.99
    assert "'rare' (3)" in model.summary_.notes[0]
    for stratum, reason in (("rare", thresholds.UNCALIBRATED), (None, thresholds.NO_STRATUM)):
        kept = model.prune(noise(1, seed=5, stratum=stratum)[0])
        assert (len(kept), kept.reason) == (4, reason)


def test_a_stratum_that_only_trained_is_not_pruned(tiny):
    model = Croq(tiny["llama3"], head="prior", alpha=0.3)
    model.fit(noise(20, stratum="vip"), calibrate=noise(40, seed=1))
    assert model.prune(noise(1, seed=2, stratum="vip")[0]).reason == thresholds.UNCALIBRATED
    assert "'vip' (0)" in model.summary_.notes[0]


def test_need_all_keeps_every_right_option(tiny):
    def two_right(seed):
        return [Question(q.question, q.options, [0, 3]) for q in noise(200, 6, seed)]

    model = Croq(tiny["llama3"], head="none", need="all", alpha=0.2).fit(two_right(0))
    hits = np.mean([{0, 3} <= set(kept.indices) for kept in model.prune(two_right(1))])
    assert hits == model.evaluate(two_right(1)).coverage >= coverage_floor(200, 200, 0.2)


def test_evaluation_leaves_out_the_questions_of_the_fit(toy):
    seen = [shuffled(question, random.Random(0)) for question in noise(120)]
    result = toy.evaluate(seen[:7] + noise(20, seed=1))
    assert (result.questions, result.left_out) == (20, 7)
    with pytest.raises(CroqError, match="none is left"):
        toy.evaluate(seen)


def test_cross_validation_tests_each_question_once(fitted, requests):
    summary = fitted.summary_
    result = fitted.using(decide="reask").cross_validate(requests[:210], 3)
    assert result.questions == 210
    assert result.coverage_holds and result.mean_size < 0.8 * result.raw_mean_size
    assert fitted.summary_ is summary


def test_threads_can_share_a_fit(toy):
    questions = noise(40, seed=1)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(toy.answer, questions)) == [toy.answer(q) for q in questions]


def test_misuse_is_explained(tiny):
    with pytest.raises(CroqError, match="not fitted"):
        Croq(tiny["llama3"]).prune(noise(1))
    with pytest.raises(CroqError, match=r"'Unlabelled\?': there is no answer"):
        Croq(tiny["llama3"]).fit([*noise(30), Question("Unlabelled?", ["a", "b"])])
    for settings in ({"alpha": math.nan}, {"head": "big"}, {"decide": "x"}, {"dtype": "int"}):
        with pytest.raises(ValueError, match=next(iter(settings))):
            Croq(tiny["llama3"], **settings)
