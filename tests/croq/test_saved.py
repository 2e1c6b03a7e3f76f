import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from tiny_models import SMALL_T5, build, noise

from cpopt import Features
from croq import Croq, CroqError, Question
from croq.saved import SavedFit


@pytest.fixture(scope="module")
def fitted(requests):
    return Croq(SMALL_T5, head="option", decide="reask").fit(requests[:32])


@pytest.fixture
def saved(fitted, tmp_path):
    fitted.save(tmp_path / "fit.croq")
    return tmp_path / "fit.croq"


def edit_manifest(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members["manifest.json"])
    change(manifest)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in (members | {"manifest.json": json.dumps(manifest)}).items():
            archive.writestr(name, data)


@pytest.mark.parametrize("head", ["none", "prior", "mlp", "option"])
def test_a_fit_reopens_whole(tiny, tmp_path, head):
    def data(seed):
        return noise(40, seed=seed, stratum="a") + noise(40, 6, seed=seed + 1)

    model = Croq(
        tiny["gemma2"], head=head, alpha=0.2, decide="reask", prompt="{question}: {options}"
    )
    model.fit(data(0)).save(tmp_path / "fit")
    loaded = Croq.load(tmp_path / "fit")
    assert (loaded.summary_, loaded.settings) == (model.summary_, model.settings)
    assert loaded.answer(data(2)) == model.answer(data(2))
    assert loaded.evaluate(data(2) + data(0)) == model.evaluate(data(2) + data(0))
    loaded.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (tmp_path / "fit").read_bytes()


def test_the_file_is_json_and_safetensors_without_the_questions(saved, requests):
    assert zipfile.ZipFile(saved).namelist() == ["manifest.json", "arrays.safetensors"]
    assert requests[0].question.encode() not in saved.read_bytes()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scorer": "google/flan-t5-base"}, f"its model was '{SMALL_T5}', and is now"),
        ({"chooser": "google/flan-t5-base"}, "another chooser"),
        ({"prompt": "{question} {options}"}, "its prompt was"),
        ({"quantize": "4bit"}, "its quantize was"),
    ],
)
def test_other_settings_are_refused_by_name(saved, settings, message):
    with pytest.raises(CroqError, match=message):
        Croq.load(saved, **settings)


def test_another_revision_is_refused(saved):
    edit_manifest(saved, lambda manifest: manifest["rounds"][0]["scorer"].update(revision="0" * 40))
    with pytest.raises(CroqError, match="its revision was '0000"):
        Croq.load(saved, revision="main")


def test_a_model_folder_may_move_but_not_change(tmp_path):
    model = Croq(build("llama3", tmp_path / "old"), head="none").fit(noise(20))
    model.save(tmp_path / "fit")
    expected = model.prune(noise(1, seed=1)[0])
    shutil.move(tmp_path / "old", tmp_path / "new")
    with pytest.raises(CroqError, match="Say where it is now"):
        Croq.load(tmp_path / "fit")
    assert (
        Croq.load(tmp_path / "fit", scorer=tmp_path / "new").prune(noise(1, seed=1)[0]) == expected
    )
    build("llama3", tmp_path / "old", seed=1)
    with pytest.raises(CroqError, match="its revision was"):
        Croq.load(tmp_path / "fit")


def test_a_newer_file_asks_for_an_upgrade(saved):
    edit_manifest(saved, lambda manifest: manifest.update(format_version=99))
    with pytest.raises(CroqError, match=r"version 99.*Upgrade croq"):
        Croq.load(saved)


@pytest.mark.parametrize("damage", ["empty", "truncated", "flipped", "field", "head"])
def test_a_damaged_file_is_called_damaged(saved, damage):
    data = saved.read_bytes()
    middle = len(data) // 2
    if damage == "field":
        edit_manifest(saved, lambda manifest: manifest.pop("settings"))
    elif damage == "head":
        edit_manifest(saved, lambda manifest: manifest["rounds"][0].update(head="os.system"))
    else:
        flipped = data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
        saved.write_bytes({"empty": b"", "truncated": data[:middle], "flipped": flipped}[damage])
    with pytest.raises(CroqError, match=r"fit\.croq is damaged"):
        Croq.load(saved)


def test_a_failed_save_leaves_the_earlier_file(fitted, saved, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    saved.write_text("earlier")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(CroqError, match="No space left"):
        fitted.save(saved)
    assert [(path.name, path.read_text()) for path in saved.parent.iterdir()] == [
        ("fit.croq", "earlier")
    ]


@pytest.mark.parametrize("name", ["version1", "version2"])
def test_a_file_of_an_earlier_format_gives_the_results_that_it_gave(requests, tmp_path, name):
    stored = Path(__file__).with_name("stored")
    questions = [
        Question(q.question, q.options, q.answer, stratum=["odd", None][number % 2])
        for number, q in enumerate(requests[:92])
    ]
    Croq.load(stored / f"{name}.croq").save(tmp_path / "again")
    for path in (stored / f"{name}.croq", tmp_path / "again"):
        model = Croq.load(path, dtype="float32")
        results = [
            {"indices": own.shortlist.indices, "answer": own.index}
            for own in model.answer(questions[80:])
        ]
        assert results == json.loads((stored / f"{name}.json").read_text())
        assert model.evaluate(questions).left_out == 80


def seeded_results(path):
    """The stored fit's model was a random one, so its head reads seeded states in its stead."""
    fit, draw = SavedFit(path).fit([None]), np.random.RandomState(0).standard_normal
    features = Features(
        letters=[np.arange(6)] * 12,
        logits=draw((12, 6)),
        context=draw((12, 32)),
        option_states=list(draw((12, 6, 4, 32))),
        question_states=draw((12, 4, 32)),
    )
    scores = fit.chain.rounds[0].head.scores(features)
    return [fit.chain.thresholds.value(None), *scores.ravel().tolist()]


@pytest.mark.parametrize("name", ["version3", "version4"], ids=["early exits", "no examples"])
def test_a_stored_head_gives_the_scores_that_it_gave(name):
    stored = Path(__file__).with_name("stored")
    expected = json.loads((stored / f"{name}.json").read_text())
    assert seeded_results(stored / f"{name}.croq") == pytest.approx(expected, abs=1e-3)


def test_a_fit_on_borrowed_answers_keeps_no_examples_and_reopens(tiny, tmp_path):
    rows = noise(120, answer=0)
    padded = [
        Question(own.question, [*own.options, *(rows[n - k].options[0] for k in (1, 2, 3))], 0)
        for n, own in enumerate(rows)
    ]
    for questions, keeps_examples in ((rows, True), (padded, False)):
        model = Croq(tiny["llama3"], head="option", alpha=0.2, decide="reask")
        model.fit(questions, calibrate=noise(20, seed=1)).save(tmp_path / "fit")
        loaded = Croq.load(tmp_path / "fit")
        examples = loaded.fit_.chain.rounds[0].head.weights["0.example_options"]
        assert bool(len(examples)) == keeps_examples
        assert loaded.prune(noise(5, seed=2)) == model.prune(noise(5, seed=2))
