"""Tell, from what it predicts, whether a loaded model is the one that a store was made with."""

from typing import Any

import numpy as np

from cpopt.arrays import Floats
from croq.errors import CroqError
from ncp_tokens.encoding import Encoder
from ncp_tokens.network import read
from ncp_tokens.texts import Document

_SOURCE = "Describe the harbour."
_TEXT = (
    "At dawn the fishing boats came back, and 14 gulls followed them. Nobody on the pier had "
    "expected so large a catch, although prices fell by a third before noon. Why? Ask Ingrid."
)
# Mean gaps in log p. Rounding to bfloat16 stays under this, and a related model does not.
TOLERANCE = 0.3


def probe(network: Any, encoder: Encoder) -> Floats:
    """Return the log p of each token of a fixed text."""
    window = next(encoder.windows([Document(_TEXT, _SOURCE, "the probe")]))
    chunks = read(network, [window])
    return np.concatenate([own.distributions.scores(own.tokens)["log_p"] for own in chunks])


def check_same(network: Any, encoder: Encoder, expected: Floats) -> None:
    vocabulary = encoder.model.config.get_text_config(decoder=True).vocab_size
    is_alike = (
        network.config.model_type == encoder.model.config.model_type
        and network.config.get_text_config(decoder=True).vocab_size == vocabulary
    )
    if not is_alike or np.abs(probe(network, encoder) - expected).mean() > TOLERANCE:
        raise CroqError(
            f"The store was made for {encoder.model.name}, and this model predicts otherwise. "
            "Pass that model, in eval mode, or fit a store for this one."
        )
