"""Writing any source as a dataset. `convert`, `write` and the commands all come through here.

The life of a job: lock the folder, finish or follow what an earlier job began, plan, run the stages, and clear up.
"""

import contextlib
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from datapipe._core import typed_json
from datapipe._core.hashing import derive
from datapipe._core.notices import counted, printable, reporting, say
from datapipe._version import VERSION
from datapipe.beam_jobs import staging
from datapipe.beam_jobs.job import (
    RESUME,
    RUN_CHOICES,
    SEAL,
    SOURCE_FOLDER,
    Job,
    Limits,
    PassingFailure,
    RunChoices,
    RunOptions,
    Seal,
    WriteOptions,
    exists,
    explained,
    save,
)
from datapipe.beam_jobs.lock import FolderLock, lock_folder
from datapipe.beam_jobs.planner import dataset_in, plan_job
from datapipe.beam_jobs.runners import dataflow
from datapipe.beam_jobs.runners.dataflow import DataflowRunner
from datapipe.beam_jobs.runners.local import LocalRunner
from datapipe.beam_jobs.runners.remote import DaskRunner, RemoteRunner
from datapipe.beam_jobs.stages import STAGES, Stage
from datapipe.beam_jobs.stages.shards import LAYOUT, count_shards
from datapipe.beam_jobs.stages.spill import count_tasks
from datapipe.beam_jobs.staging import files_to_replace, swap, take_back
from datapipe.errors import DataError, DatapipeError, UsageError
from datapipe.format.manifest import MANIFEST, Manifest, Split
from datapipe.sources.python.spool import SpooledSource
from datapipe.sources.registry import encode_source
from datapipe.sources.source import Source
from datapipe.storage import is_remote, join, locate, store_for

Summary = dict[str, Any]
"""What `datapipe.convert` returns."""
_DISK_POLL_SECONDS, _OBJECT_STORE_POLL_SECONDS = 0.25, 5
_LINE_SECONDS = 5


class Conversion:
    """A job on one output folder. Making it checks the folder and the runner, before any input is opened.

    Args:
        output: the dataset's folder.
        options: what to write.
        running: where to run.
        stages: the steps of the job.
        limits: the sizes that it works with. By default they suit the place of its scratch files.
    """

    def __init__(
        self,
        output: str | os.PathLike[str],
        options: WriteOptions | None = None,
        running: RunOptions | None = None,
        *,
        stages: Sequence[Stage] = STAGES,
        limits: Limits | None = None,
    ) -> None:
        self.output = locate(output)
        self._options, self._running = options or WriteOptions(), running or RunOptions()
        self._stages, self._limits = stages, limits
        self._runner = self._choose_runner()
        named_scratch = [locate(self._running.scratch)] if self._running.scratch else []
        self._runner.check_paths([self.output, *named_scratch])
        one_machine = isinstance(self._runner, LocalRunner)
        self._scratch = (
            named_scratch[0] if named_scratch else staging.default_scratch(self.output, one_machine)
        )
        if not is_remote(self.output) and os.path.isfile(self.output):
            raise UsageError(f"{self.output} already exists and is a file. Name a folder for the dataset.")
        with explained():
            if not staging.has_unfinished_work(self.output):
                self._check_output()

    def base(self) -> Manifest | None:
        """The dataset that the job adds to, if it does."""
        if not self._options.append:
            return None
        with explained():
            return dataset_in(self.output)

    def run(self, open_source: Callable[[], Source]) -> Summary:
        """Opens a source and writes it. If that fails, finished work is kept for the same call to resume."""
        with reporting(self._show) as notices:
            with explained():
                source = open_source()
            self._runner.check_paths(source.worker_paths)

            def prepare(folder: str) -> Source:
                with explained():
                    return source.prepare(folder)

            try:
                return self._run(self._hash(encode_source(source)), prepare, notices, resumable=True)
            except KeyboardInterrupt:
                raise KeyboardInterrupt(f"Interrupted. {RESUME}") from None
            except PassingFailure as error:
                raise PassingFailure(f"{error} {RESUME}") from error.__cause__

    def run_once(self, make_source: Callable[[str], SpooledSource]) -> Summary:
        """Writes records that cannot be read twice. `make_source` puts them into the folder that it is given."""
        with reporting(self._show) as notices:
            return self._run(uuid.uuid4().hex[:16], make_source, notices, resumable=False)

    def _show(self, line: str) -> None:
        if not self._running.quiet:
            print(printable(line), flush=True)

    def _hash(self, records: object) -> str:
        settings = [VERSION, records, replace(self._options, overwrite=False), self._scratch]
        return f"{derive(typed_json.encode(settings).decode()):016x}"

    def _choose_runner(self) -> LocalRunner | RemoteRunner:
        name = self._running.runner
        if name == "local":
            return LocalRunner(self._running)
        if name.lower() in ("dask", "daskrunner") or name.endswith(".DaskRunner"):
            return DaskRunner(self._running)
        if name.lower() in ("dataflow", "dataflowrunner"):
            return DataflowRunner(self._running)
        return RemoteRunner(name, self._running)

    def _check_output(self) -> None:
        if self.base() is None:
            files_to_replace(self.output, self._options.overwrite)

    def _run(
        self, key: str, make_source: Callable[[str], Source], notices: list[str], resumable: bool
    ) -> Summary:
        job = staging.new_job(self.output, key, self._scratch, self._limits)
        with explained():
            lock = lock_folder(self.output)
        with lock:
            with explained():
                followed = self._follow_live_job(job, lock)
                if not followed:
                    staging.settle_swaps(job, self._options.overwrite)
                is_new = not followed and not job.sealed
            finished = self._start(job, lock, make_source, resumable) if is_new else job
            if finished is None:
                say("The job is prepared, and was not submitted.")
                return {"path": self.output}
            with explained():
                seal = self._close(finished)
        return _summarize(self.output, seal, self._options.num_shards) | {"notices": notices}

    def _close(self, job: Job) -> Seal:
        """Clears up. Files that are left over fail no job, since its caller would add the records again."""
        if not staging.is_complete(job):
            raise PassingFailure(
                f"The runner ended without completing {self.output}. It may have been cancelled, or its "
                "workers may not see the same folder."
            )
        seal = job.seal
        try:
            staging.clear(job)
        except OSError as error:
            store_for(self.output).delete(job.staged(SEAL))  # or else the next call would pass for a retry
            note = f"Some working files are left, until the next job on this folder: {error}"
            return replace(seal, notes=[*seal.notes, note])
        return seal

    def _follow_live_job(self, job: Job, lock: FolderLock) -> bool:
        """Waits for this job if an earlier command left it running on Dataflow. Refuses to disturb another."""
        endpoint = self._runner.given.get("dataflow_endpoint")
        submitted = dataflow.find_live_job(job, endpoint)
        if submitted is None:
            return False
        say(f"Dataflow job {submitted.id} is still running. Waiting for it; Ctrl-C cancels it.")
        with self._progress(job):
            dataflow.follow(submitted, job, lock)
        return True

    def _start(
        self,
        job: Job,
        lock: FolderLock,
        make_source: Callable[[str], Source],
        resumable: bool,
    ) -> Job | None:
        """Plans and runs, and gives the job that has stored the records: this one, or an earlier try.

        Gives None if the runner's options asked only for a dry run or a template.
        """
        choices = RunChoices(self._scratch, self._options.overwrite)
        try:
            with explained():
                self._check_output()
                save(job.staged(RUN_CHOICES), choices)
            source = make_source(job.spilled(SOURCE_FOLDER))
            with explained():
                if isinstance(source, SpooledSource) and self._options.append:
                    request = self._hash(source.content)
                    if earlier := staging.find_unreported(job, request):
                        say("The call that was interrupted had stored these records already.")
                        staging.clear(job)
                        return earlier
                    save(job.staged(RUN_CHOICES), replace(choices, request=request))
                self._plan(job, source)
                with self._progress(job):
                    return job if self._runner.run(job, self._stages, source.size, lock) else None
        except BaseException as error:
            with contextlib.suppress(OSError, DatapipeError):
                if lock.is_held() and self._recover(job, error, resumable):
                    return job
            raise

    def _recover(self, job: Job, error: BaseException, resumable: bool) -> bool:
        """After a failure, removes what holds nothing of use. Returns whether the dataset is complete anyway.

        The job's key keeps stale work out of any other job.
        """
        if job.sealed and (resumable or not take_back(job)):
            if isinstance(error, Exception) and (not resumable or staging.is_complete(job)):
                swap(job)
                return True
            return False
        is_refusal = isinstance(error, DataError | UsageError)
        if not resumable or (is_refusal and not staging.has_finished_steps(job)):
            staging.clear(job)
        elif is_refusal:
            say(f"The work so far is kept in {job.scratch}, until the next run resumes or discards it.")
        return False

    def _plan(self, job: Job, source: Source) -> None:
        base = self.base()
        if self._options.append and base is None:
            say(f"{self.output} holds no dataset to add to, so a new one is made.")
        plan = plan_job(self.output, base, source, self._options)
        staging.discard_other_jobs(job)
        staging.adopt_plan(job, plan)

    def _progress(self, job: Job) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._running.quiet else _showing_progress(job)


def _summarize(output: str, seal: Seal, asked_shards: int | None) -> dict[str, Any]:
    """Says the summary, and returns it as `datapipe.convert` does."""
    manifest = Manifest.decode(seal.manifest.encode(), join(output, MANIFEST))
    counts = seal.counts
    verb = "added" if seal.kept else "written"
    read = counted(counts.read, "record")
    if series := manifest.parts[-1].series:
        say(f"Read {series.records:,} series: {verb} to {output}, in {read}.")
    else:
        say(f"Read {read}: {counts.written:,} {verb} to {output}, {counts.skipped:,} skipped.")
    for name, split in manifest.splits.items():
        steps = f"{counted(seal.steps[name], 'step')} in " if series else ""
        say(f"  {name}: {steps}{_describe(split, set(seal.kept), asked_shards)}")
    for field in manifest.schema:
        changes = [f"{count:,} {kind}" for kind, count in counts.changes.get(field.name, {}).items()]
        say(f"  {field.name}: {'; '.join([field.describe(), *changes])}")
    listed = manifest.parts[-1].skipped
    if listed:
        say(f"The skipped records and their reasons are listed in {join(output, listed.name)}.")
    for note in seal.notes:
        say(note)
    if series:
        say("Cut windows from it when reading: datapipe.open_records(folder, split).windows(length)")
    splits = {
        name: {"records": split.records, "shards": len(split.shards), "bytes": split.size}
        for name, split in manifest.splits.items()
    }
    for name, count in seal.steps.items():
        splits[name]["steps"] = count
    return {"path": output, "splits": splits, **asdict(counts), "notes": seal.notes}


def _describe(split: Split, kept: set[str], asked_shards: int | None) -> str:
    shards = counted(len(split.shards), "shard")
    text = f"{counted(split.records, 'record')}, {split.size / 1e6:,.1f} MB in {shards}"
    new_shards = [shard for shard in split.shards if shard.name not in kept]
    if kept and not new_shards:
        text += "; unchanged"
    elif kept:
        text += f"; {counted(sum(shard.records for shard in new_shards), 'new record')}"
    if asked_shards and 0 < len(new_shards) < asked_shards:
        text += " (fewer shards than asked for, so that none is empty)"
    return text


class _JobStatus(NamedTuple):
    phase: str
    done: int
    total: int

    def __str__(self) -> str:
        return f"{self.phase}: {self.done:,} of {self.total:,}"


@contextlib.contextmanager
def _showing_progress(job: Job) -> Iterator[None]:
    """On standard error: a bar on a terminal, and otherwise a line every few seconds."""
    first = _JobStatus("Reading", 0, count_tasks(job))
    seconds = _OBJECT_STORE_POLL_SECONDS if is_remote(job.scratch) else _DISK_POLL_SECONDS
    finished = threading.Event()

    def watch(show: Callable[[_JobStatus], None]) -> None:
        while not finished.wait(seconds):
            with contextlib.suppress(OSError, DatapipeError):  # the job's own failure is reported elsewhere
                show(_poll_status(job))

    with _bar(first) if sys.stderr.isatty() else _lines(first) as show:
        watcher = threading.Thread(target=watch, args=[show], daemon=True)
        watcher.start()
        try:
            yield
        finally:
            finished.set()
            watcher.join()


@contextlib.contextmanager
def _bar(first: _JobStatus) -> Iterator[Callable[[_JobStatus], None]]:
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        row = bar.add_task(first.phase, total=first.total)
        yield lambda status: bar.update(
            row, description=status.phase, completed=status.done, total=status.total
        )


@contextlib.contextmanager
def _lines(first: _JobStatus) -> Iterator[Callable[[_JobStatus], None]]:
    last, printed_at = first, time.monotonic()

    def show(status: _JobStatus) -> None:
        nonlocal last, printed_at
        if status != last and time.monotonic() - printed_at >= _LINE_SECONDS:
            print(status, file=sys.stderr, flush=True)
            last, printed_at = status, time.monotonic()

    print(first, file=sys.stderr, flush=True)
    yield show


def _poll_status(job: Job) -> _JobStatus:
    """How far a job has come, read off its working files, since runners report nothing that is common to all."""
    if job.sealed:
        waiting = _count_shard_names(store_for(job.output).names(job.staged()))
        return _JobStatus("Moving shards", count_shards(job) - waiting, count_shards(job))
    done = store_for(job.scratch).names(job.spilled("done"))
    if exists(job.spilled(LAYOUT)):
        return _JobStatus("Writing shards", _count_shard_names(done), count_shards(job))
    return _JobStatus("Reading", sum(name.startswith("task-") for name in done), count_tasks(job))


def _count_shard_names(names: list[str]) -> int:
    return sum(name.endswith(".tfrecord") for name in names)
