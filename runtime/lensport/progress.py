"""Report progress: with a bar and a time estimate on a terminal, and with an occasional line in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress
from rich.console import Console

from lensport.terminal import note

_SECONDS_TO_FIRST_LINE = 10
_SECONDS_BETWEEN_LINES = 30


@contextmanager
def progress_bar(title: str, total: int, done: int = 0, *, shown: bool = True) -> Iterator[Callable[[int], None]]:
    """Show the progress of one task. Yields a function to call with the amount that is done so far."""
    console = Console(stderr=True)
    if not shown:
        yield lambda _: None
    elif console.is_terminal:
        with progress.Progress(console=console, speed_estimate_period=600) as bar:
            task = bar.add_task(title, total=total, completed=done)
            yield lambda amount: bar.update(task, completed=amount)
    else:
        yield _lines(title, total, done)


def stage_notes(title: str) -> Callable[[str], None]:
    """Report work whose stages are too unequal for a time estimate.

    Returns a function to call with each stage's name as it begins. Nothing is printed until the work has proved slow.
    """
    start = time.monotonic()

    def begin(stage: str) -> None:
        if (seconds := time.monotonic() - start) >= _SECONDS_BETWEEN_LINES:
            note(f"{title}, {timedelta(seconds=round(seconds))} in: {stage}")

    return begin


def _lines(title: str, total: int, first: int) -> Callable[[int], None]:
    """Return a function that logs progress now and then. `first` is the amount that was done before this run."""
    start = time.monotonic()
    due = start + _SECONDS_TO_FIRST_LINE

    def report(done: int) -> None:
        nonlocal due
        now = time.monotonic()
        if done > first and now >= due:
            left = timedelta(seconds=round((now - start) * (total - done) / (done - first)))
            note(f"{title}: {done / total:.0%}, about {left} left")
            due = now + _SECONDS_BETWEEN_LINES

    return report
