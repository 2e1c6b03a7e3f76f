"""Pruning and answering with a local LLM."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from croq import Croq, Question
from croq.kernels import has_onednn
from croq.models import Hardware, choose_device, choose_dtype
from croq.presentation import show
from croq.prompts import DEFAULT_PROMPT, fill
from croq.runner import Runner
from croq.scorers.base import LOGITS_ONLY
from croq.scorers.llm import LLMScorer
from croq_bench.settings import Context, Result, Setting
from croq_bench.speed import plain
from croq_bench.speed.clock import Way, python, race, require_peers, seconds
from croq_bench.study.plan import Rows
from croq_bench.study.questions import BASE_OPTIONS, folds_of
from croq_bench.study.sources import items_of
from croq_bench.suites.multiple_choice import Data, metatool

BATCH_SIZES, TUNING_ROWS, NOISE = (1, 2, 4, 8, 16), 16, 0.05
TRAIN, CALIBRATE, SMALL, LARGE = 300, 100, 1, 48
FILE_ROWS, MIN_ROWS = 16, 19
PREFIX_TOKENS, PREFIX_ROWS, UNSHARED_ROWS = 1200, 100, 6


def load_questions(setting: Setting, context: Context) -> Data:
    if setting.dataset == "metatool":
        return metatool(context.data_dir).limited(context.limit)
    items, options = items_of(setting.dataset, context.data_dir), setting.options or BASE_OPTIONS
    return folds_of(items, options, BASE_OPTIONS, Rows(), setting.seed, context.limit)[0]


def _loop_settings(setting: Setting, context: Context) -> list[str]:
    """The peers get the dtype that is fastest on this hardware, as croq does."""
    hardware = Hardware(**context.hardware)
    device = choose_device(hardware.device)
    dtype = str(choose_dtype(hardware.dtype, device)).removeprefix("torch.")
    return [setting.model, str(device), dtype, DEFAULT_PROMPT]


def _best_batch(run: Callable[[Any, int], object], data: Data) -> int:
    """Double the batch until that is clearly slower, on other rows than are timed."""
    rows = [(own.question, own.options) for own in data.test[-TUNING_ROWS:]]
    run(rows[:2], 1)
    times: dict[int, float] = {}
    for size in BATCH_SIZES:
        times[size] = seconds(partial(run, rows, size))
        if times[size] > (1 + NOISE) * min(times.values()):
            break
    return min(times, key=times.__getitem__)


def _harness(loop: plain.Loop) -> Callable[[Any, int], object]:
    """lm-evaluation-harness, which shares one pass among a causal model's one-token answers."""
    require_peers("lm_eval")
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    def run(rows: Sequence[tuple[str, Sequence[str]]], batch: int) -> object:
        backend = "causal" if loop.is_causal else "seq2seq"
        model = HFLM(loop.network, backend=backend, tokenizer=loop.tokenizer, batch_size=batch)
        requests = [
            Instance("loglikelihood", {}, (loop.prompt(*row), label), 0)
            for row in rows
            for label in loop.labels[: len(row[1])]
        ]
        return model.loglikelihood(requests, disable_tqdm=True)

    return run


def _saved_fit(
    setting: Setting, context: Context, data: Data, folder: str, quantize: str | None = None
) -> Path:
    model = Croq(setting.model, quantize=quantize, **context.running)
    model.fit(data.train[:TRAIN], calibrate=data.calibrate[:CALIBRATE])
    model.save(path := Path(folder, "fit.croq"))
    return path


def _uncached(setting: Setting, context: Context, data: Data, quantize: str | None = None) -> Croq:
    with TemporaryDirectory() as folder:
        path = _saved_fit(setting, context, data, folder, quantize)
        model = Croq.load(path, cache=False, **context.hardware)
    model.answer(data.test[-2:])
    return model


def prune(setting: Setting, context: Context) -> Iterator[Result]:
    data, loop = load_questions(setting, context), plain.Loop.of(*_loop_settings(setting, context))
    fits = {"": _uncached(setting, context, data)}
    if has_onednn(loop.network.device):
        fits["int8 "] = _uncached(setting, context, data, "int8")
    every_layer = None
    if setting.dataset == "mmlu":
        # On an exam, another model's head may well read the logits.
        every_layer = fits[""].using(head="none", decide="reask").fit(data.calibrate[:MIN_ROWS])
    rows = [(own.question, own.options) for own in data.test]
    peers: dict[str, Any] = {"plain loop": loop, "lm-evaluation-harness": _harness(loop)}
    # The harness runs an encoder-decoder model once for each option, so gets only the small input.
    batches = {
        name: _best_batch(run, data) for name, run in peers.items() if loop.is_causal or run is loop
    }
    for count, rounds in ((SMALL, 3), (LARGE, 1)):
        asked = data.test[0] if count == 1 else data.test[:count]
        sizes = dict.fromkeys(peers, BATCH_SIZES[-1]) | batches if count == SMALL else batches
        theirs: dict[str, Way] = {
            f"{name}, batches of {size}": partial(peers[name], rows[:count], size)
            for name, size in sizes.items()
        }
        ours: dict[str, Way] = {}
        for kind, model in fits.items():
            ours[f"{kind}prune ({model.summary_.head})"] = partial(model.prune, asked)
            ours[f"{kind}answer, against two passes"] = partial(model.answer, asked)
        if every_layer:
            ours["prune by logits, with every layer"] = partial(every_layer.prune, asked)
        for name, figures in race(f"{count} questions", ours, theirs, rounds):
            passes = 2 if name.endswith("two passes") else 1
            yield name, {**figures, "times faster": passes * float(figures["times faster"])}
    for kind, model in fits.items():
        (trial,) = (own for own in model.summary_.trials if own.chosen)
        yield f"{kind}fit, on held-out rows", {"size": trial.mean_size, "accuracy": trial.accuracy}


def command(setting: Setting, context: Context) -> Iterator[Result]:
    """From a cold start, beside the plain loop as a script."""
    data, settings = load_questions(setting, context), _loop_settings(setting, context)
    rows = [{"question": own.question, "options": own.options} for own in data.test]
    batch = _best_batch(plain.Loop.of(*settings), data)
    with TemporaryDirectory() as folder:
        fit, file = _saved_fit(setting, context, data, folder), Path(folder, "rows.jsonl")
        flags = ["--no-cache", "--json", "--device", settings[1], "--dtype", settings[2]]
        asked = [
            "--ask",
            data.test[0].question,
            *(f"--option={own}" for own in data.test[0].options),
        ]
        for count, source, rounds in ((1, asked, 3), (FILE_ROWS, [str(file)], 1)):
            file.write_text("".join(json.dumps(row) + "\n" for row in rows[:count]))
            ours = {"croq prune": python("-m", "croq", "prune", fit, *source, *flags)}
            script = {"script": python("-P", plain.__file__, file, batch, *settings)}
            yield from race(f"cold start, {count}", ours, script, rounds)


def prefix(setting: Setting, context: Context) -> Iterator[Result]:
    """Worked examples open each question, and croq's own scorer runs with and without reuse."""
    data, scorer = (
        load_questions(setting, context),
        Croq(setting.model, **context.hardware).scorers[0],
    )
    assert isinstance(scorer, LLMScorer)
    examples = "".join(
        fill("{question}\n{options}", own.question, own.options, "ABCDEFGHIJ").text
        + f"\nAnswer: {'ABCDEFGHIJ'[own.answer[0]]}\n\n"
        for own in data.train
    )
    tokenizer, length = scorer.model.tokenizer, min(PREFIX_TOKENS, scorer.model.window // 2)
    opening = tokenizer.decode(tokenizer.encode(examples, add_special_tokens=False)[:length])
    rows = [
        show(Question(f"{opening}\n\n{q.question}", q.options)) for q in data.test[:PREFIX_ROWS]
    ]
    read = partial(Runner().read, scorer, reach=LOGITS_ONLY, title="")
    read(list(map(show, data.train[:2])))
    reused = seconds(partial(read, rows)) / len(rows)
    # Without reuse every question costs about the same, so a few of them tell the time.
    scorer.model_runner.stack.min_prefix_length = None
    few = rows[:UNSHARED_ROWS]
    whole = seconds(partial(read, few)) / len(few)
    for name, own in (("reused", reused), ("not reused", whole)):
        title = f"{length} shared tokens, each of {len(rows)} questions: {name}"
        yield title, {"seconds": own, "times faster": whole / own}
