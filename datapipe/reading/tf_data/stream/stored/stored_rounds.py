"""The rounds of one of our datasets, and the batches that are due after each."""

from __future__ import annotations

import numpy as np

from datapipe._core.ragged import offsets_of
from datapipe.errors import UsageError
from datapipe.reading.tf_data.stream.credentials import warn_of_unusable_credentials
from datapipe.reading.tf_data.stream.deal import Round
from datapipe.reading.tf_data.stream.items import EXAMPLE, Items, cut_items, pack_items, seed_for
from datapipe.reading.tf_data.stream.stored.example_layout import ExampleLayout
from datapipe.reading.tf_data.stream.stored.record_windows import RecordWindows
from datapipe.reading.tf_data.stream.stored.stored_decoder import StoredDecoder
from datapipe.reading.tf_data.stream.stored.stream_plan import StreamPlan
from datapipe.reading.tf_data.stream.stored.stretch_reader import StretchReader
from datapipe.reading.tf_data.tensors import Nest, no_autograph, tf

# A chromosome, say. No second round is read beside one that holds such a record.
_HUGE_RECORD_POSITIONS = 1 << 24


class StoredRounds:
    """A `RoundSource` for one host."""

    def __init__(self, plan: StreamPlan) -> None:
        split = plan.split
        self._plan = plan
        self._layout = ExampleLayout(split.framing)
        self._reader = StretchReader(split, plan.stretches)
        self._decoder = StoredDecoder(plan.spec, self._layout)
        cuts = plan.has_long_records and plan.spec.shapes.too_long != "drop"
        self._windows = RecordWindows(plan.spec, self._layout) if cuts else None

        self.spec = plan.spec
        self.dealt_rows = plan.spec.rows
        self.value_dtypes = self._windows.value_dtypes if self._windows else {EXAMPLE: tf.string}
        self.reads_ahead = bool(split.lengths.max() < _HUGE_RECORD_POSITIONS)
        warn_of_unusable_credentials(split.folder)
        options, shards = plan.spec.options, len(split.files.shards)
        mixes_too_little = (
            options.shuffle and options.window is None and (shards > 1 or options.host_count > 1)
        )
        if mixes_too_little and not split.is_shuffled:
            raise UsageError(
                f"{split.folder} was converted with --no-shuffle, and stream mixes only within a window of each "
                f"host's shards. Use load, or convert it again. Or choose the window: shuffle_window={shards} holds "
                "all shards in memory, and 1 suits records that were in random order already."
            )

    def rounds(self, epoch: tf.Tensor) -> tf.data.Dataset:
        order = self._order(epoch)
        own_order = order[self.spec.options.host_index]
        numbered = tf.data.Dataset.from_tensor_slices((own_order, self._batches_due(order)))
        return numbered.map(no_autograph(lambda number, due: self._read(number, due, epoch)))

    def _order(self, epoch: tf.Tensor) -> tf.Tensor:
        """`[hosts, rounds]`: the order in which each host reads its stretches."""
        hosts, rounds, _ = self._plan.row_counts.shape
        seed = seed_for(self.spec, "shards", epoch)
        if seed is None:
            return tf.tile(tf.range(rounds)[None], [hosts, 1])
        return tf.argsort(tf.random.stateless_uniform([hosts, rounds], seed))

    def _batches_due(self, order: tf.Tensor) -> tf.Tensor:
        """`[rounds, buckets]`: those that every host can fill. After the last round, all the rest."""
        rounds = self._plan.row_counts.shape[1]
        rows_so_far = tf.cumsum(tf.gather(self._plan.row_counts, order, batch_dims=1), axis=1)
        full_batches = tf.reduce_min(rows_so_far, axis=0) // np.array(self.spec.rows)
        full_before = tf.pad(full_batches, [[1, 0], [0, 0]])
        # With a window of w, batches are given only after every w-th round.
        window = self.spec.options.window or 1
        given_before = tf.gather(full_before, np.arange(rounds) // window * window)
        given_after = tf.concat([given_before[1:], self._plan.batches[None]], 0)
        return tf.cast(given_after - given_before, tf.int32)

    def _read(self, number: tf.Tensor, due: tf.Tensor, epoch: tf.Tensor) -> Round:
        examples, ids = self._reader.read(number)
        values = self._windows.pending_values(examples) if self._windows else {EXAMPLE: examples}
        records = self._windows.sources(examples) if self._windows else ()
        items = Items.whole(values, ids, self._layout.lengths(examples))
        if self._plan.has_long_records:
            items = cut_items(items, self.spec, epoch)
        if self.spec.slots is not None:
            seed = seed_for(self.spec, "slots", epoch, number)
            items = pack_items(items, self._packed_places(number), self.spec.slots, seed)
        return Round(items, due, records)

    def _packed_places(self, number: tf.Tensor) -> tf.Tensor:
        by_round = self._plan.packed_places
        offsets = tf.constant(offsets_of(np.array([len(places) for places in by_round])))
        return tf.constant(np.concatenate(by_round))[offsets[number] : offsets[number + 1]]

    def quota(self, due: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
        return due

    def with_values(self, items: Items, records: Nest) -> Items:
        return self._windows.with_values(items, records) if self._windows else items

    def decode(self, items: Items, bucket: tf.Tensor) -> dict[str, tf.Tensor]:
        return self._decoder.decode(items, bucket)
