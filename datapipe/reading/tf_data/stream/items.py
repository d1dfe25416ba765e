"""What `stream` does to whole rounds in TensorFlow: cut, pack, sort into buckets, and carry the rest over.

Anything that `tf.data` does per record is slow, so every step here works on many thousands at once.
"""

from typing import Any, NamedTuple

import numpy as np

from datapipe._core.hashing import derive
from datapipe.reading.spec import BatchSpec
from datapipe.reading.tf_data.tensors import no_autograph, tf


class Items(NamedTuple):
    """The future rows of batches: `[rows]`, or `[rows, slots]` when packed, with "" for no record."""

    examples: Any  # serialized
    ids: Any  # only of records that do not hold their own
    starts: Any
    lengths: Any

    @classmethod
    def none(cls, *slots: int) -> "Items":
        return cls(*(tf.zeros([0, *slots], dtype) for dtype in (tf.string, tf.int64, tf.int32, tf.int32)))

    def take(self, rows: Any) -> "Items":
        return Items(*(tf.gather(tensor, rows) for tensor in self))


def seed_for(key: int, epoch: Any, turn: Any = 0) -> Any:
    return tf.stack(
        [tf.constant(key >> 1, tf.int64), tf.cast(epoch, tf.int64) * 2**24 + tf.cast(turn, tf.int64)]
    )


def _shuffled(count: Any, seed: Any) -> Any:
    return (
        tf.range(count) if seed is None else tf.random.experimental.stateless_shuffle(tf.range(count), seed)
    )


def cut_items(examples: Any, ids: Any, lengths: Any, form: BatchSpec) -> Items:
    """The counterpart of `planning.cutting.Pieces`."""
    items = Items(examples, ids, tf.zeros_like(lengths), lengths)
    mode, limit = form.batching.too_long, form.limit
    if mode == "drop":
        return items.take(tf.where(lengths <= limit)[:, 0])
    if mode == "split":
        windows = tf.ragged.range(tf.maximum((lengths + limit - 1) // limit, 1))
        items = items.take(windows.value_rowids())._replace(starts=windows.values * limit)
    return items._replace(lengths=tf.minimum(items.lengths - items.starts, limit))


def pack_items(items: Items, places: Any, slots: int, seed: Any) -> Items:
    """`places[k]` is the row and slot of the k-th shortest item. Items of one length take theirs at random."""
    count = tf.size(items.lengths)
    order = _shuffled(count, seed)
    order = tf.gather(order, tf.argsort(tf.gather(items.lengths, order), stable=True))
    rows = tf.reduce_max(tf.pad(places[:, 0] + 1, [[1, 0]]))
    table = tf.tensor_scatter_nd_update(tf.fill([rows, slots], count), places, order)
    return _with_filler(items, 1).take(table)


def _with_filler(items: Items, count: Any) -> Items:
    def padded(tensor: Any) -> Any:
        return tf.concat([tensor, tf.zeros([count, *tensor.shape[1:]], tensor.dtype)], 0)

    return Items(*map(padded, items))


def batch_items(rounds: Any, form: BatchSpec, epoch: Any) -> Any:
    """From one epoch's `(items, quota)` to `(one batch's items, its bucket, the epoch)`.

    A quota is the number of batches to give of each bucket, with filler if need be; -1 means all the full
    ones, and -2 all that are begun.
    """
    request, sizes = form.options, np.array(form.rows, np.int32)
    slots = [] if form.slots is None else [form.slots]

    def deal(held: Items, numbered: tuple[Any, tuple[Items, Any]]) -> tuple[Items, Any]:
        turn, (new, quota) = numbered
        items = Items(*(tf.concat(pair, 0) for pair in zip(held, new)))
        seeds = [
            seed_for(derive(request.seed, use), epoch, turn) if request.shuffle else None
            for use in ("rows", "steps")
        ]
        order = _shuffled(tf.shape(items.lengths)[0], seeds[0])
        buckets = (
            tf.zeros_like(order) if slots else tf.searchsorted(form.lengths, tf.gather(items.lengths, order))
        )
        members = tf.dynamic_partition(order, buckets, len(sizes))
        counts = tf.stack([tf.size(own) for own in members])
        quota = tf.cast(quota, tf.int32)
        quota = tf.where(quota >= 0, quota, (counts + (-1 - quota) * (sizes - 1)) // sizes)
        used = tf.minimum(counts, quota * sizes)
        batches = tf.ragged.range(quota)
        bucket = tf.cast(batches.value_rowids(), tf.int32)
        begin = tf.gather(tf.cumsum(counts, exclusive=True), bucket) + batches.values * tf.gather(
            sizes, bucket
        )
        end = tf.minimum(begin + tf.gather(sizes, bucket), tf.gather(tf.cumsum(counts), bucket))
        steps = tf.gather(tf.stack([bucket, begin, end], axis=1), _shuffled(tf.size(bucket), seeds[1]))
        rest = items.take(tf.concat([own[used[number] :] for number, own in enumerate(members)], 0))
        return rest, (items, tf.concat(members, 0), steps)

    def give(items: Items, order: Any, steps: Any) -> Any:
        def one(step: Any) -> tuple[Items, Any, Any]:
            bucket, begin, end = tf.unstack(step)
            rows = order[begin:end]
            return _with_filler(items.take(rows), tf.gather(sizes, bucket) - tf.size(rows)), bucket, epoch

        return tf.data.Dataset.from_tensor_slices(steps).map(no_autograph(one))

    return (
        rounds.enumerate()
        .scan(Items.none(*slots), no_autograph(deal))
        .prefetch(1)
        .flat_map(no_autograph(give))
    )
