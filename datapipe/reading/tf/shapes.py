"""The static shapes of each bucket of a dataset, and folding them all into one."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from datapipe._core.checks import check_int
from datapipe.errors import UsageError
from datapipe.reading.spec import ArraySpec, BatchSpec
from datapipe.reading.tf.tensors import Nest, checked, pad_ends, tf

_BUCKET = "batch_bucket"


@dataclass(frozen=True)
class BucketShape:
    """One bucket's batch, as a dataset gives it.

    Attributes:
        specs: the whole batch, as `tf.TensorSpec`s.
        length: the padded length of a row.
        shares: how many such batches make one global batch.
    """

    specs: Nest
    rows: int
    length: int
    shares: int

    @staticmethod
    def of(spec: BatchSpec, bucket: int, arrays: Mapping[str, ArraySpec]) -> BucketShape:
        return BucketShape(
            tensor_specs(arrays), spec.rows[bucket], spec.lengths[bucket], spec.options.host_count
        )

    def mapped(self, function: Callable[[Nest], Nest]) -> BucketShape:
        """The shape of what `function` makes of such a batch."""
        traced = tf.function(lambda batch: function(batch), autograph=False).get_concrete_function(self.specs)
        return replace(self, specs=tf.nest.map_structure(_spec_of, traced.structured_outputs))

    def piece(self, pieces: int) -> BucketShape:
        """The shape of one of so many equal runs of rows."""

        def cut(spec: tf.TensorSpec) -> tf.TensorSpec:
            rows = None if spec.shape[0] is None else spec.shape[0] // pieces
            return tf.TensorSpec([rows, *spec.shape[1:]], spec.dtype)

        specs = tf.nest.map_structure(cut, self.specs)
        return BucketShape(specs, self.rows // pieces, self.length, self.shares * pieces)


def _spec_of(tensor: tf.Tensor) -> tf.TensorSpec:
    return tf.TensorSpec(tensor.shape, tensor.dtype)


def tensor_specs(arrays: Mapping[str, ArraySpec]) -> dict[str, tf.TensorSpec]:
    return {key: tf.TensorSpec(shape, dtype) for key, (shape, dtype) in arrays.items()}


def declare_shapes(batch: Mapping[str, tf.Tensor], buckets: Sequence[BucketShape]) -> dict[str, tf.Tensor]:
    """Tells TensorFlow each size in which these buckets agree."""
    for key, tensor in batch.items():
        shapes = [bucket.specs[key].shape for bucket in buckets]
        tensor.set_shape(functools.reduce(tf.TensorShape.most_specific_compatible_shape, shapes))
    return dict(batch)


_shapes_by_dataset: weakref.WeakKeyDictionary[object, Callable[[], list[BucketShape]]]
_shapes_by_dataset = weakref.WeakKeyDictionary()


def remember_shapes(dataset: object, find: Callable[[], list[BucketShape]]) -> None:
    """`find` is called only if the shapes are asked for, since it traces the transforms for every bucket."""
    _shapes_by_dataset[dataset] = find


def bucket_shapes_of(dataset: object) -> list[BucketShape] | None:
    """None unless the dataset is just as `load`, `stream` or `distribute` returned it."""
    try:
        find = _shapes_by_dataset[dataset]
    except (KeyError, TypeError):
        return None
    return find()


class Folding:
    """Lets one static shape carry the batches of all buckets, so that one XLA program serves them all.

    `fold` flattens each tensor into a buffer that fits every bucket, and adds the bucket's number as
    `batch_bucket`. `run` restores the shapes in the branches of a switch.

    Args:
        specs: for each bucket, its batch as fully static `tf.TensorSpec`s: a dict, or a tuple that starts
            with one. For a dataset of `load` or `stream`, use `Folding.of`.

    Example:
        dataset = datapipe.load("reads", batching=buckets, fields=["sequence"])
        folding = Folding.of(dataset)
        program = tf.function(lambda folded: folding.run(loss_of, folded), jit_compile=True)
        losses = [program(folded) for folded in dataset.map(folding.fold)]
    """

    def __init__(self, specs: Sequence[Nest]) -> None:
        self._shapes = [[spec.shape for spec in tf.nest.flatten(batch)] for batch in specs]
        every_shape = [shape for shapes in self._shapes for shape in shapes]
        if not every_shape or not all(shape.is_fully_defined() and shape.rank for shape in every_shape):
            raise UsageError(
                "Folding needs fully static shapes, each with an axis of rows, for every bucket."
            )
        self._rows = [shapes[0][0] for shapes in self._shapes]
        self._sizes = [max(shape.num_elements() for shape in shapes) for shapes in zip(*self._shapes)]

    def __repr__(self) -> str:
        return f"<Folding of {len(self._rows)} buckets, with {', '.join(map(str, self._rows))} rows>"

    @classmethod
    def of(cls, dataset: tf.data.Dataset) -> Folding:
        """The folding of a dataset's buckets.

        Args:
            dataset: just as `load` or `stream` returned it. After a `map` its buckets are no longer known.
        """
        buckets = bucket_shapes_of(dataset)
        if buckets is None:
            raise UsageError(
                "Folding.of takes a dataset straight from load or stream. Give steps as transforms."
            )
        return cls([bucket.specs for bucket in buckets])

    def fold(self, batch: Nest, pieces: int = 1) -> Nest:
        """The batch with every tensor as `[pieces, size]`, and with `batch_bucket` among its features.

        Args:
            batch: of any of the buckets. With a label it is the whole tuple.
            pieces: each holds whole rows, so that pieces can go to different replicas.
        """
        pieces = check_int("pieces", pieces)
        if any(rows % pieces for rows in self._rows):
            raise UsageError(
                f"Batches of {self._rows} rows cannot be folded into {pieces} equal pieces. Fit buckets with a "
                f"batch_multiple of {pieces} times the number of hosts."
            )
        tensors = tf.nest.flatten(batch)
        buffers = [_flattened(tensor, pieces, size // pieces) for tensor, size in zip(tensors, self._sizes)]
        folded = tf.nest.pack_sequence_as(batch, buffers)
        bucket = tf.fill([pieces], self._bucket_of(tensors))
        return _with_features(folded, {**_features_of(folded), _BUCKET: bucket})

    def _bucket_of(self, tensors: list[tf.Tensor]) -> tf.Tensor:
        sizes_by_bucket = [[size for shape in shapes for size in shape] for shapes in self._shapes]
        sizes = tf.concat([tf.shape(tensor) for tensor in tensors], 0)
        matches = tf.reduce_all(tf.equal(sizes_by_bucket, sizes), axis=1)
        bucket = tf.argmax(tf.cast(matches, tf.int32), output_type=tf.int32)
        return checked(bucket, tf.reduce_any(matches), ["This batch has the shape of none of the buckets."])

    def run(self, function: Callable[[Nest], Nest], folded: Nest) -> Nest:
        """Unfolds a batch, and gives what `function` makes of it.

        Make variables before, and update them after. An update inside `function` fails on several replicas.

        Args:
            function: takes one batch. Its results must have the same shapes for every bucket, as a loss and
                gradients do.
            folded: what `fold` gave, or some of its pieces.
        """
        features = dict(_features_of(folded))
        bucket = features.pop(_BUCKET)[0]
        batch = _with_features(folded, features)
        buffers = tf.nest.flatten(batch)
        if len(buffers) != len(self._sizes):
            raise UsageError("Folding.run needs the whole folded batch, such as (features, labels).")
        pieces = self._sizes[0] // buffers[0].shape[1]

        def branch(shapes: list[tf.TensorShape]) -> Callable[[], Nest]:
            def unfold_and_call() -> Nest:
                tensors = [_unflattened(buffer, shape, pieces) for buffer, shape in zip(buffers, shapes)]
                return function(tf.nest.pack_sequence_as(batch, tensors))

            return unfold_and_call

        return tf.switch_case(bucket, [branch(shapes) for shapes in self._shapes])


def _features_of(batch: Nest) -> dict[str, Nest]:
    return batch[0] if isinstance(batch, tuple) else batch


def _with_features(batch: Nest, features: dict[str, Nest]) -> Nest:
    return (features, *batch[1:]) if isinstance(batch, tuple) else features


def _flattened(tensor: tf.Tensor, pieces: int, size: int) -> tf.Tensor:
    flat = tf.reshape(tensor, [pieces, -1])
    room = size - tf.shape(flat)[1]
    room = checked(room, room >= 0, ["This batch has the shape of none of the buckets."])
    return tf.ensure_shape(pad_ends(flat, [0, room]), [pieces, size])


def _unflattened(buffer: tf.Tensor, shape: tf.TensorShape, pieces: int) -> tf.Tensor:
    """`buffer` has some of the `pieces` of a tensor of this shape."""
    rows = -1 if buffer.shape[0] is None else buffer.shape[0] * shape[0] // pieces
    return tf.reshape(buffer[:, : shape.num_elements() // pieces], [rows, *shape[1:]])
