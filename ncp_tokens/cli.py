"""`croq tokens`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from croq.cli import options, running
from ncp_tokens.settings import METHODS, Distance, IndexKind, Method

if TYPE_CHECKING:
    from ncp_tokens.sampler import ConformalSampler

app = Typer(help="Sample each token of a text from a conformal set.", no_args_is_help=True)

Text = Annotated[Path, Argument(metavar="TEXT", help="Plain text, one document a line.")]
Store = Annotated[Path, Argument(metavar="STORE", help="A file that `croq tokens fit` saved.")]
Source = Annotated[
    Path | None,
    Option(metavar="TEXT", help="What each line answers: a text to translate, or a prompt."),
]
MovedModel = Annotated[str | None, Option(metavar="NAME", help="Where the store's model is now.")]
AnyMethod = Annotated[
    Method | None,
    Option(
        "--method", case_sensitive=False, help="How sets are made. [default: local, or the fit's]"
    ),
]
Alpha = Annotated[
    float | None,
    Option(help="The share of real tokens that the sets may miss. [default: 0.1, or the fit's]"),
]
Neighbours = Annotated[
    int | None, Option(metavar="K", help="For local and knn. [default: 100, or the fit's]")
]
Locality = Annotated[
    float | None,
    Option(help="For local: from 0, as fixed, to 1, evenly covered. [default: 1, or the fit's]"),
]
KnnTemperature = Annotated[
    float | None, Option(help="The T of knn's weights. [default: found by hill climbing]")
]


def _given(**settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _sampler() -> "type[ConformalSampler]":
    from ncp_tokens.sampler import ConformalSampler

    running.quieten_libraries()
    return ConformalSampler


@app.command()
def fit(
    text: Text,
    model: Annotated[str, Option(metavar="NAME", help="A model on the Hub, or a folder.")],
    out: Annotated[Path, Option(metavar="STORE", help="Where to save the store.")],
    source: Source = None,
    method: AnyMethod = None,
    alpha: Alpha = None,
    neighbours: Neighbours = None,
    locality: Locality = None,
    knn_temperature: KnnTemperature = None,
    dimensions: Annotated[int, Option(help="Of the keys; 0 keeps the hidden states whole.")] = 64,
    distance: Annotated[Distance, Option(help="Between keys.")] = "l2",
    index: Annotated[IndexKind, Option(help="auto fits the store's size.")] = "auto",
    chat: Annotated[
        bool, Option(help="Sources are messages, if the model has a chat template.")
    ] = True,
    prefix: Annotated[str | None, Option(help="Words before each source and prompt.")] = None,
    source_lang: Annotated[str | None, Option(metavar="CODE", help="Such as de.")] = None,
    target_lang: Annotated[str | None, Option(metavar="CODE", help="Such as en.")] = None,
    revision: Annotated[str | None, Option(help="The model's branch, tag or commit.")] = None,
    quantize: options.Quantize = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    seed: Annotated[int, Option(help="Picks the held-out text and the clusters.")] = 0,
    cache: options.UseCache = True,
    as_json: options.Json = False,
) -> None:
    """Store a reference text, and calibrate on a part of it. A stopped run resumes."""
    from croq.storage import check_archive_destination

    check_archive_destination(out, text, source)
    settings = _given(method=method, alpha=alpha, neighbours=neighbours, locality=locality)
    settings |= _given(knn_temperature=knn_temperature, dimensions=dimensions, distance=distance)
    settings |= _given(index=index, chat=chat, prefix=prefix, revision=revision, seed=seed)
    settings |= _given(source_lang=source_lang, target_lang=target_lang, quantize=quantize)
    sampler = _sampler()(model, **settings, device=device, dtype=dtype, cache=cache, progress=True)
    sampler.fit(text, source).save(out)
    running.log(f"Saved {out}.")

    from cpopt.metrics import coverage_range

    store, rule = sampler.store_, sampler.rule
    stored, held_out, kind = len(store.aps), len(store.calibration.keys), store.index.description
    if as_json:
        summary = {"stored": stored, "held_out": held_out, "index": kind}
        print(json.dumps(summary | asdict(rule), indent=2))
        return
    print(f"Stored {stored:,} tokens (index: {kind}), and held out {held_out:,} to calibrate.")
    if rule.method in ("local", "fixed"):
        low, high = coverage_range(held_out // (2 if rule.method == "local" else 1), rule.alpha)
        print(
            f"On text like this, expect {rule.method} sets to cover {low:.1%} to {high:.1%}; "
            "further apart if its documents differ much."
        )


@app.command("eval")
def evaluate(
    store: Store,
    text: Text,
    source: Source = None,
    method: AnyMethod = None,
    alpha: Alpha = None,
    neighbours: Neighbours = None,
    locality: Locality = None,
    knn_temperature: KnnTemperature = None,
    as_json: options.Json = False,
    report: options.Report = None,
    model: MovedModel = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
) -> None:
    """Measure coverage and set size on new text. Without --method, every method is shown."""
    from croq.storage import check_page_destination

    check_page_destination(report, store, text, source)
    rule = _given(method=method, alpha=alpha, neighbours=neighbours, locality=locality)
    rule |= _given(knn_temperature=knn_temperature)
    sampler = _sampler().load(store, model, device=device, dtype=dtype, progress=True, **rule)

    from croq.reports.console import show, show_section
    from ncp_tokens import compare, reports

    names = [sampler.rule.method, *(() if method else METHODS)]
    results = compare({name: sampler.using(method=name) for name in names}, text, source)
    if as_json:
        methods = {name: asdict(result) for name, result in results.items()}
        print(json.dumps(methods[names[0]] | {"methods": methods}, indent=2))
    else:
        show(*reports.headline(results[names[0]]))
        show_section(reports.section(results))
    if report is not None:
        reports.write_page(report, results, f"{Path(sampler.model.name).name} on {text.name}")
        running.log(f"Wrote {report}.")


@app.command()
def generate(
    store: Store,
    prompt: Annotated[str, Option(metavar="TEXT", help="What to continue, answer or translate.")],
    method: AnyMethod = None,
    alpha: Alpha = None,
    neighbours: Neighbours = None,
    locality: Locality = None,
    knn_temperature: KnnTemperature = None,
    max_new_tokens: Annotated[
        int | None, Option(help="[default: 50 to continue a text, and otherwise 256]")
    ] = None,
    temperature: Annotated[float, Option(help="Of the softmax within each set.")] = 1.0,
    seed: Annotated[int, Option(help="Another seed gives another text.")] = 0,
    chat: Annotated[
        bool,
        Option("--chat", help="Send the prompt as a message, though the fit's was plain text."),
    ] = False,
    shade: Annotated[bool, Option("--shade", help="Colour each token by its set size.")] = False,
    report: Annotated[
        Path | None,
        Option("--report", "--html", metavar="PAGE.html", help="Write the shaded text as a page."),
    ] = None,
    as_json: options.Json = False,
    model: MovedModel = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
) -> None:
    """Print a text as it is sampled."""
    from croq.storage import check_page_destination

    check_page_destination(report, store)
    rule = _given(method=method, alpha=alpha, neighbours=neighbours, locality=locality)
    rule |= _given(knn_temperature=knn_temperature)
    sampler = _sampler().load(store, model, device=device, dtype=dtype, **rule)

    from rich.console import Console

    from croq.presentation import well_formed
    from croq.reports.console import plain
    from ncp_tokens import Generation, shading

    prompt = well_formed(prompt)
    asked = [{"role": "user", "content": prompt}] if chat else prompt
    is_reply = chat or sampler.encoder.has_sources
    stream = sampler.stream(
        asked, max_new_tokens=max_new_tokens, temperature=temperature, seed=seed
    )
    console = Console(soft_wrap=True, quiet=as_json, color_system="256" if shade else None)
    console.print(plain("" if is_reply else prompt), end="")
    result = Generation()
    for token in stream:
        result.tokens.append(token)
        console.print(shading.shaded(token), end="")
    console.print()
    if shade:
        Console(file=sys.stderr, quiet=as_json, color_system="256").print(shading.legend())
    if as_json:
        found = {"prompt": prompt, "text": result.text, "set_sizes": result.set_sizes}
        print(json.dumps(found | asdict(result), indent=2, ensure_ascii=False))
    if report is not None:
        about = (
            f"Each token was drawn from a {sampler.rule.method} set at α = {sampler.rule.alpha}. "
            "The darker it is, the more tokens the model could not rule out. Point at one for "
            "the number."
        )
        title = Path(sampler.model.name).name
        shading.write_page(report, title, about, prompt + "\n" * is_reply, result.tokens)
        running.log(f"Wrote {report}.")
