"""`make test-gpu`: parity on CUDA, with small random models. It needs no download."""

from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
import torch
import transformers
from tiny_models import ARCHITECTURES, SHAPE, half_easy, noise, tokenizer_for
from token_models import lines

from cpopt.devices import GraphedFunction
from cpopt.metrics import coverage_floor
from croq import Croq, CroqError, Question
from croq.models import Hardware, LocalModel
from croq.presentation import show
from croq.quantization import has_fp8
from croq.runner import Runner
from croq.scorers.llm import LLMScorer
from croq_bench.speed.levers import simulate_fp8

DEVICE = "cuda"
needs_fp8 = pytest.mark.skipif(
    not (torch.cuda.is_available() and has_fp8(torch.device(DEVICE))), reason="the GPU has no fp8"
)
needs_bitsandbytes = pytest.mark.skipif(
    not find_spec("bitsandbytes"), reason="bitsandbytes is not installed"
)


@pytest.fixture(scope="session", autouse=True)
def gpu():
    if not torch.cuda.is_available():
        pytest.fail("These tests need a CUDA GPU, and torch finds none.")


def logits_of(folder, device, dtype, quantize=None):
    hardware = Hardware(device=device, dtype=dtype)
    scorer = LLMScorer(LocalModel(folder, quantize=quantize, hardware=hardware))
    rows = [show(Question("river stone " * 40 + q.question, q.options)) for q in noise(200)]
    return np.array([own.logits for own in Runner().read(scorer, rows, scorer.full_reach, "")])


@pytest.mark.parametrize("fast_gpu", ["0", "1"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_gpu_scores_as_the_cpu_does(tiny, name, fast_gpu, monkeypatch):
    monkeypatch.setenv("CROQ_FAST_GPU", fast_gpu)
    expected = logits_of(tiny[name], "cpu", "float32")
    assert logits_of(tiny[name], DEVICE, "float32") == pytest.approx(expected, abs=5e-3)
    assert np.corrcoef(logits_of(tiny[name], DEVICE, "bfloat16").flat, expected.flat)[0, 1] > 0.9


@needs_bitsandbytes
@pytest.mark.parametrize("quantize", ["4bit", "8bit"])
def test_quantised_weights_score_alike(tiny, quantize):
    exact, rough = (logits_of(tiny["llama3"], DEVICE, "auto", own) for own in (None, quantize))
    assert np.corrcoef(exact.flat, rough.flat)[0, 1] > 0.5


@needs_fp8
def test_fp8_matches_its_simulation_on_the_cpu(tiny):
    actual = logits_of(tiny["llama3"], DEVICE, "auto", "fp8")
    unquantised = logits_of(tiny["llama3"], "cpu", "bfloat16")
    with simulate_fp8():
        simulated = logits_of(tiny["llama3"], "cpu", "bfloat16", "fp8")
    assert np.abs(actual - simulated).mean() < 0.8 * np.abs(actual - unquantised).mean()
    assert np.corrcoef(actual.flat, unquantised.flat)[0, 1] > 0.7


@needs_fp8
def test_fp8_fit_covers_and_refuses_other_quantisation(tiny, tmp_path):
    Croq(tiny["llama3"], alpha=0.2, quantize="fp8").fit(noise(1000)).save(tmp_path / "fit.croq")
    result = Croq.load(tmp_path / "fit.croq").evaluate(noise(2000, seed=1))
    assert coverage_floor(500, 2000, 0.2) <= result.coverage < 0.9
    with pytest.raises(CroqError, match="its quantize was 'fp8'"):
        Croq.load(tmp_path / "fit.croq", quantize="8bit")


@pytest.mark.parametrize(
    "quantize",
    [
        pytest.param("fp8", marks=needs_fp8),
        pytest.param("4bit", marks=needs_bitsandbytes),
        pytest.param("8bit", marks=needs_bitsandbytes),
    ],
)
def test_quantised_layers_are_graphed_and_compiled(tiny, quantize):
    scorer = LLMScorer(LocalModel(tiny["llama3"], quantize=quantize))
    questions = list(map(show, noise(20)))

    def read_states(rows):
        readings = Runner().read(scorer, rows, scorer.full_reach, "")
        return np.concatenate([reading.option_states.ravel() for reading in readings]).astype(float)

    expected = read_states(questions)
    for _ in range(3):
        graphed = np.concatenate([read_states([question]) for question in questions])
    assert all(graph.is_captured for graph in scorer.model_runner._prefix.cache.graphs.values())
    assert np.corrcoef(graphed, expected)[0, 1] > 0.98
    compiler = scorer.model_runner.stack.compiler
    compiler.mode = "always"
    assert np.corrcoef(read_states(questions), expected)[0, 1] > 0.95
    assert compiler.mode == "always"


@pytest.mark.parametrize("name", ["llama3", "gemma2"])
def test_batch_starts_without_synchronising(tiny, name):
    model = Croq(tiny[name], head="option", decide="reask", cache=False).fit(half_easy(100))
    (round_,), questions = model.fit_.chain.rounds, list(map(show, noise(20)))
    prompts = [prompt for (prompt,) in round_.scorer.encoder.encode_questions(questions)]
    reach = replace(round_.scorer.full_reach, head=round_.head, returns_states=False)
    round_.scorer.model_runner.start_batch(prompts, reach)()
    torch.cuda.set_sync_debug_mode("error")
    try:
        wait_for_readings = round_.scorer.model_runner.start_batch(prompts, reach)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [len(reading.head_scores) for reading in wait_for_readings()] == [4] * 20


def test_sets_do_not_depend_on_the_cache(tiny):
    model = Croq(tiny["llama3"], alpha=0.2, dtype="float32").fit(half_easy(300))
    questions = half_easy(300, seed=1) + half_easy(2, options=30, seed=2)
    expected = [shortlist.indices for shortlist in model.prune(questions)]
    model.runner.cache = None
    assert [shortlist.indices for shortlist in model.prune(questions)] == expected


def test_head_trained_on_the_gpu_matches_one_trained_on_the_cpu(tiny, monkeypatch):
    is_captured, capture = [], GraphedFunction._capture_graph

    def record_capture(function, inputs):
        capture(function, inputs)
        is_captured.append(function.is_captured)

    monkeypatch.setattr(GraphedFunction, "_capture_graph", record_capture)
    on_cpu, on_gpu = (
        Croq(tiny["llama3"], alpha=0.2, device=device, dtype="float32").fit(half_easy(600))
        for device in ("cpu", DEVICE)
    )
    assert set(is_captured) == {True}
    for expected, actual in zip(on_cpu.summary_.trials, on_gpu.summary_.trials, strict=True):
        assert actual.mean_size == pytest.approx(expected.mean_size, rel=0.03)


def test_function_that_cannot_be_captured_runs_directly():
    values = torch.ones(3, device=DEVICE)
    function = GraphedFunction(lambda tensor: [tensor * tensor.sum().item()], values.device)
    assert [function(values * scale)[0][0].item() for scale in (1, 2, 3)] == [3, 12, 27]
    assert not function.is_captured
    assert torch.rand(2, device=DEVICE).isfinite().all()


def test_a_fit_from_the_cpu_covers_on_the_gpu(tiny, tmp_path):
    Croq(tiny["llama3"], alpha=0.2, device="cpu").fit(noise(1000)).save(tmp_path / "fit.croq")
    result = Croq.load(tmp_path / "fit.croq", device=DEVICE).evaluate(noise(2000, seed=1))
    assert coverage_floor(500, 2000, 0.2) <= result.coverage < 0.9


@pytest.mark.parametrize(
    ("kind", "loader"),
    [("embed", transformers.BertModel), ("rerank", transformers.BertForSequenceClassification)],
)
def test_encoders_on_the_gpu_score_as_on_the_cpu(kind, loader, tmp_path):
    tokenizer = tokenizer_for("bart", None)
    tokenizer.pad_token = "<pad>"
    tokenizer.save_pretrained(tmp_path / "model")
    torch.manual_seed(0)
    config = transformers.BertConfig(**SHAPE, vocab_size=len(tokenizer), num_labels=1)
    loader(config).save_pretrained(tmp_path / "model")
    here = Croq(f"{kind}:{tmp_path / 'model'}", alpha=0.2, device="cpu", dtype="float32")
    here.fit(half_easy(600)).save(tmp_path / "fit.croq")
    test = half_easy(1000, seed=1)
    expected = here.evaluate(test)
    for dtype, slack in (("float32", 0.01), ("auto", 0.1)):
        found = Croq.load(tmp_path / "fit.croq", device=DEVICE, dtype=dtype).evaluate(test)
        assert found.mean_size == pytest.approx(expected.mean_size, rel=slack)
        assert found.coverage_holds


@pytest.mark.parametrize("name", ["gpt2", "llama3"])
def test_token_sets_on_the_gpu_are_those_of_the_cpu(tiny, name):
    faiss = pytest.importorskip("faiss")
    from ncp_tokens import ConformalSampler

    on_cpu, on_gpu = (
        ConformalSampler(tiny[name], device=device, dtype="float32", index="clustered").fit(
            lines(600, 0)
        )
        for device in ("cpu", DEVICE)
    )
    print(f"FAISS sees {faiss.get_num_gpus()} GPUs.")
    expected, actual = (sampler.evaluate(lines(100, 1)) for sampler in (on_cpu, on_gpu))
    assert actual.mean_size == pytest.approx(expected.mean_size, rel=0.03)
    expected, actual = (
        sampler.using(method="nucleus").generate(lines(16, 2), max_new_tokens=5, seed=0)
        for sampler in (on_cpu, on_gpu)
    )
    assert np.mean(np.array(actual) == np.array(expected)) > 0.8
