"""What a suite is made of."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from importlib import import_module
from pathlib import Path
from typing import Any, TypeAlias

# A method's name, and its figures by name.
Result: TypeAlias = tuple[str, Mapping[str, float | str]]


@dataclass(frozen=True)
class Context:
    """`limit` is the most rows to use for each of training, calibration and testing.

    `hardware` holds the device and the dtype, as `Croq` takes them. A setting may keep files in
    `folder`.
    """

    data_dir: Path
    limit: int | None = None
    hardware: Mapping[str, Any] = field(default_factory=dict)
    folder: Path = Path()
    ray: str | None = None

    @property
    def running(self) -> dict[str, Any]:
        """Where and how a `Croq` is to run its models."""
        return {**self.hardware, "ray": self.ray, "progress": True}


@dataclass(frozen=True)
class Setting:
    """One unit of work, which a stopped run does not repeat. `options` is None if it varies.

    `inputs` reaches the model and the data before any work, and returns what identifies them.
    """

    part: str
    dataset: str
    model: str
    options: int | None
    training: int
    seed: int
    run: Callable[["Setting", Context], Iterator[Result]] = field(compare=False, repr=False)
    inputs: Callable[["Setting", Context], dict[str, Any]] | None = field(
        default=None, compare=False, repr=False
    )

    def __str__(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in self.labels().items() if value)

    def labels(self) -> dict[str, Any]:
        return {own.name: getattr(self, own.name) for own in fields(self) if own.compare}

    def key(self, context: Context) -> str:
        identity = json.dumps([self.labels(), context.limit, dict(context.hardware)])
        return f"{self.part}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"


def run_part(module: str, part: str, *arguments: Any) -> Iterator[Result]:
    """Call the function named after the part. Its module is slow to import, so comes by name."""
    function = getattr(import_module(f"croq_bench.{module}"), part.replace("-", "_"))
    yield from function(*arguments)


@dataclass(frozen=True)
class Filters:
    """An empty list lets everything through. A model may be named without its owner."""

    part: list[str]
    dataset: list[str]
    model: list[str]
    options: list[int]
    seed: list[int]

    def admit(self, labels: Mapping[str, Any]) -> bool:
        def names(value: object) -> set[str]:
            return {str(value).lower(), str(value).lower().rpartition("/")[2]}

        return all(
            not wanted or any(str(own).lower() in names(labels[name]) for own in wanted)
            for name, wanted in vars(self).items()
        )
