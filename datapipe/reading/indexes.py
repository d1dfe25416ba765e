"""Fields that hold positions in a packed field, such as the edges of a graph. For arrays and for tensors."""

import numpy as np

from datapipe._core.arrays import Array, backend_of, is_tensor, spread
from datapipe.errors import DataError
from datapipe.reading.spec import BatchSpec
from datapipe.transforms.base import Batch
from datapipe.transforms.positions import Positions, real_values


def shifted_indexes(batch: Batch, spec: BatchSpec, columns: Array, lengths: Array) -> Batch:
    """The fields of `spec.indexes`, counted within their rows. Their padding points at a row's last position.

    Args:
        columns: `[rows, slots, planned fields]`: where in its row each record begins.
        lengths: of the records, in that shape too.
    """
    xp = backend_of(batch["record_id"])
    shifted = {}
    for name, place in spec.indexes.items():
        field, indexes = spec.by_name[name], xp.cast(batch[name], "int64")
        by_record = [batch["record_id"], columns[..., place], lengths[..., place]]
        if field.variable:
            by_record = list(map(Positions(batch, field, spec).of_record, by_record))
        ids, begins, counts = (spread(xp.cast(values, "int64"), indexes) for values in by_record)
        real = spread(real_values(batch, name, spec), indexes)
        is_outside = real & ((indexes < 0) | (indexes >= counts))
        indexes = _checked(indexes, is_outside, ids, counts, name, spec.planned[place])
        (length,) = spec.shapes.lengths[place]
        in_row = xp.where(real, indexes + begins, xp.scalar(length - 1, indexes))
        shifted[name] = xp.cast(in_row, spec.dtype_of(field))
    return shifted


def _checked(indexes: Array, is_outside: Array, ids: Array, counts: Array, name: str, target: str) -> Array:
    """An index beyond its record would silently join it to its neighbour."""
    message = (
        f"In record {{}}, {name} holds the index {{}}, and {target} has {{}} positions. Indexes count from 0 within "
        f"their own record. Correct the data, or leave {name} out of indexes."
    )
    if not is_tensor(indexes):
        if is_outside.any():
            found = [
                np.broadcast_to(values, indexes.shape)[is_outside][0] for values in (ids, indexes, counts)
            ]
            raise DataError(message.format(*found))
        return indexes
    tf = backend_of(indexes).tf
    first = tf.argmax(tf.cast(tf.reshape(is_outside, [-1]), tf.int32))
    found = [tf.reshape(tf.broadcast_to(x, tf.shape(indexes)), [-1])[first] for x in (ids, indexes, counts)]
    with tf.control_dependencies(
        [tf.Assert(~tf.reduce_any(is_outside), [tf.strings.format(message, found)])]
    ):
        return tf.identity(indexes)
