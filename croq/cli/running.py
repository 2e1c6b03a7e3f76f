"""What the commands that run a model share."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from croq.cli.options import prompt_text

if TYPE_CHECKING:
    from croq.catalogue import Catalogue
    from croq.estimator import Croq
    from croq.evaluate import Evaluation


def log(message: str) -> None:
    print(message, file=sys.stderr)


def quieten_libraries() -> None:
    """Import the model libraries, keeping their download bars but not their others."""
    import huggingface_hub.utils
    import transformers

    transformers.logging.disable_progress_bar()
    if sys.stderr.isatty():
        huggingface_hub.utils.enable_progress_bars()  # type: ignore[attr-defined]


def estimator() -> "type[Croq]":
    from croq.estimator import Croq

    quieten_libraries()
    return Croq


def open_fit(file: Path, prompt: str | None, **settings: Any) -> "Croq":
    return estimator().load(file, prompt=prompt_text(prompt), progress=True, **settings)


def read_labelled(
    data: Path, tools: "Catalogue | None", answer_format: Any, **settings: Any
) -> list[Any]:
    from croq.readers import read_questions, read_requests

    if tools is None:
        return read_questions(data, answer_format=answer_format, **settings)
    return read_requests(data, tools, **settings)


def log_work(model: "Croq") -> None:
    log(f"Ran {model.runner.computed} inputs through a model; {model.runner.reused} were cached.")


def write_report(evaluation: "Evaluation", data_name: str, page: Path | None) -> None:
    if page is not None:
        from croq.reports.page import write_page
        from croq.reports.sections import short_name

        names = [short_name(round_.scorer) for round_ in evaluation.rounds]
        write_page(page, evaluation, f"{', then '.join(names)} on {data_name}")
        log(f"Wrote {page}.")
