"""Spread forward passes over a Ray cluster. This is the only import of Ray.

Workers run the very batches that one process would form, and send back their readings. The cache,
the training and the calibration stay with the caller.
"""

import gc
import json
import logging
import os
import sys
import threading
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias
from unittest.mock import patch

from croq.errors import CroqError, first_line, require_extra
from croq.models import Hardware
from croq.scorers.base import Batch, Kind, Plan
from croq.scorers.embedder import Embedder, EmbeddingScorer
from croq.scorers.llm import LLMScorer
from croq.scorers.reranker import Reranker
from croq.specs import Named, Opener

Reader: TypeAlias = LLMScorer | Reranker | Embedder

LOCAL = "local"
# A batch that takes down this many workers is taken to be the cause.
MOST_DEATHS = 3
PATIENCE_SECONDS = 60
PIECE_BYTES = 2**26

_OPEN_TO_OTHERS = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
# Even with reports off, Ray asks cloud metadata addresses where it runs. Behind a proxy of no
# known kind, those requests fail before they connect.
_NO_HTTP = {"http_proxy": "none://none", "no_proxy": "none"}
_log = logging.getLogger("croq")


@dataclass(frozen=True)
class _Recipe:
    """What a worker needs to open a model. A folder's files travel in `pieces`."""

    kind: Kind
    name: str
    revision: str
    prompt: str | None
    quantize: str | None
    hardware: Hardware
    pieces: tuple[tuple[str, Any], ...]
    release: str


class _Worker:
    """Holds one model at a time."""

    def __init__(self) -> None:
        self._recipe: _Recipe | None = None
        self._reader: Any = None
        self._folder: TemporaryDirectory[str] | None = None

    def start(self) -> None:
        """Returns once Ray has found this worker a place."""

    def arithmetic(self, recipe: _Recipe) -> list[str]:
        return list(self._open(recipe).model.arithmetic)

    def batches(
        self, recipe: _Recipe, items: Sequence[Any], settings: dict[str, Any]
    ) -> list[Plan]:
        return list(self._open(recipe).batches(items, **settings))

    def read(
        self, recipe: _Recipe, items: Sequence[Any], settings: dict[str, Any], more: dict[str, int]
    ) -> Batch:
        batches = self._open(recipe).read(items, **settings, **more)
        return {index: reading for batch in batches for index, reading in batch.items()}

    def _open(self, recipe: _Recipe) -> Any:
        if recipe == self._recipe:
            return self._reader
        if recipe.release != version("croq"):
            raise CroqError(
                f"A Ray worker has croq {version('croq')}, and this process {recipe.release}. "
                "Install the same version on every node."
            )
        self._recipe = self._reader = None
        gc.collect()
        opener = Opener(
            has_catalogue=False,
            hardware=recipe.hardware,
            prompt=recipe.prompt,
            quantize=recipe.quantize,
        )
        name = self._unpack(recipe) if recipe.pieces else recipe.name
        scorer = opener.scorer(Named(recipe.kind, name), recipe.revision)
        self._reader = scorer.embedders[0] if isinstance(scorer, EmbeddingScorer) else scorer
        self._recipe = recipe
        return self._reader

    def _unpack(self, recipe: _Recipe) -> str:
        import ray

        # Ray ends its workers abruptly, so the copy goes among Ray's own temporary files.
        self._folder = TemporaryDirectory(dir=ray.get_runtime_context().get_temp_dir())
        folder = Path(self._folder.name, Path(recipe.name).name)
        for name, piece in recipe.pieces:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("ab") as file:
                file.write(ray.get(piece))
        return str(folder)


class Cluster:
    """A worker for each GPU or, with none, for each node. One that dies is replaced."""

    def __init__(self, ray: Any, gpus: int) -> None:
        self.ray, self.device = ray, "cuda" if gpus else "cpu"
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        places = [{"num_gpus": 1}] * gpus or [
            {"num_cpus": int(own["CPU"])} for own in nodes if own.get("CPU", 0) >= 1
        ]
        if not places:
            raise CroqError("The Ray cluster has no CPUs or GPUs. Add a node.")
        self._size, self._stand_ins = len(places), dict[tuple[str, str], _StandIn]()
        self._idle: deque[tuple[Any, dict[str, int]]] = deque()
        # Each call under way, with its worker, that worker's place, and the job if it has one.
        self._calls: dict[Any, tuple[Any, dict[str, int], int | None]] = {}
        self._lock = threading.Lock()
        for place in places:
            self._hire(place)

    def __len__(self) -> int:
        return self._size

    def stand_in(self, scorer: Any, dtype: str) -> Any:
        """Functions, given scores and servers have no forward pass, and stay as they are."""
        if not isinstance(scorer, Reader):
            return scorer
        if (key := (scorer.cache_key, dtype)) not in self._stand_ins:
            self._stand_ins[key] = _StandIn(self, scorer, dtype)
        return self._stand_ins[key]

    def _hire(self, place: dict[str, int]) -> None:
        self._greet(self.ray.remote(_Worker).options(**place).remote(), place)

    def _greet(self, worker: Any, place: dict[str, int]) -> None:
        """A worker gets jobs once it has answered, so none waits for a node that is gone."""
        self._calls[worker.start.remote()] = worker, place, None

    def run(self, method: str, jobs: Sequence[tuple[Any, ...]]) -> Iterator[tuple[int, Any]]:
        """Call the method with each job's arguments. Yield numbers and results as they finish."""
        waiting, deaths = deque(range(len(jobs))), Counter[int | None]()
        with self._lock:
            # What an interrupted run left under way belongs to no job of this one.
            self._calls = {call: (*own[:2], None) for call, own in self._calls.items()}
            while waiting or any(job is not None for *_, job in self._calls.values()):
                while waiting and self._idle:
                    (worker, place), number = self._idle.popleft(), waiting.popleft()
                    call = getattr(worker, method).remote(*jobs[number])
                    self._calls[call] = worker, place, number
                call = self._next_finished()
                worker, place, job = self._calls.pop(call)
                try:
                    result = self.ray.get(call)
                except self.ray.exceptions.RayTaskError as error:
                    result = error
                except self.ray.exceptions.RayError as error:
                    deaths[job] += 1
                    self._replace(
                        worker, place, error, deaths[job] / (self._size if job is None else 1)
                    )
                    waiting.extendleft([] if job is None else [job])
                    continue
                self._idle.append((worker, place))
                if job is not None:
                    if isinstance(result, self.ray.exceptions.RayTaskError):
                        raise result.cause from None
                    yield job, result

    def _next_finished(self) -> Any:
        while not (done := self.ray.wait(list(self._calls), timeout=PATIENCE_SECONDS)[0]):
            if all(job is None for *_, job in self._calls.values()):
                _log.warning("Waiting for Ray to find free CPUs or GPUs. See `ray status`.")
        return done[0]

    def ask(self, method: str, *arguments: Any) -> Any:
        ((_, result),) = self.run(method, [arguments])
        return result

    def _replace(self, worker: Any, place: dict[str, int], error: Exception, deaths: float) -> None:
        self.ray.kill(worker)
        self._hire(place)
        # Its node may have taken idle workers with it.
        while self._idle:
            self._greet(*self._idle.pop())
        if deaths >= MOST_DEATHS:
            raise CroqError(
                f"Ray workers keep dying at the same step ({first_line(error)}). Check that every "
                "node has croq installed, and memory for the model. Finished work is cached."
            ) from error
        _log.warning("A Ray worker died. Another takes over its batch.")


class _StandIn:
    """Reads as the scorer would, on the workers."""

    def __init__(self, cluster: Cluster, reader: Reader, dtype: str) -> None:
        self._cluster, self._reader = cluster, reader
        model, pieces = reader.model, []
        for path in model.files() if model.is_folder else ():
            with path.open("rb") as file:
                while piece := file.read(PIECE_BYTES):
                    pieces.append((str(path.relative_to(model.name)), cluster.ray.put(piece)))
        own = None if isinstance(reader, Embedder) else reader.fingerprint
        recipe = _Recipe(
            own.kind if own else "embed",
            model.name,
            model.revision,
            own.prompt if own else None,
            own.quantize if own else None,
            Hardware(device=cluster.device, dtype=dtype),
            tuple(pieces),
            version("croq"),
        )
        # One worker settles the dtype, so that unlike processors do not round differently.
        self._arithmetic = cluster.ask("arithmetic", recipe)
        dtype = self._arithmetic[1].removeprefix("torch.")
        self._recipe = replace(recipe, hardware=Hardware(device=cluster.device, dtype=dtype))

    @cached_property
    def cache_key(self) -> str:
        key = self._reader.cache_key
        is_same = self._arithmetic == self._reader.model.arithmetic
        return key if is_same else json.dumps([key, self._arithmetic])

    def read(self, items: Sequence[Any], **settings: Any) -> Iterator[Batch]:
        # The settings may hold a head's weights, which should travel once.
        shared = self._cluster.ray.put(settings)
        batches = self._cluster.ask("batches", self._recipe, items, shared)
        jobs = [(self._recipe, [items[n] for n in own], shared, more) for own, more in batches]
        for number, readings in self._cluster.run("read", jobs):
            yield {batches[number][0][index]: reading for index, reading in readings.items()}


def cluster_at(address: str, device: str) -> Cluster:
    """Workers hold their CPUs or GPUs, so all fits of a process share them."""
    ray = _connect(address)
    name, gpus = ray.get_runtime_context().get_session_name(), ray.cluster_resources().get("GPU", 0)
    if (key := (name, device != "cpu" and gpus >= 1)) not in _clusters:
        _clusters[key] = Cluster(ray, int(gpus) * key[1])
    return _clusters[key]


_clusters: dict[tuple[str, bool], Cluster] = {}


def _connect(address: str) -> Any:
    require_extra("ray", "Scoring on Ray", "ray")
    settings: dict[str, Any] = {}
    if address == LOCAL:
        early = sys.modules.get("ray")
        if early and not early.is_initialized() and os.environ.get(_OPEN_TO_OTHERS) != "0":
            raise CroqError(
                "Ray was imported before croq could keep it on loopback. Import it later, or call "
                "ray.init() yourself first."
            )
        # Ray reads these on import. They stop its usage reports, and keep it on loopback.
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ[_OPEN_TO_OTHERS] = "0"
        settings["include_dashboard"] = False
        # Workers get the user's own proxy back, for their downloads.
        usual = {name: os.getenv(name) or os.getenv(name.upper(), "") for name in _NO_HTTP}
        settings["runtime_env"] = {"env_vars": usual}
    import ray

    try:
        if not ray.is_initialized():
            with patch.dict(os.environ, _NO_HTTP if address == LOCAL else {}):
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **settings)
    except (OSError, ValueError, RuntimeError) as error:
        raise CroqError(
            f"Cannot reach Ray at {address!r} ({first_line(error)}). Give the head node's "
            "HOST:PORT, auto for a cluster that this machine is in, or local."
        ) from error
    return ray
