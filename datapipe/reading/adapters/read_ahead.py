"""Going through steps in order, while the next ones are read in the background."""

import os
import queue
import threading
from collections import deque
from typing import Any

from datapipe._core.threads import ForkSafeLock, in_background
from datapipe.reading.batches import Batches

NO_END = 2**62
# Transforms can make batches many times as large as they are stored. A group is cut to about this size.
_MOST_GROUP_BYTES = 32 << 20


class ReadAhead:
    """An iterator over the batches of some steps. In a forked child or an unpickled copy it goes on from there."""

    def __init__(self, batches: Batches, steps: range) -> None:
        self._batches = batches
        self._remaining = steps
        self._group_steps = batches.group_steps
        self._groups: deque[_Group] = deque()
        self._lock = ForkSafeLock()
        self._forget_reads()

    def _forget_reads(self) -> None:
        for group in self._groups:
            group.is_wanted = False
        self._groups.clear()
        self._unread = self._remaining
        self._process = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadAhead, (self._batches, self._remaining)

    def __del__(self) -> None:
        for group in self._groups:
            group.is_wanted = False

    def __iter__(self) -> "ReadAhead":
        return self

    def __next__(self) -> Any:
        with self._lock:
            if not self._remaining:
                raise StopIteration
            if self._process != os.getpid():
                self._forget_reads()  # the threads that were reading are not in this process
            try:
                return self._take()
            except _MainThreadEnded:
                return self._take()

    def _take(self) -> Any:
        self._start_reads()
        group = self._groups[0]
        try:
            batch = group.take()
        except BaseException:
            self._forget_reads()  # so that trying again gives the same step
            raise
        self._remaining = self._remaining[1:]
        if not group.untaken:
            self._groups.popleft()
            fitting = _MOST_GROUP_BYTES // max(_bytes_in(batch), 1)
            self._group_steps = min(max(fitting, 1), self._batches.group_steps)
        self._start_reads()
        return batch

    def _start_reads(self) -> None:
        threads, per_epoch = self._batches.threads, self._batches.steps_per_epoch
        while self._unread and len(self._groups) <= threads:
            if sum(group.is_running for group in self._groups) >= threads:
                return
            first, stride = self._unread.start, self._unread.step
            rest_of_epoch = range(first, (first // per_epoch + 1) * per_epoch, stride)
            count = min(self._group_steps, len(rest_of_epoch))
            self._groups.append(_Group(self._batches, self._unread[:count]))
            self._unread = self._unread[count:]

    def close(self) -> None:
        """Ends the iteration, as it does a generator's."""
        self._remaining = range(0)
        self._forget_reads()


class _MainThreadEnded(Exception):
    """Reads that the main thread began stop when it ends, so that a program need not wait for them to exit."""


class _Group:
    """Steps that one thread reads together. Each batch can be taken as soon as its own transforms are done."""

    def __init__(self, batches: Batches, steps: range) -> None:
        self.untaken = len(steps)
        self.is_running = True
        self.is_wanted = True
        self._results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._is_for_main_thread = threading.current_thread() is threading.main_thread()
        in_background(self._read, batches, steps)

    def _read(self, batches: Batches, steps: range) -> None:
        try:
            for step, batch in zip(steps, batches.read(steps)):
                # Before the last batch is out, or whoever takes it might not start the next group.
                self.is_running = step != steps[-1]
                self._results.put(batch)
                if not self.is_wanted:
                    return
                if self._is_for_main_thread and not threading.main_thread().is_alive():
                    raise _MainThreadEnded
        except BaseException as error:
            self._results.put(error)

    def take(self) -> Any:
        result = self._results.get()
        if isinstance(result, BaseException):
            raise result
        self.untaken -= 1
        return result


def _bytes_in(batch: Any) -> int:
    if isinstance(batch, dict | tuple):
        return sum(map(_bytes_in, batch.values() if isinstance(batch, dict) else batch))
    return getattr(batch, "nbytes", 0)
