import json
import random
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tiny_models import SMALL_EMBEDDER, SMALL_RERANKER, SMALL_T5, WORDS, noise

from croq import Croq, CroqError, Question, Request, example, read_requests, training
from croq.presentation import show
from croq.scorers import tool_index
from croq.scorers.windows import passages, windows

EMBED = f"embed:{SMALL_EMBEDDER}"
TOOLS = example.tools()
FILLER = "It rained all week in the hills, and the river rose over the old stone bridge. " * 60


@pytest.fixture(scope="module")
def rows(requests):
    return read_requests(requests, TOOLS)


@pytest.fixture(scope="module")
def router(rows):
    return Croq(tools=TOOLS).fit(rows[:500])


def test_the_default_beats_the_descriptions_alone(router, rows):
    result = router.evaluate(rows[500:])
    untaught = Croq(tools=TOOLS).fit(rows[:1], calibrate=rows[250:500]).evaluate(rows[500:])
    assert result.coverage_holds and untaught.coverage_holds
    assert result.mean_size < 0.75 * untaught.mean_size < 20
    assert "refund_payment" in router.prune("Dana paid twice, send one of them back").options


def test_forty_examples_are_enough(rows):
    result = Croq(tools=TOOLS).fit(rows[:40]).evaluate(rows[500:])
    assert result.coverage_holds and result.mean_size < 30


def test_tools_without_examples_are_found(rows):
    unseen = set(list(TOOLS)[::4])
    train = [own for own in rows[:300] if own.tools[0] not in unseen]
    result = Croq(EMBED, tools=TOOLS).fit(train, calibrate=rows[300:500]).evaluate(rows[500:])
    assert result.by_rarity[0].name == "0" and result.by_rarity[0].coverage > 0.75
    assert result.coverage_holds and result.mean_size < 25


def test_random_labels_are_covered_through_a_chain_that_starts_by_memorising_them(rows):
    rng, names = random.Random(0), list(TOOLS)[:15]
    random_rows = [Request(own.question, rng.choice(names)) for own in rows]
    model = Croq([EMBED, lambda _, options: list(map(len, options))], tools=names, alpha=0.2)
    result = model.fit(random_rows[:400]).evaluate(random_rows[400:])
    # In-sample scores would have led the first round to keep one or two tools.
    assert result.coverage_holds and result.rounds[0].options_left > 10 and result.mean_size < 15


def test_parameters_tell_tools_apart():
    def tool(name, parameter):
        return {
            "name": name,
            "description": "Look up",
            "parameters": {"properties": {parameter: {}}},
        }

    tools = [tool("a", "flight_number"), tool("b", "book_isbn"), tool("c", "postal_code")]
    model = Croq(EMBED, tools=tools).fit([(f"flight {n}", "a") for n in range(20)])
    assert [model.answer(own).option for own in ("find a novel", "which zip is it")] == ["b", "c"]


@pytest.mark.parametrize("layout", ["{} {filler}", "{filler} {}", "{filler} {} {filler}"])
def test_the_ask_is_found_anywhere_in_a_long_request(router, layout):
    asks = {
        "Pay the staff their wages for March.": "run_payroll",
        "Refund the payment.": "refund_payment",
    }
    for ask, tool in asks.items():
        kept = router.prune(layout.format(ask, filler=FILLER))
        assert tool in kept.options and len(kept) < 15


def test_windows_and_passages_lose_nothing(router):
    tokenizer = router.scorers[0].embedders[0].network.tokenizer
    for text in (" ".join(WORDS * 90), "字" * 900, FILLER):
        pieces = windows(text, tokenizer, 100)
        assert "".join(pieces) == text
        assert max(len(tokenizer(own, add_special_tokens=False).input_ids) for own in pieces) < 100
        assert " ".join(passages(text)).split() == text.split()


def test_the_end_of_a_long_text_reaches_the_reranker_and_the_embedder():
    options = ["The capital of France is Paris.", "Sharks are fish with skeletons of cartilage."]
    for spec in (f"rerank:{SMALL_RERANKER}", EMBED):
        model = Croq(spec, head="none").fit(noise(20, 2))
        asks = [
            Question(FILLER[:1500] + f". {own}", options)
            for own in ("What is the capital of France?", "What are sharks made of?")
        ]
        rows = model.fit_.chain.score(list(map(show, asks)), model.runner)
        france, sharks = (row.scores[row.question.options.index(options[0])] for row in rows)
        assert france > sharks + 0.5


def test_an_embedder_learns_questions_with_their_own_options(requests):
    result = Croq(EMBED).fit(requests[:500]).evaluate(requests[500:])
    assert result.coverage_holds and result.mean_size <= result.raw_mean_size < 6


def test_none_is_learned_and_returned(rows):
    chat = [Request(f"Write a poem about {a} and {b}", []) for a in WORDS for b in WORDS]
    random.Random(0).shuffle(chat)
    model = Croq(EMBED, tools=TOOLS).fit(rows[:400] + chat[:70])
    result = model.evaluate(rows[500:] + chat[70:])
    assert result.coverage_holds and result.none.false_alarms < 0.1
    decision = model.answer("Write a poem about the sea")
    assert (decision.index, decision.option, decision.shortlist.none) == (None, None, True)


def test_large_data_takes_bounded_samples(rows, monkeypatch):
    monkeypatch.setattr(training, "MAX_HEAD_REQUESTS", 200)
    monkeypatch.setattr(training, "MAX_HEAD_OPTIONS", 12)
    monkeypatch.setattr(tool_index, "MAX_EXAMPLES", 10)
    model = Croq(EMBED, tools=TOOLS).fit(rows[:350], calibrate=rows[350:500])
    result = model.evaluate(rows[500:])
    assert result.coverage_holds and result.mean_size < 15
    assert len(model.fit_.chain.rounds[0].scorer.index.arrays["example_tools"]) == 60 + 3 * 60


def test_a_changed_catalogue_changes_only_what_changed(router, rows, caplog):
    names = list(TOOLS)
    removed, reworded = set(names[:10]), names[10]
    current = {name: f" {TOOLS[name]}\n".replace(" ", "  ") for name in reversed(names[10:])}
    current |= {reworded: "Something else", "book_flight": "Book a flight"}
    listing = [
        {"name": k, "description": v, "parameters": {"x": "new field"}} for k, v in current.items()
    ]
    changed = router.with_tools(listing)
    assert "1 added (book_flight); 1 reworded" in caplog.text and "Fit again" in caplog.text
    for before, after in zip(router.prune(rows[500:]), changed.prune(rows[500:]), strict=True):
        assert set(after.options) == set(before.options) - removed | {reworded, "book_flight"}
        assert after.options == [list(current)[index] for index in after.indices]
    test = [own for own in rows[500:] if own.tools[0] in current] + [
        Request("Fly me", "book_flight")
    ]
    result = changed.evaluate(test)
    assert result.mean_size == np.mean([len(kept) for kept in changed.prune(test)])
    assert result.coverage_holds and "Fit again" in result.notes[0]
    assert changed.fit(test).prune("Pay the staff their wages").options.count("book_flight") == 0
    assert router.prune("Pay the staff").reason.count("fit again") == 0


def test_a_router_reopens_whole_and_holds_no_request(router, rows, tmp_path):
    router.save(path := tmp_path / "fit")
    loaded = Croq.load(path)
    assert loaded.evaluate(rows[500:]) == router.evaluate(rows[500:])
    loaded.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()
    assert not any(
        own.question.encode() in zipfile.ZipFile(path).read("manifest.json") for own in rows
    )
    with pytest.raises(CroqError, match="its model was"):
        Croq.load(path, scorer=EMBED)


def test_a_refit_embeds_nothing_and_live_requests_are_not_cached(router, rows):
    refit = Croq(tools=TOOLS, alpha=0.1).fit(rows[:500])
    assert refit.runner.computed == 0
    before, texts = refit.runner.reused, [f"{own.question} Now." for own in rows[:6]]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(router.prune, texts)) == list(map(router.prune, texts))
    refit.prune(texts)
    assert refit.runner.reused == before


def test_three_real_rounds(rows, tmp_path):
    model = Croq([EMBED, f"rerank:{SMALL_RERANKER}", SMALL_T5], tools=TOOLS, alpha=0.2, head="none")
    model.fit(rows[:80], calibrate=rows[200:230]).save(tmp_path / "fit")
    result = Croq.load(tmp_path / "fit").evaluate(rows[500:512])
    left = [own.options_left for own in result.rounds]
    assert result.coverage_holds and 20 > left[0] > left[1] > left[2]
    assert [own.prompt_tokens > 0 for own in result.rounds] == [False, False, True]
    assert result.prompt_tokens["once"] > 5 * result.prompt_tokens["default"]


def test_the_same_llm_twice_is_loaded_once(requests):
    model = Croq([SMALL_T5, SMALL_T5], head="prior", alpha=0.2, decide="reask").fit(requests[:50])
    result = model.evaluate(requests[420:435])
    assert model.scorers[0] is model.scorers[1] is model.chooser.scorer
    assert result.coverage_holds and result.rounds[1].prompt_tokens < result.rounds[0].prompt_tokens


def test_the_commands(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("demo", "--export", ".", "--limit", 200)
    tools = ["--tools", "tools.json"]
    first = json.loads(cli("check", "requests.csv", *tools, "--rows").out.splitlines()[0])
    assert first["options"] == list(TOOLS) and len(first["answer"]) == 1
    assert "--tools" in cli("check", "requests.csv").err
    assert cli("fit", "requests.csv", *tools, "--out", "fit", "--scorer", EMBED).code == 0
    result = json.loads(cli("eval", "fit", "new-requests.csv", "--json", "--report", "a.html").out)
    assert (result["questions"], result["accuracy_once"]) == (50, None)
    (tmp_path / "now.json").write_text(json.dumps(TOOLS | {"<b>": "new"}))
    asked = cli("answer", "fit", "--ask", "Pay the staff wages", "--tools", "now.json", "--json")
    record = json.loads(asked.out, parse_constant=pytest.fail)
    assert (record["option"], record["shortlist"]["options"][-1]) == ("run_payroll", "<b>")
    assert cli("prune", "fit", "new-requests.csv", "--out", "out.csv").code == 0
    assert (tmp_path / "out.csv").read_text("utf-8-sig").startswith("request,tool,croq_size,")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"protect": "run_payrol"}, "Did you mean 'run_payroll'"),
        ({"head": "mlp"}, "reads an LLM"),
        ({"decide": "reask"}, "needs an LLM"),
        ({"chooser": EMBED}, "must be an LLM"),
        ({"max_size": 0}, "1 or more"),
        ({"lower_is_better": True}, "Leave it out"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_once(settings, message):
    with pytest.raises(CroqError, match=message):
        Croq(EMBED, tools=TOOLS, **settings)


def test_a_folder_whose_new_name_changes_its_prefix_is_refused(router, rows, tmp_path):
    router.scorers[0].embedders[0].network.save(str(tmp_path / "e5-small-v2"))
    Croq(f"embed:{tmp_path}/e5-small-v2", tools=TOOLS).fit(rows[:20]).save(tmp_path / "fit")
    (tmp_path / "e5-small-v2").rename(tmp_path / "other")
    with pytest.raises(CroqError, match="its prompt was 'query:'"):
        Croq.load(tmp_path / "fit", scorer=f"embed:{tmp_path}/other")


def test_the_end_of_a_long_option_reaches_the_reranker():
    (scorer,) = Croq(f"rerank:{SMALL_RERANKER}").scorers
    options = [f"{FILLER[:3000]}. {own}" for own in ("Paris is France's capital.", "Sharks swim.")]
    shown = show(Question("What is the capital of France?", options))
    paris, sharks = next(scorer.read([shown], scorer.full_reach))[0].logits[
        list(map(shown.options.index, options))
    ]
    assert paris > sharks + 0.2


def test_nan_from_an_embedder_names_the_text():
    (embedder,) = Croq(EMBED).scorers[0].embedders
    next(embedder.network.parameters()).data.fill_(np.nan)
    with pytest.raises(CroqError, match="NaN for 'river'"):
        list(embedder.read(["river"]))
