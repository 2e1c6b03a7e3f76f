"""The text of each experiment, and the stores made from it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from croq.errors import CroqError, first_line
from croq_bench.settings import Context, Setting
from ncp_tokens import ConformalSampler
from ncp_tokens.settings import Distance

ALPHA = 0.1
# WMT22's segments come in documents, so they are dealt out in runs.
SEGMENT_RUN = 25
HUB_PARAGRAPHS, HUB_WEB_DOCUMENTS = 20_000, 1000


@dataclass(frozen=True)
class Text:
    texts: list[str]
    sources: list[str] | None = None

    def __getitem__(self, part: slice) -> "Text":
        return Text(self.texts[part], self.sources and self.sources[part])


@dataclass(frozen=True)
class Study:
    """The first of `tests` is like the fitted text. `prompted` gives `outputs` prompts or sources.

    `judges` are the models behind MAUVE and BERTScore, and the layer that BERTScore reads.
    """

    fitted: Text
    validation: Text
    tests: dict[str, Text]
    prompted: Text
    outputs: int
    new_tokens: int
    judges: tuple[str, str, int] = ("gpt2-large", "FacebookAI/roberta-large", 17)
    languages: dict[str, str] = field(default_factory=dict)

    @property
    def test(self) -> Text:
        return next(iter(self.tests.values()))


def _lines(path: Path) -> list[str]:
    return path.read_text("utf-8").removesuffix("\n").split("\n")


def _text(lines: Iterable[str]) -> Text:
    return Text([line for line in lines if line.strip()])


def _published(folder: Path) -> Study:
    """`local` was designed on the first 8,000 lines and the last 200 prompts, so neither tests."""
    lines = _lines(folder / "wikipedia/dev.txt")
    web = (folder / "openwebtext/test.txt").read_text("utf-8").split("</s>")[:800]
    fitted, validation, test = map(_text, (lines[:7500], lines[7500:8000], lines[8000:]))
    judges = ("openai-community/gpt2", "FacebookAI/roberta-base", 10)
    tests = {"Wikipedia": test, "OpenWebText": _text(web)}
    return Study(fitted, validation, tests, test, 128, 64, judges)


def _hub_texts(name: str, *configuration: str, **settings: Any) -> Iterable[str]:
    import datasets

    try:
        rows = datasets.load_dataset(
            name, *configuration, split="train", streaming=True, **settings
        )
        yield from (row["text"] for row in rows)
    except Exception as error:
        raise CroqError(
            f"Cannot load the data set {name} ({first_line(error)}). Check your connection."
        ) from error


def _from_hub() -> Study:
    articles = _hub_texts("wikimedia/wikipedia", "20231101.en")
    paragraphs = (line for article in articles for line in article.split("\n") if line.strip())
    lines = list(islice(paragraphs, HUB_PARAGRAPHS))
    web = _hub_texts("stas/openwebtext-10k", revision="refs/convert/parquet")
    pages, tenth = _text(islice(web, HUB_WEB_DOCUMENTS)), len(lines) // 10
    tests = {"Wikipedia": Text(lines[8 * tenth :]), "OpenWebText": pages}
    return Study(
        Text(lines[: 7 * tenth]), Text(lines[7 * tenth : 8 * tenth]), tests, pages, 1000, 200
    )


def _translation(folder: Path, source: str, target: str) -> Study:
    stem = folder / f"wmt22/generaltest2022.{source}-{target}"
    sides = (_lines(Path(f"{stem}.{side}")) for side in (f"ref.A.{target}", f"src.{source}"))
    parts: list[list[tuple[str, str]]] = [[], [], []]
    # A repeated segment goes where its first copy went, so no store holds a test segment.
    homes: dict[str, int] = {}
    for number, pair in enumerate(zip(*sides, strict=True)):
        dealt = (0, 0, 2, 0, 0, 2, 0, 1, 0, 2)[number // SEGMENT_RUN % 10]
        parts[homes.setdefault(pair[1].strip(), dealt)].append(pair)
    fitted, validation, test = (Text(*map(list, zip(*own, strict=True))) for own in parts)
    languages = {"source_lang": source, "target_lang": target}
    outputs = 256 if source == "en" else len(test.texts)
    return Study(fitted, validation, {"WMT22": test}, test, outputs, 256, languages=languages)


@lru_cache(1)
def _study(dataset: str, folder: Path, limit: int | None) -> Study:
    match dataset.split("-"):
        case ["wmt22", source, target]:
            whole = _translation(folder, source, target)
        case ["hub", *_]:
            whole = _from_hub()
        case _:
            whole = _published(folder)
    return replace(
        whole,
        fitted=whole.fitted[:limit],
        validation=whole.validation[:limit],
        tests={name: text[:limit] for name, text in whole.tests.items()},
        outputs=min(whole.outputs, limit or whole.outputs),
    )


def study_of(setting: Setting, context: Context) -> Study:
    return _study(setting.dataset, context.data_dir, context.limit)


def fitted(
    setting: Setting, context: Context, distance: Distance | None = None
) -> ConformalSampler:
    """Return the default sampler or, given a distance, the paper's: whole keys, in clusters."""
    study = study_of(setting, context)
    settings: dict[str, Any] = {**study.languages, **context.hardware}
    if distance:
        settings |= {"method": "knn", "dimensions": 0, "distance": distance, "index": "clustered"}
    sampler = ConformalSampler(setting.model, ALPHA, **settings)
    return sampler.fit(study.fitted.texts, study.fitted.sources)
