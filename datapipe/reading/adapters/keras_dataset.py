"""The dataset that `keras_batches` gives."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from datapipe._core.notices import warn
from datapipe._core.threads import ForkSafeLock
from datapipe.errors import UsageError
from datapipe.reading.adapters.read_ahead import ReadAhead
from datapipe.reading.batches import Batches


class KerasBatches(keras.utils.PyDataset):
    """One epoch's batches by index.

    Attributes:
        epoch: the epoch that they are of.
        steps_per_epoch: their number.
    """

    def __init__(self, batches: Batches, epoch: int) -> None:
        super().__init__()
        self.steps_per_epoch = batches.steps_per_epoch
        self._batches = batches
        self._lock = ForkSafeLock()
        options = batches.spec.options
        distribution = keras.distribution.distribution()
        if (
            getattr(distribution, "auto_shard_dataset", False)
            and getattr(distribution, "num_data_shards", 1) > 1
        ):
            raise UsageError(
                "Keras would deal whole batches to the hosts, which would then have different shapes in one step. "
                "Give the distribution auto_shard_dataset=False, and pass host_index and host_count."
            )
        on_one_device = options.host_count == 1 and distribution is None
        self._drops_filler = not options.shuffle and on_one_device
        self._warns_of_jumps = options.shuffle_window is not None
        self._begin_epoch(epoch)

    def __repr__(self) -> str:
        return f"<the {len(self):,} batches of epoch {self.epoch} of {self._batches.records!r}>"

    def __len__(self) -> int:
        return self.steps_per_epoch

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Any:
        number = operator.index(index)
        if not -len(self) <= number < len(self):
            raise IndexError(f"There is no batch {number}: an epoch has {len(self):,}.")
        number %= len(self)
        with self._lock:
            step = self.epoch * len(self) + self._moved.get(number, number)
            batch = self._read(step)
            self._note_order(number)
        if self._drops_filler:
            indices = self._batches.indices(step)
            is_real = indices.reshape(len(indices), -1).max(axis=1) >= 0
            if is_real.any() and not is_real.all():
                batch = keras.tree.map_structure(lambda values: _rows_of(values, is_real), batch)
        return batch

    def on_epoch_end(self) -> None:
        """Goes on to the next epoch, unless Keras has only looked at a few batches to build the model."""
        with self._lock:
            if self._is_served.all():
                self._begin_epoch(self.epoch + 1)

    def _begin_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        self._is_served = np.zeros(len(self), bool)
        self._moved = self._moves_for_tensorflow() if keras.backend.backend() == "tensorflow" else {}
        self._ahead: ReadAhead | None = None
        self._step_ahead = self._last_step = self._last_index = -1

    def _read(self, step: int) -> Any:
        """Reads ahead once Keras asks for steps in order."""
        follows_last = step == self._last_step + 1
        self._last_step = step
        if step != self._step_ahead and not follows_last:
            return self._batches[step]
        if self._ahead is None or step != self._step_ahead:
            self._ahead = ReadAhead(self._batches, range(step, (self.epoch + 1) * len(self)))
        batch = next(self._ahead)
        self._step_ahead = step + 1
        return batch

    def _note_order(self, index: int) -> None:
        if self._warns_of_jumps and index > self._last_index + 1:
            self._warns_of_jumps = False
            warn(
                "Keras asks for the batches out of order, so shuffle_window fetches its blocks many times. "
                "Pass shuffle=False to fit: the batches are shuffled already."
            )
        self._last_index = index
        self._is_served[index] = True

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


def _rows_of(values: Any, is_real: np.ndarray) -> Any:
    return values[is_real] if np.shape(values)[:1] == is_real.shape else values
