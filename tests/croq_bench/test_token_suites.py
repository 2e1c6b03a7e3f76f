"""The token suites, end to end on small models with random weights."""

import json
from dataclasses import replace

import datasets
import pytest
from tiny_models import SMALL_EMBEDDER
from token_models import lines

from croq_bench.data import FILES
from croq_bench.suites import tokens_paper
from croq_bench.tokens import decoding, quality, sets, studies


@pytest.fixture
def paper(writers, tmp_path, monkeypatch, cli):
    """Runs `tokens-paper`, with local Parquet files in place of the Hub's."""
    (tmp_path / "wmt22").mkdir()
    for seed, name in enumerate(FILES["wmt22"]):
        (tmp_path / "wmt22" / name).write_text("\n".join(lines(300, seed)) + "\n")
    load, from_hub = datasets.load_dataset, studies._from_hub

    def from_disk(name, *_, revision=None, **settings):
        assert (revision == "refs/convert/parquet") == ("openwebtext" in name)
        texts = ["\n".join(lines(4, len(name) * 1000 + n, (11, 14))) for n in range(80)]
        datasets.Dataset.from_dict({"text": texts}).to_parquet(path := tmp_path / f"{len(name)}.pq")
        return load("parquet", data_files=str(path), cache_dir=tmp_path / "cache", **settings)

    small = {"judges": (writers["opt"], SMALL_EMBEDDER, 1), "new_tokens": 4, "outputs": 12}
    translation = studies._translation
    monkeypatch.setattr(datasets, "load_dataset", from_disk)
    monkeypatch.setattr(studies, "_from_hub", lambda: replace(from_hub(), **small))
    monkeypatch.setattr(studies, "_translation", lambda *own: replace(translation(*own), **small))
    monkeypatch.setattr(sets, "TEMPERATURES", sets.TEMPERATURES[::4])
    monkeypatch.setattr(decoding, "SEEDS", 2)
    monkeypatch.setattr(quality, "CONFORMAL", ("local",))
    models = {"hub-wikipedia+hub-openwebtext": [writers["opt"]], "wmt22-ja-en": [writers["m2m100"]]}
    monkeypatch.setattr(tokens_paper, "MODELS", models)

    def run(*parts):
        filters = [word for part in parts for word in ("--part", part)]
        places = ["--data-dir", tmp_path, "--out", tmp_path / "out"]
        return cli("bench", "run", "tokens-paper", *places, *filters, "--limit", 40, "--json")

    return run


def test_the_papers_models_are_listed(cli):
    listed = json.loads(cli("bench", "list", "tokens-paper", "--part", "coverage", "--json").out)
    assert len({(own["model"], own["dataset"]) for own in listed}) == 6


def test_sets_are_measured_as_fitted_under_noise_and_in_ablations(paper):
    rows = json.loads(paper("coverage", "shift", "ablations", "speed").out)
    for model in {row["model"] for row in rows}:
        found = {row["method"]: row for row in rows if row["model"] == model}
        assert found["local, α = 0.9"]["mean size"] < found["local, α = 0.1"]["mean size"]
        assert (
            found["variance 0.1: knn"]["mean entropy"] != found["variance 0: knn"]["mean entropy"]
        )
        assert any(row.get("size / best knn") == 1 for row in found.values())
    assert sum("tokens a second" in row for row in rows) == 6


def test_generation_is_scored_and_comets_scores_are_read_back(paper, tmp_path):
    done = paper("generation", "comet")
    rows = json.loads(done.out)
    assert len(rows) == 18 and all("chrF" in row or "MAUVE" in row for row in rows)
    assert "comet-score -s sources.txt" in done.err
    (folder,) = tmp_path.glob("out/*/outputs/wmt22*")
    assert "Method" in (folder / "samples.html").read_text()
    outputs = sorted(folder.glob("*.out"))
    assert {own.read_text().count("\n") for own in [*outputs, folder / "sources.txt"]} == {12}
    scores = {
        own.name: [{"COMET": own.name.startswith("local") + number / 100}]
        for number, own in enumerate(outputs)
    }
    (folder / "comet.json").write_text(json.dumps(scores))
    found = {row["method"]: row for row in json.loads(paper("comet").out)}
    assert found["local"]["COMET"] > 1 > found["greedy"]["COMET"]
    assert found["local against top-p"]["ASO, COMET"] == "better"


def test_a_translation_store_holds_no_test_segment(public_data):
    study = studies._translation(public_data, "en", "de")
    assert len(study.test.texts) > 500
    assert not set(study.test.sources) & {*study.fitted.sources, *study.validation.sources}
