"""Which steps each `for` loop over a reader gives."""

import numpy as np

from datapipe._core.checks import check_int
from datapipe._core.ragged import round_up
from datapipe.reading.options import ReadOptions

NO_END = 2**62
_START, _STOP, _SPAN, _DONE, _REPEATED_START, _REPEATED_STOP = range(6)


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
