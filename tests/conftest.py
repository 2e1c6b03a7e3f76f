import gc
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings
from tiny_models import ARCHITECTURES, build
from token_models import build_m2m100, build_opt

from croq import example
from croq.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# A slow file that started last would leave the other workers idle. The first two also fill the
# cache for the rest.
SLOWEST_FILES = (
    "estimator",
    "catalogue_scorer",
    "study",
    "learning",
    "guarantees",
    "docs",
    "real_parts",
    "token_suites",
    "llm_scorer",
    "forward_pass",
    "ray",
    "early_exit",
    "remote",
    "cli",
    "cache",
    "bench",
)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="Where tests that take `device` run.")


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


def pytest_collection_modifyitems(items):
    places = {f"test_{name}": place for place, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))
    # The libraries' objects are here to stay, and each full collection would walk them again.
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """Keep the tests out of the user's cache, and let them share forward passes."""
    own = tmp_path_factory.getbasetemp()
    whole_run = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CROQ_CACHE", str(whole_run / "cache"))
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CROQ_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small model with random weights, for each architecture."""
    root = tmp_path_factory.mktemp("models")
    return {name: str(build(name, root / name)) for name in ARCHITECTURES}


@pytest.fixture(scope="session")
def writers(tiny, tmp_path_factory):
    """The tiny models, with the two architectures of the paper on token sets."""
    root = tmp_path_factory.mktemp("writers")
    return tiny | {"opt": str(build_opt(root / "opt")), "m2m100": str(build_m2m100(root / "m2m"))}


@pytest.fixture(scope="session")
def requests():
    return example.questions()


@pytest.fixture(scope="session")
def public_data():
    folder = Path(os.environ.get("CROQ_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not (folder / "mmlu").is_dir():
        pytest.skip("the public data sets are absent; set CROQ_DATA to their folder")
    return folder


@dataclass
class Run:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command line in this process. A traceback would fail the test."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["croq", *map(str, arguments)])
        monkeypatch.setenv("COLUMNS", "200")
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        code = stop.value.code
        return Run(1, out, err + code) if isinstance(code, str) else Run(code or 0, out, err)

    return run


ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]


@pytest.fixture
def isolated(tmp_path):
    """Run a command with no network, no Ray settings of the user's, and no usage reports."""
    if subprocess.run(["sh", "-c", '"$@"', "-", *ISOLATED, "true"], check=False).returncode:
        (pytest.fail if os.environ.get("CROQ_REQUIRE_SERVERS") else pytest.skip)(
            "a network namespace cannot be made here"
        )
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory() as scratch:
        settings = {
            "HOME": str(tmp_path),
            "CROQ_CACHE": str(tmp_path / "cache"),
            "RAY_TMPDIR": scratch,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",
        }

        def run(*command, python=sys.executable):
            done = subprocess.run(
                [*ISOLATED, python, *map(str, command)],
                env=os.environ | settings,
                cwd=tmp_path,
                capture_output=True,
                text=True,
                timeout=300,
                check=False,
            )
            assert not done.returncode, done.stderr
            return done

        yield run
