"""What is saved of a run: each finished setting's figures, and how they were made."""

import json
import os
import platform
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any, TypeAlias

from croq.errors import CroqError
from croq.storage import atomic_write
from croq_bench.settings import Context

# A setting's labels, a method, a metric and its value.
Row: TypeAlias = dict[str, Any]

_LIBRARIES = ("croq", "torch", "transformers", "sentence-transformers", "numpy", "faiss-cpu", "ray")


class Records:
    """`settings/` has a file of rows for each setting, and `runs/` one of its circumstances."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def has(self, key: str) -> bool:
        return self._path("settings", key).exists()

    def rows(self, key: str) -> list[Row]:
        return list(_read(self._path("settings", key))) if self.has(key) else []

    def run(self, key: str) -> dict[str, Any]:
        path = self._path("runs", key)
        return dict(_read(path)) if self.has(key) and path.exists() else {}

    def keys(self) -> list[str]:
        return sorted(path.stem for path in self.folder.glob("settings/*.json"))

    def all_rows(self) -> list[Row]:
        return [row for key in self.keys() for row in self.rows(key)]

    def all_runs(self) -> Iterator[dict[str, Any]]:
        return filter(None, map(self.run, self.keys()))

    def add(self, key: str, rows: list[Row], run: dict[str, Any]) -> None:
        """The rows go last, since they mark the setting as finished."""
        lines = "[\n" + ",\n".join(map(json.dumps, rows)) + "\n]"
        for kind, text in {"runs": json.dumps(run, indent=1), "settings": lines}.items():
            (self.folder / kind).mkdir(parents=True, exist_ok=True)
            with atomic_write(self._path(kind, key)) as file:
                file.write(f"{text}\n".encode())

    def _path(self, kind: str, key: str) -> Path:
        return self.folder / kind / f"{key}.json"


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise CroqError(f"{path} is damaged. Delete it, and run the suite again.") from error


def circumstances(context: Context) -> dict[str, Any]:
    """Return the date, the versions, and the hardware that runs the models."""
    import torch

    from croq.models import Hardware, choose_device, choose_dtype
    from croq.parallel import cluster_at

    hardware = Hardware(**context.hardware)
    if context.ray:
        cluster = cluster_at(context.ray, hardware.device)
        machine = f"{len(cluster)} Ray workers, {cluster.device}, {hardware.dtype}"
    else:
        device = choose_device(hardware.device)
        name = f"{torch.cpu.get_capabilities().get('cpu_name', platform.machine())}"
        name += f", {torch.get_num_threads()} of {os.cpu_count()} threads"
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else name
        machine = f"{name}, {device.type}, {choose_dtype(hardware.dtype, device)}"
    installed = {
        own.name: own.version for name in _LIBRARIES for own in metadata.distributions(name=name)
    }
    return {
        "date": datetime.now(UTC).date().isoformat(),
        "hardware": machine.replace("torch.", ""),
        "versions": {"python": platform.python_version(), **installed},
    }
