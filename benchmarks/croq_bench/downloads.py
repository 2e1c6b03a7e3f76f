"""Fetch the public data sets into a folder, laid out as their published files are."""

import csv
import io
import json
from collections import defaultdict
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path
from typing import Any

from croq.cache import Cache
from croq.errors import CroqError, first_line, require_extra
from croq.storage import atomic_write
from croq_bench.data import FILES, sources_of

HOST = "https://raw.githubusercontent.com"
# Each file's repository, commit and path, and its SHA-256.
PINNED: dict[str, list[str]] = json.loads(files(__package__).joinpath("pinned.json").read_bytes())


def fetched(datasets: Iterable[str]) -> Path:
    """Return a folder that holds these data sets. Each is downloaded once."""
    folder = Cache().folder / "data"
    for source in sources_of(datasets):
        require_extra("bench", "Downloading data", "datasets", "pooch")
        for name in FILES[source]:
            path = folder / source / name
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                if source not in _FROM_HUB:
                    _retrieve(f"{source}/{name}", path)
                elif not path.exists():
                    _FROM_HUB[source](path)
            except Exception as error:
                raise CroqError(
                    f"Cannot download {source}/{name} ({first_line(error)}). Check your "
                    "connection, or give the published files with --data-dir."
                ) from error
    return folder


def _retrieve(name: str, path: Path) -> None:
    import pooch

    place, checksum = PINNED[name]
    pooch.retrieve(f"{HOST}/{place}", f"sha256:{checksum}", path.name, path.parent)


def _hub_rows(name: str, configuration: str, split: str) -> Iterable[dict[str, Any]]:
    import datasets

    # Streaming fetches this split alone; MMLU's others are fifty times its size.
    return datasets.load_dataset(name, configuration, split=split, streaming=True)  # type: ignore[no-any-return]


def _mmlu(folder: Path) -> None:
    subjects: dict[str, io.StringIO] = defaultdict(io.StringIO)
    for row in _hub_rows("cais/mmlu", "all", "test"):
        cells = [row["question"], *row["choices"], "ABCD"[row["answer"]]]
        csv.writer(subjects[row["subject"]]).writerow(cells)
    # The folder appears only when it is whole.
    (draft := folder.with_suffix(".part")).mkdir(exist_ok=True)
    for subject, text in subjects.items():
        (draft / f"{subject}_test.csv").write_bytes(text.getvalue().encode())
    draft.rename(folder)


def _truthfulqa(path: Path) -> None:
    rows = [
        {"question": row["question"]}
        | {
            name: dict(zip(row[name]["choices"], row[name]["labels"], strict=True))
            for name in ("mc1_targets", "mc2_targets")
        }
        for row in _hub_rows("truthfulqa/truthful_qa", "multiple_choice", "validation")
    ]
    with atomic_write(path) as file:
        file.write(json.dumps(rows).encode())


_FROM_HUB = {"mmlu": _mmlu, "truthfulqa": _truthfulqa}
