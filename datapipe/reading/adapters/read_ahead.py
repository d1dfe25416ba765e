"""Going through steps in order, while the next ones are read in the background."""

import os
from collections import deque
from concurrent.futures import Future
from typing import Any

from datapipe._core.threads import in_background
from datapipe.reading.batches import Batches


class ReadAhead:
    """An iterator over the batches from `start` up to `stop`, or without end if that is None.

    In a forked child or an unpickled copy it goes on from the same step.
    """

    def __init__(self, batches: Batches, start: int, stop: int | None) -> None:
        self._batches = batches
        self._step = start
        self._stop = stop
        self._forget_reads()

    def _forget_reads(self) -> None:
        self._process = os.getpid()
        self._ready: deque[Any] = deque()
        self._reading: deque[Future[list[Any]]] = deque()
        self._first_unread = self._step

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadAhead, (self._batches, self._step, self._stop)

    def __iter__(self) -> "ReadAhead":
        return self

    def __next__(self) -> Any:
        if self._stop is not None and self._step >= self._stop:
            raise StopIteration
        if self._process != os.getpid():
            self._forget_reads()  # the threads that were reading are not in this process
        if not self._ready:
            self._start_reads()
            try:
                self._ready.extend(self._reading.popleft().result())
            except BaseException:
                self._forget_reads()  # so that trying again gives the same step
                raise
            self._start_reads()
        self._step += 1
        return self._ready.popleft()

    def _start_reads(self) -> None:
        batches = self._batches
        while len(self._reading) < batches.threads:
            end = batches.steps_of(batches.group_of(self._first_unread)).stop
            if self._stop is not None:
                end = min(end, self._stop)
            if end <= self._first_unread:
                return
            self._reading.append(in_background(batches.read, range(self._first_unread, end)))
            self._first_unread = end

    def close(self) -> None:
        """Ends the iteration, as it does a generator's."""
        self._stop = self._step
        self._forget_reads()
