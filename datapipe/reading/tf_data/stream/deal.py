"""Dealing an epoch's rounds into batches. Items that fill no batch yet are held over for the next round."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np

from datapipe.reading.spec import BatchSpec
from datapipe.reading.tf_data.stream.items import Items, seed_for, shuffled_range
from datapipe.reading.tf_data.tensors import Nest, no_autograph, tf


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
        nothing_held = Items.filler(self._source.value_dtypes, [0, *slots])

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
        return tf.searchsorted(self._spec.lengths, tf.gather(items.lengths, rows))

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
