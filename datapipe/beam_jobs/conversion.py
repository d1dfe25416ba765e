"""Writing any source as a dataset. `convert`, `write` and the commands all come through here.

The life of a job: lock the folder, finish or follow what an earlier job began, plan, run the stages, and clear up.
"""

import contextlib
import json
import os
import uuid
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from datapipe._core.hashing import derive
from datapipe._core.terminal import printable
from datapipe._version import VERSION
from datapipe.beam_jobs import appending
from datapipe.beam_jobs.job import staging
from datapipe.beam_jobs.job.failures import RESUME, PassingFailure, explained
from datapipe.beam_jobs.job.job_progress import showing_progress
from datapipe.beam_jobs.job.lock import FolderLock, lock_folder
from datapipe.beam_jobs.job.state import RUN_CHOICES, SEAL, SOURCE_FOLDER, Job, RunChoices, Seal, save
from datapipe.beam_jobs.job.swap import files_to_replace, swap, take_back
from datapipe.beam_jobs.job_options import Limits, RunOptions, WriteOptions
from datapipe.beam_jobs.job_planner import plan_addition, plan_job
from datapipe.beam_jobs.runners import dataflow_watch
from datapipe.beam_jobs.runners.dataflow import DataflowRunner
from datapipe.beam_jobs.runners.local_runner import LocalRunner
from datapipe.beam_jobs.runners.remote_runner import DaskRunner, RemoteRunner
from datapipe.beam_jobs.stages.job_status import first_status, poll_status
from datapipe.beam_jobs.stages.sequence import STAGES, Stage
from datapipe.beam_jobs.summary import summarize
from datapipe.errors import DataError, DatapipeError, UsageError
from datapipe.format.manifest import Manifest
from datapipe.sources.python.spooled_source import SpooledSource
from datapipe.sources.registry import encode_source
from datapipe.sources.source import Source
from datapipe.sources.splits.split_options import SplitOptions
from datapipe.storage import is_remote, locate, store_for

Summary = dict[str, Any]
"""What `datapipe.convert` returns."""

_DISK_POLL_SECONDS, _OBJECT_STORE_POLL_SECONDS = 0.25, 5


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
        self._notices: list[str] = []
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

    def say(self, line: str) -> None:
        """Prints a notice, unless the job is quiet."""
        if not self._running.quiet:
            print(printable(line), flush=True)

    def notice(self, line: str) -> None:
        """Says something of the inputs, which the summary keeps too."""
        self._notices.append(line)
        self.say(line)

    def base(self) -> Manifest | None:
        """The dataset that the job adds to, if it does."""
        if not self._options.append:
            return None
        with explained():
            return appending.dataset_in(self.output)

    def run(self, source: Source, split_options: SplitOptions | None = None) -> Summary:
        """Writes a source. If that fails, finished work is kept for the same call to resume."""
        split_options = split_options or SplitOptions()
        self._runner.check_paths(source.worker_paths)
        key = self._hash(encode_source(source), split_options)

        def prepare(folder: str) -> Source:
            with explained():
                return source.prepare(folder)

        try:
            return self._run(key, prepare, split_options, resumable=True)
        except KeyboardInterrupt:
            raise KeyboardInterrupt(f"Interrupted. {RESUME}") from None
        except PassingFailure as error:
            raise PassingFailure(f"{error} {RESUME}") from error.__cause__

    def run_once(self, make_source: Callable[[str], SpooledSource], split_options: SplitOptions) -> Summary:
        """Writes records that cannot be read twice. `make_source` puts them into the folder that it is given."""
        return self._run(uuid.uuid4().hex[:16], make_source, split_options, resumable=False)

    def _hash(self, records: object, split_options: SplitOptions) -> str:
        options = asdict(replace(self._options, overwrite=False))
        return f"{derive(json.dumps([VERSION, records, options, split_options.made(), self._scratch])):016x}"

    def _choose_runner(self) -> LocalRunner | RemoteRunner:
        name = self._running.runner
        if name == "local":
            return LocalRunner(self._running)
        if name.lower() in ("dask", "daskrunner") or name.endswith(".DaskRunner"):
            return DaskRunner(self._running)
        if name.lower() in ("dataflow", "dataflowrunner"):
            return DataflowRunner(self._running, self.say)
        return RemoteRunner(name, self._running)

    def _check_output(self) -> None:
        if self.base() is None:
            files_to_replace(self.output, self._options.overwrite)

    def _run(
        self, key: str, make_source: Callable[[str], Source], split_options: SplitOptions, resumable: bool
    ) -> Summary:
        job = staging.new_job(self.output, key, self._scratch, self._limits)
        with explained():
            lock = lock_folder(self.output)
        with lock:
            with explained():
                followed = self._follow_live_job(job, lock)
                if not followed:
                    staging.settle_swaps(job, self._options.overwrite, self.say)
                is_new = not followed and not job.sealed
            finished = self._start(job, lock, make_source, split_options, resumable) if is_new else job
            if finished is None:
                self.say("The job is prepared, and was not submitted.")
                return {"path": self.output}
            with explained():
                seal = self._close(finished)
        return summarize(self.output, seal, self._options.num_shards, self.say) | {"notices": self._notices}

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
        submitted = dataflow_watch.find_live_job(job, endpoint)
        if submitted is None:
            return False
        self.say(f"Dataflow job {submitted.id} is still running. Waiting for it; Ctrl-C cancels it.")
        with self._progress(job):
            dataflow_watch.follow(submitted, job, lock, self.say)
        return True

    def _start(
        self,
        job: Job,
        lock: FolderLock,
        make_source: Callable[[str], Source],
        split_options: SplitOptions,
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
                    request = self._hash(source.content, split_options)
                    if earlier := staging.find_unreported(job, request):
                        self.say("The call that was interrupted had stored these records already.")
                        staging.clear(job)
                        return earlier
                    save(job.staged(RUN_CHOICES), replace(choices, request=request))
                self._plan(job, source, split_options)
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
            self.say(f"The work so far is kept in {job.scratch}, until the next run resumes or discards it.")
        return False

    def _plan(self, job: Job, source: Source, split_options: SplitOptions) -> None:
        base = self.base()
        if self._options.append and base is None:
            self.say(f"{self.output} holds no dataset to add to, so a new one is made.")
        if base is None:
            plan = plan_job(source, self._options, split_options, self.say)
        else:
            plan = plan_addition(self.output, base, source, self._options, split_options, self.say)
        staging.discard_other_jobs(job, self.say)
        staging.adopt_plan(job, plan, self.say)

    def _progress(self, job: Job) -> contextlib.AbstractContextManager[None]:
        if self._running.quiet:
            return contextlib.nullcontext()
        seconds = _OBJECT_STORE_POLL_SECONDS if is_remote(job.scratch) else _DISK_POLL_SECONDS
        return showing_progress(first_status(job), lambda: poll_status(job), seconds)
