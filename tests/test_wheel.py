import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_every_file_of_the_packages(tmp_path):
    build = [
        sys.executable,
        "-m",
        "hatchling",
        "build",
        "--target",
        "wheel",
        "--directory",
        tmp_path,
    ]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    packed = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    sources = {
        path.relative_to((ROOT / package).parent).as_posix()
        for package in (
            "cpopt",
            "croq",
            "ncp_tokens",
            "agents/croq_agents",
            "benchmarks/croq_bench",
        )
        for path in (ROOT / package).rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    }
    assert {"croq/example/requests.jsonl", "croq/reports/page.html.jinja"} <= sources <= packed
