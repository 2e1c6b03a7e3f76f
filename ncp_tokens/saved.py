"""A store on disk, with the fingerprint of the model that it belongs to."""

from dataclasses import asdict, dataclass

import numpy as np
from pydantic import TypeAdapter

from croq.storage import (
    Arrays,
    StrPath,
    load_archive,
    open_bulk,
    reporting_damage,
    save_archive,
)
from ncp_tokens.index import Index
from ncp_tokens.keys import Projection
from ncp_tokens.settings import Framing, Layout, Rule
from ncp_tokens.store import Store

KIND, VERSION = "token store", 1


@dataclass(frozen=True)
class Manifest:
    model: str
    revision: str
    quantize: str | None
    framing: Framing
    has_sources: bool
    layout: Layout
    rule: Rule
    calibrated: list[tuple[Rule, list[float]]]


def write(path: StrPath, manifest: Manifest, store: Store) -> None:
    arrays: Arrays = {name: getattr(store, name) for name in ("aps", "excess", "seen", "probe")}
    parts = {"projection": vars(store.projection), "held_out": store.held_out}
    for part, members in parts.items():
        arrays |= {f"{part}.{name}": np.ascontiguousarray(own) for name, own in members.items()}
    save_archive(path, KIND, VERSION, asdict(manifest), arrays, store.index.write)


def read(path: StrPath) -> tuple[Manifest, Store]:
    _, fields, arrays = load_archive(path, KIND, VERSION)

    def part(prefix: str) -> Arrays:
        names = [name for name in arrays if name.startswith(prefix)]
        return {name.removeprefix(prefix): arrays.pop(name) for name in names}

    with reporting_damage(path), open_bulk(path) as bulk:
        manifest = TypeAdapter(Manifest).validate_python(fields)
        return manifest, Store(
            Projection(**part("projection.")),
            Index.read(bulk, manifest.layout.distance),
            held_out=part("held_out."),
            calibrated=dict(manifest.calibrated),
            **arrays,
        )
