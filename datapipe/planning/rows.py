"""The rows of each epoch, before they are dealt into batches: a piece in each, or several when packing.

A *visit* is one coming of a piece in an epoch, as one number: the piece, shifted left, and which repeat it is.
Without weights every piece comes once, and the visit is the piece.
"""

from typing import NamedTuple

import numpy as np

from datapipe._core.hashing import derive, permutation
from datapipe._core.ragged import Ragged, group_by, offsets_of
from datapipe.planning.lanes import Lanes
from datapipe.planning.packing import Packer, Sizes
from datapipe.planning.pieces import Pieces
from datapipe.planning.sampler import Sampler, Weights, cache_slices
from datapipe.planning.shapes import RowCounts, Shapes, quotas_for
from datapipe.planning.top_up import Kinds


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
    """Each piece has a row to itself, in the cheapest bucket that holds it, unless it tops up a dearer one."""

    slots = None
    packed_rows = None

    def __init__(
        self,
        pieces: Pieces,
        shapes: Shapes,
        weights: Weights | None,
        lanes: Lanes | None,
        seed: int,
        drop_remainder: bool,
    ) -> None:
        self._batch_sizes = np.array(shapes.batch_sizes)
        self._buckets = shapes.bucket_of(pieces.lengths)
        self._blocks = _blocks_of(pieces, lanes)
        # Pieces of one stratum compete for the same rows.
        self._kinds = Kinds(np.array(shapes.lengths), pieces.lengths) if shapes.top_up else None
        self._strata = self._buckets if self._kinds is None else self._kinds.of_record
        self._stratum_count = len(self._batch_sizes if self._kinds is None else self._kinds)
        sampler = None
        if weights is not None:
            # All windows of a split record but its last are in the longest bucket.
            strata = pieces.of_last_piece(self._strata, missing=self._stratum_count)
            sampler = Sampler(weights, strata, pieces.per_record(), seed)
        self.visits = Visits(pieces, sampler)
        fewest, most = self.visits.bounds()
        most_rows = self._count(most, lanes)
        fewest_rows = most_rows if sampler is None else self._count(fewest, lanes)
        if self._kinds is None:
            self.quotas = quotas_for(RowCounts(fewest_rows, most_rows), shapes, drop_remainder)
        else:
            fewest_rows, most_rows = fewest_rows.sum(axis=0), most_rows.sum(axis=0)
            self.quotas = self._kinds.quotas(fewest_rows, most_rows, self._batch_sizes, drop_remainder)

    def _count(self, times: np.ndarray, lanes: Lanes | None) -> np.ndarray:
        """`[lanes, strata]`: the rows of an epoch in which each piece comes so many times."""
        block_count = 1 if lanes is None else lanes.block_count
        rows = np.zeros((block_count, self._stratum_count), np.int64)
        for part in cache_slices(len(times)):
            cells = self._blocks[part].astype(np.int64) * self._stratum_count + self._strata[part]
            np.add.at(rows.reshape(-1), cells, times[part].astype(np.int64))
        if lanes is None:
            return rows
        return np.stack([lanes.rows_per_lane(per_block) for per_block in rows.T], axis=1)

    def of_epoch(self, epoch: int, key: int | None) -> EpochRows:
        """With a `key` they are shuffled."""
        visits = self.visits.of_epoch(epoch)
        buckets = self._buckets[self.visits.piece(visits)]
        by_bucket = [
            _shuffled(visits[members], key, bucket)
            for bucket, members in enumerate(group_by(buckets, len(self._batch_sizes)))
        ]
        return EpochRows(by_bucket if self._kinds is None else self._top_up(by_bucket, self._kinds))

    def _top_up(self, by_bucket: list[np.ndarray], kinds: Kinds) -> list[np.ndarray]:
        """The first rows of each kind are those that move."""
        kinds_by_bucket = [kinds.of_record[self.visits.piece(rows)] for rows in by_bucket]
        counts = sum(np.bincount(of_rows, minlength=len(kinds)) for of_rows in kinds_by_bucket)
        moved = kinds.moves(np.asarray(counts), self._batch_sizes, self.quotas.batches).rows
        moved[kinds.buckets, np.arange(len(kinds))] = 0
        stays = [np.ones(len(rows), bool) for rows in by_bucket]
        arrivals: list[list[np.ndarray]] = [[] for _ in by_bucket]
        for bucket, kind in np.argwhere(moved)[::-1].tolist():
            source = kinds.buckets[kind]
            places = np.flatnonzero((kinds_by_bucket[source] == kind) & stays[source])[: moved[bucket, kind]]
            stays[source][places] = False
            arrivals[bucket].append(by_bucket[source][places])
        return [np.concatenate([rows[kept], *new]) for rows, kept, new in zip(by_bucket, stays, arrivals)]


class PackedRows:
    """Pieces share rows. With lanes, only pieces of one block do."""

    def __init__(
        self,
        pieces: Pieces,
        shapes: Shapes,
        weights: Weights | None,
        lanes: Lanes | None,
        seed: int,
        drop_remainder: bool,
    ) -> None:
        self._sizes = Sizes(pieces.lengths, shapes)
        self._blocks = _blocks_of(pieces, lanes)
        self._block_count = 1 if lanes is None else lanes.block_count
        sampler = None if weights is None else self._sampler(pieces, weights, seed)
        self.visits = Visits(pieces, sampler)

        # The patterns are those of the largest sample. A smaller one leaves slots empty, and at worst whole rows.
        fewest, most = self.visits.bounds()
        self._packers = [Packer(self._sizes, numbers, shapes.slots) for numbers in self._sizes_by_block(most)]
        empty_slots = np.bincount(self._blocks, most - fewest, self._block_count).astype(np.int64)
        self.slots = max(packer.slots for packer in self._packers)
        most_rows = np.array([packer.row_count for packer in self._packers])
        self.packed_rows = int(most_rows.sum())
        fewest_rows = np.maximum(most_rows - empty_slots, 0)
        if lanes is not None:
            fewest_rows, most_rows = lanes.rows_per_lane(fewest_rows), lanes.rows_per_lane(most_rows)
        self.quotas = quotas_for(RowCounts(fewest_rows[:, None], most_rows[:, None]), shapes, drop_remainder)

        # An epoch may use other patterns, if they give it the same steps. With lanes they stay as they are.
        (size,), (batches,) = shapes.batch_sizes, self.quotas.batches.tolist()
        least = batches * size if drop_remainder else (batches - 1) * size + 1
        self._allowed_rows = range(least + int(empty_slots.sum()), least + size) if lanes is None else None

    def _sampler(self, pieces: Pieces, weights: Weights, seed: int) -> Sampler:
        """A piece competes with those of its block and its chain of sizes."""
        chains = self._sizes.chains
        chain_count = int(chains.max()) + 1
        stratum_count = self._block_count * chain_count
        strata = self._blocks.astype(np.min_scalar_type(stratum_count)) * chain_count
        strata += chains.astype(strata.dtype)[self._sizes.of_piece]
        sizes = pieces.of_last_piece(self._sizes.of_piece, missing=0)
        if pieces.splits_records:
            (sizes,) = pieces.record_lengths
        return Sampler(weights, pieces.of_last_piece(strata, missing=stratum_count), sizes, seed)

    def _sizes_by_block(self, times: np.ndarray) -> list[np.ndarray]:
        """The numbers of the sizes in each block, of an epoch in which each piece comes so many times."""
        span = len(self._sizes)
        keys = self._blocks.astype(np.promote_types(np.uint32, np.min_scalar_type(self._block_count * span)))
        keys *= span
        keys += self._sizes.of_piece
        keys = np.repeat(keys, times)
        keys.sort()
        firsts = np.arange(self._block_count, dtype=keys.dtype) * span
        return [block - first for block, first in zip(np.split(keys, keys.searchsorted(firsts[1:])), firsts)]

    def of_epoch(self, epoch: int, key: int | None) -> EpochRows:
        """With a `key` they are shuffled."""
        visits = self.visits.of_epoch(epoch)
        values, widths = [], []
        for block, members in enumerate(group_by(self._blocks[self.visits.piece(visits)], self._block_count)):
            in_block = visits[members]
            block_key = None if key is None else derive(key, "block", block)
            numbers = self._sizes.of_piece[self.visits.piece(in_block)]
            rows = self._packers[block].rows(numbers, block_key, self._allowed_rows)
            values.append(in_block[rows.values])
            widths.append(rows.lengths)
        packed = Ragged(np.concatenate(values), offsets_of(np.concatenate(widths)))
        return EpochRows([_shuffled(np.arange(len(packed), dtype=visits.dtype), key, 0)], packed)


def _shuffled(rows: np.ndarray, key: int | None, bucket: int) -> np.ndarray:
    return rows if key is None else rows[permutation(len(rows), derive(key, "bucket", bucket))]


def _blocks_of(pieces: Pieces, lanes: Lanes | None) -> np.ndarray:
    """Without lanes, all pieces are in one block."""
    if lanes is None:
        return np.broadcast_to(np.uint8(0), len(pieces))
    return pieces.by_piece(lanes.blocks)
