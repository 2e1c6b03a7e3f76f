"""The settings of a fit."""

from pydantic import BaseModel, Field

from cpopt.arrays import Need
from cpopt.surrogates import Objective


class Settings(BaseModel):
    alpha: float = Field(gt=0, lt=1)
    head: str
    decide: str
    need: Need
    objective: Objective | None
    seed: int
    max_size: int | None = Field(default=None, ge=1)
    protect: tuple[str, ...] = ()
    lower_is_better: bool = False
