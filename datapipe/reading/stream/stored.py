"""The rounds of one of our datasets: what each host reads in each, and the batches that are due after it.

Every host has its own equal range of the stored records, and reads it in stretches of one shard each. With a
small table of the rows that each stretch has for each bucket, every host can tell, in TensorFlow and without
communication, how many batches all hosts can fill after each round.

TensorFlow checks each record against its own checksum. That cannot tell a sound shard from the wrong one, or
from one that ends early, and TensorFlow's errors do not name the file.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from datapipe._core.ragged import group_by, offsets_of, ranks_in_runs
from datapipe.dataset.records import Records, record_set_of, stored_split_of
from datapipe.dataset.split import StoredSplit
from datapipe.errors import UsageError
from datapipe.format.manifest import MANIFEST, REMEDY
from datapipe.planning.packing import Packer, Sizes
from datapipe.planning.pieces import Pieces
from datapipe.planning.shapes import RowCounts, quotas_for
from datapipe.reading.options import ReadOptions
from datapipe.reading.spec import BatchSpec, check_losses
from datapipe.reading.stream.examples import FRAME_BYTES, ExampleLayout, RecordWindows, StoredDecoder
from datapipe.reading.stream.rounds import (
    EXAMPLE,
    Items,
    Round,
    cut_items,
    out_of_reach_advice,
    pack_items,
    seed_for,
    warn_of_unusable_credentials,
)
from datapipe.reading.tf.tensors import Nest, checked, no_autograph, tf
from datapipe.storage import join

_MOST_ROUND_BYTES = 256 << 20
_BUFFER_BYTES = 4 << 20
_MANIFEST_TRIES = 3  # an append may replace it during one
# A chromosome, say. No second round is read beside one that holds such a record.
_HUGE_RECORD_POSITIONS = 1 << 24


class Stretch(NamedTuple):
    """The records of one round: a range of stored positions within one shard. It may be empty."""

    shard: int
    start: int
    stop: int


class StreamPlan:
    """All hosts have the same number of rounds, and the same batches of each bucket.

    Attributes:
        stretches: this host's, in stored order.
        row_counts: `[hosts, rounds, buckets]`.
        batches: how many batches each bucket has in an epoch.
        packed_places: for each of `stretches`, the row and slot of each piece, in the order of their lengths.
            Empty unless the batching packs.
        has_long_records: whether any record is above the batching's limit.
    """

    def __init__(self, records: Records, options: ReadOptions) -> None:
        self.split = split = stored_split_of(records)
        if split.folder.startswith("s3://"):
            raise UsageError("TensorFlow cannot read s3:// itself. Use load with shuffle_window.")
        self.spec = spec = BatchSpec.of(split.schema, options, int(split.lengths.max()))
        pieces = spec.pieces_of(record_set_of(records))
        self.has_long_records = bool(pieces.long_records)

        by_host = [self._stretches_of(host) for host in range(options.host_count)]
        rounds = max(map(len, by_host))
        own = by_host[options.host_index]
        self.stretches = own + [Stretch(0, 0, 0)] * (rounds - len(own))
        self.row_counts = np.zeros((options.host_count, rounds, len(spec.rows)), np.int64)
        self.packed_places = [np.zeros((0, 2), np.int32)] * rounds
        self._slots: int | None = None
        self._count_rows(by_host, pieces)

        rows = self.row_counts.sum(axis=1)
        quotas = quotas_for(RowCounts(rows, rows), spec.shapes, options.drop_remainder)
        check_losses(pieces, quotas)
        self.batches = quotas.batches
        self.steps_per_epoch = int(self.batches.sum())
        self.spec = spec.measured(record_set_of(records), pieces, self._slots)

    def _stretches_of(self, host: int) -> list[Stretch]:
        files, hosts = self.split.files, self.spec.options.host_count
        first = files.records * host // hosts
        end = files.records * (host + 1) // hosts
        stretches = []
        for number, (shard_start, shard_end) in enumerate(pairwise(self.split.index.shard_starts.tolist())):
            shard = files.shards[number]
            step = math.ceil(shard.records / math.ceil(shard.size / _MOST_ROUND_BYTES))
            stop = min(shard_end, end)
            for start in range(max(shard_start, first), stop, step):
                stretches.append(Stretch(number, start, min(start + step, stop)))
        return stretches

    def _count_rows(self, by_host: list[list[Stretch]], pieces: Pieces) -> None:
        shapes = self.spec.shapes
        places = [(host, number) for host, own in enumerate(by_host) for number in range(len(own))]
        starts = [by_host[host][number].start for host, number in places]
        stretch_of_piece = np.searchsorted(starts, pieces.by_piece(self.split.index.positions), "right") - 1
        for (host, number), members in zip(places, group_by(stretch_of_piece, len(places))):
            lengths = pieces.lengths[:, members]
            if shapes.packed:
                self.row_counts[host, number] = self._pack(lengths, host, number)
            else:
                buckets = shapes.bucket_of(lengths)
                self.row_counts[host, number] = np.bincount(buckets, minlength=len(shapes.batch_sizes))

    def _pack(self, lengths: np.ndarray, host: int, number: int) -> int:
        """Gives the rows that a stretch's pieces need, and notes their places if the stretch is this host's."""
        sizes = Sizes(lengths[:, np.lexsort(lengths)], self.spec.shapes)
        packer = Packer(sizes, sizes.of_piece, self.spec.shapes.slots)
        self._slots = max(self._slots or 1, packer.slots)
        if host == self.spec.options.host_index:
            rows = packer.rows(sizes.of_piece)
            places = np.empty((len(sizes.of_piece), 2), np.int32)
            places[rows.values, 0] = np.repeat(np.arange(len(rows)), rows.lengths)
            places[rows.values, 1] = ranks_in_runs(rows.lengths)
            self.packed_places[number] = places
        return packer.row_count


class StretchReader:
    """Reads one host's stretches by their number."""

    def __init__(self, split: StoredSplit, stretches: Sequence[Stretch]) -> None:
        self._folder = split.folder
        self._layout = ExampleLayout(split.framing)
        self._paths = [split.frames.path(stretch.shard) for stretch in stretches]
        self._checksums = [str(split.files.shards[stretch.shard].crc32c) for stretch in stretches]
        self._offsets, self._counts, self._sizes, self._digests = np.zeros((4, len(stretches)), np.int64)
        first_ids = []
        for number, stretch in enumerate(stretches):
            rows = split.index.rows[stretch.start : stretch.stop]
            if len(rows):
                sizes = split.framing.sizes(rows["lengths"])
                self._offsets[number] = rows["offset"][0]
                self._counts[number] = len(rows)
                self._sizes[number] = sizes.sum()
                self._digests[number] = rows["id"].astype(np.int64) @ sizes
                if sizes[0] <= _BUFFER_BYTES:
                    first_ids.append(rows["id"][0])
        # A fault that is there from the start is better found now than hours into an epoch.
        for shard in sorted({stretch.shard for stretch in stretches}):
            split.files.shards[shard].check_size(split.folder)
        split.read(np.array(first_ids, np.int64), [])  # which checks them

    def read(self, number: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The stretch's serialized Examples, and their ids."""
        path = tf.gather(self._paths, number)
        count = tf.gather(self._counts, number)
        nothing = (tf.zeros([0], tf.string), tf.zeros([0], tf.int64))
        examples, ids = _attempt(lambda: self._read_unchecked(path, count, number), nothing)
        # The sum of id times size changes if a record is missing, repeated or another's.
        digest = tf.reduce_sum(ids * tf.cast(tf.strings.length(examples) + FRAME_BYTES, tf.int64))
        is_sound = tf.equal(tf.size(ids, tf.int64), count) & tf.equal(
            digest, tf.gather(self._digests, number)
        )

        # Whatever replaces a dataset removes its manifest first. So if the manifest still has the shard's
        # checksum after the shard was read, that was the planned one. Appending keeps the checksum there.
        with tf.control_dependencies([ids]):
            manifest_path = tf.identity(join(self._folder, MANIFEST))
        manifest = _attempt(lambda: tf.io.read_file(manifest_path), tf.constant(""), _MANIFEST_TRIES)
        pattern = tf.strings.join([r"(?s).*\b", tf.gather(self._checksums, number), r"\b.*"])
        is_listed = tf.strings.regex_full_match(manifest, pattern)
        is_replaced = ~is_listed & (is_sound | tf.not_equal(manifest, ""))

        replaced = (
            "is no longer the shard that this stream was planned on: the dataset has been overwritten or "
            "removed since. Make a new stream."
        )
        unsound = f"is damaged, truncated or out of reach. {out_of_reach_advice(self._folder)} {REMEDY}"
        problem = tf.where(is_replaced, replaced, unsound)
        return checked((examples, ids), is_sound & is_listed, [tf.strings.join([path, problem], " ")])

    def _read_unchecked(self, path: tf.Tensor, count: tf.Tensor, number: tf.Tensor) -> Nest:
        buffer_bytes = tf.minimum(tf.gather(self._sizes, number), _BUFFER_BYTES)
        # Only the raw op can start in the middle of a file. `skip` would read all that comes before.
        variant = tf.raw_ops.TFRecordDatasetV2(
            filenames=path,
            compression_type="",
            buffer_size=buffer_bytes,
            byte_offsets=tf.gather(self._offsets, number),
        )
        shard = tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))
        # One batch, and no `take` before it: every dataset that single records pass through costs time.
        batches = shard.batch(tf.maximum(count, 1)).take(tf.minimum(count, 1))
        examples = _first(batches, tf.zeros([0], tf.string))
        return examples, self._layout.ids(examples)


def _attempt(read: Callable[[], Nest], fallback: Nest, tries: int = 1) -> Nest:
    """What `read` gives, or else the fallback. TensorFlow logs its error.

    `ignore_errors` on a file's own dataset would try for ever to open a missing file.
    """
    results = tf.data.Dataset.range(tries).map(no_autograph(lambda _: read()))
    return _first(results.ignore_errors(log_warning=True), fallback)


def _first(dataset: tf.data.Dataset, fallback: Nest) -> Nest:
    return dataset.concatenate(tf.data.Dataset.from_tensors(fallback)).take(1).get_single_element()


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
        items = Items.whole(values, ids, self._layout.lengths(examples, self.spec.planned))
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
