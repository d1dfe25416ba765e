"""`numpy_batches`, `torch_batches` and `keras_batches`. A framework is imported by the call that needs it."""

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from packaging.version import Version

from datapipe._core.checks import check_int
from datapipe._core.extras import require
from datapipe.dataset.records import PathOrRecords, as_records
from datapipe.errors import UsageError
from datapipe.reading.batches import Batches
from datapipe.reading.labels import fields_without_text
from datapipe.reading.loops import Epoch, Loops, ReadAhead, batch_of_step
from datapipe.reading.options import Batching, Label, ReadOptions, Transforms, Window

if TYPE_CHECKING:
    from datapipe.reading.torch import TorchBatches
if TYPE_CHECKING:
    from datapipe.reading.keras import KerasBatches
_LEAST_KERAS = (3, 16)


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


def torch_batches(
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
    host_index: int | None = None,
    host_count: int | None = None,
    workers: int = 0,
    pin_memory: bool = False,
    static_shapes: bool = False,
) -> "TorchBatches":
    """A loader of the batches of `numpy_batches` as tensors. Loop over it, or hand it to Lightning.

    Each `for` loop goes on to the next epoch. `state_dict()` and `load_state_dict(state)` resume within one, on any
    number of ranks and workers. Text stays a NumPy array of bytes objects.

    Args:
        path: the dataset's folder (local, `gs://` or `s3://`), or records or a view from `open_records`.
        split: the split to read from that folder, or a list of splits.
        batching: `Buckets`, `Packing`, or a batch size. Batch sizes are global: each rank gets a share of the rows.
        fields: the names of the fields to read; by default all.
        label: a field to set apart, a key that a transform adds, or a list of these. Each batch is then
            `(features, label, weight)`, with weight 0 on filler rows and padding.
        weight: a field that multiplies the weight: one number for each record, or for each position of the label.
        transforms: from `datapipe.transforms`, or functions from a dict of NumPy arrays to another. Workers that
            are spawned must be able to import them.
        shuffle: whether each epoch has an order of its own. If not, every loop gives the same batches.
        shuffle_window: mix only about this many shards at a time, and read them in large blocks, which the
            workers share. None mixes all records. "auto" is 4 for a
            shuffled reading from `gs://` or `s3://`, and otherwise None.
        seed: fixes the order, the crops and the draws of random transforms. Give all ranks the same.
        epochs: how many epochs one `for` loop covers, until `set_epoch` is called. None has no end.
        start_step: the first step, counted from step 0 of epoch 0.
        drop_remainder: leave out each bucket's last, partial batch.
        host_index: this process's rank. By default that of `torch.distributed` at the first batch, or 0.
        host_count: the world size, which must divide the batch sizes. By default that of `torch.distributed`, or 1.
        workers: processes that read and transform. Without any, a thread reads ahead, which is enough unless your
            own transforms are slow.
        pin_memory: put the tensors in page-locked memory, from which a GPU copies faster.
        static_shapes: complete a partial batch with filler rows, for a compiled step. Otherwise it is short, and
            only a rank with no record gets a filler row.

    Example:
        batches = datapipe.torch_batches("reads", batching=32)
        for epoch in range(3):
            for batch in batches:
                print(batch["sequence"].shape)
    """
    require("torch", "torch")
    from datapipe.reading.torch import TorchBatches

    options = ReadOptions.of(locals(), host_index=0, host_count=1)
    return TorchBatches(as_records(path, split), options, (host_index, host_count), workers, pin_memory)


def keras_batches(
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
    initial_epoch: int = 0,
    drop_remainder: bool = False,
    host_index: int = 0,
    host_count: int = 1,
    static_shapes: bool = False,
) -> "KerasBatches":
    """A `keras.utils.PyDataset` for `fit`, `evaluate` and `predict` on the TensorFlow, JAX and PyTorch backends.

    It is one epoch long, and each loop over it goes on to the next. The features are the dict of
    `numpy_batches`, so name the model's inputs for the fields.

    Args:
        path: the dataset's folder (local, `gs://` or `s3://`), or records or a view from `open_records`.
        split: the split to read from that folder, or a list of splits.
        batching: `Buckets`, `Packing`, or a batch size for one shape that fits the longest record.
        fields: the names of the fields to read. By default all but text, which only TensorFlow can hold.
        label: a field to set apart, a key that a transform adds, or a list of these for a model whose outputs
            are a dict. Batches are then `(features, label, weight)`, with weight 0 on filler rows and padding.
        weight: a field that multiplies the weight: one number for each record, or for each position of the label.
        transforms: from `datapipe.transforms`, or functions from a dict of NumPy arrays to another.
        shuffle: whether each epoch has an order of its own. If not, every loop gives the same batches, as
            `evaluate` and `predict` want them.
        shuffle_window: mix only about this many shards at a time, and read them in large blocks. None mixes all
            records. "auto" is 4 for a shuffled reading from `gs://` or `s3://`, and otherwise None.
        seed: fixes the order, the crops and the draws of random transforms.
        initial_epoch: the epoch to begin with. To resume, pass the same number to `fit`.
        drop_remainder: leave out each bucket's last, partial batch.
        host_index: which of the hosts this is. It gets that one of `host_count` equal runs of rows.
        host_count: how many hosts share each batch. Give their Keras distribution `auto_shard_dataset=False`.
        static_shapes: complete a partial batch with filler rows, as under a Keras distribution. Otherwise it is
            short, which costs a compiled step one more shape, and only a host with no record gets a filler row.

    Example:
        model.fit(datapipe.keras_batches("digits", batching=32, label="label"), epochs=5)
        model.evaluate(datapipe.keras_batches("digits", "test", batching=32, label="label", shuffle=False))
    """
    keras = require("keras", "keras")
    if Version(keras.__version__).release < _LEAST_KERAS:
        raise UsageError(
            f"Keras {keras.__version__} would feed a model the values of a batch in sorted order, whatever its inputs "
            "are called. Upgrade to Keras 3.16 or later."
        )
    from datapipe.reading.keras import KerasBatches

    records = as_records(path, split)
    options = ReadOptions.of(
        locals(),
        fields=fields_without_text(records.schema) if fields is None else fields,
        epochs=None,
        static_shapes=static_shapes or keras.distribution.distribution() is not None,
    )
    return KerasBatches(Batches(records, options), check_int("initial_epoch", initial_epoch, 0))
