import json
import sys
import zipfile

import numpy as np
import pytest
from scipy.special import softmax
from simulated import TOOLS, scorer, traffic
from tiny_models import noise

from cpopt import SplitCalibrator
from croq import Croq, CroqError, Question, Request, read_questions


def given(count, seed, transform=lambda scores: scores, answer=None):
    rng = np.random.default_rng(seed)
    return [
        Question(
            q.question,
            q.options,
            q.answer,
            scores=transform(rng.normal(size=4) + 2 * np.eye(4)[q.answer[0]]),
        )
        for q in noise(count, seed=seed, answer=answer)
    ]


def test_without_a_head_given_scores_are_thresholded_as_they_are():
    rows, test = given(99, 0), given(200, 1)
    model = Croq("given", head="none", alpha=0.1).fit(rows)
    plain = SplitCalibrator(0.1, keep_best=True).fit(
        [q.scores for q in rows], [q.answer for q in rows]
    )
    for question, kept, mask in zip(
        test, model.prune(test), plain.predict_set([q.scores for q in test]), strict=True
    ):
        assert kept.indices == np.flatnonzero(mask).tolist()
        assert kept.scores == [question.scores[index] for index in kept.indices]


@pytest.mark.parametrize(
    "transform",
    [
        lambda s: 1e12 + s,
        lambda s: 1e-9 * s,
        lambda s: np.exp(8 * s) / np.exp(8 * s).sum(),
        lambda s: np.where(s < -0.5, -np.inf, s),
        lambda s: np.where(s > 2, np.inf, s * 1e300),
        np.round,
    ],
)
def test_any_real_numbers_give_small_sets_that_cover(transform):
    result = (
        Croq("given", alpha=0.1).fit(given(500, 0, transform)).evaluate(given(400, 1, transform))
    )
    assert result.coverage_holds and result.mean_size < 2.3


def test_the_head_removes_an_offset_that_each_question_has():
    rng = np.random.default_rng(0)
    rows = given(900, 0, lambda scores: scores + 20 * rng.normal())
    result = Croq("given", alpha=0.1).fit(rows[:600]).evaluate(rows[600:])
    assert result.mean_size < 0.5 * result.raw_mean_size


@pytest.mark.parametrize("head", ["auto", "none"])
def test_costs_are_caught_and_can_be_declared(head):
    costs, scores = given(100, 0, np.negative), given(100, 0)
    with pytest.raises(CroqError, match=r"worse than chance. If lower.*--lower-is-better"):
        Croq("given", head=head).fit(costs)
    with pytest.raises(CroqError, match="Leave out --lower-is-better"):
        Croq("given", head=head, lower_is_better=True).fit(scores)
    declared = Croq("given", head=head, lower_is_better=True).fit(costs)
    assert declared.prune(costs) == Croq("given", head=head).fit(scores).prune(scores)


def test_lopsided_answers_are_warned_of_with_given_scores():
    assert (
        "answer is option 1 far too often"
        in Croq("given").fit(given(60, 0, answer=0)).summary_.notes[0]
    )
    assert not Croq("given").fit(given(60, 0)).summary_.notes


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ([1, 2], "2 scores for 4 options"),
        ([1, np.nan, 2, 3], "'nan' as score 2"),
        (None, "'None' for 4"),
        ([1, 2, "x", 3], "'x'"),
    ],
)
def test_bad_scores_name_the_row(returned, message):
    rows = [{"question": q.question, "options": q.options, "answer": "A"} for q in noise(20)]
    with pytest.raises(CroqError, match=rf"The data, row \d+: .* returned {message}"):
        Croq(lambda *_: returned).fit(rows)
    with pytest.raises(CroqError, match=r"The data, row 1: .*score"):
        Croq("given").fit([row | {"scores": returned} for row in rows])


def test_a_function_that_likes_the_first_option_cannot_profit_from_the_files_order():
    model = Croq(lambda _, options: -np.arange(len(options)), alpha=0.2).fit(noise(400, answer=0))
    assert model.evaluate(noise(400, seed=1)).coverage_holds


@pytest.mark.parametrize(
    "text",
    [
        "question,A,B,C,answer,score_A,score_B,score_C\nq,x,y,,B,0.25,-1.5,\n",
        "Question;Option 1;Option 2;Answer;Option 1 score;Option 2 score\nq;x;y;y;0,25;-1,5\n",
        'question,options,answer,scores\nq,x | y,y,"[0.25, -1.5]"\n',
        "question,options,answer,scores\nq,x | y,y,0.25 | -1.5\n",
        '{"question": "q", "options": ["x", "y"], "answer": "y", "scores": {"y": -1.5, "x": 0.25}}',
        '{"question": "q", "options": ["x", "y"], "answer": "y", "scores": {"B": -1.5, "A": 0.25}}',
        '{"question": "q", "options": {"B": "y", "A": "x"}, "answer": "B", "scores": [-1.5, 0.25]}',
    ],
)
def test_scores_are_read_in_the_order_of_the_options(text, tmp_path):
    path = tmp_path / ("a.jsonl" if text[0] == "{" else "a.csv")
    path.write_text(text)
    flat = [Question(q.question, q.options, q.answer, scores=[-9] * 4) for q in noise(20)]
    (kept,) = Croq("given").fit(flat).prune(path)
    assert (kept.options, kept.scores) == (["x", "y"], [0.25, -1.5])


def test_a_retrievers_few_scores_serve_a_catalogue():
    score = scorer(4)

    def with_top_three(request):
        best = sorted(zip(score(request.question, TOOLS), TOOLS, strict=True))[-3:]
        return Request(request.question, request.tools, scores={name: own for own, name in best})

    rows = list(map(with_top_three, traffic(700, 0)))
    result = Croq("given", tools=TOOLS, alpha=0.1).fit(rows[:400]).evaluate(rows[400:])
    assert result.coverage_holds and result.mean_size < 3


def sample(number, choices, likelihoods, target, right):
    asked = {
        f"gen_args_{i}": {"arg_0": f"Q{number}:", "arg_1": f" {own}"}
        for i, own in enumerate(choices)
    }
    return {
        "doc_id": number,
        "doc": {"question": "unused"},
        "target": target,
        "arguments": asked,
        "filtered_resps": [[str(own), "False"] for own in likelihoods],
        "acc": float(np.argmax(likelihoods) == right),
    }


@pytest.mark.parametrize("target", ["1", "dog", " dog", "[1]"])
def test_an_lm_eval_log_is_read(target):
    (question,) = read_questions([sample(7, ["cat", "dog"], np.log([0.01, 0.03]), target, 1)])
    assert question == Question("Q7:", ["cat", "dog"], 1, id=7)
    assert np.exp(question.scores) == pytest.approx([0.25, 0.75])


def test_an_lm_eval_log_whose_choices_are_numbers_is_read_by_its_accuracy():
    for right in (0, 1):
        (question,) = read_questions([sample(0, ["1", "2"], [-1, -2], "1", right)])
        assert question.answer == (right,)
    with pytest.raises(CroqError, match="row 1: this is not the log of one prompt"):
        read_questions([sample(0, ["x"], [0], "x", 0) | {"filtered_resps": ["some text"]}])


def test_a_function_is_handed_back_and_checked(tmp_path):
    model = Croq([scorer(2), scorer(2, "b")], tools=TOOLS, alpha=0.2).fit(traffic(200, 0))
    model.save(path := tmp_path / "fit")
    loaded = Croq.load(path, scorer=[scorer(2), scorer(2, "b")])
    assert loaded.prune(traffic(50, 1)) == model.prune(traffic(50, 1))
    with pytest.raises(CroqError, match=r"holds no code. Pass it again"):
        Croq.load(path)
    for wrong in ([scorer(2), scorer(2, "c")], [scorer(2, "b"), scorer(2)], scorer(2)):
        with pytest.raises(CroqError, match="is not the function that was fitted"):
            Croq.load(path, scorer=wrong)


def test_a_noisy_function_with_infinite_scores_is_known_again(tmp_path):
    rng = np.random.default_rng(0)

    def noisy(text, options):
        return [
            -np.inf if own == "t3" else 5 * (own in text.split()) + rng.normal(0, 0.3)
            for own in options
        ]

    Croq(noisy, tools=TOOLS, alpha=0.3).fit(traffic(60, 0)).save(tmp_path / "fit")
    assert Croq.load(tmp_path / "fit", scorer=noisy).prune("x t5").options == ["t5"]


def test_a_function_is_imported_only_when_the_user_names_it(
    cli, tmp_path, monkeypatch, empty_cache
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "mine.py").write_text("def f(q, options):\n    return [len(o) for o in options]\n")
    rows = [{"question": f"q{n}", "options": ["a", "bbb"], "answer": "bbb"} for n in range(20)]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    assert cli("fit", "a.json", "--out", "fit", "--scorer", "py:mine:f").code == 0
    assert not empty_cache.exists()
    del sys.modules["mine"]
    ask = ["prune", "fit", "--ask", "q", "--option", "c", "--option", "dddd", "--json"]
    assert "Pass it again" in cli(*ask).err
    with zipfile.ZipFile("fit") as archive, zipfile.ZipFile("forged", "w") as forged:
        manifest = json.loads(archive.read("manifest.json"))
        manifest["rounds"][0]["scorer"] |= {"kind": "llm", "model": "py:mine:f"}
        forged.writestr("manifest.json", json.dumps(manifest))
        forged.writestr("arrays.safetensors", archive.read("arrays.safetensors"))
    assert "no model py:mine:f" in cli("prune", "forged", *ask[2:]).err
    assert "mine" not in sys.modules
    assert json.loads(cli(*ask, "--scorer", "py:mine:f").out)["options"] == ["dddd"]


def scored(requests, names):
    score = scorer(6)
    return [Request(own.question, own.tools, scores=score(own.question, names)) for own in requests]


def test_listed_scores_follow_the_catalogue_as_it_is_now(tmp_path):
    model = Croq("given", tools=TOOLS, head="none", alpha=0.1).fit(scored(traffic(200, 0), TOOLS))
    current, test = TOOLS[:0:-1], traffic(200, 1)
    model.with_tools(current).save(tmp_path / "fit")
    changed = Croq.load(tmp_path / "fit")
    result = changed.evaluate(scored(test, current))
    assert result.coverage_holds and result.mean_size < 2
    assert result.questions == sum("t0" not in own.tools for own in test)
    assert "need a tool that was removed" in result.notes[0]
    decision = changed.answer(Request("x", scores={"t0": 9}))
    assert (decision.option, decision.rule, decision.shortlist.options) == (None, "empty", [])


def test_score_keys_are_matched_like_labels():
    model = Croq("given", tools=TOOLS, alpha=0.1).fit(scored(traffic(100, 0), TOOLS))
    assert model.answer(Request("x", scores={"T 3": 9, "t4": 0})).option == "t3"
    with pytest.raises(CroqError, match="'t99' is not among"):
        model.prune(Request("x", scores={"t99": 9, "t4": 0}))
    with pytest.raises(CroqError, match="row 2: the question has no text"):
        model.prune(["a", "", "b"])


def test_a_scorer_that_never_scores_none_is_not_taken_for_inverted():
    model = Croq("given", tools=TOOLS, alpha=0.2).fit(scored(traffic(400, 0, none=0.7), TOOLS))
    assert model.evaluate(scored(traffic(400, 1, none=0.7), TOOLS)).coverage_holds


def test_score_columns_follow_the_letters():
    row = {"question": "q", "options": {"B": "y", "A": "x"}, "score_A": 0.9, "score_B": 0.1}
    assert read_questions([row])[0].scores == (0.9, 0.1)


def test_a_masked_option_or_small_probabilities_do_not_hide_another_function(tmp_path):
    def masked(salt):
        return lambda text, options: (
            scorer(2, salt)(text, options) - [1e4 * (o == "t3") for o in options]
        )

    def probabilities(sharpness):
        return lambda *call: softmax(sharpness * scorer(6)(*call))

    for fitted, other in ((masked("a"), masked("b")), (probabilities(4), probabilities(20))):
        Croq(fitted, tools=TOOLS, head="none").fit(traffic(40, 0)).save(tmp_path / "fit")
        Croq.load(tmp_path / "fit", scorer=lambda *call, f=fitted: f(*call).astype(np.float32))
        with pytest.raises(CroqError, match="is not the function"):
            Croq.load(tmp_path / "fit", scorer=other)


def test_one_tool_needs_no_head():
    model = Croq(lambda *_: [1], tools=["only"]).fit([(f"q{n}", "only") for n in range(60)])
    assert model.prune("q").options == ["only"]
