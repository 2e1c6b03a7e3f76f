"""Agents that learn their router from an empty folder. Each turn waits for any fit to finish."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from langchain_core.tools import BaseTool

from cpopt.metrics import coverage_floor
from croq import Croq, Request
from croq.errors import CroqError
from croq_agents import ConformalToolMiddleware
from croq_agents.labels import labels_needed
from croq_agents.learner import audit_share
from croq_agents.log import TurnLog
from croq_agents.records import State
from croq_agents.selection import MAX_TOOLS
from croq_bench import data
from croq_bench.recall import recalled_vectors
from croq_bench.scripted import Played, Player, token_counter, tools_of
from croq_bench.settings import Context, Result, Setting

ALPHA, AUDIT = 0.05, 0.1
# Sizes "by" a turn are means over this many tool-using turns before it.
WINDOW = 200
NEW_TOOLS, ADDED_AT, NEW_TOOL_TESTS = 15, 2000, 400
SHIFTED_COVERAGE, NEW_INTENTS, WITHIN_AUDITS, AFTER_RESUMING = 0.70, 5, 100, 300


@dataclass(frozen=True)
class Traffic:
    """A tenth of the `using` requests need two tools. The `idle` ones need none."""

    tools: list[BaseTool]
    using: list[Request]
    idle: list[Request]

    def mixed(self, using: Iterable[Request]) -> Iterator[Request]:
        for pair in zip(using, cycle(self.idle)):
            yield from pair


@cache
def _published(folder: Path) -> Traffic:
    catalogue, using = data.metatool_mixed(folder)
    return Traffic(tools_of(catalogue), using, data.idle_chat(folder))


def _traffic(setting: Setting, context: Context) -> Traffic:
    whole, rng = _published(context.data_dir), random.Random(setting.seed)
    using, idle = (rng.sample(own, len(own))[: context.limit] for own in (whole.using, whole.idle))
    return Traffic(whole.tools, using, idle)


class Run:
    """An agent behind a provider that rejects more than `max_tools`, which is 128 by default."""

    def __init__(self, folder: Path, setting: Setting, context: Context, **options: Any) -> None:
        self.middleware = ConformalToolMiddleware.learning(
            folder, alpha=ALPHA, scorer=setting.model, **context.hardware, **options
        )
        self._limit = options.get("max_tools", MAX_TOOLS)
        self.log, self._name = TurnLog(folder), f"{setting.part} {setting.seed}"

    def start(self, tools: Sequence[BaseTool]) -> None:
        name = f"{self._name} {len(tools)}"
        self.player = Player(tools, self.middleware, name=name, limit=self._limit)

    def play(self, request: Request) -> tuple[Played, State]:
        """Return the turn, and the log's state after it."""
        turn = replace(self.player.play(request), messages=[])
        self.middleware.wait()
        if (state := self.log.state()).fit_error:
            raise CroqError(f"The agent's fit failed: {state.fit_error}")
        return turn, state


@contextmanager
def _running(setting: Setting, context: Context, **options: Any) -> Iterator[tuple[Run, Traffic]]:
    traffic = _traffic(setting, context)
    texts = [request.question for request in (*traffic.using, *traffic.idle)]
    with TemporaryDirectory() as folder, recalled_vectors(texts):
        run = Run(Path(folder), setting, context, **options)
        run.start(traffic.tools)
        yield run, traffic


def _pruned(turns: Iterable[Played]) -> list[Played]:
    """Return the turns that were not left unpruned by design."""
    return [turn for turn in turns if turn.mode in ("pruned", "unpruned")]


def _coverage(turns: Iterable[Played]) -> float:
    return fmean(turn.is_covered for turn in turns if turn.needs)


def learning(setting: Setting, context: Context) -> Iterator[Result]:
    with _running(setting, context) as (run, traffic):
        played = list(map(run.play, traffic.mixed(traffic.using)))
    turns = [turn for turn, _ in played]
    count = token_counter([*traffic.tools, *run.middleware.tools])
    # With every tool in sight, a turn takes one call, and another after using a tool.
    whole = count(tool.name for tool in traffic.tools) * sum(1 + bool(own.needs) for own in turns)
    fits = Counter(
        (state.fit.number, state.fit.calibration)
        for turn, state in played
        if state.fit and turn.needs and _pruned([turn])
    )
    floor = coverage_floor([rows for _, rows in fits], list(fits.values()), ALPHA)
    figures = {
        "pruning starts": next(n for n, own in enumerate(turns) if own.mode == "pruned") // 2 + 1,
        "coverage": _coverage(_pruned(turns)),
        "seeds covered": float(_coverage(_pruned(turns)) >= floor),
        "served in the end": fmean(turn.is_served for turn in turns if turn.needs),
        "tokens saved": 1 - sum(count(shown) for own in turns for shown in own.shown) / whole,
        "most tools": max(len(shown) for turn in turns for shown in turn.shown),
        "alarms": played[-1][1].epoch,
    }
    for end in (1000, 5000):
        if recent := _pruned(turns[2 * (end - WINDOW) : 2 * end]):
            figures[f"shown by {end:,}"] = fmean(len(own.shown[0]) for own in recent)
            figures[f"if tool-using, {end:,}"] = fmean(len(t.shown[0]) for t in recent if t.needs)
    yield "croq", figures


def new_tools(setting: Setting, context: Context) -> Iterator[Result]:
    """After each later fit, a second agent, on a copy of the router, is asked for the new tools."""
    with _running(setting, context) as (run, traffic):
        rng = random.Random(setting.seed)
        new = {tool.name for tool in rng.sample(traffic.tools, NEW_TOOLS)}
        known = {request.question for request in traffic.using}
        unseen = [own for own in data.metatool(context.data_dir)[1] if own.question not in known]
        tests = [own for own in unseen if new.issuperset(own.tools or ())]
        tests = rng.sample(tests, min(NEW_TOOL_TESTS, len(tests)))
        cut = ADDED_AT * len(traffic.using) // 5000
        run.start([tool for tool in traffic.tools if tool.name not in new])
        before = [own for own in traffic.using[:cut] if new.isdisjoint(own.tools or ())]
        *_, (_, state) = map(run.play, traffic.mixed(before))
        run.start(traffic.tools)
        number, tested = state.fit and state.fit.number, set()
        for _, state in map(run.play, traffic.mixed(traffic.using[cut:])):
            if not (fit := state.valid_fit) or fit.number == number:
                continue
            number, phase = fit.number, "pinned" if fit.pinned else "pruned"
            if phase not in tested:
                tested.add(phase)
                frozen = ConformalToolMiddleware(_latest_router(run, context))
                turns = list(map(Player(traffic.tools, frozen).play, tests))
                size = fmean(len(turn.shown[0]) for turn in turns)
                yield f"first fit that has them {phase}", {"shown": _coverage(turns), "size": size}


def _latest_router(run: Run, context: Context) -> Croq:
    latest = max(run.log.folder.glob("*.croq"), key=lambda path: path.stat().st_mtime)
    return Croq.load(latest, cache=False, **context.hardware)


def shift(setting: Setting, context: Context) -> Iterator[Result]:
    """Users begin to bring five new kinds of request, each of which some tool turns out to serve.

    Their share is set so that the router of that moment covers 70% of the tool-using turns.
    """
    with _running(setting, context, max_tools=None) as (run, traffic):
        rng, using = random.Random(setting.seed), cycle(traffic.using)
        calm = islice(using, labels_needed(ALPHA) + rng.randrange(100, 600))
        *_, (_, state) = map(run.play, calm)
        if not state.valid_fit:
            yield "croq", {"in time": 0.0, "alarm before the shift": 1.0}
            return
        intents = data.clinc150_intents(context.data_dir)
        chat = {request.question for request in _published(context.data_dir).idle}
        tasks = [texts for texts in intents.values() if chat.isdisjoint(texts)]
        router = _latest_router(run, context)
        kinds, old = rng.sample(tasks, NEW_INTENTS), _kept(router, traffic.using[-1000:])
        # A router that keeps most tools for strange requests needs the very oddest, to miss enough.
        for oddest in (len(traffic.tools) // 2, 1):
            novel = [own for texts in kinds for own in _odd(texts, router, rng, oddest)]
            if (new := _kept(router, novel)) < SHIFTED_COVERAGE:
                break
        share = min((old - SHIFTED_COVERAGE) / (old - new), 1)
        strange = cycle(rng.sample(novel, len(novel)))
        shifted = (
            next(strange if rng.random() < share else using) for _ in range(len(traffic.using))
        )
        epoch, audits, during = state.epoch, 0, []
        for turn, state in map(run.play, shifted):
            audits += turn.mode == "audit"
            during.append(turn)
            if state.epoch > epoch or audits == WITHIN_AUDITS:
                break
        figures = {
            "in time": float(state.epoch > epoch),
            "alarm before the shift": 0.0,
            "frozen coverage": share * new + (1 - share) * old,
            "coverage until then": _coverage(_pruned(during)),
            "audited turns": audits,
            "pruned turns": len(_pruned(during)),
        }
        is_widened = state.epoch > epoch
        turns = labels_needed(ALPHA) + AFTER_RESUMING
        after = [turn for turn, _ in map(run.play, islice(shifted, turns))]
        resumed = [turn for turn in after if turn.mode == "pruned"]
        figures["coverage after"] = _coverage(after)
        if is_widened:
            figures["resumes"] = float(bool(resumed))
        if is_widened and resumed:
            figures["coverage once resumed"] = _coverage(_pruned(after))
            figures["shown once resumed"] = fmean(len(own.shown[0]) for own in _pruned(after))
        yield "croq", figures


def _odd(texts: list[str], router: Croq, rng: random.Random, oddest: int) -> list[Request]:
    """Give the texts a random tool, from those that the router keeps least for them."""
    kept = Counter(name for shortlist in router.prune(texts) for name in shortlist.options)
    names = sorted(router.tools.names if router.tools else (), key=kept.__getitem__)
    tool = rng.choice(names[:oddest])
    return [Request(text, tool) for text in texts]


def _kept(router: Croq, requests: Sequence[Request]) -> float:
    pairs = zip(requests, router.prune(requests), strict=True)
    return fmean(set(request.tools or ()) <= set(kept.options) for request, kept in pairs)


def no_shift(setting: Setting, context: Context) -> Iterator[Result]:
    """Of 10,000 turns, only the unpruned ones that need a tool bear on an alarm, and are played."""
    with _running(setting, context, audit=1.0, max_tools=None) as (run, traffic):
        rng, state, audits = random.Random(setting.seed), run.log.state(), 0
        for request in traffic.using:
            if not state.valid_fit or rng.random() < audit_share(AUDIT, state):
                turn, state = run.play(request)
                audits += turn.mode == "audit"
        yield "croq", {"runs with an alarm": float(state.epoch > 0), "audited turns": audits}
