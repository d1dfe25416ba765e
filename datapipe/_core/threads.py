"""Threads and locks that go on working in a forked child, and after the main thread has returned.

A `ThreadPoolExecutor` does neither: its threads are gone after a fork, and it refuses work once the main thread
has ended. PyTorch's DataLoader forks, and programs do train in a thread of their own.
"""

import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

Result = TypeVar("Result")


def in_background(function: Callable[..., Result], *arguments: Any) -> Future[Result]:
    """Calls `function` in a new thread. A forked child must not wait for a future that its parent made."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="datapipe").start()
    return future


class ForkSafeLock:
    """A re-entrant lock that is free in a forked child and in an unpickled copy, whichever thread held it."""

    def __init__(self) -> None:
        self.reset()
        _locks.add(self)

    def reset(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return ForkSafeLock, ()


def _reset_locks() -> None:
    for lock in _locks:
        lock.reset()


_locks: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()
os.register_at_fork(after_in_child=_reset_locks)
