"""A pool of worker processes that can be started from any program.

The pools of `multiprocessing` either fork, which is unsafe beside threads, or import the caller's script again,
which needs a `__main__` guard. These workers are new interpreters that import only what a call needs. They read
pickled calls from standard input, and end as soon as it closes, so none outlives a parent that was killed, as
loky's workers do.
"""

import contextlib
import os
import pickle
import queue
import select
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

from datapipe.errors import DatapipeError

Result = TypeVar("Result")

_ENVIRONMENT = {
    # Freed memory is kept for the next call. Otherwise glibc returns it, and every page faults in anew.
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "OPENBLAS_NUM_THREADS": "1",
}


class WorkerDied(DatapipeError):
    """A worker process ended in the middle of a call."""


def core_count() -> int:
    """The cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class ProcessPool(Executor):
    """Runs functions that can be imported by name in `size` processes.

    Leaving a `with` block kills the workers, so wait for the results inside it.
    """

    def __init__(self, size: int) -> None:
        self._workers = [_Worker() for _ in range(size)]
        self._threads = ThreadPoolExecutor(size)
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def submit(self, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        return self._threads.submit(self._call, pickle.dumps((function, args, kwargs)))

    def _call(self, call: bytes) -> Any:
        worker = self._idle.get()
        try:
            return worker.call(call)
        finally:
            self._idle.put(worker)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        """Kills the workers, whatever they are doing."""
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.close()


class _Worker:
    def __init__(self) -> None:
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**_ENVIRONMENT, **os.environ, "PYTHONPATH": search_path},
            start_new_session=True,  # Ctrl-C is for the parent, which then kills its workers
        )

    def call(self, call: bytes) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump(call, self._process.stdin)
            self._process.stdin.flush()
            result, error = pickle.load(self._process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            raise WorkerDied(self._describe_end()) from None
        if error is not None:
            raise error
        return result

    def _describe_end(self) -> str:
        status = self._process.wait()
        worker = f"The worker process {self._process.pid}"
        if status == -signal.SIGKILL:
            return f"{worker} was killed by SIGKILL. If memory ran out, use fewer --workers."
        if status < 0:
            return f"{worker} was killed by {signal.Signals(-status).name}."
        return f"{worker} exited with status {status}."

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._process:
            pass  # leaving the block closes the pipes
        self._process.wait()


def serve() -> None:
    """What a worker process does: it answers each call with `(result, None)` or `(None, error)`."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not get among the answers
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            answers.write(_answer(pickle.load(sys.stdin.buffer)))
            answers.flush()
    os._exit(0)


def _answer(call: bytes) -> bytes:
    try:
        function, args, kwargs = pickle.loads(call)
        return pickle.dumps((function(*args, **kwargs), None))
    except Exception as error:
        return _pickle_error(error)


def _pickle_error(error: Exception) -> bytes:
    trace = "".join(traceback.format_exception(error))
    if not isinstance(error, DatapipeError):
        error.add_note(f"In a worker process:\n{trace}")
    try:
        answer = pickle.dumps((None, error))
        pickle.loads(answer)  # an exception whose constructor takes other arguments fails only here
    except Exception:
        stand_in = type(error).__mro__[1] if isinstance(error, DatapipeError) else RuntimeError
        answer = pickle.dumps((None, stand_in(str(error))))
    return answer


def _exit_with_parent() -> None:
    poller = select.poll()
    poller.register(0, select.POLLHUP)
    poller.poll()
    os._exit(1)
