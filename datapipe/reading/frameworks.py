"""`torch_batches` and `keras_batches`. Each call imports its framework."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from packaging.version import Version

from datapipe._core.checks import check_int
from datapipe._core.extras import require
from datapipe.dataset.records import PathOrRecords, as_records
from datapipe.errors import UsageError
from datapipe.reading.batches import Batches
from datapipe.reading.labels import fields_without_text
from datapipe.reading.options import Batching, Label, ReadOptions, Transforms, Window

if TYPE_CHECKING:
    from datapipe.reading.torch import TorchBatches
if TYPE_CHECKING:
    from datapipe.reading.keras import KerasBatches
_LEAST_KERAS = (3, 16)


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
        shuffle_window: mix only about this many shards at a time, and read them in large blocks. Each worker
            fetches every block, so use few workers with it. None mixes all records. "auto" is 4 for a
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
