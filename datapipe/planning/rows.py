"""The rows of each epoch, before they are dealt into batches: a piece in each, or several when packing.

A *visit* is one coming of a piece in an epoch, as one number: the piece, shifted left, and which repeat it is.
Without weights every piece comes once, and the visit is the piece.
"""

from typing import NamedTuple

import numpy as np

from datapipe._core.hashing import derive
from datapipe._core.ragged import Ragged, group_by, offsets_of
from datapipe.planning.lanes import Lanes
from datapipe.planning.packing import Packer
from datapipe.planning.pieces import Pieces
from datapipe.planning.sampler import Sampler, Weights, cache_slices
from datapipe.planning.shapes import RowCounts, Shapes


class Visits:
    """The visits of each epoch: those that a sampler picks, or without one each piece once."""

    def __init__(self, pieces: Pieces, sampler: Sampler | None) -> None:
        self._pieces = pieces
        self._sampler = sampler
        most_repeats = 1 if sampler is None else int(sampler.most.max()) + 1
        self._repeat_bits = (most_repeats - 1).bit_length()
        is_small = len(pieces) << self._repeat_bits < 2**31
        self._dtype: type[np.signedinteger] = np.int32 if is_small else np.int64

    def of_epoch(self, epoch: int) -> np.ndarray:
        """Rising."""
        if self._sampler is None:
            return np.arange(len(self._pieces), dtype=self._dtype)
        times = self._pieces.by_piece(self._sampler.times(epoch))
        # A piece's first visit, less its place in the result. Adding the places then counts the repeats.
        firsts = np.arange(len(times), dtype=self._dtype) << self._repeat_bits
        firsts[1:] -= np.cumsum(times[:-1], dtype=self._dtype)
        visits = np.repeat(firsts, times)
        visits += np.arange(len(visits), dtype=self._dtype)
        return visits

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """How often each piece comes in the smallest and in the largest sample."""
        if self._sampler is None:
            once = np.broadcast_to(np.int8(1), len(self._pieces))
            return once, once
        return self._pieces.by_piece(self._sampler.fewest), self._pieces.by_piece(self._sampler.most)

    def piece(self, visits: np.ndarray) -> np.ndarray:
        return visits >> self._repeat_bits if self._repeat_bits else visits

    def repeat(self, visits: np.ndarray) -> np.ndarray:
        return visits & ((1 << self._repeat_bits) - 1)


class EpochRows(NamedTuple):
    """For each bucket its rows, as numbers: visits, or when packing the rows of `packed`, which holds visits."""

    by_bucket: list[np.ndarray]
    packed: Ragged | None = None


class PaddedRows:
    """Each piece has a row to itself, in the shortest bucket that holds it."""

    slots = None

    def __init__(
        self, pieces: Pieces, shapes: Shapes, weights: Weights | None, lanes: Lanes | None, seed: int
    ) -> None:
        self._bucket_count = len(shapes.lengths)
        self._buckets = shapes.bucket_of(pieces.lengths)
        self._blocks = _blocks_of(pieces, lanes)
        sampler = None
        if weights is not None:
            # All windows of a split record but its last are in the longest bucket.
            strata = pieces.of_last_piece(self._buckets, missing=self._bucket_count)
            sampler = Sampler(weights, strata, pieces.per_record(), seed)
        self.visits = Visits(pieces, sampler)
        fewest, most = self.visits.bounds()
        most_rows = self._count(most, lanes)
        self.counts = RowCounts(most_rows if sampler is None else self._count(fewest, lanes), most_rows)

    def _count(self, times: np.ndarray, lanes: Lanes | None) -> np.ndarray:
        """`[lanes, buckets]`: the rows of an epoch in which each piece comes so many times."""
        block_count = 1 if lanes is None else lanes.block_count
        rows = np.zeros((block_count, self._bucket_count), np.int64)
        for part in cache_slices(len(times)):
            cells = self._blocks[part].astype(np.int64) * self._bucket_count + self._buckets[part]
            np.add.at(rows.reshape(-1), cells, times[part].astype(np.int64))
        if lanes is None:
            return rows
        return np.stack([lanes.rows_per_lane(per_block) for per_block in rows.T], axis=1)

    def of_epoch(self, epoch: int, key: int | None, allowed_rows: range | None) -> EpochRows:
        visits = self.visits.of_epoch(epoch)
        buckets = self._buckets[self.visits.piece(visits)]
        return EpochRows([visits[members] for members in group_by(buckets, self._bucket_count)])


class PackedRows:
    """Pieces share rows. With lanes, only pieces of one block do."""

    def __init__(
        self,
        pieces: Pieces,
        shapes: Shapes,
        weights: Weights | None,
        lanes: Lanes | None,
        seed: int,
        alignment: int,
    ) -> None:
        capacity = shapes.row_capacity(alignment)
        self._sizes = shapes.packed_sizes(pieces.lengths, alignment).astype(np.min_scalar_type(capacity))
        self._blocks = _blocks_of(pieces, lanes)
        self._block_count = 1 if lanes is None else lanes.block_count
        sampler = None
        if weights is not None:
            strata = pieces.of_last_piece(self._blocks, missing=self._block_count)
            sampler = Sampler(weights, strata, pieces.record_lengths, seed)
        self.visits = Visits(pieces, sampler)

        # The patterns are those of the largest sample. A smaller one leaves slots empty, and at worst whole rows.
        fewest, most = self.visits.bounds()
        self._packers = [
            Packer(sizes, capacity, shapes.slots) for sizes in self._sizes_by_block(most, capacity)
        ]
        empty_slots = np.bincount(self._blocks, most - fewest, self._block_count).astype(np.int64)
        self.slots = max(packer.slots for packer in self._packers)
        self._most_empty_rows = int(empty_slots.sum())
        most_rows = np.array([packer.row_count for packer in self._packers])
        fewest_rows = np.maximum(most_rows - empty_slots, 0)
        if lanes is not None:
            fewest_rows, most_rows = lanes.rows_per_lane(fewest_rows), lanes.rows_per_lane(most_rows)
        self.counts = RowCounts(fewest_rows[:, None], most_rows[:, None])

    def _sizes_by_block(self, times: np.ndarray, capacity: int) -> list[np.ndarray]:
        """The sizes in each block, of an epoch in which each piece comes so many times."""
        span = capacity + 1
        keys = self._blocks.astype(np.promote_types(np.uint32, np.min_scalar_type(self._block_count * span)))
        keys *= span
        keys += self._sizes
        keys = np.repeat(keys, times)
        keys.sort()
        firsts = np.arange(self._block_count, dtype=keys.dtype) * span
        return [block - first for block, first in zip(np.split(keys, keys.searchsorted(firsts[1:])), firsts)]

    def of_epoch(self, epoch: int, key: int | None, allowed_rows: range | None) -> EpochRows:
        """With `allowed_rows`, the patterns may change, as long as the epoch has that many rows."""
        if allowed_rows is not None:
            allowed_rows = range(allowed_rows.start + self._most_empty_rows, allowed_rows.stop)
        visits = self.visits.of_epoch(epoch)
        values, widths = [], []
        for block, members in enumerate(group_by(self._blocks[self.visits.piece(visits)], self._block_count)):
            in_block = visits[members]
            block_key = None if key is None else derive(key, "block", block)
            sizes = self._sizes[self.visits.piece(in_block)]
            rows = self._packers[block].rows(sizes, block_key, allowed_rows)
            values.append(in_block[rows.values])
            widths.append(rows.lengths)
        packed = Ragged(np.concatenate(values), offsets_of(np.concatenate(widths)))
        return EpochRows([np.arange(len(packed), dtype=visits.dtype)], packed)


def _blocks_of(pieces: Pieces, lanes: Lanes | None) -> np.ndarray:
    """Without lanes, all pieces are in one block."""
    if lanes is None:
        return np.broadcast_to(np.uint8(0), len(pieces))
    return pieces.by_piece(lanes.blocks)
