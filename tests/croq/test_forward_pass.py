"""Each shortcut of the forward pass leaves the readings unchanged.

These run on the CPU, and with `--device cuda` on a GPU.
"""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from tiny_models import SHAPE, TEMPLATE, WINDOW, deep_and_staged, half_easy, noise, tokenizer_for

from croq import Croq, CroqError, Question, training
from croq.models import Hardware, LocalModel
from croq.presentation import show
from croq.runner import Runner
from croq.scorers.base import LOGITS_ONLY, Reach
from croq.scorers.llm import LLMScorer, attention, compiling, packed
from croq.scorers.llm import scorer as scorer_module

QUESTIONS = [show(question) for count in (2, 7, 4) for question in noise(2, count, seed=count)]
SLIDING = {"use_sliding_window": True, "sliding_window": 48}
MIXED_LAYERS = {"layer_types": ["sliding_attention", "full_attention"] * 2}
MODEL_SETTINGS = {
    "gemma2": {"sliding_window": 48, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 5},
    "granite": {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 48},
    "phi3": {"sliding_window": 48},
    "qwen2": SLIDING | MIXED_LAYERS,
    "qwen3": SLIDING | MIXED_LAYERS,
    "smollm3": SLIDING | MIXED_LAYERS,
}


def open_scorer(directory, device, dtype="float32", **settings):
    hardware = Hardware(device=device, dtype=dtype)
    return LLMScorer(LocalModel(str(directory), hardware=hardware, **settings))


def read_questions(scorer, questions, reach=None):
    return Runner().read(scorer, questions, reach or scorer.full_reach, "")


def assert_same_readings(actual, expected):
    for actual_reading, expected_reading in zip(actual, expected, strict=True):
        assert actual_reading.arrays().keys() == expected_reading.arrays().keys()
        for name, array in expected_reading.arrays().items():
            np.testing.assert_allclose(actual_reading.arrays()[name], array, atol=5e-3)


def record_token_counts(layer):
    """Return a list that gains the number of tokens in each call of `layer`."""
    counts = []
    layer.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].shape[:-1].numel()))
    return counts


def count_unshared_tokens(scorer, questions):
    prompts = scorer.encoder.encode_questions(questions)
    return sum(len(prompt.ids) - scorer.encoder.opening_length for (prompt,) in prompts)


@pytest.mark.parametrize("model_type", packed.PACKED_MODEL_TYPES)
@torch.no_grad()
def test_packed_pass_matches_transformers(model_type, device, tmp_path):
    tokenizer = tokenizer_for(model_type, TEMPLATE)
    config = transformers.AutoConfig.for_model(
        model_type,
        **SHAPE | MODEL_SETTINGS[model_type],
        head_dim=8,
        vocab_size=len(tokenizer),
        max_position_embeddings=WINDOW,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    network = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter in network.parameters():
        if parameter.ndim == 1:
            # Norm weights and biases start at constants, which would hide their omission.
            parameter += 0.3 * torch.randn_like(parameter)
    network.eval().save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    scorer = open_scorer(tmp_path, device)
    assert scorer.model_runner.is_packed

    readings = read_questions(scorer, QUESTIONS)
    for (prompt,), reading in zip(
        scorer.encoder.encode_questions(QUESTIONS), readings, strict=True
    ):
        output = network(torch.tensor([prompt.ids]), output_hidden_states=True)
        logits = output.logits[0, -1, scorer.encoder.label_ids[: len(reading.logits)]]
        np.testing.assert_allclose(reading.logits, logits.log_softmax(0), atol=2e-3)
        # The last entry of `hidden_states` is after the final norm.
        for depth, layer_count in enumerate(scorer.layers[:-1]):
            tokens = output.hidden_states[layer_count][0]
            tokens = tokens / tokens.square().mean(1, keepdim=True).sqrt()
            expected = torch.stack([tokens[start:end].mean(0) for start, end in prompt.spans])
            np.testing.assert_allclose(reading.question_states[depth], expected[0], atol=5e-3)
            np.testing.assert_allclose(reading.option_states[:, depth], expected[1:], atol=5e-3)


def test_causal_attention_with_placeholders_matches_a_mask(tiny, device, monkeypatch):
    scorer, readings = open_scorer(tiny["llama3"], device), []
    monkeypatch.setattr(attention, "CPU_MAX_MASKED_KEYS", 0)
    for max_fraction in (0, 1):
        monkeypatch.setattr(attention, "MAX_PLACEHOLDER_FRACTION", max_fraction)
        readings.append(read_questions(scorer, QUESTIONS))
        layout = attention.build_layout(scorer.model_runner.stack.network, 17, np.array([80, 60]))
        assert (layout.mask is None) == (max_fraction == 1)
    assert_same_readings(*readings)


def test_packed_pass_runs_no_padding_and_no_prefix(tiny, device):
    scorer = open_scorer(tiny["llama3"], device)
    read_questions(scorer, QUESTIONS)
    counts = record_token_counts(scorer.model_runner.stack.layers[0].mlp)
    read_questions(scorer, QUESTIONS)
    assert sum(counts) == count_unshared_tokens(scorer, QUESTIONS)


@pytest.mark.parametrize("name", ["llama3", "gemma2"])
@pytest.mark.parametrize("reach", [LOGITS_ONLY, Reach(2, False), Reach(2, True), Reach(4, True)])
def test_last_layer_runs_only_the_read_tokens(tiny, device, name, reach, monkeypatch):
    scorer = open_scorer(tiny[name], device)
    with monkeypatch.context() as patch:
        patch.setattr(packed, "MIN_UNREAD_FRACTION", 1)
        expected = [reading.within(reach) for reading in read_questions(scorer, QUESTIONS)]
    last_layer = scorer.model_runner.stack.layers[-1 if reach.logits else reach.depths - 1]
    counts = record_token_counts(last_layer.mlp)
    assert_same_readings(read_questions(scorer, QUESTIONS, reach), expected)
    expected_count = len(QUESTIONS) if reach.logits else 0
    if reach.depths == 4 or not reach.logits:
        prompts = scorer.encoder.encode_questions(QUESTIONS)
        expected_count += sum(end - start for (prompt,) in prompts for start, end in prompt.spans)
    assert sum(counts) == expected_count


@pytest.mark.parametrize("name", ["phi3", "llama3", "gemma2"])
def test_graphed_single_questions_match_a_batch(tiny, device, name):
    scorer = open_scorer(tiny[name], device)
    expected = read_questions(scorer, QUESTIONS)
    scorer.model_runner.stack.uses_graphs = True
    # On CUDA, these rounds warm up, capture and replay.
    for _ in range(3):
        actual = [read_questions(scorer, [question])[0] for question in QUESTIONS]
        assert_same_readings(actual, expected)
    graphs = scorer.model_runner._prefix.cache.graphs
    assert 0 < len(graphs) < len(QUESTIONS) * len(scorer.layers)
    assert {graph.is_captured for graph in graphs.values()} == {device == "cuda"}


def test_non_finite_row_does_not_affect_its_batch(tiny, device):
    scorer = open_scorer(tiny["llama3"], device)
    (token,) = scorer.model.tokenizer.encode("~", add_special_tokens=False)
    scorer.model_runner.stack.network.get_input_embeddings().weight[token] = torch.nan
    questions = [*QUESTIONS[:3], show(Question("river ~", ["salt", "wool"])), *QUESTIONS[3:]]
    prompts = [prompt for (prompt,) in scorer.encoder.encode_questions(questions)]
    for reach in (LOGITS_ONLY, Reach(1, False)):
        readings = scorer.model_runner.start_batch(prompts, reach)()
        assert [index for index, reading in enumerate(readings) if reading is None] == [3]


@pytest.fixture(scope="module", params=["llama3", "bart", "t5"])
def early_exit_fit(tiny, device, request, tmp_path_factory):
    directory = tiny.get(request.param)
    if directory is None:
        directory, tokenizer = tmp_path_factory.mktemp("t5"), tokenizer_for("bart", None)
        shape = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 4, "num_heads": 4}
        config = transformers.T5Config(**shape, vocab_size=len(tokenizer), decoder_start_token_id=0)
        torch.manual_seed(0)
        transformers.T5ForConditionalGeneration(config).save_pretrained(directory)
        tokenizer.save_pretrained(directory)
    model = Croq(directory, alpha=0.2, decide="reask", device=device, dtype="float32", cache=False)
    with deep_and_staged():
        model.fit(half_easy(300))
    assert model.summary_.head.endswith("early exit")
    return model


def test_early_exit_continues_with_only_the_open_rows(early_exit_fit, monkeypatch):
    (round_,), scorer = early_exit_fit.fit_.chain.rounds, early_exit_fit.scorers[0]
    questions = list(map(show, half_easy(24, seed=1)))
    complete = read_questions(scorer, questions)
    for batcher in (scorer.batcher, scorer._exit_batcher):
        monkeypatch.setattr(batcher, "budget", 10**4)
    layers = scorer.model_runner.stack.layers
    first_counts, last_counts = (
        record_token_counts(next(m for m in layer.modules() if "Norm" in type(m).__name__))
        for layer in (layers[0], layers[-1])
    )
    readings = read_questions(scorer, questions, round_.reach)
    assert_same_readings(
        readings, [a.within(b.reach) for a, b in zip(complete, readings, strict=True)]
    )
    assert 0 < sum(reading.logits is None for reading in readings) < len(questions)
    assert len(first_counts) == 1
    open_fraction = np.mean([reading.reach.depths == len(layers) for reading in readings])
    assert sum(last_counts) / first_counts[0] == pytest.approx(open_fraction, abs=0.08)
    assert open_fraction < 0.8


@pytest.mark.parametrize("head", ["auto", "none", "prior", "mlp", "option"])
def test_head_on_the_device_matches_head_on_the_host(early_exit_fit, head):
    model = early_exit_fit
    if head != "auto":
        model = model.using(head=head).fit(half_easy(100))
    (round_,) = model.fit_.chain.rounds
    questions = list(map(show, half_easy(12, seed=2) + half_easy(12, options=3, seed=3)))
    expected = model.fit_.chain.score(questions, Runner(), full=True)
    reach = replace(round_.reach, head=round_.head, returns_states=False)
    for reading, row in zip(read_questions(round_.scorer, questions, reach), expected, strict=True):
        assert reading.option_states is None
        np.testing.assert_allclose(reading.head_scores, row.scores, atol=0.05)


def test_prune_without_a_cache_copies_no_states(early_exit_fit, monkeypatch):
    scorer = early_exit_fit.scorers[0]
    questions = half_easy(20, seed=4) + half_easy(1, options=30, seed=5)
    expected = [shortlist.indices for shortlist in early_exit_fit.prune(questions)]
    if scorer.head_device == "cpu":
        # Any other name than "cpu" selects the route of a GPU.
        monkeypatch.setattr(LLMScorer, "head_device", "cpu:0")
    readings, read = {}, scorer.read

    def record_readings(*arguments, **settings):
        for batch in read(*arguments, **settings):
            readings.update(batch)
            yield batch

    monkeypatch.setattr(scorer, "read", record_readings)
    assert [shortlist.indices for shortlist in early_exit_fit.prune(questions)] == expected
    # The last question takes two prompts, whose states are joined on the host.
    assert [index for index in readings if readings[index].option_states is not None] == [20]


def test_gpu_schedule_queues_a_batch_and_tokenises_the_rest_later(tiny, device, monkeypatch):
    scorer, questions = open_scorer(tiny["llama3"], device), list(map(show, noise(140)))
    expected = read_questions(scorer, questions)
    monkeypatch.setattr(scorer_module, "is_fast_gpu", lambda _: True)
    monkeypatch.setattr(scorer.batcher, "budget", 16384)
    planned = [indices for indices, _ in scorer.batches(questions, scorer.full_reach)]
    events, readings = [], {}

    def record_calls(target, name):
        function = getattr(target, name)

        def record_call(items, **settings):
            events.append((name, len(items)))
            return function(items, **settings)

        monkeypatch.setattr(target, name, record_call)

    record_calls(scorer.encoder, "encode_questions")
    record_calls(scorer.model_runner, "start_batch")
    for batch in scorer.read(questions, scorer.full_reach):
        events.append(("yield", len(batch)))
        assert list(batch) == planned.pop(0)
        readings |= batch
    starts = [(name, count) for count in (64, 76) for name in ("encode_questions", "start_batch")]
    assert events == [*starts, ("yield", 64), ("yield", 76)]
    assert_same_readings([readings[index] for index in range(140)], expected)


def test_head_trains_on_the_cpu_when_the_device_is_full(tiny, monkeypatch):
    devices, choose_head = [], training.choose_head

    def fail_off_the_cpu(name, task):
        devices.append(str(task.device))
        if devices[-1] != "cpu":
            raise torch.OutOfMemoryError
        return choose_head(name, task)

    monkeypatch.setattr(training, "choose_head", fail_off_the_cpu)
    monkeypatch.setattr(LLMScorer, "head_device", "cpu:0")
    model = Croq(tiny["llama3"], head="option", decide="reask", device="cpu").fit(half_easy(100))
    assert devices == ["cpu:0", "cpu"]
    assert model.summary_.head.startswith("option")


def test_compiled_layers_match_uncompiled_ones(tiny, device, monkeypatch):
    expected = read_questions(open_scorer(tiny["llama3"], device), QUESTIONS)
    monkeypatch.setenv("CROQ_COMPILE", "always")
    scorer = open_scorer(tiny["llama3"], device)
    assert_same_readings(read_questions(scorer, QUESTIONS), expected)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_readings(read_questions(scorer, QUESTIONS[1:4]), expected[1:4])
    # A failure would have changed the mode.
    assert scorer.model_runner.stack.compiler.mode == "always"


def test_failed_compilation_falls_back_with_one_warning(tiny, device, monkeypatch, caplog):
    def fail_to_compile(*_):
        raise RuntimeError("no C++ compiler")

    expected = read_questions(open_scorer(tiny["llama3"], device), QUESTIONS)
    monkeypatch.setenv("CROQ_COMPILE", "always")
    monkeypatch.setattr(torch, "compile", lambda *_, **__: fail_to_compile)
    with caplog.at_level(logging.WARNING, "croq"):
        actual = read_questions(open_scorer(tiny["llama3"], device), QUESTIONS)
    assert_same_readings(actual, expected)
    assert ["no C++ compiler" in record.message for record in caplog.records] == [True]


def test_auto_mode_compiles_only_long_gpu_jobs(monkeypatch):
    monkeypatch.delenv("CROQ_COMPILE", raising=False)
    on_gpu, on_cpu = (compiling.LayerCompiler(torch.device(name)) for name in ("cuda", "cpu"))
    on_gpu.add_work(0.6 * compiling.BREAK_EVEN_ACTIVATIONS)
    assert not on_gpu.is_enabled(row_count=50)
    on_gpu.add_work(0.6 * compiling.BREAK_EVEN_ACTIVATIONS)
    assert on_gpu.is_enabled(row_count=50)
    assert not on_gpu.is_enabled(row_count=1)
    on_cpu.add_work(2 * compiling.BREAK_EVEN_ACTIVATIONS)
    assert not on_cpu.is_enabled(row_count=50)


def test_unknown_compile_mode_is_refused(monkeypatch):
    monkeypatch.setenv("CROQ_COMPILE", "sometimes")
    with pytest.raises(CroqError, match="CROQ_COMPILE=sometimes is unknown"):
        compiling.LayerCompiler(torch.device("cpu"))
