"""Small local LLMs and their heads, on tool choice and on exams."""

import json
import random
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import croq
from cpopt import Objective
from cpopt.metrics import coverage_floor
from croq import Evaluation, Question, read_questions
from croq_bench.data import Splits, metatool_labels
from croq_bench.settings import Context, Result, Setting
from croq_bench.study.tallies import set_figures

Data = Splits[Question]

MODELS = ["google/flan-t5-base", "HuggingFaceTB/SmolLM2-360M-Instruct"]
ALPHA, TRAIN, CALIBRATE, TEST = 0.05, 900, 500, 1000
BARE_PROMPT = "{question}\n{options}\nAnswer:"
HEADS: dict[str, dict[str, Any]] = {
    "none": {"head": "none"},
    "prior": {"head": "prior"},
    "mlp, surrogates alone": {"head": "mlp", "objective": Objective(cross_entropy=0)},
    "mlp": {"head": "mlp"},
    "option, surrogates alone": {"head": "option", "objective": Objective(cross_entropy=0)},
    "option, log loss alone": {"head": "option", "objective": Objective(surrogates=0)},
    "option": {"head": "option"},
    "auto": {},
}


def settings() -> Iterator[Setting]:
    plan: list[tuple[str, str, int | None, int, Any]] = [
        ("metatool", "metatool", 10, TRAIN, evaluated),
        ("heads", "metatool", 10, TRAIN, heads),
        ("small-file", "metatool", 10, 160, small_file),
        ("mmlu", "mmlu", 4, TRAIN, evaluated),
        ("truthfulqa", "truthfulqa", None, 259, evaluated),
        ("truthfulqa-control", "truthfulqa-control", None, 259, evaluated),
        ("dtype", "metatool", 10, TRAIN, other_dtype),
        ("paper-rule", "metatool", 10, 0, partial(evaluated, head="none", decide="reask")),
        ("bare-prompt", "metatool", 10, TRAIN, partial(evaluated, prompt=BARE_PROMPT)),
    ]
    for part, dataset, options, training, run in plan:
        for model in MODELS:
            yield Setting(part, dataset, model, options, training, 0, run)


def three_ways(questions: list[Question]) -> Data:
    cut = TRAIN + CALIBRATE
    return Data(questions[:TRAIN], questions[TRAIN:cut], questions[cut : cut + TEST])


def metatool(folder: Path) -> Data:
    """Ten tools a request. The right one is listed first for the fit, and anywhere in the test."""
    tools = json.loads((folder / "metatool/plugin_des.json").read_text("utf-8"))
    rows = metatool_labels(folder)
    rng = random.Random(0)
    rng.shuffle(rows)
    questions = []
    for number, (request, tool) in enumerate(rows[: TRAIN + CALIBRATE + TEST]):
        names = [tool]
        while len(names) < 10:
            # Other requests' answers: among uniform distractors, popularity gives the answer away.
            if (other := rng.choice(rows)[1]) not in names:
                names.append(other)
        if number >= TRAIN + CALIBRATE:
            rng.shuffle(names)
        options = [f"{name}: {tools[name]}" for name in names]
        questions.append(Question(request, options, names.index(tool)))
    return three_ways(questions)


def mmlu(folder: Path) -> Data:
    files = sorted((folder / "mmlu/test").glob("*.csv"))
    distinct = {(q.question, q.answer): q for file in files for q in read_questions(file)}
    return three_ways(random.Random(0).sample(list(distinct.values()), TRAIN + CALIBRATE + TEST))


def truthfulqa(folder: Path) -> Data:
    questions = read_questions(folder / "truthfulqa/mc_task.json")
    random.Random(0).shuffle(questions)
    return Data(questions[300:], [], questions[:300])


def truthfulqa_control(folder: Path) -> Data:
    """The same options with the questions hidden: what is gained here is style, not knowledge."""
    data = truthfulqa(folder)
    rows = [Question(f"No. {n}", q.options, q.answer) for n, q in enumerate(data.test + data.train)]
    return Data(rows[len(data.test) :], [], rows[: len(data.test)])


DATASETS = {
    "metatool": metatool,
    "mmlu": mmlu,
    "truthfulqa": truthfulqa,
    "truthfulqa-control": truthfulqa_control,
}


def _load(setting: Setting, context: Context) -> Data:
    return DATASETS[setting.dataset](context.data_dir).limited(context.limit)


def _model(setting: Setting, context: Context, **settings: Any) -> "croq.Croq":
    return croq.Croq(setting.model, alpha=ALPHA, **{**context.running, **settings})


def _fit(data: Data, setting: Setting, context: Context, **settings: Any) -> "croq.Croq":
    return _model(setting, context, **settings).fit(data.train, calibrate=data.calibrate or None)


def _figures(result: Evaluation) -> dict[str, float]:
    return {
        "test rows": result.questions,
        "coverage": result.coverage,
        "floor": result.coverage_floor,
        "raw size": result.raw_mean_size,
        "size": result.mean_size,
        "size p": result.p_values["mean_size"],
        "once": result.accuracy_once or 0,
        "re-asked": result.accuracy_reask or 0,
        "answer": result.accuracy,
        "answer p": result.p_values["accuracy"],
        "tokens": result.prompt_tokens["default"] / result.prompt_tokens["once"],
    }


def evaluated(setting: Setting, context: Context, **settings: Any) -> Iterator[Result]:
    data = _load(setting, context)
    fitted = _fit(data, setting, context, **settings)
    yield fitted.summary_.head, _figures(fitted.evaluate(data.test))


def small_file(setting: Setting, context: Context) -> Iterator[Result]:
    rows = _load(setting, context).test[:400]
    yield "auto", _figures(_model(setting, context).cross_validate(rows, 5))


def heads(setting: Setting, context: Context) -> Iterator[Result]:
    data = _load(setting, context)
    for name, settings in HEADS.items():
        fitted = _fit(data, setting, context, decide="reask", **settings)
        sets = fitted.prune(data.test)
        floor = coverage_floor(fitted.summary_.calibration, len(sets), ALPHA)
        yield name, set_figures(data.test, sets) | {"floor": floor}


def other_dtype(setting: Setting, context: Context) -> Iterator[Result]:
    data = _load(setting, context)
    test, fitted = data.test[:300], _fit(data, setting, context, dtype="bfloat16")
    with TemporaryDirectory() as scratch:
        fitted.save(path := Path(scratch) / "fit.croq")
        reopened = croq.Croq.load(path, **{**context.running, "dtype": "float32"})
    first, second = fitted.prune(test), reopened.prune(test)
    same = sum(a.indices == b.indices for a, b in zip(first, second, strict=True))
    yield "bfloat16", set_figures(test, first)
    yield "float32", set_figures(test, second) | {"same set": same / len(test)}
