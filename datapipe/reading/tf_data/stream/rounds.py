"""How `stream` reads one of our datasets: in *rounds*, each a stretch of one shard, read front to back.

Every host has its own equal range of the stored records. From the index comes a small table of how many rows
of each bucket each stretch holds. So every host can work out, in TensorFlow and without communication, how
many batches of each bucket all hosts can fill after each round.
"""

import os
import warnings
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from datapipe._core.hashing import derive
from datapipe._core.ragged import group_by, offsets_of
from datapipe.batching import Packing
from datapipe.dataset.records import as_records, record_set_of, stored_split_of
from datapipe.errors import UsageError
from datapipe.format.manifest import REMEDY
from datapipe.planning.long_records import Pieces
from datapipe.planning.packing import Packer
from datapipe.planning.quotas import RowCounts, quotas_for
from datapipe.reading.options import ReadOptions
from datapipe.reading.spec import BatchRules, BatchSpec, warn_of_losses
from datapipe.reading.tf_data.stream.decode import StoredDecoder
from datapipe.reading.tf_data.stream.items import Items, cut_items, pack_items, seed_for
from datapipe.reading.tf_data.tensors import no_autograph, tf

_MOST_ROUND_BYTES = 256 << 20


class _Stretch(NamedTuple):
    shard: int
    start: int  # stored positions
    stop: int


class StoredRounds:
    def __init__(self, path: str | os.PathLike[str], split: str, request: ReadOptions) -> None:
        opened = as_records(path, split)
        self._records = records = stored_split_of(opened)
        if records.folder.startswith("s3://"):
            raise UsageError("TensorFlow cannot read s3:// itself. Use load with shuffle_window.")
        self._rules = form = BatchRules.of(record_set_of(opened), request)
        self._slots: int | None = None
        pieces = Pieces(records.lengths, form.limit, form.shapes.too_long)
        buckets = np.searchsorted(form.lengths, pieces.lengths)
        hosts = [self._stretches(host) for host in range(request.host_count)]
        rounds = max(map(len, hosts))
        self._own = hosts[request.host_index] + [_Stretch(0, 0, 0)] * (
            rounds - len(hosts[request.host_index])
        )
        starts = [stretch.start for own in hosts for stretch in own]
        homes = np.searchsorted(starts, pieces.by_piece(records.index.positions), side="right") - 1
        members = iter(group_by(homes, len(starts)))
        self._counts = np.zeros((len(hosts), rounds, len(form.rows)), np.int64)
        self._places = [np.zeros((0, 2), np.int32)] * rounds
        for host, own in enumerate(hosts):
            for number, group in zip(range(len(own)), members):
                if isinstance(form.batching, Packing):
                    self._counts[host, number] = self._pack(group, pieces.lengths, host, number)
                else:
                    self._counts[host, number] = np.bincount(buckets[group], minlength=len(form.rows))
        counts = self._counts.sum(axis=1)
        quotas = quotas_for(
            RowCounts(counts, counts), replace(form.shapes, top_up=False), request.drop_remainder
        )
        self._batches = quotas.batches
        warn_of_losses(pieces, quotas)
        self.form = self.host_form = BatchSpec.measure(form, record_set_of(opened), pieces, self._slots)
        self.steps_per_epoch: int = int(self._batches.sum())
        self.decoder = StoredDecoder(self.form, records.framing)

    def _stretches(self, host: int) -> list[_Stretch]:
        split, edges = self._records.files, self._records.index.shard_starts.tolist()
        first, end = (split.records * h // self._rules.options.host_count for h in (host, host + 1))
        stretches = []
        for number, (shard, (low, high)) in enumerate(zip(split.shards, pairwise(edges))):
            step = -(-shard.records // -(-shard.size // _MOST_ROUND_BYTES))
            low, high = max(low, first), min(high, end)
            stretches += [_Stretch(number, at, min(at + step, high)) for at in range(low, high, step)]
        return stretches

    def _pack(self, members: np.ndarray, lengths: np.ndarray, host: int, number: int) -> int:
        """Notes the row and slot of a stretch's shortest piece, its second shortest, and so on."""
        form = self._rules
        assert isinstance(form.batching, Packing)
        sizes = form.shapes.packed_sizes(np.sort(lengths[members]), form.alignment)
        packer = Packer(sizes, form.shapes.row_capacity(form.alignment), form.shapes.slots)
        self._slots = max(self._slots or 1, packer.slots)
        if host == form.options.host_index:
            rows = packer.rows(sizes)
            row = np.repeat(np.arange(len(rows)), rows.lengths)
            self._places[number] = np.empty((len(members), 2), np.int32)
            self._places[number][rows.values] = np.stack(
                [row, np.arange(len(row)) - rows.offsets[row]], axis=1
            )
        return packer.row_count

    def check(self) -> None:
        """TensorFlow's checksums cannot tell a sound shard from the wrong one; the index can."""
        records = self._records
        firsts = [stretch.start for stretch in self._own if stretch.stop]
        records.fetcher.fetch(records.index.rows["id"][firsts].astype(np.int64))
        if self.form.options.shuffle and not records.manifest.made.get("shuffle", True):
            warnings.warn(
                f"{records.folder} was converted with --no-shuffle, and stream mixes only within shards. "
                "Use load, or convert it again.",
                stacklevel=3,
            )

    def rounds(self, epoch: Any) -> Any:
        """A dataset of `(items, the batches of each bucket that are due after them)`."""
        request = self.form.options
        hosts, count, _ = self._counts.shape
        order = tf.tile(tf.range(count)[None], [hosts, 1])
        if request.shuffle:
            order = tf.argsort(
                tf.random.stateless_uniform([hosts, count], seed_for(derive(request.seed, "shards"), epoch))
            )
        reached = tf.cumsum(tf.gather(self._counts, order, batch_dims=1), axis=1)
        ready = tf.reduce_min(reached, axis=0) // np.array(self.form.rows)
        # With a window of w, batches are due only after every w-th round; after the last, all are.
        window = request.shuffle_window or 1
        due = tf.gather(tf.pad(ready, [[1, 0], [0, 0]]), np.arange(count) // window * window)
        due = tf.concat([due, self._batches[None]], 0)
        numbered = tf.data.Dataset.from_tensor_slices((order[request.host_index], due[1:] - due[:-1]))
        return numbered.map(no_autograph(lambda number, quota: (self._read(number, epoch), quota)))

    def _digest(self, stretch: _Stretch) -> int:
        rows = self._records.index.rows[stretch.start : stretch.stop]
        return int(rows["id"].astype(np.int64) @ self._records.framing.sizes(rows["lengths"]))

    def _read(self, number: Any, epoch: Any) -> Items:
        edges = self._records.index.shard_starts
        path = tf.gather([self._records.fetcher.path(stretch.shard) for stretch in self._own], number)
        spans = np.array([(s.start - edges[s.shard], s.stop - s.start) for s in self._own], np.int64)
        # Not tf.unstack: tf.data's optimizer crashes on a count that is an op's second output.
        skip, count = tf.gather(spans[:, 0], number), tf.gather(spans[:, 1], number)
        shard = (
            tf.data.TFRecordDataset(path, buffer_size=4 << 20)
            .skip(skip)
            .take(count)
            .batch(tf.maximum(count, 1))
        )
        # TensorFlow's own error would not name the file; that of the comparison with the index does.
        nothing = tf.data.Dataset.from_tensors(tf.zeros([0], tf.string))
        examples = shard.ignore_errors(log_warning=True).concatenate(nothing).take(1).get_single_element()
        message = [path, f"is damaged, truncated or out of reach. {REMEDY}"]
        found = tf.stack([tf.size(examples, tf.int64), self.decoder.digest(examples)])
        expected = tf.stack(
            [count, tf.gather(np.array(list(map(self._digest, self._own)), np.int64), number)]
        )
        with tf.control_dependencies([tf.Assert(tf.reduce_all(tf.equal(found, expected)), message)]):
            examples = tf.identity(examples)
        items = cut_items(
            examples, tf.zeros_like(examples, tf.int64), self.decoder.lengths(examples), self.form
        )
        if self.form.slots is None:
            return items
        first, end = tf.unstack(
            tf.gather(offsets_of(np.array([len(p) for p in self._places])), [number, number + 1])
        )
        key = (
            seed_for(derive(self.form.options.seed, "slots"), epoch, number)
            if self.form.options.shuffle
            else None
        )
        return pack_items(items, tf.constant(np.concatenate(self._places))[first:end], self.form.slots, key)
