"""What both decoders need to make a batch's tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from datapipe.reading.spec import BatchSpec
from datapipe.reading.tf_data.stream.items import Items
from datapipe.reading.tf_data.tensors import tf


def from_bytes(
    strings: tf.Tensor, dtype: str, unit_shape: Sequence[int], count: tf.Tensor | int | None = None
) -> tf.Tensor:
    """`[...]` strings to `[..., count, *unit_shape]`, or without `count` to `[..., *unit_shape]`, zero-padded."""
    item_bytes = np.dtype(dtype).itemsize
    size = math.prod(unit_shape) * item_bytes
    axes: list[tf.Tensor | int] = list(unit_shape)
    if count is not None:
        size = count if size == 1 else count * size
        axes.insert(0, count)
    data = tf.io.decode_raw(strings, tf.uint8, fixed_length=size)
    if item_bytes > 1:
        axes.append(item_bytes)  # which the bitcast takes away
    if len(axes) != 1:
        data = tf.reshape(data, [-1, *strings.shape[1:], *axes])
    if dtype == "uint8":
        return data
    return tf.cast(data, tf.bool) if dtype == "bool" else tf.bitcast(data, dtype)


def of_bucket(values: list[int], bucket: tf.Tensor) -> tf.Tensor | int:
    """A plain number if all buckets agree, so that shapes made from it are static."""
    return values[0] if len(set(values)) == 1 else tf.gather(values, bucket)


def record_keys(items: Items, spec: BatchSpec) -> dict[str, tf.Tensor]:
    """The keys that say which records a batch holds."""
    first_ids = items.ids if spec.slots is None else items.ids[:, 0]
    keys = {"record_id": items.ids, "row_mask": first_ids >= 0}
    if spec.has_offsets:
        keys["record_offset"] = items.starts
    return keys
