"""The static shapes of each bucket of a dataset. Its `element_spec` has only the sizes that all buckets share."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from datapipe.reading.spec import ArraySpec, BatchSpec
from datapipe.reading.tf_data.tensors import Nest, tf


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
