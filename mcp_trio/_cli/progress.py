"""A progress bar on stderr, which appears at the first report and only on a terminal."""

import sys
from typing import TYPE_CHECKING

from ..types import Progress
from .terminal import one_line

if TYPE_CHECKING:
    import rich.progress


class ProgressBar:
    def __init__(self) -> None:
        self._bar: rich.progress.Progress | None = None

    def update(self, report: Progress) -> None:
        if self._bar is None:
            if not sys.stderr.isatty():
                return
            self._bar = _new_bar()
            self._bar.start()
        self._bar.update(
            self._bar.task_ids[0],
            completed=report.progress,
            total=report.total,
            description=one_line(report.message or "")[:200],
        )

    def hide(self) -> None:
        """Clear the bar, until the next report."""
        if self._bar is not None:
            self._bar.stop()
            self._bar = None


def _new_bar() -> "rich.progress.Progress":
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.BarColumn(),
        progress.TaskProgressColumn(text_format_no_percentage="{task.completed:g}"),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        transient=True,
    )
    bar.add_task("", total=None)
    return bar
