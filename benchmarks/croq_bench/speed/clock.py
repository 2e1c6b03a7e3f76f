"""Time several ways of doing one piece of work, by turns."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from importlib.util import find_spec
from statistics import median
from typing import TypeAlias

from croq.errors import CroqError
from croq_bench.settings import Result

Way: TypeAlias = Callable[[], object]


def seconds(way: Way) -> float:
    began = time.perf_counter()
    way()
    return time.perf_counter() - began


def race(
    title: str, ours: Mapping[str, Way], peers: Mapping[str, Way], rounds: int
) -> Iterator[Result]:
    """Yield each way's median time, and how many times faster than the fastest peer it is."""
    ways = {**ours, **peers}
    times = [[seconds(way) for way in ways.values()] for _ in range(rounds)]
    medians = dict(zip(ways, map(median, zip(*times, strict=True)), strict=True))
    fastest = min(medians[name] for name in peers)
    for name, own in medians.items():
        yield f"{title}: {name}", {"seconds": own, "times faster": fastest / own}


def python(*arguments: object) -> Way:
    """Return a way that starts a new interpreter."""

    def run() -> None:
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise CroqError(f"{' '.join(command)[:200]} failed: {done.stderr[-500:]}")

    return run


def require_peers(*modules: str) -> None:
    if missing := [name for name in modules if not find_spec(name)]:
        raise CroqError(f"This part needs {', '.join(missing)}. In croq's folder, run: make peers")
