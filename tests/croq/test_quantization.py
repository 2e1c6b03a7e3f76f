"""fp8, with its rounding simulated. `make test-gpu` matches the simulation to a GPU."""

import numpy as np
import pytest
import torch
from tiny_models import noise

from cpopt.metrics import coverage_floor
from croq import Croq, CroqError
from croq.models import Hardware, LocalModel
from croq.presentation import show
from croq.quantization import Fp8Linear, has_fp8, quantize_to_fp8
from croq.runner import Runner
from croq.scorers.llm import LLMScorer
from croq_bench.speed.levers import simulate_fp8

CPU = {"device": "cpu", "dtype": "float32"}


def read_states(directory, batches, quantize=None):
    scorer = LLMScorer(LocalModel(directory, quantize=quantize, hardware=Hardware(**CPU)))
    readings = [
        row for rows in batches for row in Runner().read(scorer, rows, scorer.full_reach, "")
    ]
    return np.concatenate([reading.option_states.ravel() for reading in readings]).astype(float)


def test_quantize_to_fp8_keeps_relative_precision_at_any_scale():
    magnitudes = torch.logspace(-8, 8, 500)[:, None]
    rows = torch.randn(500, 64, generator=torch.Generator().manual_seed(0)) * magnitudes
    values, scales = quantize_to_fp8(rows)
    errors = (values.float() * scales - rows).norm(dim=1) / rows.norm(dim=1)
    assert errors.max() < 0.05
    assert not quantize_to_fp8(torch.zeros(2, 64))[0].float().any()


@pytest.mark.parametrize("name", ["llama3", "gemma2", "bart"])
def test_fp8_states_are_close_and_independent_of_the_batch(tiny, name):
    questions = list(map(show, noise(6)))
    exact = read_states(tiny[name], [questions])
    with simulate_fp8():
        together = read_states(tiny[name], [questions], "fp8")
        alone = read_states(tiny[name], [[question] for question in questions], "fp8")
    error = np.abs(together - exact).mean()
    assert 0 < error < 0.35 * np.abs(exact).mean()
    assert np.abs(together - alone).mean() < error / 10


def test_fp8_spares_the_output_layer(tiny):
    with simulate_fp8():
        network = LocalModel(tiny["phi3"], quantize="fp8", hardware=Hardware(**CPU)).load()
    modules = dict(network.named_modules())
    assert [name for name in modules if type(modules[name]) is torch.nn.Linear] == ["lm_head"]
    assert sum(isinstance(module, Fp8Linear) for module in modules.values()) == 4 * 4


def test_fp8_fit_is_calibrated_and_fingerprinted(tiny, tmp_path):
    path, settings = tmp_path / "fit.croq", {"alpha": 0.2, "head": "none", "decide": "reask"}
    Croq(tiny["llama3"], **settings, **CPU).fit(noise(300)).save(tmp_path / "unquantised.croq")
    with simulate_fp8():
        model = Croq(tiny["llama3"], quantize="fp8", **settings, **CPU).fit(noise(300))
        assert model.runner.reused == 0
        model.save(path)
        result = Croq.load(path, **CPU).evaluate(noise(500, seed=1), once=False)
        assert coverage_floor(300, 500, 0.2) <= result.coverage < 0.9
        with pytest.raises(CroqError, match="its quantize was 'None', and is now 'fp8'"):
            Croq.load(tmp_path / "unquantised.croq", quantize="fp8", **CPU)
    with pytest.raises(CroqError, match="runs only on an NVIDIA GPU"):
        Croq.load(path, **CPU).prune(noise(1, seed=2)[0])


@pytest.mark.parametrize(
    ("capability", "expected"), [((8, 6), False), ((8, 9), True), ((9, 0), True)]
)
def test_has_fp8_reads_the_compute_capability(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert has_fp8(torch.device("cuda")) is expected
