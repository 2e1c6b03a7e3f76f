"""Reading text, building a store, and saving it."""

import json
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import SMALL_WRITER, build
from token_models import lines

from croq import CroqError
from ncp_tokens import ConformalSampler, building, index, shards
from ncp_tokens.settings import Layout
from ncp_tokens.texts import Corpus, Document

STORED = Path(__file__).parent / "stored"


@given(st.integers(1, 900))
def test_windows_predict_each_token_once_with_context(sampler_of, words):
    encoder, text = sampler_of("opt").encoder, lines(1, words, (words, words))[0]
    windows = list(encoder.windows([Document(text, None, "")]))
    assert [own for window in windows for own in window.ids[window.first :]] == encoder.plain(text)
    assert all(len(window) <= 256 and window.ids[0] == 1 for window in windows)
    assert all(window.first >= 64 for window in windows[1:])
    assert [window.is_last for window in windows].count(True) == 1


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 2000)), min_size=1), st.integers(0, 9))
def test_no_held_out_text_is_stored(windows, seed):
    digests, sizes = np.array(windows).T
    is_held, is_stored = building.split(digests, sizes, seed)
    assert is_held.any() and not set(digests[is_held]) & set(digests[is_stored])


@pytest.mark.parametrize(("count", "size"), [(100_000, 30), (5000, 2047), (600, 20)])
def test_text_is_held_out_in_runs_all_through_it(count, size):
    is_held, _ = building.split(np.arange(count), np.full(count, size), 0)
    starts = np.flatnonzero(np.diff(is_held.astype(int)) > 0)
    assert min(60, count // 80) <= len(starts) <= 64 and np.ptp(starts) > 0.7 * count
    assert is_held.mean() < 0.22


def test_a_stopped_fit_resumes_and_gives_the_same_store(
    writers, empty_cache, monkeypatch, tmp_path
):
    monkeypatch.setattr(shards, "SHARD_POSITIONS", 300)
    texts, passes = lines(300), []
    compute = shards.Shards._compute
    monkeypatch.setattr(shards.Shards, "_compute", lambda *own: passes.append(1) or compute(*own))

    def stopping():
        yield from texts[:200]
        raise KeyboardInterrupt

    def fit(texts, name, **settings):
        passes.clear()
        ConformalSampler(writers["opt"], **settings).fit(texts).save(tmp_path / name)
        return len(passes)

    with pytest.raises(KeyboardInterrupt):
        fit(stopping(), "stopped")
    before, after = len(passes), fit(iter(texts), "resumed")
    assert before and after and before + after == fit(texts, "whole", cache=False)
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "whole").read_bytes()
    assert fit(texts, "other", alpha=0.3, distance="cosine") == 0


def test_memory_does_not_grow_with_the_text_beyond_the_index(writers, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_POSITIONS", 2000)
    monkeypatch.setattr(building, "MOST_HELD_OUT", 500)
    sampler, peaks = ConformalSampler(writers["gpt2"], index="exact", method="fixed"), []
    for count in (100, 100, 500):
        tracemalloc.start()
        sampler.fit(text for seed in range(count) for text in lines(1, seed, (100, 100)))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # A key alone takes 128 bytes.
    assert (peaks[2] - peaks[1]) / 40_000 < 30


@pytest.mark.parametrize(
    ("count", "description"),
    [
        (500, "exact"),
        (64_000, "1,000 clusters"),
        (10**6, "2,048 clusters"),
        (10**8, "10,000 clusters, compressed"),
    ],
)
def test_the_index_fits_the_size(count, description):
    assert index.Index.sized(count, 64, Layout()).description == description


def test_a_saved_store_gives_the_same_text_with_any_rule(sampler_of, tmp_path):
    for name, settings in (("m2m100", {}), ("llama3", {}), ("opt", {"index": "compressed"})):
        sampler = sampler_of(name, **settings)
        sampler.using(neighbours=np.int64(20), alpha=np.float32(0.25)).generate(
            "a", max_new_tokens=1
        )
        sampler.save(tmp_path / "s")
        for rule in ({}, {"method": "knn", "alpha": 0.5}):
            loaded = ConformalSampler.load(tmp_path / "s", dtype="float32", **rule)
            found = (
                own.sample("river", seed=0, max_new_tokens=8)
                for own in (loaded, sampler.using(**rule))
            )
            assert next(found) == next(found)
    assert loaded.store_.aps.dtype == np.float32
    assert np.array_equal(loaded.store_.aps, sampler.store_.aps)


def test_a_store_of_format_version_1_opens():
    sampler = ConformalSampler.load(STORED / "version1.store", SMALL_WRITER, dtype="float32")
    for method, expected in json.loads((STORED / "version1.json").read_text()).items():
        sizes = [len(sampler.using(method=method).next_tokens(text)) for text in expected]
        assert sizes == pytest.approx(list(expected.values()), rel=0.02)


def test_a_store_follows_its_model_and_refuses_another(writers, tmp_path):
    folder = shutil.copytree(writers["gpt2"], tmp_path / "model")
    ConformalSampler(folder).fit(lines(99)).save(tmp_path / "s")
    folder.rename(tmp_path / "moved")
    with pytest.raises(CroqError, match="Say where it is with --model"):
        ConformalSampler.load(tmp_path / "s")
    assert ConformalSampler.load(tmp_path / "s", tmp_path / "moved").generate("river")
    build("gpt2", folder, seed=1)
    for other in (None, writers["opt"]):
        with pytest.raises(CroqError, match="was made for another model"):
            ConformalSampler.load(tmp_path / "s", other)


def test_a_damaged_store_is_refused_and_a_text_is_not_overwritten(sampler, tmp_path):
    sampler.save(path := tmp_path / "s")
    whole = path.read_bytes()
    for damaged in (whole[:-900], whole[:-900] + b"\xff" * 9 + whole[-891:], b"river"):
        path.write_bytes(damaged)
        with pytest.raises(CroqError, match="is damaged"):
            ConformalSampler.load(path)
    with pytest.raises(CroqError, match="would be lost"):
        sampler.save(path)


def test_evaluation_leaves_out_what_the_fit_read(sampler):
    new = lines(20, 9, (13, 15))
    mixed, alone = sampler.evaluate(lines(30) + new), sampler.evaluate(new)
    assert mixed.left_out > alone.left_out == 0 and mixed.tokens == alone.tokens
    with pytest.raises(CroqError, match="that the fit did not read"):
        sampler.evaluate(lines(30))


def test_files_as_people_save_them_read_alike(tmp_path):
    path, clean = tmp_path / "text", ["naïve one", "two\u2028still two", "three"]
    for text in (
        "\n".join(clean),
        "\ufeff" + "\r\n".join(clean),
        "\n\n " + " \r \r".join(clean) + "\n",
    ):
        path.write_bytes(text.encode())
        assert [own.text for own in Corpus(path)] == clean
    assert [own.text for own in Corpus({"text": own} for own in clean)] == clean


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "a.txt is empty"),
        ("a.txt", b" \n\n", "a.txt is empty"),
        ("a.txt", b"caf\xe9", "not UTF-8"),
        ("a.txt", "ab".encode("utf-16-le"), "line 1 holds a zero byte"),
        ("a.jsonl", b'{"text": "a"}', "not plain text"),
        ("a.txt", b"river stone salt", "too little text"),
        ("a.txt", b"river stone\nsalt wool\nlemon tiger", "needs 18 held-out tokens"),
    ],
)
def test_bad_text_is_named(writers, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CroqError, match=message):
        ConformalSampler(writers["opt"]).fit(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "settings", "given", "message"),
    [
        ("opt", {}, ["river stone"], "pass text in a list"),
        ("opt", {}, [["a", None]], r"texts\[1\] is neither"),
        ("bart", {}, [["a"]], "each text needs a source"),
        ("bart", {}, [["a", "b"], ["a"]], r"texts\[1\] has text, but sources\[1\] is blank"),
        ("bart", {}, [["a"], lines(1, 0, (600, 600))], r"source of texts\[0\] takes"),
        ("llama3", {}, [["a"], lines(1, 0, (600, 600))], r"source of texts\[0\] takes"),
        ("m2m100", {}, [], "needs both languages"),
        ("m2m100", {"source_lang": "de", "target_lang": "xx"}, [], "no language 'xx'"),
        ("opt", {"neighbours": 2049}, [], "over 2048"),
        ("opt", {"method": "best"}, [], "Choose from local"),
        ("opt", {"locality": 2}, [], "locality=2"),
        ("opt", {"alpha": 1}, [], "alpha=1"),
    ],
)
def test_bad_settings_and_pairs_are_named(writers, name, settings, given, message):
    with pytest.raises(ValueError, match=message):
        ConformalSampler(writers[name], **settings).fit(*given)


def test_a_missing_faiss_gives_the_install_command(tmp_path):
    code = "import sys; sys.modules['faiss'] = None; from croq.cli import main; main()"
    command = ["tokens", "fit", "a.txt", "--model", "any", "--out", tmp_path / "s"]
    done = subprocess.run([sys.executable, "-c", code, *command], capture_output=True, text=True)
    assert 'pip install ".[tokens]"' in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("device_name", "gpu_count", "expected_copies"),
    [("cuda:1", 2, [1]), ("cuda", 1, [0]), ("cuda", 0, []), ("cpu", 1, [])],
)
def test_index_is_copied_to_the_model_gpu_only_with_faiss_gpu(
    monkeypatch, device_name, gpu_count, expected_copies
):
    keys, copies = np.eye(4, dtype=np.float32), []

    def copy_with_other_keys(_resources, gpu_index, cpu_index):
        copies.append(gpu_index)
        gpu_copy = index.faiss.IndexFlatL2(cpu_index.d)
        gpu_copy.add(keys[::-1].copy())
        return gpu_copy

    monkeypatch.setattr(index.faiss, "get_num_gpus", lambda: gpu_count)
    monkeypatch.setattr(index.faiss, "StandardGpuResources", object, raising=False)
    monkeypatch.setattr(index.faiss, "index_cpu_to_gpu", copy_with_other_keys, raising=False)
    searched = index.Index.sized(4, 4, Layout())
    searched.add(keys)
    searched.search_on(torch.device(device_name))
    assert copies == expected_copies
    assert searched.search(keys[:1], 1)[1].item() == (3 if expected_copies else 0)
