"""`load`: the planned batches as a `tf.data.Dataset`."""

import atexit
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from datapipe.dataset.records import PathOrRecords, as_records
from datapipe.reading.batches import Batches
from datapipe.reading.options import Batching, ReadOptions, Transforms
from datapipe.reading.tf_data.tensors import cardinality, described, finished, no_autograph, tf

_AHEAD = 4


class _ExitGate:
    """The interpreter hangs if it ends while a thread of `tf.data` is in Python, so reading ahead stops first."""

    def __init__(self) -> None:
        self._closed = False
        self._inside: set[int] = set()
        self._last_seen = -1.0

    def __enter__(self) -> None:
        self._last_seen = time.monotonic()
        if self._closed:
            raise StopIteration  # TensorFlow takes this for the end of the data
        self._inside.add(threading.get_ident())

    def __exit__(self, *_: object) -> None:
        self._last_seen = time.monotonic()
        self._inside.discard(threading.get_ident())

    def close(self) -> None:
        self._closed, deadline = True, time.monotonic() + 10
        while (self._inside or time.monotonic() - self._last_seen < 0.2) and time.monotonic() < deadline:
            time.sleep(0.01)


_gate = _ExitGate()
atexit.register(_gate.close)


def load(
    path: PathOrRecords,
    split: str = "train",
    *,
    batching: Batching,
    fields: Sequence[str] | None = None,
    label: str | None = None,
    transforms: Transforms = (),
    shuffle: bool = True,
    shuffle_window: int | None = None,
    seed: int = 0,
    epochs: int | None = 1,
    start_step: int = 0,
    drop_remainder: bool = False,
    host_index: int = 0,
    host_count: int = 1,
) -> Any:
    """Padded batches of a few static shapes, with each record once per epoch, as a `tf.data.Dataset`.

    A batch is a dict of each field, `<field>_length` for the variable-length ones, `record_id` and `row_mask`.
    It is read by Python inside the pipeline; where that cannot run, use `stream`.

    Args:
        batching: `Buckets`, `Packing`, or a batch size for one shape that fits the longest record.
        fields: those to read; by default all.
        label: gives `(features, label, weight)` for Keras, with weight 0 on filler rows and padding. Keras
            heeds it in `weighted_metrics`, not in `metrics`.
        transforms: from `datapipe.transforms`, or functions from a batch's dict to a dict.
        shuffle_window: mix only about this many shards at a time and read them in large blocks, for object
            stores and slow disks. Without `shuffle` the order is then by storage, not by id.
        epochs: counted from step 0; None has no end. Each pass over the dataset gives the same batches,
            so for Keras's epochs pass None here, and the dataset's `steps_per_epoch` there.
        start_step: resumes there at once, on any number of hosts.
        drop_remainder: leave out each bucket's last, partial batch instead of completing it with filler rows.
        host_index: batch sizes are global, and this host gets this one of `host_count` equal runs of rows.
    """
    options = ReadOptions(
        batching=batching,
        fields=fields,
        label=label,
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
    reader = Batches(as_records(path, split), options)
    form = reader.spec
    specs = [form.arrays(bucket) for bucket in range(len(form.rows))]
    dtypes = [tf.as_dtype(spec.dtype) for spec in specs[0].values()]
    unused = [
        {key: np.zeros((0, *s.shape), t.as_numpy_dtype) for (key, s), t in zip(own.items(), dtypes)}
        for own in specs
    ]

    def read(number: np.int64) -> list[Any]:
        steps = reader.steps_of(int(number))
        with _gate:
            epoch, buckets, stacks = reader.read_group(range(max(steps.start, start_step), steps.stop))
        arrays = (stacks.get(bucket, empty)[key] for bucket, empty in enumerate(unused) for key in empty)
        return [np.int64(epoch), np.array(buckets, np.int64), *arrays]

    def fetch(number: Any) -> Any:
        return tuple(tf.numpy_function(read, [number], [tf.int64] * 2 + dtypes * len(specs), stateful=False))

    def deal(epoch: Any, buckets: Any, *arrays: Any) -> Any:
        """The group's batches in step order, with no function called for each."""
        tensors = iter(arrays)
        stacks = [
            {key: tf.ensure_shape(next(tensors), [None, *spec.shape]) for key, spec in own.items()}
            for own in specs
        ]
        slices = tf.data.Dataset.from_tensor_slices
        batches, *others = map(slices, stacks)
        if others:  # choosing costs a millisecond for each group, even among one
            order = slices(tf.reshape(buckets, [-1]))
            batches = tf.data.Dataset.choose_from_datasets([batches, *others], order)
        return (
            tf.data.Dataset.zip((batches, tf.data.Dataset.from_tensors(epoch).repeat()))
            if finishing
            else batches
        )

    finishing = bool(form.options.transforms or label)
    end = 2**62 if reader.steps is None else reader.group_of(reader.steps.stop)
    dataset = tf.data.Dataset.range(reader.group_of(start_step), end)
    dataset = dataset.map(no_autograph(fetch), reader.threads).flat_map(no_autograph(deal))
    if finishing:
        parallel = tf.data.AUTOTUNE if form.options.transforms else None
        dataset = dataset.map(
            no_autograph(lambda batch, epoch: finished(batch, form, tf.reshape(epoch, []))), parallel
        )
    dataset = dataset.apply(cardinality(reader.steps))
    return described(dataset.prefetch(_AHEAD), form, reader.steps_per_epoch)
