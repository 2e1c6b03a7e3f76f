"""Requests whose text tells a scoring function what they need, so that a fit takes no model."""

import random
import zlib

import numpy as np

from croq import Request

TOOLS = [f"t{number}" for number in range(12)]


def traffic(count, seed, *, none=0.0, pairs=0.0):
    """The last tool is rare, and no scorer has any signal for it."""
    rng = random.Random(seed)
    requests = []
    for number in range(count):
        wanted = 0 if rng.random() < none else 2 if rng.random() < pairs else 1
        tools = sorted(set(rng.choices(TOOLS, [3] * 11 + [1], k=wanted)))
        requests.append(Request(f"{seed}-{number} {' '.join(tools) or '(no'}", tools))
    return requests


def scorer(signal, salt="", knows=lambda text: False):
    """Noise, plus `signal` on the right options; it is certain of the texts that it `knows`."""

    def score(text, options):
        wanted = set(text.split()[1:]) - {TOOLS[-1]}
        noise = np.random.default_rng(zlib.crc32(f"{salt}{text}".encode())).normal(size=13)
        places = [TOOLS.index(option) if option in TOOLS else 12 for option in options]
        if knows(text):
            return [
                50 * (option in text.split()) + own
                for option, own in zip(options, noise[places], strict=True)
            ]
        return noise[places] + [signal * (option.split()[0] in wanted) for option in options]

    return score
