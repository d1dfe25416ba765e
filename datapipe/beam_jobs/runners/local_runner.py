"""Running on this machine, with Beam's FnApiRunner. `DirectRunner` would first try to download Prism."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict

from datapipe.beam_jobs.job.failures import recover
from datapipe.beam_jobs.job.state import Job
from datapipe.beam_jobs.runners.beam_options import parse_options, quiet_beam

_WORKER_ENVIRONMENT = {
    # Freed memory is kept for the next slab. Otherwise glibc returns it, and every page faults in anew.
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "OPENBLAS_NUM_THREADS": "1",
}


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_in_process(job: Job, tasks: int, flags: Sequence[str]) -> None:
    with quiet_beam():
        import apache_beam as beam
        from apache_beam.runners.portability.fn_api_runner import FnApiRunner

        from datapipe.beam_jobs.ptransforms import build_conversion

        pipeline = beam.Pipeline(FnApiRunner(), parse_options(flags))
        build_conversion(pipeline, job, tasks)
        try:
            pipeline.run().wait_until_finish()
        except Exception as error:
            if str(error).startswith("KeyboardInterrupt"):  # Beam wraps it
                raise KeyboardInterrupt from None
            raise recover(f"{type(error).__name__}: {error}") from error


class Cluster:
    """Beam's runner and its workers, in a process group of their own that never outlives this object.

    The runner hangs when a worker dies, and cannot be cancelled; a process can be killed.
    """

    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed on exit)
        self._driver = subprocess.Popen(
            [sys.executable, "-P", "-m", "datapipe.beam_jobs.runners.driver"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={
                **_WORKER_ENVIRONMENT,
                **os.environ,
                "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            },
            start_new_session=True,
        )

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        if self._driver.returncode is None:
            # Until it is waited for, the driver's id cannot pass to another process.
            os.killpg(self._driver.pid, signal.SIGKILL)
            self._driver.communicate()
        self._log.close()

    def run(self, job: Job, tasks: int, workers: int, flags: Sequence[str]) -> None:
        assert self._driver.stdin and self._driver.stdout
        order = {"job": asdict(job), "tasks": tasks, "workers": workers, "flags": list(flags)}
        try:
            os.write(self._driver.stdin.fileno(), json.dumps(order).encode() + b"\n")
            answer = self._driver.stdout.readline()
        except BrokenPipeError:
            answer = b""
        if not answer:
            self._log.seek(0)
            raise recover(
                "the process that runs Beam was killed\n" + self._log.read().decode(errors="replace")
            )
        if failure := json.loads(answer):
            raise recover(failure)
