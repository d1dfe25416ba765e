"""Running on this machine: Beam's FnApiRunner in this process, which hands each step to a pool of processes.

The workers never import Beam, so they start quickly. `DirectRunner` would first try to download Prism.
"""

import contextlib
import sys
import time
import weakref
from collections.abc import Iterator, Sequence
from concurrent import futures
from dataclasses import replace

from datapipe._core.processes import ProcessPool, core_count
from datapipe.beam_jobs.job import Job, RunOptions, explain
from datapipe.beam_jobs.lock import FolderLock
from datapipe.beam_jobs.runners.beam_setup import parse_beam_options, using_beam
from datapipe.beam_jobs.stages import Stage

# Below this, starting worker processes takes longer than they save. While Beam loads they start for free.
_POOL_FROM_BYTES = 48 << 20
_POOL_FROM_BYTES_BEFORE_IMPORT = 4 << 20
_LOCK_CHECK_SECONDS = 2

_running: weakref.WeakValueDictionary[str, "_LocalSteps"] = weakref.WeakValueDictionary()


class LocalRunner:
    """Checks its options when it is made, before anything is read."""

    def __init__(self, options: RunOptions) -> None:
        self._options = options
        self.given = parse_beam_options(options.beam_options) if options.beam_options else {}

    def check_paths(self, paths: Sequence[str]) -> None:
        """This machine reaches every kind of path."""

    def run(self, job: Job, stages: Sequence[Stage], size: int, lock: FolderLock) -> bool:
        """Runs the stages for a source of about `size` bytes, and returns True."""
        workers = self._count_workers(size)
        with ProcessPool(workers) if workers > 1 else contextlib.nullcontext() as pool:
            steps = _LocalSteps(replace(job, steps_run_once=True), stages, pool, lock)
            if pool:
                # Beam takes seconds to import. It will find the steps of the first stage under way.
                for step in range(steps.count_steps(0)):
                    steps.start(0, step)
            self._run_pipeline(steps, workers)
        if isinstance(steps.failure, Exception):
            error = explain(steps.failure)
            if error is not steps.failure:
                raise error from steps.failure
        if steps.failure:
            raise steps.failure
        return True

    def _count_workers(self, size: int) -> int:
        threshold = _POOL_FROM_BYTES if "apache_beam" in sys.modules else _POOL_FROM_BYTES_BEFORE_IMPORT
        return self._options.workers or (core_count() if size >= threshold else 1)

    def _run_pipeline(self, steps: "_LocalSteps", workers: int) -> None:
        with using_beam():
            import apache_beam as beam
            from apache_beam.options.pipeline_options import PipelineOptions
            from apache_beam.runners.portability.fn_api_runner import FnApiRunner

            from datapipe.beam_jobs.graph import run_from_start, run_on_one_worker

            # The pool is in this process, so Beam's own workers must be too.
            options = PipelineOptions(
                list(self._options.beam_options),
                direct_running_mode="in_memory",
                direct_num_workers=1,
                pipeline_type_check=False,
            )
            pipeline = beam.Pipeline(FnApiRunner(), options)
            if workers > 1:
                run_from_start(pipeline, steps)
            else:
                run_on_one_worker(pipeline, steps)
            try:
                pipeline.run().wait_until_finish()
            except RuntimeError as error:
                if isinstance(error.__context__, KeyboardInterrupt):  # it came while Beam's own code ran
                    raise KeyboardInterrupt from None
                raise


class _LocalSteps:
    """Runs the steps that Beam hands it, in the pool or, without one, at once.

    It keeps the first failure and then skips every step. Beam would log a traceback and raise an altered copy.
    """

    def __init__(self, job: Job, stages: Sequence[Stage], pool: ProcessPool | None, lock: FolderLock) -> None:
        self.stages = stages
        self.failure: BaseException | None = None
        self._job, self._pool, self._lock = job, pool, lock
        self._started: set[tuple[int, int]] = set()
        self._pending: list[futures.Future[object]] = []
        self._counts: dict[int, int] = {}
        self._stage: int | None = None
        self._lock_checked_at = time.monotonic()
        _running[job.attempt] = self

    def __reduce__(self) -> tuple[object, ...]:
        # Beam pickles its functions even when it runs them in this process.
        return _find_running, (self._job.attempt,)

    @contextlib.contextmanager
    def _keeping_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.failure = error

    def count_steps(self, stage: int) -> int:
        if stage not in self._counts:
            self.wait()
            if not self.failure:
                with self._keeping_failure():
                    self._counts[stage] = self.stages[stage].count_steps(self._job)
        return self._counts.get(stage, 0)

    def start(self, stage: int, step: int) -> None:
        if self.failure or (stage, step) in self._started:
            return
        self._started.add((stage, step))
        with self._keeping_failure():
            # Always as a stage begins, so that no job commits to a folder that it has lost.
            self._check_lock(now=stage != self._stage)
            self._stage = stage
            if self._pool:
                self._pending.append(self._pool.submit(self.stages[stage].step, self._job, step))
            else:
                self.stages[stage].step(self._job, step)

    def wait(self) -> None:
        if self.failure:
            return
        with self._keeping_failure():
            # In order, so that of several bad records the first one is reported.
            for future in self._pending:
                while not futures.wait([future], _LOCK_CHECK_SECONDS).done:
                    self._check_lock()
                future.result()
                self._check_lock()
        self._pending.clear()

    def _check_lock(self, now: bool = False) -> None:
        if now or time.monotonic() - self._lock_checked_at >= _LOCK_CHECK_SECONDS:
            self._lock.check()
            self._lock_checked_at = time.monotonic()


def _find_running(attempt: str) -> _LocalSteps:
    return _running[attempt]
