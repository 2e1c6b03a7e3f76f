"""The quality of generated text. Each method's outputs for each seed are kept as they finish."""

import json
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, pstdev
from typing import TypeAlias

from croq.errors import CroqError, first_line
from croq.models import Hardware, LocalModel
from croq.reports.console import Section
from croq.reports.drawing import write_html
from croq.storage import atomic_write
from croq_bench.settings import Context, Result, Setting
from croq_bench.tokens.decoding import BASELINES, CONFORMAL, SEEDS, decoder, runs
from croq_bench.tokens.judges import ContinuationJudge, translation_scores
from croq_bench.tokens.studies import study_of

PROMPT_TOKENS, SAMPLES = 35, 10
CONFIDENCE, MOST_EPSILON = 0.95, 0.3

# For each method and metric, a score a seed.
Scores: TypeAlias = Mapping[str, Mapping[str, list[float]]]


def _folder(setting: Setting, context: Context) -> Path:
    shared = replace(setting, part=Path(setting.model).name)
    return context.folder / "outputs" / f"{setting.dataset}-{shared.key(context)}"


def _write(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def _write_lines(path: Path, texts: Sequence[str]) -> None:
    _write(path, "".join(" ".join(text.split()) + "\n" for text in texts))


def _examples(setting: Setting, context: Context) -> tuple[list[str], list[str]]:
    """Return prompts or sources, evenly spaced through the text, and their references."""
    study = study_of(setting, context)
    if study.prompted.sources:
        pairs = list(zip(study.prompted.sources, study.prompted.texts, strict=True))
    else:
        tokenizer, end = LocalModel(setting.model).tokenizer, PROMPT_TOKENS + study.new_tokens
        encoded = tokenizer(study.prompted.texts, add_special_tokens=False, verbose=False).input_ids
        pairs = [
            (tokenizer.decode(ids[:PROMPT_TOKENS]), tokenizer.decode(ids[PROMPT_TOKENS:end]))
            for ids in encoded
            if len(ids) >= end
        ]
    count = min(study.outputs, len(pairs))
    chosen = [pairs[number * len(pairs) // count] for number in range(count)]
    return [prompt for prompt, _ in chosen], [reference for _, reference in chosen]


def _scores(setting: Setting, context: Context) -> Scores:
    study, folder = study_of(setting, context), _folder(setting, context)
    folder.mkdir(parents=True, exist_ok=True)
    prompts, references = _examples(setting, context)
    decode = decoder(setting, context, prompts)
    judge: Callable[[Sequence[str]], dict[str, float]]
    if study.languages:
        judge = partial(translation_scores, references=references)
    else:
        judge = ContinuationJudge(prompts, references, study.judges, Hardware(**context.hardware))
    scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    shown = {"reference": references}
    for method, seed in runs():
        path = folder / f"{method}.{seed}.json"
        if not path.exists():
            print(f"  {method}, seed {seed}", file=sys.stderr, flush=True)
            outputs = decode(method, seed)
            _write_lines(path.with_suffix(".out"), outputs)
            _write(path, json.dumps({"scores": judge(outputs), "outputs": outputs}, indent=1))
        saved = json.loads(path.read_bytes())
        shown.setdefault(method, saved["outputs"])
        for metric, value in saved["scores"].items():
            scores[method][metric].append(value)
    _write_lines(folder / "sources.txt", prompts)
    _write_lines(folder / "references.txt", references)
    sections = [
        Section(prompt, ["Method", "Text"], [[name, own[number]] for name, own in shown.items()])
        for number, prompt in list(enumerate(prompts))[:: max(len(prompts) // SAMPLES, 1)]
    ]
    title = f"{setting.model} on {setting.dataset}"
    write_html(
        folder / "samples.html",
        "croq_bench.tokens/samples.html.jinja",
        title=title,
        sections=sections,
    )
    return scores


def _means(scores: Scores) -> Iterator[Result]:
    for method, metrics in scores.items():
        figures: dict[str, float] = {}
        for metric, values in metrics.items():
            figures |= {metric: fmean(values), f"{metric} sd": pstdev(values)}
        yield method, figures


def _tests(scores: Scores) -> Iterator[Result]:
    """The ASO test of the one with the higher mean, corrected for the four baselines."""
    from deepsig import aso

    def epsilon(better: list[float], worse: list[float]) -> float:
        # A deterministic method would give its score at every seed.
        samples = (own * (SEEDS // len(own)) for own in (better, worse))
        return float(aso(*samples, CONFIDENCE, len(BASELINES), show_progress=False, seed=0))

    for method in CONFORMAL:
        for baseline in BASELINES:
            figures: dict[str, float | str] = {}
            for metric, ours in scores[method].items():
                theirs = scores[baseline][metric]
                is_ahead = fmean(ours) > fmean(theirs)
                least = epsilon(ours, theirs) if is_ahead else epsilon(theirs, ours)
                verdict = ("better" if is_ahead else "worse") if least <= MOST_EPSILON else "open"
                figures |= {metric: verdict, f"{metric} ε": least}
            yield f"{method} against {baseline}", figures


def generation(setting: Setting, context: Context) -> Iterator[Result]:
    yield from _means(_scores(setting, context))
    print(f"  The samples are in {_folder(setting, context) / 'samples.html'}", file=sys.stderr)


def significance(setting: Setting, context: Context) -> Iterator[Result]:
    return _tests(_scores(setting, context))


def comet(setting: Setting, context: Context) -> Iterator[Result]:
    """COMET cannot be installed beside current transformers, so its own command scores."""
    _scores(setting, context)
    path = _folder(setting, context) / "comet.json"
    if not path.exists():
        print(
            f"  For COMET, run this in {path.parent}, and then the suite again:\n"
            "  comet-score -s sources.txt -r references.txt -t *.out --to_json comet.json",
            file=sys.stderr,
        )
        return
    scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    try:
        systems = {Path(name).name: own for name, own in json.loads(path.read_bytes()).items()}
        for method, seed in runs():
            segments = systems[f"{method}.{seed}.out"]
            scores[method]["COMET"].append(fmean(segment["COMET"] for segment in segments))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CroqError(
            f"{path} does not hold COMET's scores of every .out file ({first_line(error)}). "
            "Delete it, and run the suite to see the command."
        ) from error
    yield from _means(scores)
    yield from ((name, {f"ASO, {n}": v for n, v in own.items()}) for name, own in _tests(scores))
