"""Showing how far downloads, loading and kernel compilation have come."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

from shohin.api.escapes import one_line
from shohin.api.progress import ProgressLines
from shohin.kernels.backend import Progress as Report


@contextmanager
def show_progress(say: Callable[[str], None], *, bars: bool = True) -> Iterator[Report]:
    """Bars on a terminal, and otherwise a line now and then. Any thread may report."""
    if not (bars and sys.stderr.isatty()):
        yield ProgressLines(say)
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    console = Console(stderr=True)
    tasks: dict[str, TaskID] = {}
    with Progress(
        *columns, TimeElapsedColumn(), console=console, transient=True, redirect_stdout=False
    ) as live:

        def report(task: str, done: int, total: int) -> None:
            for other in live.tasks:  # a task of no known length is over once another reports
                live.update(other.id, visible=other.total is not None or other.id == tasks.get(task))
            if task not in tasks:
                tasks[task] = live.add_task(one_line(task), total=None)
            live.update(tasks[task], completed=done, total=total or None)

        yield report
