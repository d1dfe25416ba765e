"""What each host finds in each of its rounds, worked out from the index in NumPy.

Every host has its own equal range of the stored records, and reads it in stretches of one shard each. With a
small table of the rows that each stretch has for each bucket, every host can tell, in TensorFlow and without
communication, how many batches all hosts can fill after each round.
"""

import math
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from datapipe._core.ragged import group_by, ranks_in_runs
from datapipe.dataset.records import Records, record_set_of, stored_split_of
from datapipe.errors import UsageError
from datapipe.planning.long_records import Pieces
from datapipe.planning.packing import Packer
from datapipe.planning.quotas import RowCounts, quotas_for
from datapipe.reading.options import ReadOptions
from datapipe.reading.spec import BatchRules, BatchSpec, check_losses

_MOST_ROUND_BYTES = 256 << 20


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
        packed_places: for each of `stretches`, the row and slot of its shortest piece, its second shortest, and
            so on. Empty unless the batching packs.
        has_long_records: whether any record is above the batching's limit.
    """

    def __init__(self, records: Records, options: ReadOptions) -> None:
        self.split = split = stored_split_of(records)
        if split.folder.startswith("s3://"):
            raise UsageError("TensorFlow cannot read s3:// itself. Use load with shuffle_window.")
        self._rules = rules = BatchRules.of(record_set_of(records), options)
        pieces = Pieces(split.lengths, rules.limit, rules.shapes.too_long)
        self.has_long_records = bool(pieces.long_records)

        by_host = [self._stretches_of(host) for host in range(options.host_count)]
        rounds = max(map(len, by_host))
        own = by_host[options.host_index]
        self.stretches = own + [Stretch(0, 0, 0)] * (rounds - len(own))
        self.row_counts = np.zeros((options.host_count, rounds, len(rules.rows)), np.int64)
        self.packed_places = [np.zeros((0, 2), np.int32)] * rounds
        self._slots: int | None = None
        self._count_rows(by_host, pieces)

        rows = self.row_counts.sum(axis=1)
        quotas = quotas_for(
            RowCounts(rows, rows), replace(rules.shapes, top_up=False), options.drop_remainder
        )
        check_losses(pieces, quotas, rules.shapes)
        self.batches = quotas.batches
        self.steps_per_epoch = int(self.batches.sum())
        self.spec = BatchSpec.measure(rules, record_set_of(records), pieces, self._slots)

    def _stretches_of(self, host: int) -> list[Stretch]:
        files, hosts = self.split.files, self._rules.options.host_count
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
        shapes = self._rules.shapes
        places = [(host, number) for host, own in enumerate(by_host) for number in range(len(own))]
        starts = [by_host[host][number].start for host, number in places]
        stretch_of_piece = np.searchsorted(starts, pieces.by_piece(self.split.index.positions), "right") - 1
        for (host, number), members in zip(places, group_by(stretch_of_piece, len(places))):
            lengths = pieces.lengths[members]
            if shapes.packed:
                self.row_counts[host, number] = self._pack(lengths, host, number)
            else:
                buckets = shapes.bucket_of(lengths)
                self.row_counts[host, number] = np.bincount(buckets, minlength=len(shapes.lengths))

    def _pack(self, lengths: np.ndarray, host: int, number: int) -> int:
        """Gives the rows that a stretch's pieces need, and notes their places if the stretch is this host's."""
        shapes, alignment = self._rules.shapes, self._rules.alignment
        sizes = shapes.packed_sizes(np.sort(lengths), alignment)
        packer = Packer(sizes, shapes.row_capacity(alignment), shapes.slots)
        self._slots = max(self._slots or 1, packer.slots)
        if host == self._rules.options.host_index:
            rows = packer.rows(sizes)
            places = np.empty((len(sizes), 2), np.int32)
            places[rows.values, 0] = np.repeat(np.arange(len(rows)), rows.lengths)
            places[rows.values, 1] = ranks_in_runs(rows.lengths)
            self.packed_places[number] = places
        return packer.row_count
