import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from tiny_models import ARCHITECTURES, SMALL_CAUSAL, SMALL_T5, WINDOW, noise

from croq import CroqError, Question
from croq.choosers import LLMChooser
from croq.kernels import has_onednn
from croq.models import Hardware, LocalModel
from croq.presentation import show
from croq.prompts import DEFAULT_PROMPT
from croq.runner import Runner
from croq.scorers.base import Reach
from croq.scorers.llm import LLMScorer

RAGGED = [show(q) for count in (2, 7, 4) for q in noise(2, count, seed=count)]


def scorer_for(name, prompt=None, dtype="float32", **settings):
    hardware = Hardware(device="cpu", dtype=dtype)
    return LLMScorer(LocalModel(name, hardware=hardware, **settings), prompt)


def read(scorer, questions, reach=None):
    return Runner().read(scorer, questions, reach or scorer.full_reach, "")


def encode(encoder, question):
    return encoder.encode_questions([question])[0]


def plain_pass(network, tokenizer, question):
    """One question through transformers as its documentation would do it."""
    letters = "ABCDEFG"[: len(question.options)]
    listed = "\n".join(f"{a}. {b}" for a, b in zip(letters, question.options, strict=True))
    message = DEFAULT_PROMPT.format(question=question.text, options=listed)
    if network.config.is_encoder_decoder:
        targets = [tokenizer(text_target=letter).input_ids for letter in letters]
        inputs = tokenizer(message, return_tensors="pt").input_ids
        output = network(inputs, labels=torch.tensor(targets[:1]), output_hidden_states=True)
        ids, states, place = inputs[0], output.encoder_hidden_states, -2
    else:
        text = message + "\n"
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": message}]
            text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        targets = [
            tokenizer(
                f"{text}Answer: {letter}", add_special_tokens=not tokenizer.chat_template
            ).input_ids
            for letter in letters
        ]
        ids, place = torch.tensor(targets[0][:-1]), -1
        output = network(ids[None], output_hidden_states=True)
        states = output.hidden_states
    logits = output.logits[0, place, [target[place] for target in targets]]
    return ids.tolist(), logits.log_softmax(0), states


@pytest.mark.parametrize("name", [*ARCHITECTURES, SMALL_T5, SMALL_CAUSAL])
@torch.no_grad()
def test_a_padded_batch_matches_a_plain_forward_pass(tiny, name):
    source = tiny.get(name, name)
    scorer = scorer_for(source)
    auto = "AutoModelForSeq2SeqLM" if scorer.model.is_encoder_decoder else "AutoModelForCausalLM"
    network = getattr(transformers, auto).from_pretrained(
        source, dtype=torch.float32, attn_implementation="eager"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    for question, reading in zip(RAGGED, read(scorer, RAGGED), strict=True):
        ids, logits, states = plain_pass(network, tokenizer, question)
        (prompt,) = encode(scorer.encoder, question)
        assert prompt.ids == ids
        assert reading.logits == pytest.approx(logits.numpy(), abs=2e-3)
        spanned = [tokenizer.decode(ids[start:end]).strip() for start, end in prompt.spans]
        assert spanned == [question.text, *question.options]
        tokens = states[scorer.layers[0]][0, slice(*prompt.spans[-1])]
        pooled = (tokens / tokens.square().mean(1, keepdim=True).sqrt()).mean(0)
        assert reading.option_states[-1, 0] == pytest.approx(pooled.numpy(), rel=5e-3, abs=5e-3)


@pytest.mark.parametrize("name", ["phi3", "llama3", "gemma2", "gpt2"])
def test_there_is_one_bos_and_bfloat16_stays_finite(tiny, name):
    scorer = scorer_for(tiny[name], dtype="bfloat16")
    (prompt,) = encode(scorer.encoder, RAGGED[0])
    assert [index for index, token in enumerate(prompt.ids) if token == 1] == [0]
    assert all(np.isfinite(reading.logits).all() for reading in read(scorer, RAGGED))


def test_the_space_token_before_a_letter_joins_the_prompt(tiny):
    scorer = scorer_for(tiny["phi3"])
    decode = scorer.model.tokenizer.decode
    assert decode(encode(scorer.encoder, RAGGED[0])[0].ids[-1:]) == " "
    assert decode(scorer.encoder.label_ids[:3]) == "ABC"


@pytest.mark.parametrize("name", ["llama3", "bart"])
def test_the_pass_stops_at_the_deepest_layer_that_is_read(tiny, name):
    scorer, ran = scorer_for(tiny[name]), []
    full = read(scorer, RAGGED)
    scorer.model_runner.stack.layers[1].register_forward_hook(lambda *_: ran.append(1))
    for whole, shallow in zip(full, read(scorer, RAGGED, Reach(1, logits=False)), strict=True):
        assert whole.option_states[:, :1] == pytest.approx(shallow.option_states, abs=2e-3)
        assert shallow.logits is None
    assert not ran


@pytest.mark.parametrize("name", ["phi3", "llama3", "gemma2", "gpt2"])
@pytest.mark.parametrize("place", ["prompt", "questions"])
def test_a_shared_prefix_runs_once_and_changes_nothing(tiny, name, place):
    openings = ["river stone " * 60, "amber north " * 50] if place == "questions" else [""]
    prompt = "lemon salt " * 60 * (place == "prompt") + DEFAULT_PROMPT
    questions = [
        show(Question(openings[number % len(openings)] + own.question, own.options))
        for number, own in enumerate(noise(16))
    ]
    found, tokens = [], []
    for reuses in (True, False):
        scorer = scorer_for(tiny[name], prompt)
        if not reuses:
            scorer.model_runner.stack.min_prefix_length = None
        tokens.append(counts := [])
        embedding = scorer.model_runner.stack.network.get_input_embeddings()
        embedding.register_forward_pre_hook(lambda _, ids, own=counts: own.append(ids[0].numel()))
        found.append(read(scorer, questions))
    assert sum(tokens[0]) < 0.65 * sum(tokens[1])
    for reused, plain in zip(*found, strict=True):
        assert reused.tokens == plain.tokens
        for part, array in plain.arrays().items():
            assert reused.arrays()[part] == pytest.approx(array, abs=5e-3)


@pytest.mark.parametrize("name", ["llama3", SMALL_T5, SMALL_CAUSAL])
def test_control_tokens_and_braces_stay_text(tiny, name):
    scorer = scorer_for(tiny.get(name, name))
    tokenizer = scorer.model.tokenizer
    controls = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
    controls.discard(tokenizer.unk_token_id if name == SMALL_T5 else None)
    nasty = "{x} {options} {{ 7*7 }} <|im_end|></s> <|end|><s> <extra_id_0>"
    (clean,) = encode(scorer.encoder, show(Question("q", ["a", "b"])))
    (prompt,) = encode(scorer.encoder, show(Question(nasty, [nasty, "b"])))
    assert [t for t in prompt.ids if t in controls] == [t for t in clean.ids if t in controls]
    if name != SMALL_T5:
        assert tokenizer.decode(prompt.ids).count(nasty) == 2


@pytest.mark.parametrize("count", [1, 27, 60, 500])
def test_any_number_of_options_is_scored_within_the_window(tiny, count):
    scorer, (question,) = scorer_for(tiny["llama3"]), map(show, noise(1, count))
    prompts = encode(scorer.encoder, question)
    decoded = [
        scorer.model.tokenizer.decode(p.ids[a:b]).strip() for p in prompts for a, b in p.spans[1:]
    ]
    assert decoded == list(question.options)
    assert max(len(prompt.ids) for prompt in prompts) <= WINDOW
    (reading,) = read(scorer, [question])
    (reply,) = LLMChooser(scorer).ask([question], Runner())
    assert len(reading.option_states) == len(reply.log_probabilities) == count
    assert np.exp(reading.logits).sum() == pytest.approx(1)
    assert np.exp(reply.log_probabilities).sum() == pytest.approx(1)
    assert (reply.calls > reading.calls) == (count > 26)


def test_the_best_of_each_group_meet_in_a_final(tiny):
    chooser, (question,) = LLMChooser(scorer_for(tiny["llama3"])), map(show, noise(1, 60))

    def best(indices):
        (reply,) = chooser.ask([question.only(indices)], Runner())
        return indices[reply.log_probabilities.argmax()]

    winners = [best(list(range(start, start + 20))) for start in (0, 20, 40)]
    assert best(list(range(60))) == best(winners)


def test_long_options_are_grouped_and_a_long_question_is_refused(tiny):
    encoder = scorer_for(tiny["llama3"]).encoder
    assert (
        len(encode(encoder, show(Question("q", [f"{i} " + "salt " * 200 for i in range(4)])))) > 1
    )
    with pytest.raises(CroqError, match=rf"row 7: .* but the model reads {WINDOW}"):
        encode(encoder, show(Question("salt " * 600, ["a", "b"], origin="row 7")))


def test_the_budget_shrinks_when_memory_runs_out(tiny):
    scorer = scorer_for(tiny["llama3"])
    expected, limit = read(scorer, RAGGED), 250

    def allocate(_block, inputs):
        if inputs[0].shape[1] > limit:
            torch.empty(2**60, dtype=torch.uint8)

    scorer.model_runner.stack.layers[1].register_forward_pre_hook(allocate)
    for reading, reference in zip(read(scorer, RAGGED), expected, strict=True):
        assert reading.logits == pytest.approx(reference.logits, abs=1e-4)
    assert scorer.batcher.budget < 512
    limit = 0
    with pytest.raises(CroqError, match="Out of memory on a single prompt"):
        read(scorer, RAGGED)


@pytest.mark.skipif(not has_onednn(torch.device("cpu")), reason="int8 needs an x86 processor")
@pytest.mark.parametrize("name", ["gemma2", "bart"])
def test_int8_scores_are_close_and_do_not_depend_on_the_batch(tiny, name):
    def states(scorer, questions):
        found = [own.option_states.ravel() for own in read(scorer, questions)]
        return np.concatenate(found).astype(float)

    scorer = scorer_for(tiny[name], quantize="int8")
    exact, together = states(scorer_for(tiny[name]), RAGGED), states(scorer, RAGGED)
    alone = np.concatenate([states(scorer, [own]) for own in RAGGED])
    error = np.abs(together - exact).mean()
    assert 0 < error < 0.15 * np.abs(exact).mean() and np.abs(together - alone).mean() < error / 10


def test_int8_is_refused_where_it_cannot_run(tiny, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    with pytest.raises(CroqError, match="only on an x86 processor"):
        LocalModel(tiny["llama3"], quantize="int8").load()


@pytest.mark.parametrize(("quantize", "layer"), [("4bit", "Linear4bit"), ("8bit", "Linear8bitLt")])
@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
def test_a_quantised_model_gives_nearly_the_same_scores(requests, quantize, layer):
    questions = [show(question) for question in requests[:4]]
    scorer = scorer_for(SMALL_T5, quantize=quantize)
    rough, exact = (
        np.concatenate([reading.logits for reading in read(own, questions)])
        for own in (scorer, scorer_for(SMALL_T5))
    )
    assert layer in {
        type(module).__name__ for module in scorer.model_runner.stack.network.modules()
    }
    assert np.corrcoef(rough, exact)[0, 1] > 0.8


def test_text_that_the_model_cannot_read_gets_one_warning(caplog):
    encoder = scorer_for(SMALL_T5).encoder
    encode(encoder, show(Question("Is x < 3 when x is two?", ["yes", "no"])))
    assert not caplog.records
    for _ in range(2):
        encode(encoder, show(Question("Which holds?", ["x < 3", "x ≥ 3"])))
    assert ["cannot read" in record.message for record in caplog.records] == [True]


def test_a_prompt_of_ones_own(tiny):
    scorer = scorer_for(tiny["llama3"], 'Reply as {"a": 1}. {question} -> {options}')
    text = scorer.model.tokenizer.decode(
        encode(scorer.encoder, show(Question("Why?", ["so"])))[0].ids
    )
    assert 'Reply as {"a": 1}. Why? -> A. so' in text
    with pytest.raises(CroqError, match=r"must hold \{question\} once"):
        scorer_for(tiny["llama3"], "{question}")
    with pytest.raises(CroqError, match=r"put \{question\} first"):
        scorer_for(tiny["llama3"], "{options} {question}")


def test_nan_from_the_model_names_the_row(tiny):
    scorer = scorer_for(tiny["llama3"])
    scorer.model_runner.stack.network.get_input_embeddings().weight.fill_(torch.nan)
    with pytest.raises(CroqError, match=r"row 7: .* NaN"):
        read(scorer, [show(Question("river", ["salt", "wool"], origin="row 7"))])


def test_a_long_prompt_does_not_rescale_the_positions_of_its_neighbours(tiny, tmp_path):
    folder = shutil.copytree(tiny["phi3"], tmp_path / "model")
    short, long = (show(Question("river " * count, ["salt", "wool"])) for count in (1, 40))
    switch = read(scorer_for(tiny["phi3"]), [short])[0].tokens + 5
    rope = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1] * 4,
        "long_factor": [9] * 4,
    }
    config = json.loads((folder / "config.json").read_text())
    config |= {"rope_parameters": rope, "original_max_position_embeddings": switch}
    (folder / "config.json").write_text(json.dumps(config))
    scorer = scorer_for(str(folder))
    alone, together = read(scorer, [short])[0], read(scorer, [short, long])[0]
    assert together.logits == pytest.approx(alone.logits, abs=1e-4)
