"""Prune an LLM's options to a small set that holds the right one, then ask again."""

from typing import TYPE_CHECKING

from cpopt.lazy import lazy_exports

if TYPE_CHECKING:
    from croq.catalogue import Catalogue, Tool
    from croq.decide import Decision
    from croq.errors import CroqError
    from croq.estimator import Croq
    from croq.evaluate import Evaluation
    from croq.outcomes import Outcomes
    from croq.questions import Question, Request
    from croq.readers import read_catalogue, read_questions, read_requests
    from croq.shortlists import Shortlist

__all__ = [
    "Catalogue",
    "Croq",
    "CroqError",
    "Decision",
    "Evaluation",
    "Outcomes",
    "Question",
    "Request",
    "Shortlist",
    "Tool",
    "read_catalogue",
    "read_questions",
    "read_requests",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "catalogue": ["Catalogue", "Tool"],
        "decide": ["Decision"],
        "errors": ["CroqError"],
        "estimator": ["Croq"],
        "evaluate": ["Evaluation"],
        "outcomes": ["Outcomes"],
        "questions": ["Question", "Request"],
        "readers": ["read_catalogue", "read_questions", "read_requests"],
        "shortlists": ["Shortlist"],
    },
)
