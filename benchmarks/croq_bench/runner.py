"""The one runner. Each finished setting is a file, so a stopped run resumes."""

import gc
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from statistics import fmean
from typing import Any

from croq.cli.running import log
from croq.errors import CroqError, first_line
from croq_bench.data import require_files
from croq_bench.downloads import fetched
from croq_bench.records import Records, circumstances
from croq_bench.report import write_table
from croq_bench.settings import Context, Setting


def run(settings: Sequence[Setting], context: Context, *, download: bool) -> list[str]:
    """Run what is not finished, and return a line for each setting that failed."""
    records = Records(context.folder)
    waiting = [own for own in settings if not records.has(own.key(context))]
    # Finished settings need their data too, if it is to be compared with what they used.
    datasets = {own.dataset for own in settings if own.inputs or own in waiting}
    if download:
        context = replace(context, data_dir=fetched(datasets))
    require_files(context.data_dir, datasets)
    inputs = _checked_inputs(settings, context, records)
    context.folder.mkdir(parents=True, exist_ok=True)
    log(f"{len(settings) - len(waiting)} of {len(settings)} settings are done.")
    failures = []
    for number, setting in enumerate(waiting):
        remaining = _time_left(waiting[number:], list(records.all_runs()))
        log(f"[{number + 1}/{len(waiting)}] {setting}{remaining}")
        try:
            _run_one(setting, context, records, inputs[setting])
        except Exception as error:
            if os.environ.get("CROQ_DEBUG"):
                raise
            cause = str(error) if isinstance(error, CroqError) else f"{error!r}"
            failures.append(f"{setting}: {cause}")
            log(f"  failed: {cause}")
        # A model is freed only with its reference cycles, and the next may need its memory.
        gc.collect()
    return failures


def _run_one(setting: Setting, context: Context, records: Records, inputs: dict[str, Any]) -> None:
    began = time.perf_counter()
    rows = [
        setting.labels()
        | {"limit": context.limit, **context.hardware}
        | {"method": method, "metric": metric, "value": value}
        for method, figures in setting.run(setting, context)
        for metric, value in figures.items()
    ]
    seconds = round(time.perf_counter() - began, 1)
    # A setting that waits for something from outside gives no rows, and is not finished.
    if rows:
        made = {"setting": setting.labels(), "inputs": inputs, "seconds": seconds}
        records.add(setting.key(context), rows, made | circumstances(context))
        write_table(records)
        log(f"  took {seconds:.0f} s")


def _checked_inputs(
    settings: Sequence[Setting], context: Context, records: Records
) -> dict[Setting, dict[str, Any]]:
    """Refuse before any work, naming all that is out of reach."""
    inputs, problems = {}, []
    for setting in settings:
        try:
            inputs[setting] = now = setting.inputs(setting, context) if setting.inputs else {}
        except (ValueError, OSError) as error:
            problems.append(str(error) if isinstance(error, CroqError) else first_line(error))
            continue
        then = records.run(setting.key(context)).get("inputs", now)
        if changed := [name for name in now if now[name] != then.get(name)]:
            problems.append(
                f"The results in {context.folder} were made with other {' and '.join(changed)}. "
                "Give another --out, or delete them."
            )
    if problems:
        raise CroqError("\n".join(dict.fromkeys(problems)))
    return inputs


def _time_left(waiting: Sequence[Setting], runs: Sequence[dict[str, Any]]) -> str:
    """Expect each setting to take as long as the finished ones that are most like it."""

    def expected(setting: Setting) -> float:
        labels = setting.labels()
        likeness = [
            [run["setting"][name] == labels[name] for name in ("part", "model", "dataset")]
            for run in runs
        ]
        best = max(likeness)
        return fmean(run["seconds"] for run, own in zip(runs, likeness, strict=True) if own == best)

    return f"; about {timedelta(seconds=round(sum(map(expected, waiting))))} left" if runs else ""
