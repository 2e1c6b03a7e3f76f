"""Shortlists from a catalogue of tools, beside top-k retrieval, BM25 and scikit-learn."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import croq
from cpopt.arrays import Floats
from cpopt.metrics import coverage_floor
from croq import Catalogue, CroqError, Evaluation, Request
from croq_bench import data
from croq_bench.settings import Context, Result, Setting

ALPHA, CALIBRATE, TEST, SEEDS = 0.05, 1000, 3000, 3
LLM = "google/flan-t5-base"
RERANKER = "rerank:cross-encoder/ms-marco-MiniLM-L6-v2"
TOOLS = {"metatool": 199, "clinc150": 150}
# Small sets calibrate on as many rows as they train on, and are split more often.
SMALL = {"bfcl": (400, 8), "metatool-multi": (150, 8)}
# The LLM takes seconds to read 199 tools, so it is compared on fewer requests.
LLM_TEST = 100
PROTECTED = 3


def settings() -> Iterator[Setting]:
    plan: list[tuple[str, str, str, int, Any]] = [
        *(("sizes", "metatool", "catalogue", rows, sizes) for rows in (20, 200, 1000, 4000)),
        ("sizes", "clinc150", "catalogue", 1000, sizes),
        ("sizes", "metatool-mixed", "catalogue", 1000, sizes),
        *(("sizes", name, "catalogue", rows, sizes) for name, (rows, _) in SMALL.items()),
        ("rare", "metatool", "catalogue", 1000, rare_tools),
        ("none", "clinc150-none", "catalogue", 1000, none),
        ("capped", "metatool", "catalogue", 4000, partial(capped, caps=(5, 20))),
        ("capped", "clinc150", "catalogue", 1000, partial(capped, caps=(1, 5))),
        ("chain", "clinc150", LLM, 1000, chain),
        ("chooser", "metatool", LLM, 1000, partial(with_llm, as_round=False)),
        ("llm-round", "metatool", LLM, 1000, partial(with_llm, as_round=True)),
    ]
    for part, dataset, model, training, run in plan:
        options = TOOLS.get(dataset.partition("-")[0])
        for seed in range(SMALL[dataset][1] if dataset in SMALL else SEEDS):
            yield Setting(part, dataset, model, options, training, seed, run)
    yield Setting("latency", "metatool", "catalogue", 199, 1000, 0, latency)
    for rows in (25_000, 50_000, 100_000):
        yield Setting("scale", "metatool-synthetic", "catalogue", 10_000, rows, 0, scale)


def _load(setting: Setting, context: Context) -> tuple[Catalogue, data.Splits[Request]]:
    tools, requests = data.ROUTING[setting.dataset](context.data_dir)
    calibrate = setting.training if setting.dataset in SMALL else CALIBRATE
    splits = data.draw(requests, setting.training, calibrate, TEST, setting.seed)
    return tools, splits.limited(context.limit)


def _fit(
    tools: Catalogue, splits: data.Splits[Request], context: Context, *scorers: str, **settings: Any
) -> "croq.Croq":
    model = croq.Croq(scorers, tools=tools, alpha=ALPHA, **context.running, **settings)
    return model.fit(splits.train, calibrate=splits.calibrate)


def _figures(result: Evaluation) -> dict[str, float]:
    return {
        "coverage": result.coverage,
        "seeds covered": float(result.coverage_holds),
        "size": result.mean_size,
        "best is right": result.accuracy,
    }


def sizes(setting: Setting, context: Context) -> Iterator[Result]:
    from cpopt import SplitCalibrator
    from croq_bench import baselines
    from croq_bench.timing import embedders_of

    tools, splits = _load(setting, context)
    model = _fit(tools, splits, context)
    yield "croq", _figures(model.evaluate(splits.test))

    cut, scored = len(splits.calibrate), splits.calibrate + splits.test
    right = np.zeros((len(scored), len(tools)), dtype=bool)
    for row, request in enumerate(scored):
        right[row, [tools.index[name] for name in request.tools or ()]] = True

    def measure(scores: Floats) -> dict[str, float]:
        calibrator = SplitCalibrator(ALPHA, need="all", keep_best=True).fit(
            scores[:cut], right[:cut]
        )
        sets = calibrator.predict_set(scores[cut:])
        coverage = float((sets >= right[cut:]).all(1).mean())
        return {
            "coverage": coverage,
            "seeds covered": float(coverage >= coverage_floor(cut, len(sets), ALPHA)),
            "size": float(sets.sum(1).mean()),
            "best is right": float(right[np.arange(len(right)), scores.argmax(1)][cut:].mean()),
        }

    texts = [
        baselines.tool_texts(tools),
        *([r.question for r in own] for own in (splits.train, scored)),
    ]
    embedders = embedders_of(model)
    for method, used in (("peer", embedders[:1]), ("peer, our embedders", embedders)):
        described, examples, asked = (baselines.embed(own, used, model.runner) for own in texts)
        fits = baselines.logistic_regressions(tools, described, splits.train, examples)
        # The peer's penalty is picked on the test rows, which can only flatter it.
        tried = [measure(fit.predict_log_proba(asked)) for fit in fits]
        yield method, min(tried, key=lambda own: own["size"])
        if method == "peer":
            yield "top-k", measure(baselines.by_rank(asked @ described.T))
    yield "BM25", measure(baselines.by_rank(baselines.bm25(texts[0], texts[2])))


def rare_tools(setting: Setting, context: Context) -> Iterator[Result]:
    """Coverage by training requests, then that of the tools that were missed most, once protected.

    Those tools are picked on half of the test rows, and measured on the other half.
    """
    tools, splits = _load(setting, context)
    model = _fit(tools, splits, context)
    for band in model.evaluate(splits.test).by_rarity:
        figures = {"tools": band.tools, "needed": band.needed, "coverage": band.coverage}
        yield f"{band.name} training requests", figures
    picking, testing = splits.test[::2], splits.test[1::2]
    worst = [own.name for own in model.evaluate(picking).by_tool[:PROTECTED]]
    for method, fit in (
        ("most missed", model),
        ("protected", _fit(tools, splits, context, protect=worst)),
    ):
        result = fit.evaluate(testing)
        uses = [own for own in result.by_tool if own.name in worst]
        if needed := sum(own.needed for own in uses):
            coverage = sum(own.needed * own.coverage for own in uses) / needed
            yield (
                method,
                {
                    "tools": PROTECTED,
                    "needed": needed,
                    "coverage": coverage,
                    "size": result.mean_size,
                },
            )


def none(setting: Setting, context: Context) -> Iterator[Result]:
    tools, splits = _load(setting, context)
    result = _fit(tools, splits, context).evaluate(splits.test)
    figures = _figures(result)
    if own := result.none:
        figures |= {
            "none coverage": own.coverage,
            "none floor": own.coverage_floor,
            "tools beside none": own.mean_size,
            "false alarms": own.false_alarms,
        }
    yield "croq", figures | {"floor": result.coverage_floor}


def capped(setting: Setting, context: Context, caps: tuple[int, ...]) -> Iterator[Result]:
    tools, splits = _load(setting, context)
    for cap in caps:
        try:
            result = _fit(tools, splits, context, max_size=cap).evaluate(splits.test)
        except CroqError as error:
            if "cannot be promised" not in str(error):
                raise
            yield f"at most {cap}", {"refused": 1.0}
        else:
            largest = max(int(own.name) for own in result.by_size)
            yield f"at most {cap}", {"refused": 0.0, **_figures(result), "largest": largest}


def _by_round(result: Evaluation) -> dict[str, float]:
    return {f"left after {n}": own.options_left for n, own in enumerate(result.rounds[:-1], 1)}


def chain(setting: Setting, context: Context) -> Iterator[Result]:
    tools, splits = _load(setting, context)
    model = _fit(tools, splits, context, "catalogue", RERANKER, setting.model)
    result = model.evaluate(splits.test, once=False)
    tokens = result.prompt_tokens["default"] / result.questions
    yield "catalogue, reranker, LLM", _figures(result) | _by_round(result) | {"tokens": tokens}


def with_llm(setting: Setting, context: Context, as_round: bool) -> Iterator[Result]:
    tools, splits = _load(setting, context)
    scorers = ["catalogue", *[setting.model] * as_round]
    model = _fit(tools, splits, context, *scorers, chooser=setting.model)
    result = model.evaluate(splits.test[:LLM_TEST])
    ways = {
        "once": ("the LLM on every tool", result.accuracy_once),
        "reask": ("the LLM on the shortlist", result.accuracy_reask),
        "default": ("croq's answer", result.accuracy),
    }
    for way, (method, accuracy) in ways.items():
        figures = {
            "accuracy": accuracy or 0,
            "tokens": result.prompt_tokens[way] / result.questions,
        }
        yield method, figures | ({} if way == "once" else {"size": result.mean_size})


def latency(setting: Setting, context: Context) -> Iterator[Result]:
    from croq_bench.timing import request_times

    tools, splits = _load(setting, context)
    model = _fit(tools, splits, context)
    yield "croq", request_times(model, [request.question for request in splits.test])
    began = time.perf_counter()
    _fit(tools, splits, context, cache=False)
    yield "croq", {"uncached fit, s": time.perf_counter() - began}


def scale(setting: Setting, context: Context) -> Iterator[Result]:
    from croq_bench.timing import synthetic_fit

    rows, tools = (
        min(own or 0, context.limit or own or 0) for own in (setting.training, setting.options)
    )
    yield "croq", synthetic_fit(context, rows, tools)
