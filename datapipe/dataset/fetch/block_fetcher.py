"""Reading by blocks, for `shuffle_window`: a block is fetched whole, and kept until its records are used."""

import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from datapipe.dataset.fetch.fetcher import Fetcher, joined
from datapipe.planning.lanes import Lanes
from datapipe.storage.store import CONNECTIONS

# Rare buckets run a little ahead of or behind the others, and so hold on to blocks outside the window.
_SLACK = 3
_LEAST_HELD_BYTES = 256 << 20


class BlockFetcher(Fetcher):
    """Meant for one pass after another over the steps of a plan; any other order only costs more requests."""

    def __init__(self, plain: Fetcher, lanes: Lanes, reads: np.ndarray, host_count: int) -> None:
        """`reads` has how many pieces each block gives to an epoch."""
        super().__init__(plain.folder, plain.split, plain.framing, plain.index)
        self._lanes, self._reads = lanes, reads
        firsts, lasts = self.index.rows[lanes.edges[:-1]], self.index.rows[lanes.edges[1:] - 1]
        self._shards = self.index.shard_of(lanes.edges[:-1])
        self._starts = firsts["offset"].astype(np.int64)
        self._sizes = lasts["offset"].astype(np.int64) + self.framing.sizes(lasts["lengths"]) - self._starts
        window = -(-lanes.count // host_count) * lanes.window * int(self._sizes.max())
        self._budget = max(_SLACK * window, _LEAST_HELD_BYTES)
        self._held: OrderedDict[int, Future[bytes]] = OrderedDict()
        self._left: dict[int, int] = {}
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(CONNECTIONS, "datapipe-fetch")

    def _read(
        self, positions: np.ndarray, shards: np.ndarray, at: np.ndarray, offsets: np.ndarray
    ) -> np.ndarray:
        blocks = self._lanes.block_of(positions)
        distinct, counts = np.unique(blocks, return_counts=True)
        with self._lock:
            futures = {
                block: self._take(block, count) for block, count in zip(distinct.tolist(), counts.tolist())
            }
        try:
            data = {block: future.result() for block, future in futures.items()}
        except Exception:
            with self._lock:
                self._held.clear()  # a failed request is not an answer to keep
            raise
        within, sizes = (at - self._starts[blocks]).tolist(), np.diff(offsets).tolist()
        return joined([data[block][i : i + size] for block, i, size in zip(blocks.tolist(), within, sizes)])

    def _take(self, block: int, count: int) -> Future[bytes]:
        if block not in self._held:
            span = int(self._shards[block]), int(self._starts[block]), int(self._sizes[block])
            self._held[block] = self._pool.submit(self.read_range, *span)
            while self._sizes[list(self._held)].sum() > self._budget:
                self._held.popitem(last=False)
        self._held.move_to_end(block)
        self._left[block] = self._left.get(block, self._reads[block]) - count
        if self._left[block] > 0:
            return self._held[block]
        del self._left[block]
        return self._held.pop(block)
