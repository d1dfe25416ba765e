"""`numpy_batches`: the planned batches, with neither TensorFlow nor Beam."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from datapipe.dataset.records import PathOrRecords, as_records
from datapipe.reading.batches import Batches
from datapipe.reading.loops import Epoch, Loops, ReadAhead, batch_of_step
from datapipe.reading.options import Batching, Label, ReadOptions, Transforms, Window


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
    shuffle_window: Window = "auto",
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
    Text is an array of bytes objects. Each `for` loop goes on to the next epoch, and reads ahead in the background.

    Args:
        path: the dataset's folder (local, `gs://` or `s3://`), or records or a view from `open_records`.
        split: the split to read from that folder, or a list of splits.
        batching: `Buckets`, `Packing`, or a batch size for one shape that fits the longest record.
        fields: the names of the fields to read; by default all.
        label: a field to set apart, or a key that a transform adds. Each batch is then `(features, label,
            weight)`, as Keras takes it. The weight is float32, and 0 on padding and on filler rows, which then
            repeat a real row's features. For a list of names, `label` and `weight` are dicts.
        weight: a field that multiplies the weight: one number for each record, or for each position of the label.
        transforms: from `datapipe.transforms`, or functions from a batch's dict to a dict. Applied in order.
        shuffle: whether each epoch has an order of its own. If not, records come by id within each bucket, and
            every loop gives the same batches.
        shuffle_window: mix only about this many shards at a time, and read them in large blocks, which suits object
            stores and slow disks. Without `shuffle` the order is then by storage, not by id. None mixes all
            records. "auto" is 4 for a shuffled reading from `gs://` or `s3://`, and otherwise None.
        seed: fixes the order, the crops and the draws of random transforms.
        epochs: how many epochs a loop covers; the first loop counts them from step 0. None has no end.
        start_step: the first step. Reading resumes there at once, on any number of hosts.
        drop_remainder: leave out each bucket's last, partial batch instead of completing it with filler rows.
        host_index: which of the hosts this is. It gets that one of `host_count` equal runs of rows.
        host_count: how many hosts share each batch. Batch sizes are global, and it must divide them.

    Example:
        batches = datapipe.numpy_batches("reads", batching=32, seed=1)
        for epoch in range(3):
            for batch in batches:
                print(batch["sequence"].shape)
    """
    options = ReadOptions.of(locals())
    return NumpyBatches(Batches(as_records(path, split), options))


class NumpyBatches:
    """What `numpy_batches` gives.

    Each `for` loop goes on after the last one, or with `shuffle=False` repeats it. `next` goes through one loop.
    `batches[step]` is the batch of that step, counted from step 0 whatever `start_step` is.

    Attributes:
        steps_per_epoch: the number of batches in every epoch, on every host.
    """

    def __init__(self, batches: Batches) -> None:
        self._batches = batches
        self.steps_per_epoch = batches.steps_per_epoch
        self._loops = Loops(self.steps_per_epoch, batches.spec.options)
        self._iterator: Iterator[Any] | None = None

    def __repr__(self) -> str:
        spec = self._batches.spec
        shapes = ", ".join(f"{rows} x {length}" for rows, length in zip(spec.rows, spec.lengths))
        return f"<{self.steps_per_epoch:,} batches an epoch ({shapes}) of {self._batches.records!r}>"

    def __len__(self) -> int:
        """That of the next loop."""
        self._loops.whole_length()
        return len(self._loops.coming)

    def __iter__(self) -> Iterator[Any]:
        steps = self._loops.coming
        return ReadAhead(self._batches, steps, functools.partial(self._loops.note, steps))

    def __next__(self) -> Any:
        if self._iterator is None:
            self._iterator = iter(self)
        return self._iterator.__next__()  # after the built-in next, Ctrl-C could land here and drop the batch

    def __getitem__(self, step: int) -> Any:
        return batch_of_step(self._batches, step)

    def epoch(self, number: int) -> "Epoch":
        """The batches of one epoch, whatever `epochs` is. The epoch that holds `start_step` begins there.

        Args:
            number: the epoch, from 0. It does not change what the next loop over the reader gives.
        """
        return Epoch.of(self._batches, number, functools.partial(ReadAhead, self._batches))

    def set_epoch(self, epoch: int) -> None:
        """Makes the next `for` loop give that epoch, less any steps before `start_step`. Later ones go on from there.

        Args:
            epoch: from 0.
        """
        self._loops.set_epoch(epoch)
        self._iterator = None


def batches_behind(reader: NumpyBatches) -> Batches:
    """What a dry run needs of a reader, and users do not."""
    return reader._batches
