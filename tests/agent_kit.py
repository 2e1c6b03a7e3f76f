"""Real agents whose router needs no model: a request's text tells its scorer what it needs."""

import random
import zlib

import numpy as np

from croq import Croq, Request, Tool
from croq_agents import ConformalToolMiddleware
from croq_bench.scripted import Player, tools_of

NAMES = [f"t{number}" for number in range(200)]


def toolset(count=40):
    return tools_of(Tool(name, f"Does job {name}") for name in NAMES[:count])


def score(text, options):
    """Noise, and a signal for each tool that the text names."""
    noise = np.random.default_rng(zlib.crc32(text.encode())).normal(size=len(NAMES) + 1)
    names, words = [option.partition(":")[0] for option in options], text.split()
    return [noise[int(n[1:]) if n[0] == "t" else -1] + 4 * (n in words) for n in names]


def traffic(count, seed, *, tools=40, idle=0.0, mute=0.0):
    """A `mute` request does not name its tool, and so is mostly missed."""
    rng = random.Random(seed)
    for number in range(count):
        needs = [] if rng.random() < idle else rng.sample(NAMES[:tools], 1 + (rng.random() < 0.1))
        said = [] if rng.random() < mute else needs
        yield Request(f"request {seed}-{number} {' '.join(said)}", needs)


def fit(tools, scorer=score, **settings):
    rows = list(traffic(600, "fit", tools=len(tools)))
    return Croq(scorer, tools=tools, head="none", **settings).fit(rows)


def learner(folder, tools, name="", *, limit=None, searches=2, **settings):
    middleware = ConformalToolMiddleware.learning(folder, **{"scorer": score, **settings})
    return middleware, Player(tools, middleware, name=name, limit=limit, searches=searches)


def play(middleware, player, requests):
    turns = []
    for request in requests:
        turns.append(player.play(request))
        middleware.wait()
    return turns


def coverage(turns):
    return np.mean([turn.is_covered for turn in turns if turn.needs])
