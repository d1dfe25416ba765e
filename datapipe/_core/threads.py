"""Threads and locks that go on working in a forked child, and after the main thread has returned.

A `ThreadPoolExecutor` does neither: its threads are gone after a fork, and it refuses work once the main thread
has ended. PyTorch's DataLoader forks, and programs do train in a thread of their own.
"""

import atexit
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_MOST_FORK_WAIT_SECONDS, _MOST_EXIT_WAIT_SECONDS = 2, 4
_IDLE_SECONDS = 0.02  # to start a thread for each call would cost a fast reader a fifth of its speed


class TaskQueue:
    """Runs calls in the order given, `threads` at a time. Its threads end when it is empty, or with the program.

    A forked child must make a queue of its own.

    Args:
        awaited: whether an exit or a fork waits a moment for the calls. Compiled code crashes if its memory is freed
            under it, and a child hangs on any lock that a call held, such as that of an import.

    Attributes:
        is_closed: set it to cancel the calls that have not begun.
    """

    def __init__(self, threads: int, *, awaited: bool = False) -> None:
        self.is_closed = False
        self._is_awaited = awaited
        self._spare_threads = threads
        self._waiting: deque[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]]] = deque()
        self._lock = threading.Condition()

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        future: Future[Result] = Future()
        with self._lock:
            self._waiting.append((future, function, arguments))
            self._lock.notify()
            if self._spare_threads:
                thread = threading.Thread(target=self._work, name="datapipe", daemon=True)
                thread.start()
                if self._is_awaited:
                    _awaited[thread] = self
                self._spare_threads -= 1
        return future

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting and self._is_awaited:
                    self._lock.wait(_IDLE_SECONDS)
                if not self._waiting:
                    self._spare_threads += 1
                    _awaited.pop(threading.current_thread(), None)
                    return
                future, function, arguments = self._waiting.popleft()
            if self.is_closed:
                future.cancel()
            if not future.set_running_or_notify_cancel():
                continue
            try:
                future.set_result(function(*arguments))
            except BaseException as error:
                future.set_exception(error)
            del future, function, arguments  # so that a result's memory can serve again as soon as it is used


def _wait_for_calls(seconds: float) -> None:
    """A call that takes longer waits for the network, a user's function, or a lock that Ctrl-C has left taken."""
    deadline = time.monotonic() + seconds
    for thread in _awaited.copy():
        thread.join(max(deadline - time.monotonic(), 0))


def _end_calls() -> None:
    for queue in _awaited.copy().values():
        queue.is_closed = True
    _wait_for_calls(_MOST_EXIT_WAIT_SECONDS)


def _wait_before_fork() -> None:
    if threading.current_thread() not in _awaited:
        _wait_for_calls(_MOST_FORK_WAIT_SECONDS)


_awaited: dict[threading.Thread, TaskQueue] = {}
atexit.register(_end_calls)
os.register_at_fork(before=_wait_before_fork, after_in_child=_awaited.clear)


def parallel_map(function: Callable[[Item], Result], items: Iterable[Item], threads: int) -> list[Result]:
    """`list(map(function, items))` in up to `threads` threads.

    The earliest item's error is raised, once the calls under way have ended. The others are not begun.
    """
    items = list(items)
    if min(threads, len(items)) < 2:
        return list(map(function, items))
    queue = TaskQueue(threads)
    futures = [queue.submit(function, item) for item in items]
    try:
        return [future.result() for future in futures]
    finally:
        wait([future for future in futures if not future.cancel()])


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
