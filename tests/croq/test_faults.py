"""A fault loses nothing that was saved, and the next run works."""

import os
import resource
import signal
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import noise, write_jsonl

from croq import Croq, CroqError, Question
from croq.cache import Cache
from croq.storage import save_archive


def scored(count, seed=0):
    rng = np.random.default_rng(seed)
    return [
        Question(q.question, q.options, q.answer, scores=rng.normal(np.eye(4)[q.answer[0]]))
        for q in noise(count, seed=seed)
    ]


@contextmanager
def disk_full_at(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_spares_the_saved_fit_and_the_cache(tmp_path):
    model, cache = Croq("given", head="none").fit(scored(500)), Cache(str(tmp_path / "cache"))
    model.save(path := tmp_path / "fit.croq")
    cache.put({b"old": b"kept"}, 0, True)
    before = path.read_bytes()
    with disk_full_at(len(before) // 2), pytest.raises(CroqError, match="Cannot write"):
        model.save(path)
    with disk_full_at(2**16), pytest.raises(CroqError, match="Cannot use the cache"):
        cache.put({b"new": bytes(2**20)}, 0, True)
    assert path.read_bytes() == before and {*os.listdir(tmp_path)} == {"fit.croq", "cache"}  # noqa: PTH208
    assert cache.get([b"old", b"new"], 0, True) == {b"old": b"kept"}


STOPPED = """
import os, signal, sys
from croq.storage import atomic_write
# A job in the background starts with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
with atomic_write(sys.argv[1]) as file:
    file.write(b"half")
    file.flush()
    os.kill(os.getpid(), int(sys.argv[2]))
"""


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_write_that_is_stopped_leaves_the_earlier_file(tmp_path, stop):
    (path := tmp_path / "fit.croq").write_text("earlier")
    run = [sys.executable, "-c", STOPPED, path]
    assert subprocess.run([*run, str(int(stop))], capture_output=True, check=False).returncode
    assert path.read_text() == "earlier"
    subprocess.run([*run, "0"], check=True)
    assert path.read_text() == "half"


WRITER = """
import sys
from croq.cache import Cache
for number in range(40):
    Cache().put({b"shared %d" % number: b"x", f"{sys.argv[1]} {number}".encode(): b"y"}, 0, True)
"""


def test_processes_share_a_cache(empty_cache):
    with ThreadPoolExecutor() as pool:
        list(
            pool.map(lambda n: subprocess.run([sys.executable, "-c", WRITER, n], check=True), "abc")
        )
    assert Cache().entries() == 4 * 40


@pytest.mark.parametrize("flags", [["--rows"], []])
def test_a_closed_pipe_gives_no_traceback(tmp_path, flags):
    command = [sys.executable, "-m", "croq", "check", write_jsonl(tmp_path / "a.jsonl", noise(30))]
    with subprocess.Popen([*command, *flags], stdout=-1, stderr=-1) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


@settings(max_examples=15)
@given(
    alpha=st.sampled_from([0.05, 0.29, 0.45]),
    strata=st.lists(st.text(), max_size=3),
    scale=st.sampled_from([1e-300, 1, 1e300]),
    seed=st.integers(0, 2**32),
)
def test_any_fit_gives_the_same_sets_after_saving(tmp_path_factory, alpha, strata, scale, seed):
    rows = [
        Question(
            q.question,
            q.options,
            q.answer,
            scores=np.round(q.scores, 1) * scale,
            stratum=strata[number % len(strata)] if strata else None,
        )
        for number, q in enumerate(scored(120))
    ]
    model = Croq("given", alpha=alpha, head="none", seed=seed).fit(rows[:90])
    model.save(path := tmp_path_factory.mktemp("fit") / "fit.croq")
    assert Croq.load(path).prune(rows[90:]) == model.prune(rows[90:])


def test_a_fit_replaces_only_an_earlier_fit(tmp_path):
    def save(name):
        save_archive(tmp_path / name, "fit", 1, {}, {})

    (tmp_path / "agent.py").write_text("print()")
    with zipfile.ZipFile(tmp_path / "corpus.zip", "w") as archive:
        archive.writestr("text.txt", "river")
    for name in ("agent.py", "corpus.zip"):
        with pytest.raises(CroqError, match="would be lost"):
            save(name)
    save("fit")
    whole = (tmp_path / "fit").read_bytes()
    (tmp_path / "fit").write_bytes(whole[:100])
    save("fit")
    assert (tmp_path / "fit").read_bytes() == whole
