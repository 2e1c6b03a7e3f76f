import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest
from tiny_models import SMALL_T5, noise, write_jsonl

from croq import Croq, CroqError
from croq.cache import Cache
from croq.models import LocalModel

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.mark.parametrize("first", ["none", "option"])
def test_another_alpha_or_head_does_not_even_load_the_model(tiny, monkeypatch, first):
    Croq(tiny["llama3"], head=first).fit(noise(80)).evaluate(noise(20, seed=1))
    monkeypatch.setattr(LocalModel, "load", lambda _: pytest.fail("the model was loaded"))
    for head in ("none", "prior", "mlp", "option", "auto"):
        model = Croq(tiny["llama3"], head=head, alpha=0.2, decide="reask").fit(noise(80))
        model.prune(noise(20, seed=1))
        assert (model.runner.computed, model.runner.reused) == (0, 100)


def test_whatever_changes_the_outputs_misses_the_cache(tiny):
    def computed(name, **settings):
        settings = {"dtype": "float32", "head": "none", "decide": "reask"} | settings
        return Croq(tiny[name], **settings).fit(noise(20)).runner.computed

    assert [computed("llama3"), computed("llama3")] == [20, 0]
    assert computed("phi3") == computed("llama3", dtype="bfloat16") == 20
    assert (
        computed("llama3", prompt="{question} {options}") == computed("llama3", cache=False) == 20
    )


def test_live_requests_and_text_stay_out_of_the_cache(tiny, empty_cache):
    model = Croq(tiny["llama3"], head="none", decide="reask").fit(noise(20))
    model.answer(noise(1, seed=1)[0])
    assert Cache().entries() == 20
    assert noise(1)[0].question.encode() not in (empty_cache / "readings.sqlite").read_bytes()


def test_a_damaged_entry_is_recomputed_and_a_damaged_cache_is_explained(tiny, empty_cache):
    model = Croq(tiny["llama3"], head="none", decide="reask").fit(noise(20))
    with closing(sqlite3.connect(empty_cache / "readings.sqlite")) as database, database:
        database.execute("UPDATE readings SET data = substr(data, 1, 40) WHERE rowid = 3")
    assert model.fit(noise(20)).runner.computed == 21
    (empty_cache / "readings.sqlite").write_text("not a database" * 20)
    with pytest.raises(CroqError, match="croq cache clear"):
        model.fit(noise(20))


def test_a_killed_fit_resumes_with_the_same_result(cli, tmp_path, requests, monkeypatch):
    data, out = write_jsonl(tmp_path / "data.jsonl", requests[:36]), tmp_path / "fit.croq"
    command = ["fit", data, "--scorer", SMALL_T5, "--head", "option", "--decide", "reask"]
    command += ["--device", "cpu", "--out"]
    out.write_text("an earlier fit")
    with subprocess.Popen(
        [sys.executable, "-m", "croq", *command, out], stderr=subprocess.DEVNULL
    ) as fit:
        while Cache().entries() < 15 and fit.poll() is None:
            time.sleep(0.02)
        fit.kill()
    done = Cache().entries()
    assert 15 <= done < 36
    assert out.read_text() == "an earlier fit"

    assert f"Ran {36 - done} inputs through a model; {done} were cached" in cli(*command, out).err
    monkeypatch.setenv("CROQ_CACHE", str(tmp_path / "another"))
    assert "Ran 36 inputs" in cli(*command, tmp_path / "unbroken.croq").err
    assert out.read_bytes() == (tmp_path / "unbroken.croq").read_bytes()
