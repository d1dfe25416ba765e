"""`keras_batches`: the planned batches for Keras 3 on any backend. Keras is imported by the call."""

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
    from datapipe.reading.adapters.keras_dataset import KerasBatches

_LEAST_KERAS = (3, 16)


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
    from datapipe.reading.adapters.keras_dataset import KerasBatches

    records = as_records(path, split)
    options = ReadOptions(
        batching=batching,
        fields=fields_without_text(records.schema) if fields is None else fields,
        label=label,
        weight=weight,
        transforms=transforms,
        shuffle=shuffle,
        shuffle_window=shuffle_window,
        seed=seed,
        epochs=None,
        drop_remainder=drop_remainder,
        host_index=host_index,
        host_count=host_count,
        static_shapes=static_shapes or keras.distribution.distribution() is not None,
    )
    return KerasBatches(Batches(records, options), check_int("initial_epoch", initial_epoch, 0))
