"""Items, the future rows of batches, and how a round's records are cut and packed into them."""

from __future__ import annotations

from typing import NamedTuple

from datapipe._core.hashing import derive
from datapipe.planning.long_records import crop_starts
from datapipe.reading.spec import BatchSpec
from datapipe.reading.tf_data.tensors import tf

EXAMPLE = "record/example"
"""Under this key `Items.values` has whole serialized Examples. No field can have the name."""

_MOST_TURNS = 2**24  # the rounds of one epoch that get seeds of their own


class Items(NamedTuple):
    """Records or windows of them. Each tensor is `[rows]`, or `[rows, slots]` when they are packed.

    Attributes:
        values: what the decoder needs. On filler, strings are empty and numbers are -1.
        ids: int64, and -1 on filler.
        starts: where in its record each item starts.
        lengths: the positions that it has of the length field.
    """

    values: dict[str, tf.Tensor]
    ids: tf.Tensor
    starts: tf.Tensor
    lengths: tf.Tensor

    @staticmethod
    def filler(dtypes: dict[str, tf.DType], shape: list[int]) -> Items:
        """`dtypes` are those of the values."""
        values = {
            key: tf.constant("" if dtype == tf.string else -1, dtype, shape) for key, dtype in dtypes.items()
        }
        zeros = tf.zeros(shape, tf.int32)
        return Items(values, tf.constant(-1, tf.int64, shape), zeros, zeros)

    @staticmethod
    def whole(values: dict[str, tf.Tensor], ids: tf.Tensor, lengths: tf.Tensor) -> Items:
        """One for each record."""
        return Items(values, ids, tf.zeros_like(lengths), lengths)

    def take(self, rows: tf.Tensor) -> Items:
        return tf.nest.map_structure(lambda tensor: tf.gather(tensor, rows), self)

    def followed_by_filler(self, *others: Items) -> Items:
        """These items, then the others, then one row of filler."""
        dtypes = {key: tensor.dtype for key, tensor in self.values.items()}
        filler = Items.filler(dtypes, [1, *self.ids.shape[1:]])
        return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), self, *others, filler)


def seed_for(spec: BatchSpec, use: str, epoch: tf.Tensor, turn: tf.Tensor | int = 0) -> tf.Tensor | None:
    """A stateless seed for one use in one round, or None if nothing is shuffled."""
    if not spec.options.shuffle:
        return None
    key = tf.constant(derive(spec.options.seed, use) >> 1, tf.int64)
    return tf.stack([key, tf.cast(epoch, tf.int64) * _MOST_TURNS + tf.cast(turn, tf.int64)])


def shuffled_range(count: tf.Tensor | int, seed: tf.Tensor | None, dtype: str = "int32") -> tf.Tensor:
    numbers = tf.range(count, dtype=dtype)
    return numbers if seed is None else tf.random.experimental.stateless_shuffle(numbers, seed)


def cut_items(records: Items, spec: BatchSpec, epoch: tf.Tensor) -> Items:
    """Does to whole records what `planning.long_records.Pieces` does."""
    mode, limit = spec.shapes.too_long, spec.limit
    items = records
    if mode == "drop":
        items = records.take(tf.where(records.lengths <= limit)[:, 0])
    elif mode == "split":
        windows = tf.ragged.range(tf.maximum((records.lengths + limit - 1) // limit, 1))
        items = records.take(windows.value_rowids())._replace(starts=windows.values * limit)
    elif mode == "crop":
        excess = tf.cast(tf.maximum(records.lengths - limit, 0), tf.int64)
        starts = crop_starts(records.ids, excess, epoch, spec.options.seed, spec.alignment)
        items = records._replace(starts=tf.cast(starts, tf.int32))
    return items._replace(lengths=tf.minimum(items.lengths - items.starts, limit))


def pack_items(items: Items, places: tf.Tensor, slots: int, seed: tf.Tensor | None) -> Items:
    """`places[k]` is the row and slot of the k-th shortest item. Items of one length take theirs at random."""
    count = tf.size(items.lengths)
    order = shuffled_range(count, seed)
    by_length = tf.gather(order, tf.argsort(tf.gather(items.lengths, order), stable=True))
    rows = tf.maximum(tf.reduce_max(places[:, 0]) + 1, 0)
    table = tf.tensor_scatter_nd_update(tf.fill([rows, slots], count), places, by_length)
    return items.followed_by_filler().take(table)
