"""Progress, read off the job's working files, since runners report none that is common to all."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from datapipe.beam_jobs.job.state import Job, exists
from datapipe.beam_jobs.stages.layout import LAYOUT, count_shards
from datapipe.errors import DatapipeError
from datapipe.storage import is_remote, store_for

_LINE_SECONDS = 5


def _poll(job: Job, tasks: int) -> tuple[str, int, int]:
    done = [name for name in store_for(job.scratch).names(job.spilled("done")) if not name.startswith(".")]
    shards = sum(name.endswith(".tfrecord") for name in done)
    if exists(job.spilled(LAYOUT)):
        return "Writing shards", shards, count_shards(job)
    return "Reading", len(done) - shards, tasks


@contextlib.contextmanager
def shown(job: Job, tasks: int) -> Iterator[None]:
    """A bar on a terminal, and otherwise a line every few seconds, on standard error."""
    bar = None
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        bar = Progress(console=Console(stderr=True), transient=True)
        row = bar.add_task("Reading", total=tasks)
    else:
        print(f"Reading: 0 of {tasks:,}", file=sys.stderr, flush=True)
    finished = threading.Event()

    def watch() -> None:
        last, printed = ("Reading", 0, tasks), time.monotonic()
        while not finished.wait(_LINE_SECONDS if is_remote(job.scratch) else 0.25):
            with contextlib.suppress(OSError, DatapipeError):  # the job's own failure is reported elsewhere
                phase, done, total = state = _poll(job, tasks)
                if job.sealed:
                    return
                if bar:
                    bar.update(row, description=phase, completed=done, total=total)
                elif state != last and time.monotonic() - printed >= _LINE_SECONDS:
                    print(f"{phase}: {done:,} of {total:,}", file=sys.stderr, flush=True)
                    last, printed = state, time.monotonic()

    watcher = threading.Thread(target=watch, daemon=True)
    with bar or contextlib.nullcontext():
        watcher.start()
        try:
            yield
        finally:
            finished.set()
            watcher.join()
