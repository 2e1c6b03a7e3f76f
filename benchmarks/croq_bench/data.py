"""The public data sets, read from their published files."""

import csv
import hashlib
import json
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from croq.catalogue import Catalogue
from croq.errors import CroqError
from croq.questions import Request
from croq.readers import read_catalogue

Row = TypeVar("Row")

_BFCL = ("BFCL_v4_multiple.json", "BFCL_v4_live_multiple.json")
# The intents of CLINC150's "small talk" and "meta" domains.
_CHAT = """
    are_you_a_bot do_you_have_pets fun_fact goodbye greeting how_old_are_you meaning_of_life
    tell_joke thank_you what_are_your_hobbies what_can_i_ask_you what_is_your_name
    where_are_you_from who_do_you_work_for who_made_you cancel change_accent change_ai_name
    change_language change_speed change_user_name change_volume maybe no repeat reset_settings
    sync_device user_name whisper_mode yes
""".split()  # noqa: SIM905
# By the first word of a data set's name; "+" joins several.
FILES = {
    "metatool": ["all_clean_data.csv", "plugin_des.json", "multi_tool_query_golden.json"],
    "clinc150": ["data_full.json"],
    "bfcl": [*_BFCL, *(f"possible_answer/{name}" for name in _BFCL)],
    "mmlu": ["test"],
    "truthfulqa": ["mc_task.json"],
    "toolalpaca": ["eval_simulated.json", "eval_real.json"],
    "wikipedia": ["dev.txt"],
    "openwebtext": ["test.txt"],
    "wmt22": [
        f"generaltest2022.{source}-{target}.{side}"
        for source, target in (("en", "de"), ("de", "en"), ("ja", "en"))
        for side in (f"src.{source}", f"ref.A.{target}")
    ],
}


def sources_of(datasets: Iterable[str]) -> list[str]:
    """A user's own file, or a set that is streamed from the Hub, has none."""
    names = (own for name in datasets if not Path(name).is_absolute() for own in name.split("+"))
    return sorted({name.partition("-")[0] for name in names} & FILES.keys())


def require_files(folder: Path, datasets: Iterable[str]) -> None:
    """Refuse before any work, and not hours into it."""
    paths = [Path(source, name) for source in sources_of(datasets) for name in FILES[source]]
    if missing := [str(path) for path in paths if not (folder / path).exists()]:
        raise CroqError(
            f"{folder} lacks {', '.join(missing)}. Give --data-dir a folder laid out as in "
            "docs/benchmarks.md, or leave those data sets out with --dataset."
        )


@dataclass(frozen=True)
class Splits(Generic[Row]):
    train: list[Row]
    calibrate: list[Row]
    test: list[Row]

    def limited(self, rows: int | None) -> "Splits[Row]":
        return Splits(self.train[:rows], self.calibrate[:rows], self.test[:rows])


def draw(rows: Sequence[Row], train: int, calibrate: int, test: int, seed: int) -> Splits[Row]:
    """With one seed, more training rows leave the calibration and test rows as they were."""
    shuffled = random.Random(seed).sample(rows, len(rows))
    rest = shuffled[calibrate:]
    tested = min(test, len(rest) - train)
    return Splits(rest[tested : tested + train], shuffled[:calibrate], rest[:tested])


def is_for_design(text: str) -> bool:
    """The heads and the catalogue scorer were designed on this quarter, which no suite uses."""
    return hashlib.sha256(text.encode()).digest()[0] % 4 == 0


def _json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _distinct(pairs: Iterable[Sequence[Any]]) -> list[Request]:
    return list(
        {" ".join(text.casefold().split()): Request(text, own) for text, own in pairs}.values()
    )


def metatool_labels(folder: Path) -> list[tuple[str, str]]:
    with (folder / "metatool/all_clean_data.csv").open(newline="", encoding="utf-8") as file:
        labelled = {row["Query"]: row["Tool"] for row in csv.DictReader(file)}
    return [row for row in labelled.items() if not is_for_design(row[0])]


def metatool(folder: Path) -> tuple[Catalogue, list[Request]]:
    return read_catalogue(folder / "metatool/plugin_des.json"), _distinct(metatool_labels(folder))


def metatool_multi(folder: Path) -> tuple[Catalogue, list[Request]]:
    """Only the requests that need two tools."""
    rows = _json(folder / "metatool/multi_tool_query_golden.json")
    tools = read_catalogue(folder / "metatool/plugin_des.json")
    return tools, _distinct((row["query"], row["tool"]) for row in rows)


def metatool_mixed(folder: Path) -> tuple[Catalogue, list[Request]]:
    """5,000 requests, of which a tenth need two tools."""
    (tools, single), (_, multi) = metatool(folder), metatool_multi(folder)
    return tools, multi + random.Random(0).sample(single, 5000 - len(multi))


def clinc150(folder: Path) -> tuple[Catalogue, list[Request]]:
    """The intents have names and no descriptions. The validation split was for design."""
    splits = _json(folder / "clinc150/data_full.json")
    rows = [row for row in splits["train"] if not is_for_design(row[0])] + splits["test"]
    return read_catalogue(sorted({intent for _, intent in rows})), _distinct(rows)


def clinc150_none(folder: Path) -> tuple[Catalogue, list[Request]]:
    """5,000 requests, of which a fifth are out of scope."""
    tools, requests = clinc150(folder)
    outside = _distinct(
        (row[0], []) for row in _json(folder / "clinc150/data_full.json")["oos_test"]
    )
    return tools, outside + random.Random(0).sample(requests, 5000 - len(outside))


def clinc150_intents(folder: Path) -> dict[str, list[str]]:
    """Return each intent's requests, and under "oos" those that are out of scope."""
    intents: dict[str, list[str]] = {}
    for request in clinc150(folder)[1]:
        intents.setdefault("".join(request.tools or ()), []).append(request.question)
    splits = _json(folder / "clinc150/data_full.json")
    return intents | {"oos": [row[0] for row in splits["oos_test"] + splits["oos_train"]]}


def idle_chat(folder: Path) -> list[Request]:
    """Small talk, remarks to the assistant, and out-of-scope questions: none needs a tool."""
    intents = clinc150_intents(folder)
    return _distinct((text, []) for name in (*_CHAT, "oos") for text in intents[name])


def bfcl(folder: Path) -> tuple[Catalogue, list[Request]]:
    """Every function of the two "multiple" sets in one catalogue, each as it is first defined."""
    functions: dict[str, Any] = {}
    pairs = []
    for name in _BFCL:
        rows, answers = (
            list(map(json.loads, (folder / "bfcl" / own / name).read_bytes().splitlines()))
            for own in ("", "possible_answer")
        )
        called = {answer["id"]: list(answer["ground_truth"][0]) for answer in answers}
        for row in rows:
            for function in row["function"]:
                functions.setdefault(function["name"], function)
            said = [
                own["content"] for turn in row["question"] for own in turn if own["role"] == "user"
            ]
            pairs.append(("\n".join(said), called[row["id"]]))
    return read_catalogue(list(functions.values())), _distinct(pairs)


ROUTING = {
    "metatool": metatool,
    "metatool-multi": metatool_multi,
    "metatool-mixed": metatool_mixed,
    "clinc150": clinc150,
    "clinc150-none": clinc150_none,
    "bfcl": bfcl,
}
