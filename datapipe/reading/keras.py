"""The dataset that `keras_batches` gives."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from datapipe._core.checks import check_int
from datapipe._core.threads import ForkSafeLock
from datapipe.errors import UsageError
from datapipe.reading.batches import Batches
from datapipe.reading.loops import ReadAhead

# To build a model, Keras reads up to this many batches, and then starts again.
_LOOKED_AT_BY_KERAS = 3


class KerasBatches(keras.utils.PyDataset):
    """One epoch's batches by index.

    `fit` shuffles the indices, which would undo reading ahead and in blocks. The batches are shuffled already, so
    while it runs, each new index gets the next of them.

    Attributes:
        epoch: the epoch that they are of.
        steps_per_epoch: their number.
    """

    def __init__(self, batches: Batches, epoch: int) -> None:
        super().__init__()
        self.steps_per_epoch = batches.steps_per_epoch
        self._batches = batches
        self._goes_on = batches.spec.options.shuffle
        self._lock = ForkSafeLock()
        distribution = keras.distribution.distribution()
        if (
            getattr(distribution, "auto_shard_dataset", False)
            and getattr(distribution, "num_data_shards", 1) > 1
        ):
            raise UsageError(
                "Keras would deal whole batches to the hosts, which would then have different shapes in one step. "
                "Give the distribution auto_shard_dataset=False, and pass host_index and host_count."
            )
        self._keras_begins = False
        self.set_epoch(epoch)

    def __setattr__(self, name: str, value: Any) -> None:
        if (name == "workers" and value > 1) or (name == "use_multiprocessing" and value):
            raise UsageError(
                f"With {name}={value}, Keras would read copies of the batches far ahead, and they could not go on "
                "to the next epoch. Leave it out: keras_batches reads ahead by itself."
            )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"<the {len(self):,} batches of epoch {self.epoch} of {self._batches.records!r}>"

    def __len__(self) -> int:
        return self.steps_per_epoch

    def __iter__(self) -> Iterator[Any]:
        if self._is_begun or len(self._places) > _LOOKED_AT_BY_KERAS:
            self._go_on()
        epoch = self.epoch
        for index in range(len(self)):
            with self._lock:
                batch = self._read(epoch * len(self) + self._moved.get(index, index))
            yield batch
            self._is_begun |= self.epoch == epoch
        if self.epoch == epoch:
            self._go_on()

    def __getitem__(self, index: int) -> Any:
        number = operator.index(index)
        if not -len(self) <= number < len(self):
            raise IndexError(f"There is no batch {number}: an epoch has {len(self):,}.")
        with self._lock:
            place = self._place_of(number % len(self))
            return self._read(self.epoch * len(self) + place)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next loop give that epoch. Later ones go on from there.

        Args:
            epoch: from 0.
        """
        with self._lock:
            self.epoch = check_int("The epoch", epoch, 0)
            self._moved = self._moves_for_tensorflow() if keras.backend.backend() == "tensorflow" else {}
            self._is_begun = False  # by a `for` loop, which has asked for a second batch
            self._served: set[int] = set()
            self._places: dict[int, int] = {}  # in the epoch, of the indices that Keras's loop has asked for
            self._next_free = 0
            self._ahead: ReadAhead | None = None
            self._step_ahead = self._last_step = -1

    def on_epoch_begin(self) -> None:
        """Keras's epoch begins, which with `steps_per_epoch` may be in the middle of ours."""
        with self._lock:
            if self._is_begun:
                self._go_on()
            self._served = set(self._places)
            self._keras_begins = True

    def on_epoch_end(self) -> None:
        """Goes on to the next epoch if all batches have been read."""
        with self._lock:
            self._keras_begins = False
            is_look = not self._places and len(self._served) <= _LOOKED_AT_BY_KERAS
            if len(self._served) == len(self) and not is_look:
                self._go_on()

    def _go_on(self) -> None:
        self.set_epoch(self.epoch + bool(self._goes_on))

    def _place_of(self, index: int) -> int:
        """Within an epoch, an index keeps the place that Keras's loop first got for it."""
        if self._keras_begins and index in self._places and len(self._places) > _LOOKED_AT_BY_KERAS:
            self._go_on()  # the last loop was left early, and this is a new one
        is_of_keras, self._keras_begins = self._keras_begins or bool(self._places), False
        self._served.add(index)
        place = self._moved.get(index, index)
        if not is_of_keras or not self._goes_on:
            return place
        if index not in self._places and index not in self._moved:
            while self._next_free in self._moved:
                self._next_free += 1
            place, self._next_free = self._next_free, self._next_free + 1
        return self._places.setdefault(index, place)

    def _read(self, step: int) -> Any:
        """Reads ahead once steps are asked for in order."""
        follows_last = step == self._last_step + 1
        self._last_step = step
        if step != self._step_ahead and not follows_last:
            return self._batches[step]
        if self._ahead is None or step != self._step_ahead:
            self._ahead = ReadAhead(self._batches, range(step, (self.epoch + 1) * len(self)))
        batch = next(self._ahead)
        self._step_ahead = step + 1
        return batch

    def _moves_for_tensorflow(self) -> dict[int, int]:
        """Swaps of steps that bring two batches to the front which differ in every size that ever differs.

        On TensorFlow, Keras takes each size in which the first two batches agree to be the same in all.
        """
        first_steps: dict[int, int] = {}
        for index in range(len(self)):
            first_steps.setdefault(self._batches.bucket_of(self.epoch * len(self) + index), index)
            if len(first_steps) == len(self._batches.buckets):
                break
        sizes = {index: self._sizes(bucket) for bucket, index in first_steps.items()}
        varies = np.ptp(list(sizes.values()), axis=0) > 0
        if not varies.any():
            return {}
        for first, second in itertools.combinations(sizes, 2):
            if (sizes[first] != sizes[second])[varies].all():
                order = {index: index for index in (0, 1, first, second)}
                order[0], order[first] = order[first], order[0]
                order[1], order[second] = order[second], order[1]
                return order
        raise UsageError(
            "Keras on TensorFlow infers shapes from two batches, and no two buckets differ in all the lengths that "
            "vary here. Use datapipe.load, which states its shapes, or list fewer fields."
        )

    def _sizes(self, bucket: int) -> np.ndarray:
        """Of all axes but the rows, which Keras always lets vary."""
        spec, number = self._batches.buckets[bucket]
        return np.array(
            [size for array in spec.arrays(number).values() for size in array.shape[1:]], np.int64
        )
