"""Locality for `shuffle_window`: each run of rows in a batch draws on its own stretch of the shards.

The stored records are cut into equal *lanes*, and each lane into *blocks* that one request can fetch. Lane
`l` of `L` fills the `l`-th of `L` equal runs of rows of every batch, so a host needs only its own lanes. The
lanes depend on the batch sizes and the dataset, and never on the hosts.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from datapipe._core.hashing import derive, permutation
from datapipe._core.ragged import offsets_of

_SMALLEST_BLOCK_BYTES = 2 << 20


def lane_count(batch_sizes: Sequence[int], shards: int) -> int:
    """The most lanes that divide every batch size. Many short lanes would add filler, hence the cap."""
    common = math.gcd(*batch_sizes)
    return max(lanes for lanes in range(1, min(max(64, shards), 256) + 1) if common % lanes == 0)


class Lanes:
    """Lanes and blocks over the stored positions of a split.

    Attributes:
        count: the number of lanes.
        edges: block `k` holds the stored positions from `edges[k]` up to `edges[k + 1]`.
        lane_of_block: rising.
        window: how many of a lane's blocks are mixed at a time.
    """

    def __init__(
        self, shard_records: Sequence[int], total_bytes: int, batch_sizes: Sequence[int], window: int
    ) -> None:
        self.window = window
        self.count = lane_count(batch_sizes, len(shard_records))
        shard_edges = offsets_of(np.array(shard_records))
        total = int(shard_edges[-1])
        lane_edges = np.arange(self.count + 1) * total // self.count
        # One block from each lane adds up to a shard, so that the window is in shards.
        block = max(max(shard_records) // self.count, _SMALLEST_BLOCK_BYTES * total // total_bytes, 1)
        cuts = np.union1d(shard_edges, lane_edges).tolist()
        starts = [
            start + (stop - start) * part // parts
            for start, stop in pairwise(cuts)
            for parts in [max((stop - start) // block, 1)]
            for part in range(parts)
        ]
        self.edges = np.array([*starts, total])
        self.lane_of_block = np.searchsorted(lane_edges, starts, side="right") - 1

    def block_of(self, positions: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.edges, positions, side="right") - 1

    def windows(self, key: int | None) -> np.ndarray:
        """The window in which each block is read, counted within its lane."""
        turns = []
        for lane, blocks in enumerate(np.bincount(self.lane_of_block).tolist()):
            turns.append(np.arange(blocks) if key is None else permutation(blocks, derive(key, lane)))
        return np.concatenate(turns) // self.window
