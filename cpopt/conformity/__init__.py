"""Set scores: each turns a row of scores into the numbers that meet the threshold."""

from collections.abc import Callable

from cpopt.arrays import check_choice
from cpopt.conformity.aps import APS
from cpopt.conformity.base import ConformityScore
from cpopt.conformity.lac import LAC
from cpopt.conformity.raps import RAPS
from cpopt.conformity.saps import SAPS

__all__ = ["APS", "LAC", "RAPS", "SAPS", "ConformityScore", "resolve_score"]

_BY_NAME: dict[str, Callable[[], ConformityScore]] = {
    "lac": LAC,
    "aps": APS,
    "raps": RAPS,
    "saps": SAPS,
}


def resolve_score(score: str | ConformityScore) -> ConformityScore:
    if callable(score):
        return score
    check_choice("conformity_score", str(score).lower(), tuple(_BY_NAME))
    return _BY_NAME[score.lower()]()
