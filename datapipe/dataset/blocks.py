"""Reading by blocks, for `shuffle_window`: a block is fetched whole, ahead of its use, and kept until it is used up.

Blocks of an object store are held in memory. Those of local files are brought into the page cache, which
processes share, and are read from there like any other records.
"""

import os
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol

import numpy as np

from datapipe._core.arrays import aligned_bytes
from datapipe._core.ragged import offsets_of
from datapipe._core.threads import ForkSafeLock, TaskQueue
from datapipe.dataset.frames import Values, Window
from datapipe.dataset.ranges import (
    LocalReader,
    RangeReader,
    Ranges,
    RemoteReader,
    gather,
    gather_pays,
    in_requests,
)
from datapipe.format.framing import Framing
from datapipe.format.index import Index
from datapipe.format.manifest import Split
from datapipe.storage.store import CONNECTIONS

# Room for the blocks in use, for those read ahead, and for those that rare buckets still hold on to.
_HELD_WINDOWS = 4
_LEAST_HELD_BYTES = 256 << 20
_DISK_THREADS = 4
_SPARSE_BYTES = 4 << 20  # stored for each window that an epoch takes


class BlockOrder(NamedTuple):
    """How an epoch goes through the blocks.

    Attributes:
        turns: for each block, which of its lane's windows it is in.
        reads: how many ids the epoch asks of each block.
    """

    epoch: int
    turns: np.ndarray
    reads: np.ndarray


BlockReader = Callable[
    [np.ndarray, Sequence[str], Mapping[str, Window] | None, BlockOrder], dict[str, Values]
]
"""As `BlockFetcher.read`."""


class _Split(Protocol):
    """A `StoredSplit`, which imports this module."""

    files: Split
    framing: Framing
    index: Index
    reader: LocalReader | RemoteReader

    def read(
        self,
        ids: np.ndarray,
        names: Sequence[str],
        windows: Mapping[str, Window] | None = None,
        reader: RangeReader | None = None,
    ) -> dict[str, Values]: ...


class _EpochUse(NamedTuple):
    """For each block: whether an epoch has fetched it, and how many ids it has asked of it."""

    begun: np.ndarray
    asked: np.ndarray


class _Block(NamedTuple):
    """A block's requests, which may still be under way, and the bytes that they fill if it is remote."""

    requests: list[Future[None]]
    data: np.ndarray

    def has_failed(self) -> bool:
        return any(request.done() and request.exception() for request in self.requests)

    def wait(self) -> np.ndarray:
        for request in self.requests:
            request.result()
        self.requests.clear()  # every group of steps waits for hundreds of blocks
        return self.data


class BlockFetcher:
    """Meant for one pass after another over the steps of a plan; any other order only costs more requests.

    Args:
        edges: block `k` holds the stored positions from `edges[k]` up to `edges[k + 1]`, all in one shard.
        lane_of_block: the lane of each block.
        blocks_in_use: how many blocks this host mixes at a time.
    """

    def __init__(
        self, split: _Split, edges: np.ndarray, lane_of_block: np.ndarray, blocks_in_use: int
    ) -> None:
        self._split = split
        self._edges = edges
        self._lane_of_block = lane_of_block
        index = split.index
        self._shards = index.shard_of(edges[:-1])
        self._starts = index.rows["offset"][edges[:-1]].astype(np.int64)
        lasts = index.rows[edges[1:] - 1]
        stops = lasts["offset"].astype(np.int64) + split.framing.sizes(lasts["lengths"])
        self._sizes = stops - self._starts
        self._shard_starts = offsets_of(np.array([shard.size for shard in split.files.shards]))
        self._budget = max(_HELD_WINDOWS * blocks_in_use * int(self._sizes.max()), _LEAST_HELD_BYTES)
        self._lock = ForkSafeLock()
        self._reset()

    def _reset(self) -> None:
        self._process = os.getpid()
        is_remote = isinstance(self._split.reader, RemoteReader)
        self._queue = TaskQueue(CONNECTIONS if is_remote else _DISK_THREADS)
        self._held: OrderedDict[int, _Block] = OrderedDict()
        self._held_bytes = 0
        self._epochs: dict[int, _EpochUse] = {}

    def read(
        self, ids: np.ndarray, names: Sequence[str], windows: Mapping[str, Window] | None, order: BlockOrder
    ) -> dict[str, Values]:
        """As `StoredSplit.read`. Safe in several threads, and after a fork."""
        if windows and self._sizes[order.reads > 0].sum() > _SPARSE_BYTES * order.reads.sum():
            # As when chromosomes are cropped: a request for each window is far cheaper than their blocks.
            return self._split.read(ids, names, windows)
        return self._split.read(ids, names, windows, self._reader_for(ids, order))

    def _reader_for(self, ids: np.ndarray, order: BlockOrder) -> RangeReader:
        if not len(ids):
            return self._split.reader
        blocks = self._edges.searchsorted(self._split.index.positions.take(ids), side="right") - 1
        needed, counts = np.unique(blocks, return_counts=True)
        with self._lock:
            if self._process != os.getpid():
                self._reset()  # the threads that were fetching are not in this process
            held = self._take(needed, counts, order)
        data = [block.wait() for block in held]
        if not isinstance(self._split.reader, RemoteReader):
            return self._split.reader
        starts = self._shard_starts[self._shards[needed]] + self._starts[needed]
        return _HeldBlocks(data, starts, self._shard_starts)

    def _take(self, needed: np.ndarray, counts: np.ndarray, order: BlockOrder) -> list[_Block]:
        progress = self._progress(order.epoch)
        if (progress.asked[needed] >= order.reads[needed]).any():
            # A block that was used up is asked for: the same epoch is read again, as for validation.
            progress.begun[:] = False
            progress.asked[:] = 0
        held = [self._hold(block) for block in needed.tolist()]
        progress.begun[needed] = True
        progress.asked[needed] += counts
        for block in needed[progress.asked[needed] >= order.reads[needed]].tolist():
            self._release(block)
        for block in self._upcoming(needed, counts, order, progress).tolist():
            self._hold(block)
            progress.begun[block] = True
        while self._held_bytes > self._budget:
            self._release(next(iter(self._held)))
        return held

    def _progress(self, epoch: int) -> _EpochUse:
        if epoch not in self._epochs:
            # Readers that run ahead straddle two epochs at most.
            self._epochs = {number: kept for number, kept in self._epochs.items() if number == epoch - 1}
            count = len(self._sizes)
            self._epochs[epoch] = _EpochUse(np.zeros(count, bool), np.zeros(count, np.int64))
        return self._epochs[epoch]

    def _upcoming(
        self, needed: np.ndarray, counts: np.ndarray, order: BlockOrder, progress: _EpochUse
    ) -> np.ndarray:
        """The blocks of the same lanes' present and next window that are yet to be fetched, earliest first."""
        # The commonest turn, since a batch of a rare bucket draws on windows that are far apart.
        turn = np.bincount(order.turns[needed], counts).argmax()
        wanted = ~progress.begun & (order.turns >= turn) & (order.turns <= turn + 1) & (order.reads > 0)
        blocks = np.flatnonzero(wanted)
        blocks = blocks[np.isin(self._lane_of_block[blocks], self._lane_of_block[needed])]
        return blocks[np.argsort(order.turns[blocks], kind="stable")]

    def _hold(self, block: int) -> _Block:
        if block in self._held and self._held[block].has_failed():
            self._release(block)  # a failed request is no answer to keep
        if block not in self._held:
            self._held[block] = self._request(block)
            self._held_bytes += int(self._sizes[block])
        self._held.move_to_end(block)
        return self._held[block]

    def _release(self, block: int) -> None:
        del self._held[block]
        self._held_bytes -= int(self._sizes[block])

    def _request(self, block: int) -> _Block:
        shard, start, size = int(self._shards[block]), int(self._starts[block]), int(self._sizes[block])
        reader = self._split.reader
        data = aligned_bytes(size if isinstance(reader, RemoteReader) else 0)
        requests = []
        for part in in_requests(start, size):
            if isinstance(reader, RemoteReader):
                target = data[part.start - start : part.stop - start]
                requests.append(self._queue.submit(reader.read_into, shard, part.start, target))
            else:
                requests.append(self._queue.submit(reader.cache, shard, part.start, len(part)))
        return _Block(requests, data)


class _HeldBlocks(NamedTuple):
    """Blocks in memory, in stored order. `starts` and `shard_starts` count bytes through all shards."""

    data: list[np.ndarray]
    starts: np.ndarray
    shard_starts: np.ndarray

    def read(self, ranges: Ranges) -> np.ndarray:
        at = self.shard_starts[ranges.shards] + ranges.starts
        blocks = self.starts.searchsorted(at, side="right") - 1
        within = at - self.starts[blocks]
        if gather_pays(ranges.offsets):
            addresses = np.array([block.ctypes.data for block in self.data], np.int64)
            return gather(addresses[blocks] + within, ranges.offsets)
        buffer = aligned_bytes(int(ranges.offsets[-1]))
        for block, start, (_, _, target) in zip(blocks.tolist(), within.tolist(), ranges.targets(buffer)):
            target[:] = self.data[block][start : start + len(target)]
        return buffer
