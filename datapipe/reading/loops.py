"""A reader's `for` loops: which steps each gives, and reading them ahead in the background."""

import operator
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from datapipe._core.checks import check_int
from datapipe._core.ragged import round_up
from datapipe._core.threads import ForkSafeLock
from datapipe.reading.batches import Batches
from datapipe.reading.options import ReadOptions

NO_END = 2**62
_START, _STOP, _SPAN, _DONE, _REPEATED_START, _REPEATED_STOP = range(6)
# Transforms can make batches many times as large as they are stored. A group pauses when it has this much ready.
_MOST_READY_BYTES = 16 << 20
_LEAST_READY_BATCHES = 2


class Loops:
    """Each loop goes on after the last, or without shuffling repeats it.

    A loop counts once it asks for a second batch, so one that is left early counts and a look at a batch does not.
    Processes that run the same loops therefore agree on the epoch, whichever of them have looked.

    Attributes:
        numbers: all that changes, so that a subclass can keep it in shared memory.
    """

    def __init__(self, steps_per_epoch: int, options: ReadOptions) -> None:
        self._per_epoch = steps_per_epoch
        self._goes_on = options.shuffle
        span = NO_END if options.epochs is None else options.epochs * steps_per_epoch
        start = options.start_step
        stop = round_up(max(start, 1), span)
        self.numbers = np.array([start, stop, span, start, start, stop], np.int64)

    @property
    def coming(self) -> range:
        """The steps of the next loop."""
        return range(self.numbers[_START], self.numbers[_STOP])

    @property
    def done(self) -> int:
        """The steps that the next loop leaves behind it, also if it is of an epoch that a resume has skipped."""
        return int(max(self.numbers[_START], self.numbers[_DONE]))

    def whole_length(self) -> int:
        """The batches of a loop that is not resumed."""
        if self.numbers[_SPAN] == NO_END:
            raise TypeError("With epochs=None the batches have no end, and so no length.")
        return int(self.numbers[_SPAN])

    def note(self, steps: range, due: int) -> None:
        """The loop over `steps` asks for the step `due`, which is `steps.stop` at its end."""
        coming = self.coming
        is_look = due <= steps.start < steps.stop
        if not is_look and coming.stop == steps.stop and steps.start <= coming.start <= due:
            self.go_past(steps, due)

    def go_past(self, steps: range, due: int) -> None:
        """The next loop follows that over `steps`, or if that has no end, the epoch of the step `due`."""
        if steps:
            self.numbers[_DONE] = 0  # the resumed run is under way
        if not self._goes_on:
            self._go_to(self.numbers[_REPEATED_START], self.numbers[_REPEATED_STOP])
        elif steps.stop == NO_END:
            self._go_to(round_up(due + 1, self._per_epoch), NO_END)
        else:
            self._go_to(steps.stop, steps.stop + self.numbers[_SPAN])

    def set_epoch(self, epoch: int) -> None:
        """From now on each loop is one epoch, and the next is this one, less any steps that were done."""
        start = check_int("The epoch", epoch, 0) * self._per_epoch
        stop = start + self._per_epoch
        self.numbers[[_SPAN, _REPEATED_START, _REPEATED_STOP]] = self._per_epoch, start, stop
        self._go_to(start, stop)

    def resume(self, step: int) -> None:
        """The next loop is the rest of the one that holds this step. A finished loop of many epochs stays so."""
        span = int(self.numbers[_SPAN])
        self.numbers[_DONE] = step
        self._go_to(step, round_up(step + 1 if span == self._per_epoch else max(step, 1), span))

    def _go_to(self, start: int, stop: int) -> None:
        self.numbers[[_START, _STOP]] = min(max(start, self.numbers[_DONE]), stop), stop


@dataclass(frozen=True)
class Epoch:
    """The batches of one epoch. It has a length, for progress bars."""

    _read: Callable[[range], Iterator[Any]]
    _steps: range

    @staticmethod
    def of(batches: Batches, number: int, read: Callable[[range], Iterator[Any]]) -> "Epoch":
        first = check_int("The epoch", number, 0) * batches.steps_per_epoch
        steps, start = range(first, first + batches.steps_per_epoch), batches.spec.options.start_step
        return Epoch(read, range(start, steps.stop) if start in steps else steps)

    def __repr__(self) -> str:
        return f"<the batches of steps {self._steps.start:,} to {self._steps.stop - 1:,}>"

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[Any]:
        return self._read(self._steps)


def batch_of_step(batches: Batches, step: int) -> Any:
    """`batches[step]` for a user's index, which like a list's may count from the end of the epochs asked for."""
    number, stop = operator.index(step), None if batches.steps is None else batches.steps.stop
    if number < 0 and stop is not None:
        number += stop
    if number < 0:
        raise IndexError(f"There is no step {step}: steps count from 0.")
    if stop is not None and number >= stop:
        raise IndexError(
            f"There is no step {step}: the last is {stop - 1:,}. Raise epochs, or pass epochs=None."
        )
    return batches[number]


class ReadAhead:
    """An iterator over the batches of some steps. In a forked child or an unpickled copy it goes on from there.

    Args:
        on_ask: is told each step that is asked for, and at the end the one after the last.
    """

    def __init__(self, batches: Batches, steps: range, on_ask: Callable[[int], None] | None = None) -> None:
        self._batches = batches
        self._on_ask = on_ask
        self._remaining = steps
        self._groups: deque[_Group] = deque()
        self._lock = ForkSafeLock()
        self._forget_reads()

    def _forget_reads(self) -> None:
        for group in self._groups:
            group.is_wanted = False
        self._groups.clear()
        self._unread = self._remaining
        self._reading_in: int | None = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadAhead, (self._batches, self._remaining, self._on_ask)

    def __del__(self) -> None:
        for group in self._groups:
            group.is_wanted = False

    def __iter__(self) -> "ReadAhead":
        return self

    def __next__(self) -> Any:
        """After an error or Ctrl-C, wherever it comes, trying again gives the same step."""
        taken = None
        try:
            with self._lock:
                batch = self._take()
                taken = self._remaining
                self._remaining = taken[1:]
            return batch
        except BaseException:
            if taken is not None:
                self._remaining, self._reading_in = taken, None
            raise

    def _take(self) -> Any:
        if self._on_ask is not None:
            self._on_ask(self._remaining.start)
        if not self._remaining:
            raise StopIteration
        if self._reading_in != os.getpid():
            self._forget_reads()  # their threads are in another process, or the last call did not end
        process, self._reading_in = self._reading_in, None
        if not self._groups:
            self._start_reads()
        group = self._groups[0]
        batch = group.take()
        if not group.untaken:
            self._groups.popleft()
        self._start_reads()
        self._reading_in = process
        return batch

    def _start_reads(self) -> None:
        threads, per_epoch = self._batches.threads, self._batches.steps_per_epoch
        if self._groups:
            self._groups[0].resume()
        while self._unread and len(self._groups) <= threads:
            if sum(group.is_running for group in self._groups) >= threads:
                return
            first, stride = self._unread.start, self._unread.step
            rest_of_epoch = range(first, (first // per_epoch + 1) * per_epoch, stride)
            count = min(self._batches.group_steps, len(rest_of_epoch))
            self._groups.append(_Group(self._batches, self._unread[:count]))
            self._unread = self._unread[count:]

    def close(self) -> None:
        """Ends the iteration, as it does a generator's."""
        self._remaining, self._on_ask = range(0), None
        self._forget_reads()


class _Group:
    """Steps that are read together. Each batch can be taken as soon as its own transforms are done.

    To pause, its thread ends, and `resume` starts another. A thread that waited would keep the program alive.
    """

    def __init__(self, batches: Batches, steps: range) -> None:
        self.untaken = self._unmade = len(steps)
        self.is_running = False
        self.is_wanted = True
        self._source = batches.read(steps)
        self._most_ready = _LEAST_READY_BATCHES
        self._ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self.resume()

    def resume(self) -> None:
        with self._lock:
            if self._unmade and not self.is_running and self._ready.qsize() <= self._most_ready // 2:
                self.is_running = True
                threading.Thread(
                    target=self._make, args=[threading.current_thread()], name="datapipe"
                ).start()

    def _make(self, asker: threading.Thread) -> None:
        goes_on = True
        while goes_on:
            try:
                batch = next(self._source)
            except BaseException as error:
                self._ready.put(error)
                return
            with self._lock:
                self._unmade -= 1
                self._most_ready = max(_MOST_READY_BYTES // max(_bytes_in(batch), 1), _LEAST_READY_BATCHES)
                has_room = self._ready.qsize() + 1 < self._most_ready
                # A program that has ended must not wait for batches that nobody will take.
                is_wanted = self.is_wanted and (asker is not threading.main_thread() or asker.is_alive())
                self.is_running = goes_on = bool(self._unmade) and has_room and is_wanted
                self._ready.put(batch)
            del batch  # so that its memory can serve again as soon as the user lets go of it

    def take(self) -> Any:
        self.resume()
        result = self._ready.get()
        if isinstance(result, BaseException):
            raise result
        self.untaken -= 1
        return result


def _bytes_in(batch: Any) -> int:
    if isinstance(batch, dict | tuple):
        return sum(map(_bytes_in, batch.values() if isinstance(batch, dict) else batch))
    return getattr(batch, "nbytes", 0)
