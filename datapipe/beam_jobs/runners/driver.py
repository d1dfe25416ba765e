"""The process that `local.Cluster` starts: it runs Beam's FnApiRunner over forked workers.

Beam would start each worker as a new interpreter, which imports Beam again. Forking after the import saves
those seconds, and is safe here because this process has started no thread yet. It reads one order from
standard input and answers with one line; if standard input closes, its parent is dead and it ends its group.
"""

import contextlib
import gc
import importlib
import json
import logging
import os
import queue
import select
import signal
import sys
import threading
import traceback
from typing import IO, Any, NoReturn

from datapipe.beam_jobs.runners.beam_options import parse_options, without_connectors

_URN = "beam:env:datapipe_forked:v1"


def _end_group() -> NoReturn:
    os.killpg(0, signal.SIGKILL)
    raise AssertionError("unreachable")


def _end_with_parent() -> None:
    """Every process of the group watches the parent's pipe, so that none depends on another to end."""
    poller = select.poll()
    poller.register(0, select.POLLHUP)
    poller.poll()
    _end_group()


def _fork_worker(answers: IO[str]) -> int:
    """A worker that waits to be told where the runner listens. Returns the pipe to tell it through."""
    from apache_beam.runners.worker.sdk_worker import SdkHarness

    reading, writing = os.pipe()
    if os.fork():
        os.close(reading)
        return writing
    try:
        answers.close()
        threading.Thread(target=_end_with_parent, daemon=True).start()
        address, worker_id = os.read(reading, 1024).decode().split()
        SdkHarness(address, worker_id=worker_id).run()
        signal.pause()  # the driver takes any worker's end for a failure
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _run(order: dict[str, Any], pipes: list[int]) -> None:
    import apache_beam as beam
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner, worker_handlers
    from apache_beam.transforms import environments

    from datapipe.beam_jobs.job.state import Job
    from datapipe.beam_jobs.ptransforms import build_conversion

    class Forked(environments.Environment):
        def to_runner_api_parameter(self, context: Any) -> tuple[str, None]:
            return _URN, None

    @worker_handlers.WorkerHandler.register_environment(_URN, None)
    class Handler(worker_handlers.GrpcWorkerHandler):
        def __init__(self, _payload: None, *arguments: Any) -> None:
            super().__init__(*arguments)

        def start_worker(self) -> None:
            os.write(pipes.pop(), f"{self.control_address} {self.worker_id}".encode())

        def stop_worker(self) -> None:
            """The whole group is killed."""

    environments.Environment.register_urn(_URN, None, lambda *_: Forked())
    flags = [*order["flags"], f"--direct_num_workers={len(pipes)}", "--direct_running_mode=in_memory"]
    pipeline = beam.Pipeline(FnApiRunner(default_environment=Forked()), parse_options(flags))
    build_conversion(pipeline, Job(**order["job"]), order["tasks"])
    pipeline.run().wait_until_finish()


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    logging.disable(logging.CRITICAL)
    gc.disable()  # a third of the time of these imports goes into looking for garbage
    with without_connectors():
        importlib.import_module("apache_beam.runners.portability.fn_api_runner")
        importlib.import_module("datapipe.beam_jobs.ptransforms")
    gc.freeze()
    gc.enable()
    order = json.loads(sys.stdin.readline() or "null") or _end_group()
    pipes = [_fork_worker(answers) for _ in range(order["workers"])]
    outcomes: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def run() -> None:
        try:
            _run(order, pipes)
            outcomes.put(None)
        except BaseException:
            outcomes.put(traceback.format_exc())

    def watch_workers() -> None:
        process, status = os.wait()
        code = os.waitstatus_to_exitcode(status)
        cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        advice = "; if memory ran out, use fewer --workers" if code == -signal.SIGKILL else ""
        outcomes.put(f"process {process} {cause}{advice}")

    for target in (_end_with_parent, run, watch_workers):
        threading.Thread(target=target, daemon=True).start()
    with contextlib.suppress(BrokenPipeError):
        print(json.dumps(outcomes.get()), file=answers, flush=True)
    _end_group()


if __name__ == "__main__":
    main()
