"""Sample each token from a conformal set of the model's vocabulary."""

from typing import TYPE_CHECKING

from cpopt.lazy import lazy_exports

if TYPE_CHECKING:
    from ncp_tokens.evaluation import Evaluation
    from ncp_tokens.generation import Generation, Token
    from ncp_tokens.next_tokens import TokenSet
    from ncp_tokens.processor import ConformalLogitsProcessor
    from ncp_tokens.sampler import ConformalSampler, compare

__all__ = [
    "ConformalLogitsProcessor",
    "ConformalSampler",
    "Evaluation",
    "Generation",
    "Token",
    "TokenSet",
    "compare",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "evaluation": ["Evaluation"],
        "generation": ["Generation", "Token"],
        "processor": ["ConformalLogitsProcessor"],
        "next_tokens": ["TokenSet"],
        "sampler": ["ConformalSampler", "compare"],
    },
)
