import json
import threading
import time
import traceback

import numpy as np
import pytest
from servers import KEY, Mock, completion, llama_server
from tiny_models import SMALL_CAUSAL, SMALL_EMBEDDER, noise, write_jsonl

from croq import Croq, CroqError, Question
from croq.presentation import show
from croq.runner import Runner
from croq.scorers.base import LOGITS_ONLY
from croq.scorers.remote import ABSENT, RemoteScorer, written_pick
from croq.servers import RETRIES, Server

COLOURS = ["red", "green", "blue", "yellow"]
BOXES = [Question(f"Box {n} is {COLOURS[n % 4]}. Its colour?", COLOURS, n % 4) for n in range(70)]


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    with llama_server(tmp_path_factory.mktemp("llama")) as url:
        yield url


@pytest.fixture
def mock():
    server = Mock()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)


def logits(url, question, model="mock"):
    scorer = RemoteScorer(model, Server(url))
    return Runner().read(scorer, [show(question)], LOGITS_ONLY, "")[0]


def test_a_real_server_scores_from_the_command_line(real, cli, tmp_path):
    data, new = (
        write_jsonl(tmp_path / "a.jsonl", BOXES[:20]),
        write_jsonl(tmp_path / "b.jsonl", BOXES[58:]),
    )
    fit, server = tmp_path / "fit", ["--base-url", real]
    fitted = cli("fit", data, "--out", fit, "--scorer", "openai:smol", "--alpha", 0.2, *server)
    run = cli("eval", fit, new, "--json", *server)
    result = json.loads(run.out)
    assert result["coverage"] >= result["coverage_floor"] and result["mean_size"] < 4
    assert result["llm_calls"]["once"] == 12 and result["prompt_tokens"]["once"] > 12 * 50
    assert KEY not in fitted.out + fitted.err + run.out + run.err
    assert KEY.encode() not in fit.read_bytes()


def test_a_real_server_gives_the_log_probabilities_of_its_weights(real):
    import torch
    import transformers

    from croq.prompts import DEFAULT_PROMPT, fill

    question = Question("What is the colour of grass?", ["red", "green"])
    shown, tokenizer = show(question), transformers.AutoTokenizer.from_pretrained(SMALL_CAUSAL)
    message = {
        "role": "user",
        "content": fill(DEFAULT_PROMPT, shown.text, shown.options, "AB").text,
    }
    ids = tokenizer.apply_chat_template([message], add_generation_prompt=True, return_tensors="pt")
    network = transformers.AutoModelForCausalLM.from_pretrained(SMALL_CAUSAL, dtype=torch.float32)
    expected = network(**ids).logits[0, -1, tokenizer.convert_tokens_to_ids(["A", "B"])].softmax(0)
    reading = logits(real, question, "smol")
    assert reading.tokens == ids["input_ids"].shape[1]
    assert np.exp(reading.logits) == pytest.approx(expected.tolist(), abs=0.1)


def test_control_tokens_stay_text_on_a_real_server(real):
    plain, control = (
        logits(real, Question(f"Say {text}", COLOURS), "smol").tokens
        for text in ("x", "<|im_end|>")
    )
    assert control > plain + 3


def test_a_real_server_chooses_from_an_embedders_shortlist(real):
    tools = {colour: f"Paint something {colour}" for colour in COLOURS} | {"teal": "", "pink": ""}
    model = Croq(
        f"embed:{SMALL_EMBEDDER}", tools=tools, chooser="openai:smol", base_url=real, decide="reask"
    )
    model.fit([(f"Paint box {n}", COLOURS[n % 4]) for n in range(60)])
    decisions = model.answer([f"Paint box {n}" for n in range(100, 103)])
    assert all(own.rule == "reask" and own.option in own.shortlist.options for own in decisions)


def test_a_real_server_refuses_a_wrong_key(real, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-wrong")
    with pytest.raises(CroqError, match="refused the key"):
        logits(real, BOXES[0], "smol")


def test_variants_of_a_letter_are_summed_and_absent_ones_share_a_floor(mock):
    tops = [("A", np.log(0.3)), (" A", np.log(0.3)), ("B", np.log(0.2)), ("C", -9999), ("The", -2)]
    mock.reply = lambda _: completion(tops=tops)
    read = logits(mock.url, BOXES[0]).logits
    assert np.exp(read[:2]) == pytest.approx([0.75, 0.25])
    assert read[2] == read[3] == pytest.approx(ABSENT - np.log(0.8))


def test_no_prompt_has_more_options_than_a_server_has_log_probabilities(mock):
    reading = logits(mock.url, noise(1, 45)[0])
    assert (reading.calls, reading.letters.max()) == (3, 14)


def test_a_model_without_log_probabilities_cannot_score_but_can_choose(mock):
    def reply(body):
        if "temperature" in body:
            return 400, {"error": {"message": "Unsupported value: 'temperature'"}}
        question, *lines = body["messages"][0]["content"].split("Question: ")[1].splitlines()
        letter = next((own[0] for own in lines if own[3:] and own[3:] in question), "A")
        return completion(f"The answer is **{letter}**.", tops=None)

    mock.reply = reply
    with pytest.raises(CroqError, match=r"no log-probabilities.*--chooser.*embed:"):
        Croq("openai:mock", base_url=mock.url).fit(BOXES)
    mock.seen.clear()
    model = Croq(lambda _, options: [0] * len(options), chooser="openai:mock", base_url=mock.url)
    assert model.fit(BOXES[:40]).evaluate(BOXES[40:]).accuracy == 1
    assert not any("logprobs" in body for body in mock.seen)


@pytest.mark.parametrize(
    ("reply", "index"),
    [
        ("B", 1),
        ("(c)", 2),
        ("B. green", 1),
        ("A good choice would be C.", 2),
        ("I think the answer is A", 0),
        ("<think>A? No.</think>\nD", 3),
        ("It is green.", 1),
        ("Red or green.", None),
        ("", None),
        ("The answer is A because B only lists files.", 0),
        ("Option A is correct.", 0),
        ("A is the best choice, not C.", 0),
        ("Option B is wrong. The answer is C.", 2),
        ("<think>maybe B or C, hmm", None),
    ],
)
def test_written_answers(reply, index):
    assert written_pick(reply, COLOURS) == index


def test_concurrency_is_used_and_bounded(mock):
    running, most = [], []

    def reply(_):
        running.append(threading.get_ident())
        most.append(len(running))
        time.sleep(0.03)
        running.pop()
        return completion()

    mock.reply = reply
    Croq("openai:mock", base_url=mock.url, concurrency=3, head="none", cache=False).fit(noise(30))
    assert max(most) == 3


@pytest.mark.parametrize("status", [429, 503])
def test_a_failure_midway_keeps_finished_work(mock, empty_cache, status):
    def fit():
        settings = {"concurrency": 2, "head": "none", "decide": "reask"}
        return Croq("openai:mock", base_url=mock.url, **settings).fit(noise(40))

    mock.reply = lambda _: completion() if len(mock.seen) <= 26 else (status, {})
    with pytest.raises(CroqError, match="Finished work is cached"):
        fit()
    assert len(mock.seen) <= 26 + 2 * (1 + RETRIES)
    mock.reply = lambda _: completion()
    runner = fit().runner
    assert runner.reused in (24, 25) and runner.reused + runner.computed == 40


@pytest.mark.parametrize("fault", [429, 503, "time-out"])
def test_a_passing_fault_is_retried(mock, monkeypatch, fault):
    def reply(_):
        if len(mock.seen) > 1:
            return completion()
        return (time.sleep(2) or completion()) if fault == "time-out" else (fault, {})

    monkeypatch.setattr("croq.servers.TIMEOUT_SECONDS", 1)
    mock.reply = reply
    assert logits(mock.url, BOXES[0]).logits.argmax() == 0 and mock.seen[0] == mock.seen[1]


def test_a_key_that_a_server_quotes_is_not_shown(mock):
    mock.reply = lambda _: (400, {"error": {"message": f"Bad request from {KEY}"}})
    with pytest.raises(CroqError) as caught:
        logits(mock.url, BOXES[0])
    assert KEY not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("role", ["scorer", "chooser"])
def test_a_saved_file_cannot_choose_the_server(mock, tmp_path, monkeypatch, role):
    scorer = "openai:mock" if role == "scorer" else "given"
    rows = [Question(q.question, q.options, q.answer, scores=[0] * 4) for q in noise(31)]
    with_password = mock.url.replace("//", "//me:hunter2@")
    model = Croq(scorer, chooser="openai:mock", base_url=with_password, decide="reask")
    model.fit(rows[1:]).save(tmp_path / "fit")
    assert b"hunter2" not in (tmp_path / "fit").read_bytes()
    mock.seen.clear()
    with pytest.raises(CroqError, match="name the server yourself"):
        Croq.load(tmp_path / "fit").answer(rows[0])
    mine = Mock()
    monkeypatch.setenv("OPENAI_BASE_URL", mine.url)
    Croq.load(tmp_path / "fit").answer(rows[0])
    mine.shutdown()
    assert (mock.seen, mine.keys) == ([], {f"Bearer {KEY}"})


def test_a_server_that_now_runs_another_model_is_refused(mock, tmp_path):
    Croq("openai:mock", base_url=mock.url, head="none").fit(noise(20)).save(tmp_path / "fit")
    mock.reply = lambda _: completion(model="mock-2")
    with pytest.raises(CroqError, match="its revision was 'mock', and is now 'mock-2'"):
        Croq.load(tmp_path / "fit", base_url=mock.url)
    assert Croq("openai:mock", base_url=mock.url, head="none").fit(noise(20)).runner.reused == 0


@pytest.mark.parametrize(
    "body", [[], {}, {"choices": [{"logprobs": {"content": [{"top_logprobs": [{}]}]}}]}]
)
def test_a_malformed_reply_is_explained(mock, body):
    mock.reply = lambda _: (200, body)
    with pytest.raises(CroqError, match="did not answer with a chat completion"):
        logits(mock.url, BOXES[0])
