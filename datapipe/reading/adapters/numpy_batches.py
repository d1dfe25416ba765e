"""`numpy_batches`: the planned batches, with neither TensorFlow nor Beam."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from datapipe._core.checks import check_int
from datapipe.dataset.records import PathOrRecords, as_records
from datapipe.reading.adapters.read_ahead import NO_END, ReadAhead
from datapipe.reading.batches import Batches
from datapipe.reading.options import Batching, Label, ReadOptions, Transforms


def numpy_batches(
    path: PathOrRecords,
    split: str | Sequence[str] = "train",
    *,
    batching: Batching,
    fields: Sequence[str] | None = None,
    label: Label = None,
    weight: str | None = None,
    transforms: Transforms = (),
    shuffle: bool = True,
    shuffle_window: int | None = None,
    seed: int = 0,
    epochs: int | None = 1,
    start_step: int = 0,
    drop_remainder: bool = False,
    host_index: int = 0,
    host_count: int = 1,
) -> "NumpyBatches":
    """Padded batches of a few static shapes as NumPy arrays, with each record once in every epoch.

    A batch is a dict of each field, `<field>_length` for the variable-length ones, `record_id` and `row_mask`.
    A bucket's last batch is completed with filler rows, on which `row_mask` is false and `record_id` is -1.
    Text is an array of bytes objects. Batches are read ahead in the background.

    Args:
        path: the dataset's folder (local, `gs://` or `s3://`), or records or a view from `open_records`.
        split: the split to read from that folder, or a list of splits.
        batching: `Buckets`, `Packing`, or a batch size for one shape that fits the longest record.
        fields: the names of the fields to read; by default all.
        label: a field to set apart, or a key that a transform adds. Each batch is then `(features, label,
            weight)`, as Keras takes it. The weight is float32, and 0 on filler rows and padding. For a list of
            names, `label` and `weight` are dicts.
        weight: a field that multiplies the weight: one number for each record, or for each position of the label.
        transforms: from `datapipe.transforms`, or functions from a batch's dict to a dict. Applied in order.
        shuffle: whether each epoch has an order of its own. If not, records come by id within each bucket.
        shuffle_window: mix only about this many shards at a time, and read them in large blocks. Start with 4
            for object stores and slow disks. Without `shuffle` the order is then by storage, not by id.
        seed: fixes the order, the crops and the draws of random transforms.
        epochs: how many epochs there are, counted from step 0. None has no end.
        start_step: the first step. Reading resumes there at once, on any number of hosts.
        drop_remainder: leave out each bucket's last, partial batch instead of completing it with filler rows.
        host_index: which of the hosts this is. It gets that one of `host_count` equal runs of rows.
        host_count: how many hosts share each batch. Batch sizes are global, and it must divide them.

    Example:
        batches = datapipe.numpy_batches("reads", batching=32, seed=1)
        for epoch in range(3):
            for batch in batches.epoch(epoch):
                print(batch["sequence"].shape)
    """
    options = ReadOptions(
        batching=batching,
        fields=fields,
        label=label,
        weight=weight,
        transforms=transforms,
        shuffle=shuffle,
        shuffle_window=shuffle_window,
        seed=seed,
        epochs=epochs,
        start_step=start_step,
        drop_remainder=drop_remainder,
        host_index=host_index,
        host_count=host_count,
    )
    return NumpyBatches(Batches(as_records(path, split), options))


class NumpyBatches:
    """What `numpy_batches` gives.

    Each `for` loop starts again from `start_step`, and gives the same batches; `next` goes through them once.
    `batches[step]` is the batch of that step, counted from step 0 whatever `start_step` is.

    Attributes:
        steps_per_epoch: the number of batches in every epoch, on every host.
    """

    def __init__(self, batches: Batches) -> None:
        self._batches = batches
        self.steps_per_epoch = batches.steps_per_epoch
        self._start = batches.spec.options.start_step
        self._stop = None if batches.steps is None else batches.steps.stop
        self._iterator = iter(self)

    def __repr__(self) -> str:
        spec = self._batches.spec
        shapes = ", ".join(f"{rows} x {length}" for rows, length in zip(spec.rows, spec.lengths))
        return f"<{self.steps_per_epoch:,} batches an epoch ({shapes}) of {self._batches.records!r}>"

    def __len__(self) -> int:
        if self._batches.steps is None:
            raise TypeError("With epochs=None the batches have no end, and so no length.")
        return len(self._batches.steps)

    def __iter__(self) -> Iterator[Any]:
        return ReadAhead(self._batches, range(self._start, NO_END if self._stop is None else self._stop))

    def __next__(self) -> Any:
        return next(self._iterator)

    def __getitem__(self, step: int) -> Any:
        number = operator.index(step)
        if number < 0 and self._stop is not None:
            number += self._stop
        if number < 0:
            raise IndexError(f"There is no step {step}: steps count from 0.")
        if self._stop is not None and number >= self._stop:
            raise IndexError(
                f"There is no step {step}: the last is {self._stop - 1:,}. Raise epochs, or pass epochs=None."
            )
        return self._batches[number]

    def epoch(self, number: int) -> "Epoch":
        """The batches of one epoch, whatever `epochs` is. The epoch that holds `start_step` begins there.

        Args:
            number: the epoch, from 0.
        """
        first = check_int("The epoch", number, 0) * self.steps_per_epoch
        steps = range(first, first + self.steps_per_epoch)
        if self._start in steps:
            steps = range(self._start, steps.stop)
        return Epoch(self._batches, steps)


@dataclass(frozen=True)
class Epoch:
    """The batches of one epoch. It has a length, for progress bars."""

    _batches: Batches
    _steps: range

    def __repr__(self) -> str:
        return f"<the batches of steps {self._steps.start:,} to {self._steps.stop - 1:,}>"

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[Any]:
        return ReadAhead(self._batches, self._steps)


def batches_behind(reader: NumpyBatches) -> Batches:
    """What a dry run needs of a reader, and users do not."""
    return reader._batches
