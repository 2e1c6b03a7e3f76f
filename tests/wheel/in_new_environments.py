"""`make test-extras`: each extra's documented example, from the wheel, without and then with it."""

import os
import shlex
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from servers import KEY, Mock, completion, llama_server
from tiny_models import SMALL_T5, SMALL_WRITER

ROOT = Path(__file__).parents[2]
FIT = "-m croq fit example/labelled.jsonl --out fit.croq --alpha 0.2"
TOKENS = f"-m croq tokens fit example/text.txt --model {SMALL_WRITER} --out text.store"


class Environment:
    def __init__(self, folder, wheel):
        self.folder, self.wheel, self.python = folder, wheel, folder / "env/bin/python"

    def run(self, line, *, works=True):
        command = [self.python, *shlex.split(line)]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)
        assert (done.returncode == 0) == works, done.stderr
        return done

    def install(self, extras=""):
        self.run(f"-m pip install --constraint '{ROOT}/constraints.txt' '{self.wheel}{extras}'")

    def add(self, extra, line):
        """Install the extra that `line` asks for."""
        assert f'pip install ".[{extra}]"' in self.run(line, works=False).stderr
        self.install(f"[{extra}]")


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    build = ["-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run([sys.executable, *build], cwd=ROOT, check=True)
    venv.create(folder / "env", with_pip=True, symlinks=True)
    (made := Environment(folder, next(folder.glob("*.whl")))).install()
    made.run("-m croq demo --export example --limit 40")
    return made


@pytest.fixture
def new(bare, tmp_path):
    """pip replaces files and never edits them, so a copy may be made of hard links."""
    shutil.copytree(bare.folder, tmp_path, True, copy_function=os.link, dirs_exist_ok=True)
    return Environment(tmp_path, bare.wheel)


def test_no_extra(new):
    new.run(f"{FIT} --scorer {SMALL_T5}")
    assert "Coverage" in new.run("-m croq eval fit.croq example/new.jsonl --report a.html").stdout


def test_agents(new, monkeypatch):
    new.add("agents", "-c 'from croq_agents import ConformalToolMiddleware'")
    new.run("-m pip install langchain-openai")
    (server := Mock()).reply = lambda _: completion("Done.", tops=None)
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert "refund_payment" in new.run(f"'{ROOT}/examples/fitted_router.py' openai:mock").stdout
    server.shutdown()


def test_openai(new, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with llama_server(tmp_path) as url:
        new.add("openai", line := f"{FIT} --scorer openai:smol --base-url {url} --decide reask")
        assert "Saved" in new.run(line).stderr


def test_quant(new):
    new.add("quant", line := f"{FIT} --scorer {SMALL_T5} --quantize 4bit")
    assert "Saved" in new.run(line).stderr


def test_ray(new, isolated, tiny):
    line = f"{FIT} --scorer {tiny['llama3']} --ray"
    new.add("ray", line)
    assert "Saved" in isolated(*line.split(), python=new.python).stderr


def test_tokens(new):
    new.add("tokens", TOKENS)
    new.run(TOKENS)
    assert new.run("-m croq tokens generate text.store --prompt Please").stdout.startswith("Please")


def test_bench(new, public_data):
    new.install("[tokens]")
    line = f"-m croq bench run tokens-small --data-dir '{public_data}' --limit 30 --part coverage"
    new.add("bench", line := f"{line} --model t5-small")
    assert "nucleus" in new.run(line).stdout
