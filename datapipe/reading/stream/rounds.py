"""Items, the future rows of batches: how a round's records are cut and packed into them, and dealt into batches."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from datapipe._core.hashing import derive
from datapipe._core.notices import warn
from datapipe.planning.pieces import crop_starts
from datapipe.reading.spec import BatchSpec
from datapipe.reading.tf.tensors import Nest, no_autograph, tf

EXAMPLE = "record/example"
"""Under this key `Items.values` has whole serialized Examples. No field can have the name."""
_MOST_TURNS = 2**24  # the rounds of one epoch that get seeds of their own
_USABLE_KEYS = {"refresh_token", "private_key"}


class Items(NamedTuple):
    """Records or windows of them. Each tensor is `[rows]`, or `[rows, slots]` when they are packed.

    Attributes:
        values: what the decoder needs. On filler, strings are empty and numbers are -1.
        ids: int64, and -1 on filler.
        starts: where in its record each item starts.
        lengths: the positions that it has of each planned field, along a further axis.
    """

    values: dict[str, tf.Tensor]
    ids: tf.Tensor
    starts: tf.Tensor
    lengths: tf.Tensor

    @staticmethod
    def filler(dtypes: dict[str, tf.DType], shape: list[int], planned: int) -> Items:
        """`dtypes` are those of the values, and `planned` is the number of lengths."""
        values = {
            key: tf.constant("" if dtype == tf.string else -1, dtype, shape) for key, dtype in dtypes.items()
        }
        starts, lengths = tf.zeros(shape, tf.int32), tf.zeros([*shape, planned], tf.int32)
        return Items(values, tf.constant(-1, tf.int64, shape), starts, lengths)

    @staticmethod
    def whole(values: dict[str, tf.Tensor], ids: tf.Tensor, lengths: tf.Tensor) -> Items:
        """One for each record."""
        return Items(values, ids, tf.zeros_like(ids, tf.int32), lengths)

    def take(self, rows: tf.Tensor) -> Items:
        return tf.nest.map_structure(lambda tensor: tf.gather(tensor, rows), self)

    def followed_by_filler(self, *others: Items) -> Items:
        """These items, then the others, then one row of filler."""
        dtypes = {key: tensor.dtype for key, tensor in self.values.items()}
        filler = Items.filler(dtypes, [1, *self.ids.shape[1:]], self.lengths.shape[-1])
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


def buckets_holding(lengths: tf.Tensor, spec: BatchSpec) -> tf.Tensor:
    """`[items, buckets]`: whether the bucket holds an item of those lengths."""
    return tf.reduce_all(lengths[:, :, None] <= np.array(spec.shapes.lengths, np.int32), axis=1)


def is_too_long(lengths: tf.Tensor, spec: BatchSpec) -> tf.Tensor:
    """For each item: whether it is above a limit, or in no bucket."""
    is_above = tf.reduce_any(lengths > np.array(spec.shapes.limits, np.int32), axis=1)
    return is_above | ~tf.reduce_any(buckets_holding(lengths, spec), axis=1)


def cut_items(records: Items, spec: BatchSpec, epoch: tf.Tensor) -> Items:
    """Does to whole records what `planning.pieces.Pieces` does."""
    mode, limits = spec.shapes.too_long, spec.shapes.limits
    items, lengths, limit = records, records.lengths[:, 0], limits[0]  # windows are of one field
    if mode == "drop":
        items = records.take(tf.where(~is_too_long(records.lengths, spec))[:, 0])
    elif mode == "split":
        windows = tf.ragged.range(tf.maximum((lengths + limit - 1) // limit, 1))
        items = records.take(windows.value_rowids())._replace(starts=windows.values * limit)
    elif mode == "crop":
        excess = tf.cast(tf.maximum(lengths - limit, 0), tf.int64)
        starts = crop_starts(records.ids, excess, epoch, spec.options.seed, spec.shapes.alignments[0])
        items = records._replace(starts=tf.cast(starts, tf.int32))
    return items._replace(lengths=tf.minimum(items.lengths - items.starts[:, None], limits))


def pack_items(items: Items, places: tf.Tensor, slots: int, seed: tf.Tensor | None) -> Items:
    """`places[k]` is the row and slot of the k-th item by `np.lexsort`. Equal ones take theirs at random."""
    count = tf.size(items.ids)
    by_length = shuffled_range(count, seed)
    for lengths in tf.unstack(items.lengths, axis=1):
        by_length = tf.gather(by_length, tf.argsort(tf.gather(lengths, by_length), stable=True))
    rows = tf.maximum(tf.reduce_max(places[:, 0]) + 1, 0)
    table = tf.tensor_scatter_nd_update(tf.fill([rows, slots], count), places, by_length)
    return items.followed_by_filler().take(table)


class Round(NamedTuple):
    """What was read of one file.

    Attributes:
        due: from which `RoundSource.quota` tells how many batches to give after this round.
        records: from which `RoundSource.with_values` takes the values that the items only point to.
    """

    items: Items
    due: Nest
    records: Nest = ()


class RoundSource(Protocol):
    """Some TFRecord files, as `stream` reads them.

    Attributes:
        spec: of this host's batches.
        dealt_rows: for each bucket, the rows that are dealt into a batch. `decode` may keep only this host's.
        value_dtypes: of `Items.values`.
        reads_ahead: whether there is the memory to read the next round while this one is in use.
    """

    spec: BatchSpec
    dealt_rows: list[int]
    value_dtypes: dict[str, tf.DType]
    reads_ahead: bool

    def rounds(self, epoch: tf.Tensor) -> tf.data.Dataset:
        """The `Round`s of an epoch."""

    def quota(self, due: Nest, counts: tf.Tensor) -> tf.Tensor:
        """The batches to give of each bucket, which has `counts` items. Filler makes up for missing ones."""

    def with_values(self, items: Items, records: Nest) -> Items:
        """The items in a form that no longer needs their round."""

    def decode(self, items: Items, bucket: tf.Tensor) -> dict[str, tf.Tensor]:
        """The padded tensors of one batch."""


class DealtRound(NamedTuple):
    """The items of a round, after those that were held over. The last is filler. `order` sorts them by bucket."""

    items: Items
    order: tf.Tensor
    records: Nest


class Dealer:
    """Gives the items of each batch, which are not yet decoded."""

    def __init__(self, source: RoundSource) -> None:
        self._source = source
        self._spec = source.spec
        self._rows = np.array(source.dealt_rows, np.int32)

    def steps(self, epoch: tf.Tensor) -> tf.data.Dataset:
        """For each batch of an epoch, its items, its bucket and the epoch."""
        slots = [] if self._spec.slots is None else [self._spec.slots]
        nothing_held = Items.filler(self._source.value_dtypes, [0, *slots], len(self._spec.shapes.lengths))

        def deal(held: Items, numbered: tuple[tf.Tensor, Round]) -> tuple[Items, Nest]:
            return self._deal(held, numbered[1], epoch, turn=numbered[0])

        def each_step(steps: tf.Tensor, dealt: DealtRound) -> tf.data.Dataset:
            # The round is captured. In each step's element, tf.data would add up all its strings' sizes each time.
            rows_of = no_autograph(lambda step: (*self._step_items(step, dealt), epoch))
            return tf.data.Dataset.from_tensor_slices(steps).map(rows_of)

        rounds = self._source.rounds(epoch).enumerate().scan(nothing_held, no_autograph(deal))
        if self._source.reads_ahead:
            rounds = rounds.prefetch(1)
        return rounds.flat_map(no_autograph(each_step))

    def _step_items(self, step: tf.Tensor, dealt: DealtRound) -> tuple[Items, tf.Tensor]:
        bucket, begin, end, missing = tf.unstack(step, 4)
        filler = tf.size(dealt.order)
        rows = tf.concat([dealt.order[begin:end], tf.fill([missing], filler)], 0)
        return self._source.with_values(dealt.items.take(rows), dealt.records), bucket

    def _deal(self, held: Items, new: Round, epoch: tf.Tensor, turn: tf.Tensor) -> tuple[Items, Nest]:
        items = held.followed_by_filler(new.items)
        order = shuffled_range(tf.shape(items.ids)[0] - 1, seed_for(self._spec, "rows", epoch, turn))
        by_bucket = tf.dynamic_partition(order, self._buckets_of(items, order), len(self._rows))
        counts = tf.stack([tf.size(members) for members in by_bucket])
        quota = self._source.quota(new.due, counts)
        steps = self._step_table(counts, quota)
        steps = tf.gather(
            steps, shuffled_range(tf.shape(steps)[0], seed_for(self._spec, "steps", epoch, turn))
        )

        used = quota * self._rows
        left_over = tf.concat([members[used[bucket] :] for bucket, members in enumerate(by_bucket)], 0)
        held = self._source.with_values(items.take(left_over), new.records)
        return held, (steps, DealtRound(items, tf.concat(by_bucket, 0), new.records))

    def _buckets_of(self, items: Items, rows: tf.Tensor) -> tf.Tensor:
        if self._spec.slots is not None:
            return tf.zeros_like(rows)
        holds = buckets_holding(tf.gather(items.lengths, rows), self._spec)
        return tf.reduce_sum(
            tf.math.cumprod(tf.cast(~holds, tf.int32), axis=1), axis=1
        )  # the first that does

    def _step_table(self, counts: tf.Tensor, quota: tf.Tensor) -> tf.Tensor:
        """For each batch: its bucket, its begin and end among the sorted items, and its filler rows."""
        batches = tf.ragged.range(quota)
        buckets = tf.cast(batches.value_rowids(), tf.int32)
        rows = tf.gather(self._rows, buckets)
        bucket_ends = tf.gather(tf.cumsum(counts), buckets)
        bucket_begins = bucket_ends - tf.gather(counts, buckets)
        begins = tf.minimum(bucket_begins + batches.values * rows, bucket_ends)
        ends = tf.minimum(begins + rows, bucket_ends)
        return tf.stack([buckets, begins, ends, rows - (ends - begins)], axis=1)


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


def out_of_reach_advice(path: str) -> str:
    """What to look at when TensorFlow cannot read a file that Python could."""
    if not path.startswith("gs://"):
        return "If the workers cannot see this path, put the dataset on a shared disk or in gs://."
    return (
        "TensorFlow signs in by itself: with the machine's service account, a service account key or a user's "
        "login, and never with federated or impersonated credentials. It cannot read a requester-pays bucket. "
        "In those cases use load, or copy the dataset first."
    )


def warn_of_unusable_credentials(path: str) -> None:
    """Only a warning, since the workers that read may have other credentials than this process."""
    if not path.startswith("gs://"):
        return
    gcloud_folder = Path(os.environ.get("CLOUDSDK_CONFIG") or "~/.config/gcloud").expanduser()
    default = gcloud_folder / "application_default_credentials.json"
    file = Path(os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or default)
    try:
        credentials = dict(json.loads(file.read_bytes()))
    except (OSError, TypeError, ValueError):
        return  # Python's client reports a file that nobody can use
    if _USABLE_KEYS.isdisjoint(credentials):
        warn(
            f"TensorFlow cannot use the credentials in {file}, which are of the type "
            f"{credentials.get('type')!r}. Unless its workers have others, stream will fail to read {path}. "
            "Use load, or sign in with a service account or as a user."
        )
