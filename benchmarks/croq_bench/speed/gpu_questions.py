"""Pruning, answering and fitting on a GPU, beside a plain loop and a compiled one."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import torch

from cpopt.devices import CPU
from cpopt.heads import Trial
from cpopt.heads.base import Candidate, Task
from cpopt.heads.option import fit_option
from croq import Croq, Question, example, training
from croq.cache import Cache
from croq.prompts import DEFAULT_PROMPT
from croq.quantization import has_fp8
from croq.scorers.llm import LLMScorer
from croq.scorers.llm.packed import PackedStack
from croq_bench.settings import Context, Result, Setting
from croq_bench.speed.clock import Way, race, seconds
from croq_bench.speed.plain import Loop
from croq_bench.speed.random_models import RandomModel, open_random_model

TRAINING_COUNT, CALIBRATION_COUNT, TEST_COUNT, SINGLE_COUNT, FIT_COUNT = 320, 100, 600, 20, 1000
BATCH_SIZES, TUNING_COUNT, ROUNDS = (16, 32, 64, 128), 128, 2
# Indices into the option head's candidates: three of six depths, and all six with the logits.
HALF_DEPTH, EVERY_LAYER = 2, -1


def build_questions(originals: Sequence[Question], count: int) -> list[Question]:
    """Return `count` distinct questions. A repeated request gets a number and other distractors."""
    options = [f"{name}: {description}" for name, description in example.tools().items()]
    rng, questions = random.Random(0), list(originals[:count])
    for number, original in enumerate(islice(cycle(originals), count - len(questions))):
        answer = original.options[original.answer[0]]
        distractors = rng.sample([option for option in options if option != answer], 9)
        questions.append(Question(f"{original.question} #{number}", [answer, *distractors], 0))
    return questions


def _get_scorer(model: Croq) -> LLMScorer:
    (scorer,) = model.scorers
    assert isinstance(scorer, LLMScorer)
    return scorer


def _get_stack(model: Croq) -> PackedStack:
    stack = _get_scorer(model).model_runner.stack
    assert isinstance(stack, PackedStack)
    return stack


def _fit_with_depth(model: Croq, candidate_index: int, limit: int | None) -> Croq:
    """Random weights say nothing of the best depth, so it is given. Every set is asked again."""

    def choose_head(_name: str, task: Task) -> tuple[Candidate, list[Trial]]:
        candidate = fit_option(task)[candidate_index]
        return replace(candidate, head=candidate.head.copy_to(CPU)), []

    questions = example.questions()
    calibration = questions[TRAINING_COUNT : TRAINING_COUNT + CALIBRATION_COUNT]
    with patch.object(training, "choose_head", choose_head):
        return model.using(decide="reask").fit(
            questions[:TRAINING_COUNT][:limit], calibrate=calibration[:limit]
        )


def _count_flops(work: Way, layers: Sequence[Any], weights_per_layer: int) -> float:
    """Run `work`, and return the operations in the linear layers of `layers`."""
    token_counts: list[int] = []

    def count_tokens(_mlp: Any, inputs: Any) -> None:
        token_counts.append(inputs[0].shape[:-1].numel())

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.mlp.register_forward_pre_hook(count_tokens))
        work()
    return 2.0 * weights_per_layer * sum(token_counts)


def _run_in_mode(model: Croq, mode: str, work: Way) -> object:
    with patch.object(_get_stack(model).compiler, "mode", mode):
        return work()


def _prune_into_empty_cache(model: Croq, questions: Sequence[Question], directory: Path) -> object:
    cache = Cache(str(directory))
    cache.clear()
    with patch.object(model.runner, "cache", cache):
        return model.prune(questions)


def _call_each(function: Callable[[Any], object], arguments: Sequence[Any]) -> list[object]:
    return list(map(function, arguments))


@dataclass
class _Comparison:
    """A random model, as a plain loop and as croq's fits."""

    model: RandomModel
    loop: Loop
    every_layer: Croq
    half_depth: Croq
    fp8: Croq | None
    questions: list[Question]

    @property
    def rows(self) -> list[tuple[str, Sequence[str]]]:
        return [(question.question, question.options) for question in self.questions]

    def count_flops(self, work: Way, fit: Croq | None = None) -> float:
        layers = self.model.network.model.layers
        weight_count = sum(parameter.numel() for parameter in layers[0].parameters())
        if fit is None:
            return _count_flops(work, layers, weight_count)
        # Hooks do not run in a CUDA graph, and would be compiled into a layer.
        with patch.object(_get_stack(fit), "uses_graphs", False):
            uncompiled = partial(_run_in_mode, fit, "never", work)
            return _count_flops(uncompiled, _get_stack(fit).layers, weight_count)

    def choose_batch_size(self, loop: Loop) -> int:
        """Return the fastest, each timed after a warm-up on the same shapes."""
        runs = {size: partial(loop, self.rows[:TUNING_COUNT], size) for size in BATCH_SIZES}
        return min(runs, key=lambda size: min(seconds(runs[size]), seconds(runs[size])))

    def time_batches(self, cache_directory: Path) -> Iterator[Result]:
        batch_size = self.choose_batch_size(self.loop)
        plain = partial(self.loop, self.rows, batch_size)
        compiled_loop = Loop(self.model.copy_network(), self.model.tokenizer, DEFAULT_PROMPT)
        for layer in compiled_loop.network.model.layers:
            layer.compile(dynamic=True)
        compiled = partial(compiled_loop, self.rows, batch_size)
        peer_name = f"plain loop, batches of {batch_size}"
        ways: dict[str, Way] = {"compiled loop": compiled}
        flops = dict.fromkeys([peer_name, "compiled loop"], self.count_flops(plain))
        first_run_seconds = {"compiled loop": seconds(compiled)}
        works: dict[str, tuple[Croq, Callable[..., object]]] = {
            "prune, every layer": (self.every_layer, Croq.prune),
            "prune, half depth": (self.half_depth, Croq.prune),
            "answer, half depth, against two passes": (self.half_depth, Croq.answer),
        }
        if self.fp8:
            works["prune, every layer, fp8"] = self.fp8, Croq.prune
        for name, (fit, method) in works.items():
            work = partial(method, fit, self.questions)
            compiled_name = f"{name}, compiled"
            ways[name] = partial(_run_in_mode, fit, "never", work)
            ways[compiled_name] = partial(_run_in_mode, fit, "always", work)
            flops[name] = flops[compiled_name] = self.count_flops(work, fit)
            first_run_seconds[compiled_name] = seconds(ways[compiled_name])
        name = "prune, every layer, writing the cache"
        work = partial(_prune_into_empty_cache, self.every_layer, self.questions, cache_directory)
        ways[name] = partial(_run_in_mode, self.every_layer, "never", work)
        flops[name] = flops["prune, every layer"]
        for title, figures in _race_with_flops(len(self.rows), ways, {peer_name: plain}, flops):
            name = title.partition(": ")[2]
            if name in first_run_seconds:
                figures["compile seconds"] = max(first_run_seconds[name] - figures["seconds"], 0)
            if "two passes" in name:
                figures["times faster"] *= 2
            yield title, figures

    def time_single_questions(self) -> Iterator[Result]:
        """Time one call for each of several questions, with the default settings."""
        questions = self.questions[:SINGLE_COUNT]
        rows = [[row] for row in self.rows[:SINGLE_COUNT]]
        plain = partial(_call_each, partial(self.loop, batch=1), rows)
        ways: dict[str, Way] = {}
        flops = {"plain loop": self.count_flops(plain)}
        fits = {"every layer": self.every_layer, "half depth": self.half_depth, "fp8": self.fp8}
        for depth, fit in fits.items():
            if fit:
                name = f"prune, {depth}"
                ways[name] = partial(_call_each, fit.prune, questions)
                flops[name] = self.count_flops(ways[name], fit)
                # A graph is captured the second time that its length occurs.
                ways[name](), ways[name]()
        for title, figures in _race_with_flops(1, ways, {"plain loop": plain}, flops):
            yield title, figures | {"seconds": figures["seconds"] / len(questions)}


def _race_with_flops(
    question_count: int, ours: dict[str, Way], peers: dict[str, Way], flops: dict[str, float]
) -> Iterator[tuple[str, dict[str, float]]]:
    results = race(f"{question_count} questions", ours, peers, ROUNDS)
    for name, (title, result) in zip(ours | peers, results, strict=True):
        figures = {metric: float(value) for metric, value in result.items()}
        yield title, figures | {"TFLOP/s": flops[name] / figures["seconds"] / 1e12}


def time_pruning(setting: Setting, context: Context) -> Iterator[Result]:
    # Each model's compile time is its own.
    torch.compiler.reset()
    with open_random_model(setting.model, context) as model:
        open_croq = partial(Croq, model.directory, cache=False, **context.hardware)
        unfitted, fp8 = open_croq(), None
        if has_fp8(model.network.device):
            fp8 = _fit_with_depth(open_croq(quantize="fp8"), EVERY_LAYER, context.limit)
        unseen = example.questions()[TRAINING_COUNT + CALIBRATION_COUNT :]
        comparison = _Comparison(
            model,
            Loop(model.network, model.tokenizer, DEFAULT_PROMPT),
            _fit_with_depth(unfitted, EVERY_LAYER, context.limit),
            _fit_with_depth(unfitted, HALF_DEPTH, context.limit),
            fp8,
            build_questions(unseen, context.limit or TEST_COUNT),
        )
        yield from comparison.time_single_questions()
        yield from comparison.time_batches(Path(model.directory, "cache"))
        sizes = list(map(len, comparison.half_depth.prune(comparison.questions)))
        prompts = [comparison.loop.prompt(*row) for row in comparison.rows]
        figures = {
            "tokens a prompt": fmean(map(len, model.tokenizer(prompts).input_ids)),
            "fraction asked again": fmean(size > 1 for size in sizes),
        }
        yield "the questions", figures


def time_fitting(setting: Setting, context: Context) -> Iterator[Result]:
    """A default fit, beside a replay of the forward passes that it ran."""
    questions = build_questions(example.questions(), context.limit or FIT_COUNT)
    with open_random_model(setting.model, context) as random_model:
        model = Croq(random_model.directory, cache=False, **context.hardware)
        scorer = _get_scorer(model)
        with patch.object(scorer, "read", wraps=scorer.read) as recorded:
            model.fit(questions)

        def replay_passes() -> None:
            for call in recorded.call_args_list:
                list(scorer.read(*call.args, **call.kwargs))

        ours = {f"fit ({model.summary_.head})": partial(model.fit, questions)}
        peers = {"its forward passes": replay_passes}
        for title, figures in race(f"{len(questions)} rows", ours, peers, 1):
            ratio = 1 / float(figures["times faster"])
            yield title, {"seconds": figures["seconds"], "ratio of times": ratio}
