"""Locality for `shuffle_window`: each run of rows in a batch draws on one stretch of the shards.

The stored records are cut into equal *lanes*, and each lane into *blocks* that one request can fetch. Lane
`l` of `L` fills the `l`-th of `L` equal runs of rows of every batch, so a host reads only some of the lanes.
The lanes depend on the batch sizes and the records, and never on the hosts. In a mixture each lane has a stretch
of every part.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from datapipe._core.hashing import derive, permutation
from datapipe._core.ragged import offsets_of, ranks_in_runs, stable_order

_SMALLEST_BLOCK_BYTES = 2 << 20
# A request costs as much as a few megabytes. With this many lanes to mix, a window is made of fewer and larger blocks.
_MIXING_LANES, _JOINED_BLOCK_BYTES = 8, 12 << 20
# Many short lanes would add filler. So there are at most as many as shards, within these bounds.
_USUAL_LANES = 64
_MOST_LANES = 256
_PROGRESS_BITS = 23
# A block of overlapping records has this many times their overlap, if a block of each lane then stays below this size.
_OVERLAPS_IN_BLOCK = 8
_MOST_GROWN_BYTES = 512 << 20
_GOLDEN_RATIO = 1.618033988749895


class StoredPart(NamedTuple):
    """How one split is stored."""

    shard_records: Sequence[int]
    size: int  # in bytes
    overlap: int = 0  # how many later records share bytes with one, as windows of a series do
    is_shuffled: bool = False  # so that one long run of records is as good a sample as several short ones


def lane_count(parts: Sequence[StoredPart], batch_sizes: Sequence[int]) -> int:
    """The most lanes that divide every batch size."""
    common = math.gcd(*batch_sizes)
    shards = sum(len(part.shard_records) for part in parts)
    most = min(max(_USUAL_LANES, shards), _MOST_LANES)
    return max(lanes for lanes in range(1, most + 1) if common % lanes == 0)


def why_hosts_share_lanes(parts: Sequence[StoredPart], batch_sizes: Sequence[int], hosts: int) -> str:
    """The cause and the remedy, when the hosts do not divide the lanes."""
    lanes = lane_count(parts, batch_sizes)
    shards = sum(len(part.shard_records) for part in parts)
    common = math.gcd(*batch_sizes)
    fault = (
        f"With shuffle_window these records have {lanes} lanes, which {hosts} hosts cannot share evenly, so some "
        "blocks are fetched by several hosts."
    )
    if hosts > _MOST_LANES:
        return f"{fault} There are at most {_MOST_LANES} lanes: read on no more hosts than that."
    enough = max(count for count in range(hosts, _MOST_LANES + 1, hosts) if common % count == 0)
    if enough > max(_USUAL_LANES, shards):
        return (
            f"{fault} Above {_USUAL_LANES} there are no more lanes than shards, and the dataset has {shards}. "
            f"Convert it with --num-shards {enough}."
        )
    return (
        f"{fault} The number of lanes is the largest that divides the batch sizes {list(batch_sizes)}. Use batch "
        "sizes and a number of hosts that are powers of two."
    )


class Lanes:
    """Lanes and blocks over the stored records of one or several splits.

    Args:
        positions: where each record is stored, counted through all the parts. Only `loads` and `blocks` need it.
        window: how many of a lane's blocks of one part are mixed at a time, unless they are joined to larger ones.
        loads: how many rows each record fills in an epoch. With them the lanes are *even*: they are cut by load,
            and in each epoch neighbours pass on the few rows by which they still differ. Without them each
            lane has equally many records, and keeps its rows.

    Attributes:
        count: the number of lanes.
        edges: for each part, the stored positions at which its blocks start, and its record count.
        lanes_by_part: for each part, the lane of each of its blocks.
        windows: for each part, how many of a lane's blocks are mixed at a time.
        blocks: the block of each record. Blocks are counted through all the parts.
        block_count: how many there are.
    """

    def __init__(
        self,
        parts: Sequence[StoredPart],
        positions: np.ndarray | None,
        batch_sizes: Sequence[int],
        window: int,
        loads: np.ndarray | None = None,
    ) -> None:
        self.even = loads is not None
        self.count = lane_count(parts, batch_sizes)
        part_starts = offsets_of(np.array([sum(part.shard_records) for part in parts]))
        stored_loads = None
        if loads is not None:
            stored_loads = np.zeros(part_starts[-1])
            stored_loads[positions] = loads
        self.edges = []
        self.lanes_by_part = []
        self.windows = []
        for part, (start, stop) in zip(parts, pairwise(part_starts.tolist())):
            if stored_loads is None:
                lane_edges = np.arange(self.count + 1) * (stop - start) // self.count
            else:
                lane_edges = _equal_loads(stored_loads[start:stop], self.count)
            edges, joined = _block_edges(part, lane_edges, window)
            self.windows.append(window // joined)
            self.edges.append(edges)
            self.lanes_by_part.append(np.searchsorted(lane_edges, edges[:-1], side="right") - 1)
        self._lane_of_block = np.concatenate(self.lanes_by_part)
        self._part_of_block = np.repeat(np.arange(len(parts)), [len(edges) - 1 for edges in self.edges])
        self.block_count = len(self._lane_of_block)
        block_sizes = np.concatenate([np.diff(edges) for edges in self.edges])
        numbers = np.arange(self.block_count, dtype=np.min_scalar_type(self.block_count))
        self.blocks = numbers[:0] if positions is None else np.repeat(numbers, block_sizes)[positions]

    def by_part(self, by_block: np.ndarray) -> list[np.ndarray]:
        """Cuts values of all blocks into those of each part."""
        return np.split(by_block, np.cumsum([len(lanes) for lanes in self.lanes_by_part])[:-1])

    def rows_per_lane(self, rows_per_block: np.ndarray) -> np.ndarray:
        """How many rows each lane fills, of a bucket that has this many in each block."""
        if not self.even:
            return np.bincount(self._lane_of_block, rows_per_block, self.count).astype(np.int64)
        share, rest = divmod(int(rows_per_block.sum()), self.count)
        return share + (np.arange(self.count) < rest)

    def turns(self, key: int | None) -> np.ndarray:
        """The window in which each block is read, counted within its lane and part."""
        turns = []
        for part, lanes in enumerate(self.lanes_by_part):
            for lane, blocks in enumerate(np.bincount(lanes).tolist()):
                if key is None:
                    turns.append(np.arange(blocks))
                else:
                    turns.append(permutation(blocks, derive(key, part * self.count + lane)))
        return np.concatenate(turns) // np.array(self.windows)[self._part_of_block]

    def arrange(self, rows: np.ndarray, blocks: np.ndarray, turns: np.ndarray) -> list[np.ndarray]:
        """The rows of each lane, in the order of their blocks' turns. Within a turn they keep their order."""
        counts = self.rows_per_lane(np.bincount(blocks, minlength=self.block_count))
        lanes = self._lane_of_block[blocks]
        if self.even:
            rank_of_block = np.argsort(stable_order(self._lane_of_block)).astype(blocks.dtype)
            across_lanes = stable_order(rank_of_block[blocks])
            lanes[across_lanes] = np.repeat(np.arange(self.count), counts)
        part_count = len(self.edges)
        stretches = lanes * part_count + self._part_of_block[blocks]
        order = stable_order(stretches * (turns.max() + 1) + turns[blocks])
        if part_count > 1:
            order = order[self._interleaved(np.bincount(stretches, minlength=self.count * part_count))]
        return np.split(rows[order], np.cumsum(counts)[:-1])

    def _interleaved(self, sizes: np.ndarray) -> np.ndarray:
        """The order in which each lane moves through its parts at one pace, given its rows of each part."""
        lanes, parts = np.divmod(np.arange(len(sizes)), len(self.edges))
        # Lanes are out of step with each other, or each batch could be all of one part.
        phases = (lanes + 1) * (parts + 1) * _GOLDEN_RATIO % 1
        progress = (ranks_in_runs(sizes) + np.repeat(phases, sizes)) / np.repeat(sizes, sizes)
        steps = (progress * (1 << _PROGRESS_BITS)).astype(np.int64)
        return stable_order(np.repeat(lanes << _PROGRESS_BITS, sizes) + steps)


def _equal_loads(loads: np.ndarray, count: int) -> np.ndarray:
    """The `count + 1` edges that cut `loads` into stretches of nearly equal sums."""
    sums = np.cumsum(loads)
    inner = np.searchsorted(sums, np.arange(1, count) * sums[-1] / count, side="right")
    return np.array([0, *inner, len(loads)])


def _block_edges(part: StoredPart, lane_edges: np.ndarray, window: int) -> tuple[np.ndarray, int]:
    """No block crosses a shard or a lane. It also gives how many of a window's blocks it has joined to one."""
    shard_edges = offsets_of(np.array(part.shard_records))
    total = int(shard_edges[-1])
    # One block from each lane adds up to a shard, so that the window is in shards.
    share_of_shard = max(part.shard_records) // (len(lane_edges) - 1)
    for_overlap = min(
        _OVERLAPS_IN_BLOCK * part.overlap, _MOST_GROWN_BYTES * total // part.size // (len(lane_edges) - 1)
    )
    block_records = max(share_of_shard, for_overlap, _SMALLEST_BLOCK_BYTES * total // part.size, 1)
    joined = 1
    if part.is_shuffled and len(lane_edges) > _MIXING_LANES:
        most = min(_JOINED_BLOCK_BYTES * total // part.size, max(part.shard_records)) // block_records
        joined = max((count for count in range(1, min(most, window) + 1) if window % count == 0), default=1)
    starts = []
    for start, stop in pairwise(np.union1d(shard_edges, lane_edges).tolist()):
        blocks = max(-(-((stop - start) // block_records) // joined), 1)
        starts += [start + (stop - start) * block // blocks for block in range(blocks)]
    return np.array([*starts, total]), joined
