"""A progress bar on standard error."""

from rich import progress
from rich.console import Console


class Bar:
    """It stays hidden until `appear`, so that work which the cache holds shows none."""

    def __init__(self, title: str, total: int | None, enabled: bool) -> None:
        # A live request would notice the time that building one takes.
        self._progress = None
        if enabled:
            self._progress = progress.Progress(
                progress.TextColumn("{task.description:<22}"),
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TimeRemainingColumn(elapsed_when_finished=True),
                console=Console(stderr=True),
                refresh_per_second=2,
                redirect_stdout=False,
            )
            self._task = self._progress.add_task(title, total=total)

    def appear(self) -> None:
        if self._progress:
            self._progress.start()

    def advance(self, items: int) -> None:
        if self._progress:
            self._progress.advance(self._task, items)

    def finish(self) -> None:
        """Count the items that needed no work, too."""
        if self._progress and (total := self._progress.tasks[0].total):
            self._progress.update(self._task, completed=total)

    def close(self) -> None:
        if self._progress and self._progress.live.is_started:
            self._progress.stop()
