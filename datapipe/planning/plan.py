"""The plan: seed and step fix the shape and the records of every global batch.

The order that this module gives is part of the interface, since checkpoints resume on it.
"""

import threading
from dataclasses import dataclass

import numpy as np

from datapipe._core.hashing import derive, permutation, scramble
from datapipe._core.ragged import Ragged, offsets_of
from datapipe.batching import Buckets, Packing
from datapipe.errors import UsageError
from datapipe.planning.lanes import Lanes
from datapipe.planning.long_records import Pieces, round_up
from datapipe.planning.packing import Packer


def shapes_of(batching: Buckets | Packing) -> list[tuple[int, int]]:
    """`(global rows, length)` of each bucket."""
    if isinstance(batching, Packing):
        return [(batching.batch_size, batching.length)]
    return list(zip(batching.batch_sizes, batching.lengths))


def cut(lengths: np.ndarray, batching: Buckets | Packing) -> Pieces:
    limit = batching.length if isinstance(batching, Packing) else batching.max_length
    return Pieces(lengths, limit or 0, batching.too_long)


def packed_sizes(lengths: np.ndarray, gap: int, alignment: int) -> np.ndarray:
    """The positions that pieces take in a packed row, with the gap that follows each."""
    return round_up(np.maximum(lengths, 1), alignment) + round_up(gap, alignment)


def packer_for(members: np.ndarray, lengths: np.ndarray, packing: Packing, alignment: int) -> Packer:
    sizes = packed_sizes(lengths[members], packing.gap, alignment)
    return Packer(members, sizes, packing.length + round_up(packing.gap, alignment))


def group_by(labels: np.ndarray, count: int) -> list[np.ndarray]:
    """The rising indices at which each label from 0 to `count - 1` stands."""
    labels = labels.astype(np.min_scalar_type(count), copy=False)
    dtype = np.int32 if len(labels) < 2**31 else np.int64
    if count <= 16:  # as fast as sorting, without its 16 bytes for each record
        return [np.flatnonzero(labels == label).astype(dtype) for label in range(count)]
    order = np.argsort(labels, kind="stable").astype(dtype)
    return np.split(order, np.cumsum(np.bincount(labels, minlength=count))[:-1])


def batches_for(counts: np.ndarray, rows: np.ndarray, drop_remainder: bool) -> np.ndarray:
    """Batches of each bucket, when reader `r` has `counts[r, bucket]` items and fills `rows[bucket]`."""
    batches = counts.min(axis=0) // rows if drop_remainder else -(-counts.max(axis=0) // rows)
    if not batches.any():
        raise UsageError(
            "With drop_remainder=True no bucket fills a single batch. Use smaller batches, or keep the remainder."
        )
    return batches


@dataclass(frozen=True)
class _Epoch:
    tables: list[np.ndarray]  # for each bucket, the items of its batches: [batches, rows], -1 for filler
    buckets: np.ndarray  # for each step, its bucket
    batches: np.ndarray  # and its row in that bucket's table
    packed: Ragged | None  # when packing, an item is a row of this; otherwise it is a piece


class Plan:
    """Assigns pieces of records to the rows of every step.

    Args:
        lengths: by record id.
        alignment: packed pieces start at multiples of this.
        lanes: with `positions`, each record's place in storage, keeps reads local; see `Lanes`.
    """

    def __init__(
        self,
        lengths: np.ndarray,
        batching: Buckets | Packing,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_remainder: bool = False,
        alignment: int = 1,
        lanes: Lanes | None = None,
        positions: np.ndarray | None = None,
    ) -> None:
        self.pieces = cut(lengths, batching)
        self.shapes = shapes_of(batching)
        self._shuffle, self._seed, self._lanes = shuffle, seed, lanes
        self._lane_count = lanes.count if lanes else 1
        self._lane_of_block = lanes.lane_of_block if lanes else np.zeros(1, np.int64)
        self.blocks = np.zeros(len(self.pieces), np.uint8)
        if lanes and positions is not None:
            self.blocks = lanes.block_of(self.pieces.by_piece(positions)).astype(np.uint32)
        self._packers: list[Packer] = []
        self.members: list[np.ndarray] = []
        if isinstance(batching, Packing):
            blocks = group_by(self.blocks, len(self._lane_of_block))
            self._packers = [packer_for(block, self.pieces.lengths, batching, alignment) for block in blocks]
            self.members = [np.concatenate(blocks)]
            rows = [packer.row_count for packer in self._packers]
            counts = np.bincount(self._lane_of_block, rows, self._lane_count).astype(np.int64)[:, None]
        else:
            self.members = group_by(np.searchsorted(batching.lengths, self.pieces.lengths), len(self.shapes))
            counts = np.stack([self._per_lane(self.blocks[members]) for members in self.members], axis=1)
        self.slots = max((packer.slots for packer in self._packers), default=None)
        self.items = counts.sum(axis=0)
        self.batches = batches_for(counts, np.array(self.shapes)[:, 0] // self._lane_count, drop_remainder)
        self.steps_per_epoch = int(self.batches.sum())
        self._drop_remainder = drop_remainder
        self._epochs: dict[int, _Epoch] = {}
        self._lock = threading.Lock()

    def _per_lane(self, blocks: np.ndarray) -> np.ndarray:
        if self._lanes is None:
            return np.array([len(blocks)])
        return np.bincount(self._lane_of_block[blocks], minlength=self._lane_count)

    def step(self, step: int, host_index: int = 0, host_count: int = 1) -> tuple[int, np.ndarray]:
        """The bucket of a step and the pieces in a host's rows: `[rows]` or `[rows, slots]`, -1 for none."""
        number, within = divmod(step, self.steps_per_epoch)
        epoch = self._epoch(number)
        bucket = int(epoch.buckets[within])
        items = epoch.tables[bucket][epoch.batches[within]].reshape(host_count, -1)[host_index]
        if epoch.packed is None:
            return bucket, items.astype(np.int64)
        starts = epoch.packed.offsets[items]
        widths = np.where(items >= 0, epoch.packed.offsets[items + 1] - starts, 0)
        slots = np.arange(self.slots or 0)
        pieces = epoch.packed.values.take(starts[:, None] + slots, mode="clip").astype(np.int64)
        return bucket, np.where(slots < widths[:, None], pieces, -1)

    def _epoch(self, number: int) -> _Epoch:
        with self._lock:
            if number not in self._epochs:
                # Readers that run ahead straddle two epochs at most.
                self._epochs = {n: epoch for n, epoch in self._epochs.items() if abs(n - number) == 1}
                self._epochs[number] = self._lay_out(derive(self._seed, number) if self._shuffle else None)
            return self._epochs[number]

    def _lay_out(self, key: int | None) -> _Epoch:
        packed, members, blocks = None, self.members, self.blocks
        if self._packers:
            packed, blocks = self._pack(key)
            members = [np.arange(len(packed), dtype=packed.values.dtype)]
        windows = self._lanes.windows(key) if self._lanes else None
        tables = []
        for bucket, items in enumerate(members):
            if key is not None:
                items = items[permutation(len(items), derive(key, "bucket", bucket))]
            if windows is not None:
                turn = self._lane_of_block * len(windows) + windows
                items = items[np.argsort(turn[blocks[items]], kind="stable")]
            tables.append(self._deal(items, self._per_lane(blocks[items]), bucket))
        buckets = np.repeat(np.arange(len(tables)), self.batches)
        batches = np.arange(len(buckets)) - offsets_of(self.batches)[buckets]
        if self._lanes:
            # All buckets move through the lanes at the same pace, so that they need the same blocks.
            jitter = scramble(np.arange(len(buckets)), key or 0) >> np.uint64(40)
            order = np.argsort(
                ((batches << 24) + jitter.astype(np.int64)) // self.batches[buckets], kind="stable"
            )
        elif key is None:
            order = np.argsort(np.concatenate([table[:, 0] for table in tables]))
        else:
            order = permutation(len(buckets), derive(key, "steps"))
        return _Epoch(tables, buckets[order], batches[order], packed)

    def _pack(self, key: int | None) -> tuple[Ragged, np.ndarray]:
        """This epoch's rows, and the block that each lies in."""
        allowed = None
        if self._lanes is None:
            size = self.shapes[0][0]
            fewest = self.steps_per_epoch * size - (0 if self._drop_remainder else size - 1)
            allowed = range(fewest, fewest + size)
        parts = [
            packer.rows(None if key is None else derive(key, "block", block), allowed)
            for block, packer in enumerate(self._packers)
        ]
        widths = np.concatenate([part.lengths for part in parts])
        packed = Ragged(np.concatenate([part.values for part in parts]), offsets_of(widths))
        return packed, np.repeat(np.arange(len(parts)), [len(part) for part in parts])

    def _deal(self, items: np.ndarray, per_lane: np.ndarray, bucket: int) -> np.ndarray:
        """Each lane's items go, in order, into that lane's run of rows in the bucket's batches."""
        batches, rows = int(self.batches[bucket]), self.shapes[bucket][0]
        run = rows // self._lane_count
        table = np.full((self._lane_count, batches * run), -1, items.dtype)
        for row, own in zip(table, np.split(items, np.cumsum(per_lane)[:-1])):
            row[: len(own)] = own[: len(row)]
        return table.reshape(self._lane_count, batches, run).swapaxes(0, 1).reshape(batches, rows)
