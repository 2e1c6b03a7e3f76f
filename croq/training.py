"""Train one round: its scorer if that learns, and its head."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from cpopt.arrays import Floats, Ints
from cpopt.heads import RawHead, Trial
from cpopt.heads.base import Candidate, Task
from cpopt.heads.selection import choose_head, make_task
from cpopt.splits import MIN_TRAINING_GROUPS, assign_folds
from croq.batching import is_out_of_memory
from croq.errors import CroqError
from croq.presentation import Menu, Shown
from croq.rounds import Round, View, is_open
from croq.runner import Runner
from croq.scorers.base import BaseScorer, Reading, as_features
from croq.scorers.catalogue import DEFAULT_WEIGHTS, CatalogueScorer, Lesson
from croq.settings import Settings
from croq.splits import link_groups
from croq.thresholds import Scored

# A scorer that learns holds out a tenth of the requests at a time.
SCORER_FOLDS = 10
# A head has few weights. With a catalogue it trains on no more requests than this, and on each
# one's likeliest options, which bounds its cost however large the data.
MAX_HEAD_REQUESTS = 4000
MAX_HEAD_OPTIONS = 256
# From here on, correcting the catalogue scorer's weights helps, though a test could not yet tell.
MIN_CORRECTING_REQUESTS = 200
# How many standard errors below chance the right options must rank for a fit to stop.
INVERTED_BELOW = 3.5


@dataclass(frozen=True)
class TrainingSet:
    """Every question teaches the scorers; those at `sample` also train the heads."""

    questions: Sequence[Shown]
    menu: Menu | None
    groups: Ints
    folds: Ints
    sample: Ints

    @classmethod
    def of(cls, questions: Sequence[Shown], menu: Menu | None, seed: int) -> "TrainingSet":
        groups = link_groups(questions)
        folds = assign_folds(groups, SCORER_FOLDS, seed)
        sample = np.arange(len(questions))
        if menu:
            shuffled = np.random.default_rng(seed).permutation(sample)
            sample = shuffled[folds[shuffled].argsort(kind="stable")][:MAX_HEAD_REQUESTS]
        return cls(questions, menu, groups, folds, sample)


def train_round(
    scorer: BaseScorer,
    rows: Sequence[Scored],
    data: TrainingSet,
    settings: Settings,
    runner: Runner,
    title: str,
) -> tuple[Round, list[Trial], list[Scored]]:
    """Return the round, the heads tried, and `rows` with scores from fits that left them out.

    `rows` are the sample of `data`, as the earlier rounds left them.
    """
    places = [place for place, row in enumerate(rows) if is_open(row)]
    views = [View.of(rows[place], scorer) for place in places]
    scorer, readings = _held_out_readings(scorer, views, data.sample[places], data, runner, title)
    most = max(MAX_HEAD_OPTIONS, 2 * (settings.max_size or 0))
    standings, trimmed = [], []
    for view, reading in zip(views, readings, strict=True):
        if reading.scores is not None and not view.question.needs_none:
            standings.append(standing(reading.scores, view.question.right))
        trimmed.append(_likeliest(view, reading, most))
    check_direction(standings, scorer, settings)

    round_, trials = Round(scorer, RawHead()), list[Trial]()
    scored = {}
    if trimmed:
        is_trimmed = any(own is not view for (own, _), view in zip(trimmed, views, strict=True))
        groups = data.groups[data.sample[places]]
        round_, trials, results = _fit_head(scorer, trimmed, groups, settings, is_trimmed)
        scored = dict(zip(places, results, strict=True))
    return (
        round_,
        trials,
        [
            scored[place] if place in scored and not round_.is_idle else round_.settle(row)
            for place, row in enumerate(rows)
        ],
    )


def _held_out_readings(
    scorer: BaseScorer, views: list[View], rows: Ints, data: TrainingSet, runner: Runner, title: str
) -> tuple[BaseScorer, Iterable[Reading]]:
    questions = [view.question for view in views]
    if isinstance(scorer, CatalogueScorer) and data.menu:
        lesson = Lesson(scorer, data.menu, data.questions, runner.embed)
        return lesson.scorer(), lesson.held_out(rows, questions, data.folds)
    # A full pass, so that a later fit with any head finds it in the cache.
    chunks = runner.chunks(scorer, questions, scorer.full_reach, title)
    return scorer, (reading for _, readings in chunks for reading in readings)


def _likeliest(view: View, reading: Reading, most: int) -> tuple[View, Reading]:
    """Keep the best and the right options. States are read against all options, so stay whole."""
    if len(view.seen) <= most or reading.option_states is not None:
        return view, reading
    arrays = reading.arrays()
    best = np.argpartition(-arrays["scores" if "scores" in arrays else "logits"], most)[:most]
    kept = np.union1d(best, view.question.right).tolist()
    cut = View(view.row, [view.seen[index] for index in kept], view.question.only(kept))
    return cut, Reading(0, **{name: array[kept] for name, array in arrays.items()})


def _fit_head(
    scorer: BaseScorer,
    read: list[tuple[View, Reading]],
    groups: Ints,
    settings: Settings,
    is_trimmed: bool,
) -> tuple[Round, list[Trial], list[Scored]]:
    views = [view for view, _ in read]
    features = as_features([view.with_earlier(reading) for view, reading in read])
    raw = RawHead().scores(features)
    scores, round_, trials = raw, Round(scorer, RawHead()), list[Trial]()
    # A row whose answer an earlier round lost has nothing to teach.
    usable = np.flatnonzero([bool(view.question.right) for view in views])
    has_choice = features.counts[usable].max(initial=0) > 1
    if settings.head != "none" and has_choice and len(set(groups[usable])) >= MIN_TRAINING_GROUPS:
        taught = features if len(usable) == len(views) else features.take(usable)
        right = np.zeros_like(taught.valid)
        for place, row in enumerate(usable):
            right[place, views[row].question.right] = True
        own = settings
        task = make_task(
            taught, right, own.alpha, own.need, groups[usable], own.objective, own.seed
        )
        is_catalogue = isinstance(scorer, CatalogueScorer)
        task = replace(
            task,
            linear=is_catalogue or is_trimmed,
            start=DEFAULT_WEIGHTS if is_catalogue else None,
            # An LLM's pass can end early, unless it is one of several.
            staged=bool(np.median([one.calls for _, one in read]) == 1),
            option_ids=_option_ids(views, usable) if "option_states" in taught else None,
        )
        is_safe = is_catalogue and len(usable) >= MIN_CORRECTING_REQUESTS
        name = own.head if own.head in scorer.heads else "option" if is_safe else "auto"
        chosen, trials = _choose_head_on(torch.device(scorer.head_device), name, task)
        round_ = Round(scorer, chosen.head)
        scores = raw.copy()
        scores[usable, : right.shape[1]] = chosen.held_out
    rows = zip(views, scores, raw, strict=True)
    return round_, trials, [view.scored(new, old, Reading(), 0) for view, new, old in rows]


def _choose_head_on(device: torch.device, name: str, task: Task) -> tuple[Candidate, list[Trial]]:
    """Train on `device`, or on the CPU if the model leaves too little of the device's memory."""
    try:
        return choose_head(name, replace(task, device=device))
    except RuntimeError as error:
        if device == task.device or not is_out_of_memory(error):
            raise
    return choose_head(name, task)


def _option_ids(views: Sequence[View], rows: Ints) -> Ints:
    """An LLM's states of an option depend on the rest of the prompt, so only its text tells."""
    return np.array([hash(option) for row in rows for option in views[row].question.options])


def standing(scores: Floats, right: Sequence[int]) -> float:
    """Return the share of options that the right ones beat, less the share that beat them."""
    own = scores[list(right), None]
    return float(((own > scores).sum() - (own < scores).sum()) / max(own.size * len(scores), 1))


def check_direction(standings: Sequence[float], scorer: BaseScorer, settings: Settings) -> None:
    if sum(standings) < -INVERTED_BELOW * np.sqrt(np.square(standings).sum()):
        remedy = (
            "Leave out --lower-is-better"
            if settings.lower_is_better
            else "If lower scores are better, pass --lower-is-better (lower_is_better=True)"
        )
        raise CroqError(
            f"By {scorer.fingerprint.spec!r}, the right options rank worse than chance. {remedy}; "
            "otherwise check that the scores follow the order of the options."
        )
