"""Showing a job's progress: a bar on a terminal, and otherwise a line every few seconds."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from datapipe.errors import DatapipeError

_LINE_SECONDS = 5


class JobStatus(NamedTuple):
    phase: str
    done: int
    total: int

    def __str__(self) -> str:
        return f"{self.phase}: {self.done:,} of {self.total:,}"


@contextlib.contextmanager
def showing_progress(first: JobStatus, poll: Callable[[], JobStatus], seconds: float) -> Iterator[None]:
    """Calls `poll` at intervals of `seconds`, and shows what it gives on standard error."""
    finished = threading.Event()

    def watch(show: Callable[[JobStatus], None]) -> None:
        while not finished.wait(seconds):
            with contextlib.suppress(OSError, DatapipeError):  # the job's own failure is reported elsewhere
                show(poll())

    with _bar(first) if sys.stderr.isatty() else _lines(first) as show:
        watcher = threading.Thread(target=watch, args=[show], daemon=True)
        watcher.start()
        try:
            yield
        finally:
            finished.set()
            watcher.join()


@contextlib.contextmanager
def _bar(first: JobStatus) -> Iterator[Callable[[JobStatus], None]]:
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        row = bar.add_task(first.phase, total=first.total)
        yield lambda status: bar.update(
            row, description=status.phase, completed=status.done, total=status.total
        )


@contextlib.contextmanager
def _lines(first: JobStatus) -> Iterator[Callable[[JobStatus], None]]:
    last, printed_at = first, time.monotonic()

    def show(status: JobStatus) -> None:
        nonlocal last, printed_at
        if status != last and time.monotonic() - printed_at >= _LINE_SECONDS:
            print(status, file=sys.stderr, flush=True)
            last, printed_at = status, time.monotonic()

    print(first, file=sys.stderr, flush=True)
    yield show
