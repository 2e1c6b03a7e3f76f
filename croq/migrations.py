"""Bring a saved fit of an earlier format version up to date, in memory."""

from typing import Any

from croq.storage import Arrays
from croq.thresholds import SHARED

# Versions 3 and 4 only allow more heads than version 2: with early exits, and with no examples.
FORMAT_VERSION = 4


def upgrade(
    version: int, manifest: dict[str, Any], arrays: Arrays
) -> tuple[dict[str, Any], Arrays]:
    return _from_version_1(manifest, arrays) if version == 1 else (manifest, arrays)


def _from_version_1(manifest: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    """Version 1 has one round, of a local LLM, and that round holds the calibration."""
    (round_,), summary = manifest["rounds"], manifest["summary"]
    tried = {
        "scorer": round_["scorer"]["model"],
        "head": summary["head"],
        "trials": summary["trials"],
    }
    manifest = manifest | {
        "rounds": [{"scorer": round_["scorer"] | {"kind": "llm"}, "head": round_["head"]}],
        "thresholds": {
            "alpha": manifest["settings"]["alpha"],
            "pools": [(stratum, SHARED) for stratum in round_["strata"]],
        },
        "is_stratified": round_["is_stratified"],
        "prunes_fixed_order": round_["prunes_fixed_order"],
        "chooser": manifest["chooser"] | {"kind": "llm"},
        "summary": summary | {"chooser": manifest["chooser"]["model"], "rounds": [tried]},
    }
    return manifest, {
        name.removeprefix("0/") if "calibration/" in name else name: array
        for name, array in arrays.items()
    }
