"""What a fit consists of, and its form in a saved file."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, Field

from cpopt.arrays import Floats
from cpopt.heads import head_arrays, restore_head
from croq.catalogue import Catalogue, Tool
from croq.fitting import Fitted, rules_of
from croq.migrations import FORMAT_VERSION, upgrade
from croq.presentation import Menu, Shown
from croq.probes import Probe, record
from croq.rounds import Chain, Round
from croq.scorers.base import BaseScorer, Fingerprint
from croq.scorers.catalogue import CatalogueScorer
from croq.scorers.own import FunctionScorer
from croq.scorers.tool_index import ToolIndex
from croq.settings import Settings
from croq.splits import Split, content_hashes
from croq.storage import Arrays, StrPath, load_archive, reporting_damage, save_archive
from croq.summary import FitSummary, summarise_fit
from croq.thresholds import Rules, Thresholds

KIND = "croq fit"


@dataclass(frozen=True)
class Fit:
    """All that fitting learns.

    `seen` holds hashes of the fitted questions, `examples` counts each tool's training requests,
    and `probes` has a list for each round.
    """

    chain: Chain
    menu: Menu | None
    examples: Mapping[str, int]
    probes: Sequence[list[Probe]]
    summary: FitSummary
    seen: frozenset[bytes]

    @classmethod
    def of(
        cls,
        fitted: Fitted,
        split: Split,
        menu: Menu | None,
        questions: Sequence[Shown],
        chooser: str | None = None,
        weight: float = 0.0,
    ) -> Self:
        """`questions` are all that were given, with those that the split left out."""
        return cls(
            fitted.chain,
            menu,
            Counter(name for own in split.training for name in getattr(own.source, "tools", ())),
            [
                record(round_.scorer, split.calibration, is_first=not number)
                if isinstance(round_.scorer, FunctionScorer)
                else []
                for number, round_ in enumerate(fitted.chain.rounds)
            ],
            summarise_fit(fitted, split, menu, len(questions), chooser, weight),
            frozenset(key for question in questions for key in content_hashes(question)),
        )


class SavedThresholds(BaseModel):
    """Each pool's stratum and option. Its scores are among the arrays."""

    alpha: float = Field(gt=0, lt=1)
    pools: list[tuple[str | None, int]]


class SavedRound(BaseModel):
    scorer: Fingerprint
    head: str
    early: SavedThresholds | None = None
    probes: list[Probe] = []


class SavedCatalogue(BaseModel):
    """`current` is the catalogue that the fit was last given, if that is not the fitted one."""

    tools: list[Tool] = Field(min_length=1)
    has_none: bool
    examples: dict[str, int]
    current: list[Tool] | None = None


class Manifest(BaseModel):
    settings: Settings
    catalogue: SavedCatalogue | None = None
    rounds: list[SavedRound] = Field(min_length=1)
    thresholds: SavedThresholds
    is_stratified: bool
    prunes_fixed_order: bool
    chooser: Fingerprint | None
    summary: FitSummary


def write(
    path: StrPath,
    fit: Fit,
    settings: Settings,
    chooser: Fingerprint | None,
    tools: Catalogue | None,
) -> None:
    hashes = np.frombuffer(b"".join(sorted(fit.seen)), dtype=np.uint8)
    arrays: Arrays = {"seen": hashes.reshape(len(fit.seen), -1)}

    def add(part: str, own: Mapping[Any, Floats]) -> None:
        arrays.update({f"{part}/{name}": array.copy(order="C") for name, array in own.items()})

    def add_thresholds(part: str, own: Thresholds) -> SavedThresholds:
        add(part, dict(enumerate(own.pools.values())))
        return SavedThresholds.model_validate({"alpha": own.alpha, "pools": list(own.pools)})

    rounds = []
    for number, (round_, probes) in enumerate(zip(fit.chain.rounds, fit.probes, strict=True)):
        add(f"{number}/head", head_arrays(round_.head))
        if isinstance(round_.scorer, CatalogueScorer) and round_.scorer.index:
            add(f"{number}/index", round_.scorer.index.arrays)
        early = add_thresholds(f"{number}/early", round_.early) if round_.early else None
        rounds.append(
            SavedRound(
                scorer=round_.scorer.fingerprint, head=round_.head.name, early=early, probes=probes
            )
        )
    add_thresholds("raw_calibration", fit.chain.raw_thresholds)
    catalogue = None
    if fit.menu:
        catalogue = SavedCatalogue(
            tools=[*fit.menu.catalogue],
            has_none=fit.menu.none is not None,
            examples={**fit.examples},
            current=[*tools] if tools and tools != fit.menu.catalogue else None,
        )
    manifest = Manifest(
        settings=settings,
        catalogue=catalogue,
        rounds=rounds,
        thresholds=add_thresholds("calibration", fit.chain.thresholds),
        is_stratified=fit.chain.thresholds.rules.is_stratified,
        prunes_fixed_order=fit.chain.thresholds.rules.prunes_fixed_order,
        chooser=chooser,
        summary=fit.summary,
    )
    save_archive(path, KIND, FORMAT_VERSION, json.loads(manifest.model_dump_json()), arrays)


class SavedFit:
    """A saved file, read and checked but not yet joined to its models."""

    def __init__(self, path: StrPath) -> None:
        self.path = path
        version, manifest, arrays = load_archive(path, KIND, FORMAT_VERSION)
        with reporting_damage(path):
            manifest, self._arrays = upgrade(version, manifest, arrays)
            self.manifest = Manifest.model_validate(manifest)
            self.menu = None
            if own := self.manifest.catalogue:
                self.menu = Menu(Catalogue(own.tools), has_none=own.has_none)

    def fit(self, scorers: Sequence[BaseScorer]) -> Fit:
        saved = self.manifest
        with reporting_damage(self.path):
            rules = rules_of(
                saved.settings,
                self.menu,
                is_stratified=saved.is_stratified,
                prunes_fixed_order=saved.prunes_fixed_order,
            )
            chain = Chain(
                [self._round(number, scorer, rules) for number, scorer in enumerate(scorers)],
                self._thresholds("calibration", saved.thresholds, rules),
                self._thresholds("raw_calibration", saved.thresholds, rules),
            )
            seen = frozenset(map(bytes, self._arrays["seen"]))
        examples = saved.catalogue.examples if saved.catalogue else {}
        probes = [round_.probes for round_ in saved.rounds]
        return Fit(chain, self.menu, examples, probes, saved.summary, seen)

    def _round(self, number: int, scorer: BaseScorer, rules: Rules) -> Round:
        saved = self.manifest.rounds[number]
        if isinstance(scorer, CatalogueScorer) and self.menu:
            index = ToolIndex(self._part(f"{number}/index"), has_none=self.menu.none is not None)
            scorer = CatalogueScorer(scorer.embedders, index)
        round_ = Round(scorer, restore_head(saved.head, self._part(f"{number}/head")))
        if saved.early:
            return replace(round_, early=self._thresholds(f"{number}/early", saved.early, rules))
        return round_

    def _thresholds(self, part: str, saved: SavedThresholds, rules: Rules) -> Thresholds:
        pools = [self._arrays[f"{part}/{number}"] for number in range(len(saved.pools))]
        return Thresholds(rules, saved.alpha, dict(zip(saved.pools, pools, strict=True)))

    def _part(self, part: str) -> Arrays:
        prefix = f"{part}/"
        return {k.removeprefix(prefix): v for k, v in self._arrays.items() if k.startswith(prefix)}
