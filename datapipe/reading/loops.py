"""A reader's `for` loops: which steps each gives, and reading them ahead in the background."""

import operator
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from typing import Any

import numpy as np

from datapipe._core.checks import check_int
from datapipe._core.ragged import round_up
from datapipe._core.threads import ForkSafeLock, TaskQueue
from datapipe.reading.batches import Batches, StepGroup
from datapipe.reading.options import ReadOptions
from datapipe.transforms.chain import calls_user_code

NO_END = 2**62
_START, _STOP, _SPAN, _DONE, _REPEATED_START, _REPEATED_STOP = range(6)
# Transforms can make batches many times as large as they are stored. So they are finished in chunks, and only a few
# chunks ahead. Smaller chunks spend more time in Python, and larger ones leave the processor's cache before their use.
_CHUNK_BYTES = 8 << 20
_MOST_AHEAD_BYTES = 512 << 20
_MOST_SINGLE_BATCHES_AHEAD = 16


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
        start, stop = self.numbers[_START : _STOP + 1].tolist()
        is_look = due <= steps.start < steps.stop
        if not is_look and stop == steps.stop and steps.start <= start <= due:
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
        self._lock = ForkSafeLock()
        self._reads: _Reads | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadAhead, (self._batches, self._remaining, self._on_ask)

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
                self._remaining, self._reads = taken, None
            raise

    def _take(self) -> Any:
        if self._on_ask is not None:
            self._on_ask(self._remaining.start)
        if not self._remaining:
            raise StopIteration
        reads, self._reads = self._reads, None  # if this call does not end, the next begins anew
        if reads is None or reads.process != os.getpid():
            reads = _Reads(self._batches, self._remaining)
        batch = reads.take()
        self._reads = reads
        return batch

    def close(self) -> None:
        """Ends the iteration, as it does a generator's."""
        self._remaining, self._on_ask, self._reads = range(0), None, None


class _Reads:
    """Two bounded queues of futures: groups of steps that are read, and chunks of those that are finished."""

    def __init__(self, batches: Batches, steps: range) -> None:
        self.process = os.getpid()
        self._batches = batches
        self._threads = max(batches.threads // steps.step, 1)  # workers share the steps, and so the cores
        self._readers = TaskQueue(self._threads, awaited=True)
        self._finishers = TaskQueue(self._threads, awaited=True)
        self._unread = steps
        # Each group with the places of its steps that no chunk has yet.
        self._groups: deque[tuple[range, Future[StepGroup]]] = deque()
        self._chunks: deque[Future[list[Any]]] = deque()
        self._ready: deque[Any] = deque()
        self._chunk_steps = self._chunks_ahead = 1  # until a batch has shown its size

    def __del__(self) -> None:
        self._readers.is_closed = self._finishers.is_closed = True

    def take(self) -> Any:
        if not self._ready:
            if not self._chunks:
                self._submit()
            self._ready.extend(self._next_chunk())
            if self._chunks_ahead == 1:
                self._fit_chunks(
                    max(_bytes_in(self._ready[0]), self._batches.batch_bytes, self._batches.step_bytes)
                )
            self._submit()
        return self._ready.popleft()

    def _next_chunk(self) -> list[Any]:
        try:
            return self._chunks.popleft().result()
        except CancelledError:
            if self._readers.is_closed or self._finishers.is_closed:
                raise SystemExit from None  # the program is ending, and so does a daemon thread, in silence
            raise

    def _fit_chunks(self, batch_bytes: int) -> None:
        """A function of the user's may be slow or fail, so each of its batches is a chunk."""
        steps = -(-_CHUNK_BYTES // batch_bytes)
        self._chunks_ahead = min(self._threads, max(_MOST_AHEAD_BYTES // (steps * batch_bytes), 1)) + 1
        if calls_user_code(self._batches.spec.options.transforms):
            self._chunks_ahead = max(self._chunks_ahead, min(steps, _MOST_SINGLE_BATCHES_AHEAD))
        else:
            self._chunk_steps = steps

    def _submit(self) -> None:
        self._submit_groups()
        while self._groups and len(self._chunks) < self._chunks_ahead:
            places, group = self._groups.popleft()
            chunk, rest = places[: self._chunk_steps], places[self._chunk_steps :]
            self._chunks.append(self._finishers.submit(_finish, self._batches, group, chunk))
            if rest:
                self._groups.appendleft((rest, group))
        self._submit_groups()

    def _submit_groups(self) -> None:
        per_epoch = self._batches.steps_per_epoch
        while self._unread and len(self._groups) <= self._threads:
            first = self._unread.start
            rest_of_epoch = range(first, (first // per_epoch + 1) * per_epoch, self._unread.step)
            steps = self._unread[: min(self._batches.group_steps, len(rest_of_epoch))]
            self._groups.append((range(len(steps)), self._readers.submit(self._batches.read_group, steps)))
            self._unread = self._unread[len(steps) :]


def _finish(batches: Batches, group: Future[StepGroup], places: range) -> list[Any]:
    return batches.finish(group.result(), places.start, places.stop)


def _bytes_in(batch: Any) -> int:
    if isinstance(batch, dict | tuple):
        return sum(map(_bytes_in, batch.values() if isinstance(batch, dict) else batch))
    return getattr(batch, "nbytes", 0)
