"""The plan: seed and step fix the shape and the records of every global batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from datapipe._core.hashing import derive, permutation, scramble
from datapipe._core.ragged import Ragged, offsets_of, ranks_in_runs
from datapipe._core.threads import ForkSafeLock
from datapipe.planning.lanes import Lanes
from datapipe.planning.pieces import Pieces
from datapipe.planning.rows import PackedRows, PaddedRows
from datapipe.planning.sampler import Weights
from datapipe.planning.shapes import Shapes

PLAN_VERSION = 2
"""Saved positions hold this. Raise it with any change to which records a step has, or to their random draws."""

_JITTER_BITS = 24


class PlannedSteps(NamedTuple):
    """Some steps on one host.

    Attributes:
        buckets: the bucket of each step.
        tables: for each of those buckets, the visits in its steps, and -1 where there is none:
            `[steps, rows]`, or `[steps, rows, slots]` when packing.
    """

    buckets: list[int]
    tables: dict[int, np.ndarray]


@dataclass(frozen=True)
class _EpochLayout:
    tables: list[np.ndarray]  # for each bucket, the rows of its batches: [batches, rows], -1 for filler
    buckets: np.ndarray  # for each step, its bucket
    batches: np.ndarray  # and its place in that bucket's table
    packed: Ragged | None  # when packing, the visits in each row; otherwise a row is a visit


class Plan:
    """Assigns pieces of records to the rows of every step. It is safe in several threads.

    Args:
        weights: how often each record comes in an epoch; by default once.
        lanes: keep reads local. With weights or `top_up` they must be even.

    Attributes:
        visits: tells the piece and the repeat of the numbers that `steps` gives.
        slots: the most pieces in a packed row, or None if nothing is packed.
        packed_rows: the most that an epoch has, or None if nothing is packed.
        quotas: the batches of each bucket.
    """

    def __init__(
        self,
        pieces: Pieces,
        shapes: Shapes,
        *,
        weights: Weights | None = None,
        lanes: Lanes | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_remainder: bool = False,
    ) -> None:
        self.pieces = pieces
        self.shapes = shapes
        self._lanes = lanes
        self._shuffle = shuffle
        self._seed = seed
        rows = PackedRows if shapes.packed else PaddedRows
        self._source = rows(pieces, shapes, weights, lanes, seed, drop_remainder)
        self.visits = self._source.visits
        self.slots = self._source.slots
        self.packed_rows = self._source.packed_rows
        self.quotas = self._source.quotas
        self.steps_per_epoch = int(self.quotas.batches.sum())
        self._epochs: dict[int, _EpochLayout] = {}
        self._lock = ForkSafeLock()

    def steps(self, epoch: int, steps: np.ndarray, host_index: int = 0, host_count: int = 1) -> PlannedSteps:
        """A host's rows of some steps, which count from the start of their epoch."""
        planned = self._epoch(epoch)
        buckets = planned.buckets[steps]
        batches = planned.batches[steps]
        tables = {}
        for bucket in dict.fromkeys(buckets.tolist()):
            table = _rows_of_host(planned.tables[bucket], host_index, host_count)
            rows = table[batches[buckets == bucket]].astype(np.int64)
            tables[bucket] = rows if planned.packed is None else self._unpack(planned.packed, rows)
        return PlannedSteps(buckets.tolist(), tables)

    def buckets(self, epoch: int, steps: np.ndarray) -> np.ndarray:
        return self._epoch(epoch).buckets[steps]

    def block_use(self, epoch: int, host_index: int, host_count: int) -> tuple[np.ndarray, np.ndarray]:
        """For each block of the lanes: its turn in an epoch, and how many pieces a host takes from it."""
        assert self._lanes is not None
        planned = self._epoch(epoch)
        reads = np.zeros(self._lanes.block_count, np.int64)
        for table in planned.tables:
            rows = _rows_of_host(table, host_index, host_count)
            rows = rows[rows >= 0]
            visits = rows if planned.packed is None else planned.packed[rows].values
            reads += np.bincount(self._blocks_of(visits), minlength=len(reads))
        return self._lanes.turns(self._key(epoch)), reads

    def _blocks_of(self, visits: np.ndarray) -> np.ndarray:
        assert self._lanes is not None
        return self._lanes.blocks[self.pieces.records(self.visits.piece(visits))]

    def _key(self, epoch: int) -> int | None:
        return derive(self._seed, epoch) if self._shuffle else None

    def _unpack(self, packed: Ragged, rows: np.ndarray) -> np.ndarray:
        starts = packed.offsets[rows].reshape(-1)
        widths = np.where(rows.reshape(-1) >= 0, packed.offsets[rows + 1].reshape(-1) - starts, 0)
        slots, table = ranks_in_runs(widths), np.full((len(starts), self.slots or 0), -1)
        table[np.arange(len(starts)).repeat(widths), slots] = packed.values[starts.repeat(widths) + slots]
        return table.reshape(*rows.shape, -1)

    def _epoch(self, number: int) -> _EpochLayout:
        with self._lock:
            if number not in self._epochs:
                # Readers that run ahead straddle two epochs at most.
                self._epochs = {n: epoch for n, epoch in self._epochs.items() if abs(n - number) == 1}
                self._epochs[number] = self._lay_out(number)
            return self._epochs[number]

    def _lay_out(self, number: int) -> _EpochLayout:
        key = self._key(number)
        by_bucket, packed = self._source.of_epoch(number, key)
        batches = _batches_of_epoch(self.quotas.batches, np.array([len(rows) for rows in by_bucket]))
        tables = [
            _deal(by_lane, count, size)
            for by_lane, count, size in zip(
                self._by_lane(by_bucket, packed, key), batches.tolist(), self.shapes.batch_sizes
            )
        ]
        order = self._order_of_steps(tables, batches, key)
        bucket_of_step = np.repeat(np.arange(len(tables)), batches)[order]
        return _EpochLayout(tables, bucket_of_step, ranks_in_runs(batches)[order], packed)

    def _by_lane(
        self, by_bucket: list[np.ndarray], packed: Ragged | None, key: int | None
    ) -> Iterator[list[np.ndarray]]:
        """For each bucket, the rows of each lane. Without lanes, all are in one."""
        if self._lanes is None:
            yield from ([rows] for rows in by_bucket)
            return
        turns = self._lanes.turns(key)
        for rows in by_bucket:
            first_visits = rows if packed is None else packed.values[packed.offsets[rows]]
            yield self._lanes.arrange(rows, self._blocks_of(first_visits), turns)

    def _order_of_steps(self, tables: list[np.ndarray], batches: np.ndarray, key: int | None) -> np.ndarray:
        """The order in which the batches come, counted through the tables of all buckets."""
        if self._lanes is not None:
            # All buckets move through the lanes at the same pace, so that they need the same blocks.
            jitter = scramble(np.arange(self.steps_per_epoch), key or 0) >> np.uint64(64 - _JITTER_BITS)
            in_bucket = (ranks_in_runs(batches) << _JITTER_BITS) + jitter.astype(np.int64)
            return np.argsort(in_bucket // np.repeat(batches, batches), kind="stable")
        if key is None:
            first_rows = np.concatenate([table[:, 0] for table in tables])
            return np.argsort(first_rows, kind="stable")
        order = permutation(self.steps_per_epoch, derive(key, "steps"))
        # A bucket's partial batch comes after its others, where frameworks expect a short one.
        for table, (first, stop) in zip(tables, pairwise(offsets_of(batches).tolist())):
            if len(table) and table[-1, -1] < 0:
                steps = np.flatnonzero((order >= first) & (order < stop))
                order[steps[order[steps].argmax()]], order[steps[-1]] = order[steps[-1]], stop - 1
        return order


def _rows_of_host(table: np.ndarray, host_index: int, host_count: int) -> np.ndarray:
    rows = table.shape[1] // host_count
    return table[:, host_index * rows : (host_index + 1) * rows]


def _batches_of_epoch(quotas: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A bucket for which the sampler picked fewer rows than it has steps gives those to the fullest buckets."""
    batches = np.minimum(quotas, rows)
    for _ in range(quotas.sum() - batches.sum()):
        batches[np.argmax(rows - batches)] += 1
    return batches


def _deal(by_lane: list[np.ndarray], batches: int, batch_size: int) -> np.ndarray:
    """`[batches, batch_size]`: each lane's rows go, in order, into that lane's run of each batch."""
    run = batch_size // len(by_lane)
    lanes = np.full((len(by_lane), batches * run), -1, by_lane[0].dtype)
    for lane, rows in zip(lanes, by_lane):
        lane[: len(rows)] = rows[: len(lane)]
    table = lanes.reshape(len(by_lane), batches, run).swapaxes(0, 1).reshape(batches, batch_size)
    if batches and table[-1].max() < 0:
        _fill_empty_batches(table)
    return table


def _fill_empty_batches(table: np.ndarray) -> None:
    """A small sample can leave whole batches empty, on which a mean loss is NaN. The fullest give them half."""
    while True:
        counts = (table >= 0).sum(axis=1)
        empty = np.flatnonzero(counts == 0)
        fullest = np.argsort(counts, kind="stable")[::-1][: len(empty)]
        fullest = fullest[counts[fullest] > 1]
        if not len(fullest):
            return
        rows = table[fullest]
        moved = (rows >= 0) & (np.cumsum(rows >= 0, axis=1) % 2 == 0)
        table[empty[: len(fullest)]] = np.where(moved, rows, -1)
        table[fullest] = np.where(moved, -1, rows)
