"""A bar on stderr for jobs that report a task and the share of it that is done."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn

from colibrid.cli.terminal import printable


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Each unfinished task has a line. Nothing is drawn unless stderr is a terminal."""
    console, hidden = Console(stderr=True), not sys.stderr.isatty()
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    lines: dict[str, TaskID] = {}
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=hidden) as bar:

        def report(task: str, share: float) -> None:
            if task not in lines:
                lines[task] = bar.add_task(printable(task), total=1, completed=0)
            bar.update(lines[task], completed=share, visible=share < 1)

        yield report
