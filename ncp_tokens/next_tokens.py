"""The set of tokens that may follow one text."""

from dataclasses import dataclass
from typing import Any

from ncp_tokens.distributions import Distributions
from ncp_tokens.encoding import Encoder, Prompt, Window
from ncp_tokens.generation import Speller
from ncp_tokens.history import RECENT
from ncp_tokens.methods import Predictor
from ncp_tokens.network import read


@dataclass(frozen=True)
class TokenSet:
    """The tokens that may come next, likeliest first, with the model's probabilities."""

    ids: list[int]
    tokens: list[str]
    probabilities: list[float]

    def __len__(self) -> int:
        return len(self.ids)


def next_tokens(
    predictor: Predictor, network: Any, encoder: Encoder, text: str, source: Prompt | None
) -> TokenSet:
    start = encoder.opening(text, source, "the text")
    ids = start.ids or encoder.prompt("")
    encoder.check_length(len(ids), "The text")
    first = max(min(start.first, len(ids)), len(ids) + 1 - RECENT)
    (chunk,) = read(network, [Window([*ids, 0], first, start.source)], least_rows=RECENT)
    recent = chunk.distributions.moments["entropy"].sum(keepdims=True) / RECENT
    shown = Distributions(chunk.distributions.log_p[-1:])
    kept = shown.sets(predictor.cut(predictor.store.positions(chunk.hidden[-1:], shown, recent)))
    log_p, order = shown.log_p[0].topk(int(kept.sum()))
    speller = Speller(encoder.tokenizer, ids)
    tokens = [speller.peek(own) or encoder.tokenizer.decode([own]) for own in order.tolist()]
    return TokenSet(order.tolist(), tokens, log_p.exp().tolist())
