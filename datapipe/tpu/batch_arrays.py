"""The shapes and dtypes that a step gets from a dataset, in a form that belongs to no framework."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from datapipe.errors import UsageError
from datapipe.reading.adapters.numpy_batches import NumpyBatches, batches_behind
from datapipe.reading.tf_data.bucket_shapes import bucket_shapes_of
from datapipe.reading.tf_data.tensors import Nest, tf


@dataclass(frozen=True)
class ArrayType:
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class StepInput:
    """One bucket's batch, as one chip gets it.

    Attributes:
        arrays: `ArrayType`s in dicts and tuples.
        length: the padded length of a row, or None if the batch is not known to be one of a bucket.
        shares: how many such batches make one global batch.
    """

    arrays: Nest
    rows: int
    length: int | None = None
    shares: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.rows,) if self.length in (None, 1) else (self.rows, self.length)

    @property
    def has_whole_rows(self) -> bool:
        """A folded batch has not."""
        return any(array.shape[:1] == (self.rows,) for array in _leaves(self.arrays))

    def with_rows(self, rows: int) -> StepInput:
        def resized(array: ArrayType) -> ArrayType:
            has_rows = array.shape[:1] == (self.rows,)
            return replace(array, shape=(rows, *array.shape[1:])) if has_rows else array

        return replace(self, arrays=map_arrays(resized, self.arrays), rows=rows)


def map_arrays(function: Callable[[Any], Any], nest: Nest) -> Nest:
    """Text is left out of dicts, since it never reaches a TPU."""
    if isinstance(nest, Mapping):
        return {key: map_arrays(function, item) for key, item in nest.items() if not _is_text(item)}
    if isinstance(nest, tuple | list):
        return tuple(map_arrays(function, item) for item in nest)
    return function(nest)


def _leaves(nest: Nest) -> list[ArrayType]:
    leaves: list[ArrayType] = []
    map_arrays(leaves.append, nest)
    return leaves


def _is_text(item: object) -> bool:
    dtype = getattr(item, "dtype", None)
    return getattr(dtype, "name", dtype) in ("string", "object")


def _type_of(array: np.ndarray | tf.TensorSpec) -> ArrayType:
    if _is_text(array):
        raise UsageError("The batch has text outside its features, and a TPU takes none. Use another label.")
    if getattr(array.shape, "rank", 0) is None or None in tuple(array.shape):
        raise UsageError(
            f"A TPU needs static shapes, and the batch has an array of shape {array.shape}. Pass the dataset "
            "just as load, stream or distribute gave it, and give further steps as transforms that keep shapes "
            "static."
        )
    return ArrayType(tuple(array.shape), array.dtype.name)


def step_inputs(dataset: object) -> list[StepInput]:
    """One for each bucket, after the transforms."""
    if isinstance(dataset, NumpyBatches):
        return _numpy_inputs(dataset)
    buckets = bucket_shapes_of(dataset)
    if buckets is not None:
        return [StepInput(map_arrays(_type_of, b.specs), b.rows, b.length, b.shares) for b in buckets]
    if not hasattr(dataset, "element_spec") or not isinstance(dataset, tf.data.Dataset):
        raise UsageError(
            "dataset must come from load, stream, distribute or numpy_batches, or be a tf.data.Dataset of one "
            f"static shape. It is a {type(dataset).__name__}."
        )
    arrays = map_arrays(_type_of, dataset.element_spec)
    return [StepInput(arrays, rows=max((array.shape or (1,))[0] for array in _leaves(arrays)))]


def _numpy_inputs(dataset: NumpyBatches) -> list[StepInput]:
    """The transforms run on a batch of filler rows, such as any host may get."""
    batches = batches_behind(dataset)
    inputs = []
    for spec, postprocess in zip(batches.specs, batches.postprocessors):
        for bucket, (rows, length) in enumerate(zip(spec.rows, spec.lengths)):
            filler = {
                key: np.full(shape, b"", object) if dtype == "string" else np.zeros(shape, dtype)
                for key, (shape, dtype) in spec.arrays(bucket).items()
            }
            filler["record_id"] -= 1
            arrays = map_arrays(lambda array: _type_of(np.asarray(array)), postprocess(filler, 0))
            inputs.append(StepInput(arrays, rows, length, spec.options.host_count))
    return inputs
