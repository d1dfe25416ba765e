"""`load`: the planned batches as a `tf.data.Dataset`."""

from __future__ import annotations

import atexit
import functools
import math
import threading
import time
from collections.abc import Sequence

import numpy as np

from datapipe.dataset.records import PathOrRecords, as_records
from datapipe.reading.batches import Batches
from datapipe.reading.options import Batching, Label, ReadOptions, Transforms, Window
from datapipe.reading.spec import ArraySpec
from datapipe.reading.tf.loops import looping
from datapipe.reading.tf.shapes import BucketShape, declare_shapes, remember_shapes
from datapipe.reading.tf.tensors import Nest, no_autograph, tf

_MOST_WAIT_SECONDS = 10
# A thread is still in the interpreter for a moment after it has left the gate.
_QUIET_SECONDS = 0.2
_BATCHES_AHEAD = 4
# One-hots make a batch 16 times as large. Dealing a group costs tf.data about 2 ms, however small it is.
_MOST_GROUP_BYTES = 32 << 20


class _ExitGate:
    """A `with` block around what `tf.data`'s threads do in Python."""

    def __init__(self) -> None:
        self._closed = False
        self._inside: set[int] = set()
        self._last_seen = -_QUIET_SECONDS

    def __enter__(self) -> None:
        self._last_seen = time.monotonic()
        if self._closed:
            raise StopIteration  # TensorFlow takes this for the end of the data
        self._inside.add(threading.get_ident())

    def __exit__(self, *_: object) -> None:
        self._last_seen = time.monotonic()
        self._inside.discard(threading.get_ident())

    def close(self) -> None:
        """Lets no thread in, and waits for those that are inside."""
        self._closed = True
        deadline = time.monotonic() + _MOST_WAIT_SECONDS
        while self._is_busy() and time.monotonic() < deadline:
            time.sleep(0.01)

    def _is_busy(self) -> bool:
        return bool(self._inside) or time.monotonic() - self._last_seen < _QUIET_SECONDS


exit_gate = _ExitGate()
atexit.register(exit_gate.close)


def load(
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
) -> tf.data.Dataset:
    """The batches of `numpy_batches` as a `tf.data.Dataset`: padded to a few static shapes, each record once.

    A batch is a dict of each field, `<field>_length` for the variable-length ones, `record_id` and `row_mask`.
    Python reads it inside the pipeline. Where no Python runs, as in the tf.data service, use `stream`.
    Each loop over the dataset goes on to the next epoch. It has the attributes `steps_per_epoch` and `set_epoch(n)`,
    which a `map` on it does not pass on.

    Args:
        path: the dataset's folder (local, `gs://` or `s3://`), or records or a view from `open_records`.
        split: the split to read from that folder, or a list of splits.
        batching: `Buckets`, `Packing`, or a batch size for one shape that fits the longest record.
        fields: the names of the fields to read; by default all.
        label: a field to set apart, or a key that a transform adds. Each batch is then `(features, label,
            weight)`, with weight 0 on filler rows and padding. Keras heeds it in `weighted_metrics`, and not in
            `metrics`. For a list of names, `label` and `weight` are dicts.
        weight: a field that multiplies the weight: one number for each record, or for each position of the label.
        transforms: from `datapipe.transforms`, or functions from a dict of tensors to a dict. Applied in order.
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
        model.fit(datapipe.load("reads", batching=32, label="quality"), epochs=3)
    """
    return load_with(path, split, ReadOptions.of(locals()))


def load_with(path: PathOrRecords, split: str | Sequence[str], options: ReadOptions) -> tf.data.Dataset:
    return _Loader(Batches(as_records(path, split), options)).dataset()


class _Loader:
    """A call from `tf.data` into Python is costly, so each reads a group of steps of one epoch.

    The call gives a stack of batches for every bucket, with the leading built-in transforms applied, and the
    bucket of each step. TensorFlow then deals the batches in step order, and does the rest of the transforms.
    """

    def __init__(self, batches: Batches) -> None:
        self._batches = batches
        self._options = batches.spec.options
        self._buckets_per_spec = len(batches.spec.rows)
        self._needs_completing = any(part.needs_completing for part in batches.postprocessors)
        arrays = batches.begun_arrays
        self._shapes = [BucketShape.of(*bucket, specs) for bucket, specs in zip(batches.buckets, arrays)]
        self._keys = list(arrays[0])
        self._empty_stacks = [{key: _empty_stack(spec) for key, spec in specs.items()} for specs in arrays]
        self._group_steps = min(batches.group_steps, max(_MOST_GROUP_BYTES // batches.batch_bytes, 1))
        self._groups_per_epoch = math.ceil(batches.steps_per_epoch / self._group_steps)

    def dataset(self) -> tf.data.Dataset:
        dataset = looping(self._epochs, self._options, self._batches.steps_per_epoch)
        remember_shapes(dataset, self._final_shapes)
        return dataset

    def _epochs(self, first: tf.Tensor, stop: tf.Tensor, skipped: tf.Tensor) -> tf.data.Dataset:
        per_epoch, start = self._groups_per_epoch, first * self._batches.steps_per_epoch + skipped
        groups = tf.data.Dataset.range(first * per_epoch + skipped // self._group_steps, stop * per_epoch)
        fetched = groups.map(no_autograph(lambda number: self._fetch(number, start)), self._batches.threads)
        dataset = fetched.flat_map(no_autograph(self._deal))
        if self._needs_completing:
            parallel_calls = tf.data.AUTOTUNE if self._options.transforms else None
            dataset = dataset.map(no_autograph(self._complete), parallel_calls)
        return dataset.prefetch(_BATCHES_AHEAD)

    def _steps_of(self, group: int, start: int) -> range:
        epoch, within = divmod(group, self._groups_per_epoch)
        epoch_start = epoch * self._batches.steps_per_epoch
        first = epoch_start + within * self._group_steps
        end = min(first + self._group_steps, epoch_start + self._batches.steps_per_epoch)
        return range(max(first, start), end)

    def _read(self, number: np.int64, start: np.int64) -> list[np.ndarray]:
        with exit_gate:
            buckets, found = self._batches.stacks(self._steps_of(int(number), int(start)))
        stacks = [found.get(bucket, empty) for bucket, empty in enumerate(self._empty_stacks)]
        return [buckets, *(stack[key] for stack in stacks for key in self._keys)]

    def _fetch(self, number: tf.Tensor, start: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tuple[Nest, ...]]:
        """A group's epoch, the bucket of each step, and the stack of each bucket."""
        dtypes = [shape.specs[key].dtype for shape in self._shapes for key in self._keys]
        buckets, *tensors = tf.numpy_function(
            self._read, [number, start], [tf.int64, *dtypes], stateful=False
        )
        buckets.set_shape([None])
        unclaimed = iter(tensors)
        stacks = tuple(
            {key: tf.ensure_shape(next(unclaimed), [None, *shape.specs[key].shape]) for key in self._keys}
            for shape in self._shapes
        )
        return number // self._groups_per_epoch, buckets, stacks

    def _deal(self, epoch: tf.Tensor, buckets: tf.Tensor, stacks: tuple[Nest, ...]) -> tf.data.Dataset:
        """A group's batches in step order, with no function called for each."""
        by_bucket = [tf.data.Dataset.from_tensor_slices(stack) for stack in stacks]
        batches = by_bucket[0]
        if len(by_bucket) > 1:  # choosing costs a millisecond for each group, even among one
            order = tf.data.Dataset.from_tensor_slices(buckets)
            batches = tf.data.Dataset.choose_from_datasets(by_bucket, order)
        if not self._needs_completing:
            return batches
        epochs = tf.fill(tf.shape(buckets), epoch)
        parts = tf.cast(buckets // self._buckets_per_spec, tf.int32)
        return tf.data.Dataset.zip((batches, tf.data.Dataset.from_tensor_slices((epochs, parts))))

    def _complete(self, batch: dict[str, tf.Tensor], place: tuple[tf.Tensor, tf.Tensor]) -> Nest:
        """The parts of a mixture that share no batches are completed each by its own rules."""
        epoch, part = place
        branches = [
            functools.partial(self._complete_part, number, batch, epoch)
            for number in range(len(self._batches.specs))
        ]
        return branches[0]() if len(branches) == 1 else tf.switch_case(part, branches)

    def _complete_part(self, part: int, batch: dict[str, tf.Tensor], epoch: tf.Tensor | int) -> Nest:
        first = part * self._buckets_per_spec
        # Copies, so that one branch's sizes are not declared for the others.
        batch = {key: tf.identity(tensor) for key, tensor in batch.items()}
        batch = declare_shapes(batch, self._shapes[first : first + self._buckets_per_spec])
        return self._batches.postprocessors[part].complete(batch, epoch)

    def _final_shapes(self) -> list[BucketShape]:
        return [
            shape.mapped(functools.partial(self._complete_part, bucket // self._buckets_per_spec, epoch=0))
            for bucket, shape in enumerate(self._shapes)
        ]


def _empty_stack(spec: ArraySpec) -> np.ndarray:
    return np.zeros((0, *spec.shape), tf.as_dtype(spec.dtype).as_numpy_dtype)
