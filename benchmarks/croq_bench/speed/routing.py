"""Routing requests, beside bare calls to the same embedders."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from croq import Croq, Request
from croq_bench import data
from croq_bench.settings import Context, Result, Setting
from croq_bench.speed.clock import python, race, seconds
from croq_bench.timing import embedders_of

TRAIN, CALIBRATE, LARGE, SINGLES = 500, 300, 10_000, 100
BATCH_SIZES, TUNING_TEXTS, FILE_ROWS = (32, 128), 256, 200
_SCRIPT = """
import json, sys
from sentence_transformers import SentenceTransformer
path, device, dtype, *names = sys.argv[1:]
texts = [json.loads(line)["question"] for line in open(path)]
for name in names:
    SentenceTransformer(name, device=device, model_kwargs={"dtype": dtype}).encode(texts)
"""


def _turns(model: Croq, bare: Callable[[str], object]) -> dict[str, Callable[[str], object]]:
    """Return an agent's turn with the middleware, and one that only embeds its request."""
    from croq_agents import ConformalToolMiddleware
    from croq_bench.scripted import Player, tools_of

    assert model.tools is not None
    tools = tools_of(model.tools)
    wrapped, plain = Player(tools, ConformalToolMiddleware(model)), Player(tools)
    return {
        "middleware": lambda text: wrapped.play(Request(text, [])),
        "bare": lambda text: (bare(text), plain.play(Request(text, []))),
    }


def route(setting: Setting, context: Context) -> Iterator[Result]:
    tools, requests = data.metatool(context.data_dir)
    splits = data.draw(requests, TRAIN, CALIBRATE, LARGE, setting.seed).limited(context.limit)
    texts = [own.question for own in splits.test]
    with TemporaryDirectory() as folder:
        fit, file = Path(folder, "fit.croq"), Path(folder, "rows.jsonl")
        Croq(tools=tools, **context.running).fit(splits.train, calibrate=splits.calibrate).save(fit)
        model = Croq.load(fit, cache=False, **context.hardware)
        embedders = embedders_of(model)

        def bare(some: list[str], batch: int = 32) -> None:
            for own in embedders:
                own.network.encode([own.prefix + text for text in some], batch_size=batch)

        one: dict[str, Any] = {"library": model.prune, "bare": lambda text: bare([text])}
        for title, singles in {"1 request": one, "1 turn": _turns(model, one["bare"])}.items():
            ways = {name: _on_each(way, texts) for name, way in singles.items()}
            peer = {"bare": ways.pop("bare")}
            yield from race(title, ways, peer, min(SINGLES, len(texts)))

        ours = {"library": lambda: model.prune(list(map(Request, texts)))}
        others = [own.question for own in splits.train[:TUNING_TEXTS]]
        batch = min(BATCH_SIZES, key=lambda size: seconds(partial(bare, others, size)))
        peers = {f"bare, batches of {batch}": partial(bare, texts, batch)}
        yield from race(f"{len(texts):,} requests", ours, peers, 1)

        file.write_text(
            "".join(json.dumps({"question": text}) + "\n" for text in texts[:FILE_ROWS])
        )
        device, dtype = (
            str(own).removeprefix("torch.")
            for own in (embedders[0].model.device, embedders[0].model.dtype)
        )
        flags = ["--no-cache", "--json", "--device", device, "--dtype", dtype]
        command = {"croq prune": python("-m", "croq", "prune", fit, file, *flags)}
        script = python("-c", _SCRIPT, file, device, dtype, *(own.model.name for own in embedders))
        yield from race(
            f"cold start, {len(texts[:FILE_ROWS]):,} requests", command, {"script": script}, 1
        )


def _on_each(way: Any, texts: list[str]) -> Any:
    """Each call takes the next text, so that every way meets the same ones and none twice."""
    waiting = cycle(texts)
    return lambda: way(next(waiting))
