"""A suite's file: which models meet which questions."""

import tomllib
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from croq.errors import CroqError, first_line
from croq.precision import Quantisation

PUBLISHED = ("mmlu", "truthfulqa", "toolalpaca")

Width = Annotated[int, Field(ge=2, le=100)]
Names = Annotated[tuple[str, ...], Field(min_length=1)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Experiment(_Table):
    part: Literal["distractors", "alpha", "rounds", "ablation"]
    dataset: str
    options: Width
    models: tuple[str, ...] = ()


class Rows(_Table):
    """The most questions for each use."""

    train: int = Field(default=600, ge=1)
    calibrate: int = Field(default=300, ge=1)
    test: int = Field(default=300, ge=1)


class Plan(_Table):
    """A data set is a published one's name, or a file of questions."""

    models: Names
    datasets: Names = PUBLISHED
    options: tuple[Width, ...] = Field(default=(4, 10, 15), min_length=1)
    alpha: float = Field(default=0.05, gt=0, lt=1)
    seed: int = Field(default=0, ge=0)
    quantize: Quantisation | None = None
    rows: Rows = Rows()
    experiments: tuple[Experiment, ...] = ()

    @property
    def comparisons(self) -> int:
        return len(self.models) * len(self.datasets) * len(self.options)


def read_plan(path: Path) -> Plan:
    try:
        plan = Plan.model_validate(tomllib.loads(path.read_text("utf-8-sig")))
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, own['loc']))}: {own['msg']}" for own in error.errors())
        raise CroqError(f"{path}: {'; '.join(faults)}. See docs/benchmarks.md.") from error
    except (OSError, ValueError) as error:
        raise CroqError(f"Cannot read {path} ({first_line(error)}). Give a TOML file.") from error

    def located(dataset: str) -> str:
        if dataset.lower() in PUBLISHED:
            return dataset.lower()
        if not (file := path.parent / Path(dataset).expanduser()).is_file():
            raise CroqError(
                f"{path}: there is no file {file}. A data set is a file of questions, or one of "
                f"{', '.join(PUBLISHED)}."
            )
        return str(file.resolve())

    if strays := {name for own in plan.experiments for name in own.models} - set(plan.models):
        raise CroqError(f"{path}: an experiment names {min(strays)}. Add it to models.")
    experiments = (
        own.model_copy(update={"dataset": located(own.dataset)}) for own in plan.experiments
    )
    lists = {
        "models": plan.models,
        "datasets": map(located, plan.datasets),
        "options": plan.options,
        "experiments": experiments,
    }
    return plan.model_copy(update={name: (*dict.fromkeys(own),) for name, own in lists.items()})
