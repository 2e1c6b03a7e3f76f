"""Learn a router from the agent's own turns: watch, fit, prune, audit and fit again."""

import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from weakref import WeakSet

from filelock import FileLock, Timeout

from croq.errors import CroqError, first_line
from croq.specs import Spec
from croq.storage import StrPath
from croq_agents.fitted import NO_TEXT, FittedRouter
from croq_agents.labels import labels_needed, plan_lessons, read_labels, without_latest
from croq_agents.log import TurnLog
from croq_agents.plans import LABEL_MODES, Mode, Plan, attempt, logger, new_plan
from croq_agents.ranking import ZeroShot
from croq_agents.records import Fitting, LogEntry, Options, State
from croq_agents.refit import Remembering, Trainer
from croq_agents.toolbox import Offer, Toolbox

# A new fit is due when the tool-using labels have grown by this share, or by this many.
GROWTH, MOST_BETWEEN_FITS = 1 / 3, 500
# After a fit that failed or had too few conversations, this many more labels come first.
RETRY_AFTER = 10
SUSPICIOUS_AUDITS = 3
# A refit on turns from both sides of a shift would void the promise, and yet hide the shift. So
# it leaves out this many of the latest labels, which the drift test has had no time to judge.
UNJUDGED = 30

REASONS: dict[Mode, str] = {
    "watching": "there is no valid router yet, so nothing is pruned",
    "audit": "this turn audits the router, so nothing is pruned",
    "shadow": "shadow mode never prunes",
}
TOO_LARGE = "the shortlist is over the limit on tools, so nothing is pruned"
CROWDED = "; these are the likeliest tools that fit the limit"
NO_LOG = "the turn log cannot be read, so nothing is pruned"


def audit_share(usual: float, state: State) -> float:
    """More audits settle a suspicion sooner. The share depends on past turns alone."""
    return usual * (SUSPICIOUS_AUDITS if state.drift.is_suspicious else 1)


@dataclass(frozen=True)
class _Loaded:
    router: FittedRouter
    fitting: Fitting


_unused: "WeakSet[Learner]" = WeakSet()


def _settle_before_fork() -> None:
    """A server may fork its workers once it has built the agent. No lock survives that."""
    for learner in list(_unused):
        learner.wait()
        learner.log.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_settle_before_fork)


class Learner:
    """Processes that share a folder share its turns, its router and its alarms."""

    def __init__(self, log: TurnLog, trainer: Trainer, options: Options) -> None:
        self.log, self._trainer, self._options = log, trainer, options
        self._zero_shot = ZeroShot(trainer.scorers[0], trainer.runner)
        self._loaded: _Loaded | None = None
        self._tried_fit = 0
        self._retry_at = (0, 0)
        self._worker: threading.Thread | None = None
        self._lock = threading.Lock()
        with log.changing() as state:
            state.options = options
        _unused.add(self)
        attempt(lambda: self._load(state), "The stored router could not be opened")
        self._keep_up(state)

    @classmethod
    def open(
        cls,
        folder: StrPath,
        scorer: Spec | Sequence[Spec] | None,
        options: Options,
        **hardware: str,
    ) -> Self:
        alpha, audit, keep = options.alpha, options.audit, options.keep
        if not 0 < audit <= 1:
            raise CroqError(
                f"audit={audit} is outside (0, 1]. Without audits, drift would go unseen. Use 0.1."
            )
        if keep < labels_needed(alpha):
            raise CroqError(
                f"keep={keep} is under the {labels_needed(alpha)} turns that a fit needs at "
                f"alpha={alpha}. Raise it."
            )
        log = TurnLog(folder, create=True)
        trainer = Trainer(scorer, alpha, Remembering(most=4 * keep), **hardware)
        trainer.warm_up()
        specs = [own.fingerprint.spec for own in trainer.scorers]
        return cls(log, trainer, options.model_copy(update={"scorers": specs}))

    def plan(self, wordings: Sequence[str], offer: Offer, coin: float) -> Plan:
        _unused.discard(self)
        state = attempt(self.log.state, "The turn log cannot be read, so no tools are pruned")
        if state is None or not wordings:
            return self._unpruned("unpruned", NO_LOG if wordings else NO_TEXT, wordings, offer)
        self._keep_up(state)
        loaded = self._valid(state)
        mode: Mode = "audit" if coin < audit_share(self._options.audit, state) else "pruned"
        mode = "watching" if loaded is None else "shadow" if self._options.shadow else mode
        if loaded and mode == "pruned":
            plan = loaded.router.plan(wordings, offer, coin)
            if plan["mode"] != "pruned":
                return plan
            if offer.has_room_for(plan["wanted"]):
                return {**plan, "epoch": state.epoch}
            # The promise is to hold what the agent would call when unpruned, and so this keeps it.
            return self._unpruned("unpruned", TOO_LARGE, wordings, offer)
        plan = self._unpruned(mode, REASONS[mode], wordings, offer)
        toolbox = offer.toolbox
        attempt(lambda: self.log.register(toolbox.key, toolbox.catalogue), "A turn is not logged")
        if loaded:
            scored = loaded.router.plan(wordings, offer, coin, self._trainer.runner)
            plan = {**plan, "shortlist": scored["shortlist"], "floor": scored["floor"]}
        return {**plan, "epoch": state.epoch}

    def rank(self, text: str, toolbox: Toolbox) -> list[str]:
        return self._zero_shot.rank([text] if text else [], toolbox)

    def version(self) -> str:
        """Changes whenever the same request might get another plan."""
        state = attempt(self.log.state, "The turn log cannot be read")
        if state and (loaded := self._valid(state)) and not self._options.shadow:
            return f"{loaded.fitting.number} {audit_share(self._options.audit, state)}"
        return ""

    def note(self, turn: LogEntry) -> None:
        if not (added := attempt(lambda: self.log.add([turn]), "A turn is not logged")):
            return
        _, state, is_alarm = added
        if is_alarm:
            logger.warning(
                "Audits show that the router's coverage has fallen. No tools are pruned until it "
                "is fitted again, after about %d more tool-using turns.",
                labels_needed(self._options.alpha),
            )
        if turn.record.mode in LABEL_MODES:
            self._keep_up(state)

    def wait(self) -> None:
        if (worker := self._worker) and worker is not threading.current_thread():
            worker.join()

    def _unpruned(self, mode: Mode, reason: str, wordings: Sequence[str], offer: Offer) -> Plan:
        if not offer.is_crowded:
            return new_plan(mode, reason, list(offer.toolbox.catalogue.names))
        return new_plan(mode, reason + CROWDED, self._zero_shot.rank(wordings, offer.toolbox))

    def _valid(self, state: State) -> _Loaded | None:
        loaded = self._loaded
        return loaded if loaded and loaded.fitting.epoch == state.epoch else None

    def _is_behind(self, state: State) -> bool:
        return state.valid_fit is not None and state.valid_fit.number != self._tried_fit

    def _is_due(self, state: State) -> bool:
        due = labels_needed(self._options.alpha)
        if self._valid(state) and (fit := state.valid_fit):
            # Another router would take over the test midway, and might half hide the shift.
            if not state.drift.is_calm:
                return False
            due = fit.labels + min(int(GROWTH * fit.labels), MOST_BETWEEN_FITS) + UNJUDGED
        return (state.epoch, state.labels) >= max((state.epoch, due), self._retry_at)

    def _keep_up(self, state: State) -> None:
        if not (self._is_behind(state) or self._is_due(state)):
            return
        with self._lock:
            if self._worker is None or not self._worker.is_alive():
                # Not a daemon: a script that runs one turn and ends must still get its fit.
                self._worker = threading.Thread(target=self._work, name="croq fit", daemon=False)
                self._worker.start()

    def _work(self) -> None:
        attempt(self._catch_up, "The router could not be fitted, and will be tried again")

    def _catch_up(self) -> None:
        self._load(self.log.state())
        # The system frees this lock if its process is killed.
        with suppress(Timeout), FileLock(self.log.folder / "fit.lock", timeout=0, mode=0o600):
            self._load(state := self.log.state())
            if not self._is_due(state):
                return
            self._retry_at = (state.epoch, state.labels + RETRY_AFTER)
            try:
                self._fit()
            except Exception as error:
                with self.log.changing() as state:
                    state.fit_error = f"{type(error).__name__}: {first_line(error)}"
                raise

    def _path(self, number: int) -> Path:
        return self.log.folder / f"learned-{number}.croq"

    def _load(self, state: State) -> None:
        if (fitting := state.valid_fit) and self._is_behind(state):
            self._tried_fit = fitting.number
            try:
                fit = self._trainer.load(self._path(fitting.number))
            except CroqError as error:
                logger.info("The stored router is not used, and a new one is fitted: %s", error)
            else:
                self._loaded = _Loaded(FittedRouter(fit, warns=False), fitting)

    def _fit(self) -> None:
        state, labels = read_labels(self.log)
        unjudged = UNJUDGED if self._valid(state) else 0
        lessons = plan_lessons(
            [without_latest(labels, unjudged)], self._options.alpha, self._options.pinned
        )
        if not lessons.are_enough(self._options.alpha):
            return
        number = state.fit.number + 1 if state.fit else 1
        path = self._path(number)
        # A file that is written over keeps its mode.
        path.touch(mode=0o600)
        fit = self._trainer.fit(lessons, path)
        fitting = Fitting(
            number=number,
            epoch=state.epoch,
            labels=state.labels - unjudged,
            time=time.time(),
            training=fit.summary.training,
            calibration=fit.summary.calibration,
            tools=len(lessons.catalogue),
            pinned=lessons.pinned,
            coverage_range=fit.summary.coverage_range,
        )
        self._loaded, self._tried_fit = _Loaded(FittedRouter(fit, warns=False), fitting), number
        with self.log.changing() as state:
            state.fit, state.fit_error = fitting, None
        # Another process may be opening the previous one. Drafts are left by killed fits.
        for pattern in ("learned-[0-9]*.croq", ".learned-[0-9]*.croq.*.tmp"):
            for old in set(self.log.folder.glob(pattern)) - {path, self._path(number - 1)}:
                old.unlink(missing_ok=True)
        logger.info("Fitted router %d on %d turns.", number, fit.summary.questions)
