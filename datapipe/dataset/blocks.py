"""Reading by blocks, for `shuffle_window`: a block is fetched whole, a window ahead of its use.

Blocks of an object store go to the host's `BlockCache`. Those of local files are brought into the page cache, and
are read from there like any other records. Either way all workers of a host share them.
"""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from datapipe._core.arrays import aligned_bytes, load_kernel
from datapipe._core.hashing import derive, digest
from datapipe._core.ragged import copy_runs, offsets_of
from datapipe._core.shared_memory import SharedMemory
from datapipe._core.threads import ForkSafeLock, TaskQueue
from datapipe.dataset.block_cache import BlockCache, Room
from datapipe.dataset.frames import Values, Window
from datapipe.dataset.ranges import (
    LocalReader,
    RangeReader,
    Ranges,
    RemoteReader,
    in_requests,
)
from datapipe.format.framing import Framing
from datapipe.format.index import Index
from datapipe.format.manifest import DamageError, Split
from datapipe.storage.store import CONNECTIONS

# The most that a host holds: the windows that are just over, in use and next, and room for workers that are apart.
_HELD_WINDOWS, _SPARE_BYTES = 4, 4 << 30
# Threads and workers read out of turn. A block is done with once so many reads in a row have not wanted it.
_IDLE_READS, _IDLE_READS_OF_WORKER = 8, 4
_STRAY_RECORDS = 2  # so few from a block that is not due, as for a rare bucket, are fetched without it
_DISK_THREADS = 4
_SPARSE_BYTES = 4 << 20  # of blocks, that an epoch does not need, for each record or window that it takes


class Host(NamedTuple):
    """Who reads the blocks.

    Attributes:
        number: among the hosts.
        blocks_in_use: how many blocks it mixes at a time.
        memory: is shared by its workers.
    """

    number: int
    blocks_in_use: int
    memory: SharedMemory


class BlockOrder(NamedTuple):
    """How an epoch goes through the blocks, and how far one read has come in it.

    Attributes:
        turns: for each block, which of its lane's windows it is in.
        reads: how many ids the epoch asks of each block.
        progress: the shares of the epoch that lie before the read's first step, and before the end of its last.
        workers: how many take turns at the steps.
    """

    epoch: int
    turns: np.ndarray
    reads: np.ndarray
    progress: tuple[float, float] = (0, 0)
    workers: int = 1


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

    @property
    def fingerprint(self) -> str: ...

    def read(
        self,
        ids: np.ndarray,
        names: Sequence[str],
        windows: Mapping[str, Window] | None = None,
        reader: RangeReader | None = None,
    ) -> dict[str, Values]: ...


class _Blocks(NamedTuple):
    """Block `k` is the `sizes[k]` bytes from byte `starts[k]` of shard `shards[k]`."""

    shards: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray


class _Timetable(NamedTuple):
    """An epoch's blocks in the order of their use, and from which share of the epoch until which each is due."""

    epoch: int
    blocks: np.ndarray
    since: np.ndarray
    until: np.ndarray

    @classmethod
    def of(cls, order: BlockOrder, lane_of_block: np.ndarray) -> "_Timetable":
        """Each lane is spread evenly over the epoch. A block is due during its window, and the one before."""
        blocks = np.flatnonzero(order.reads)
        lanes, turns = lane_of_block[blocks], order.turns[blocks]
        reads = np.zeros((lanes.max(initial=0) + 1, turns.max(initial=0) + 3))
        np.add.at(reads, (lanes, turns + 2), order.reads[blocks])
        done = reads.cumsum(axis=1) / np.maximum(reads.sum(axis=1, keepdims=True), 1)
        by_use = np.argsort(done[lanes, turns + 1], kind="stable")
        return cls(order.epoch, blocks[by_use], done[lanes, turns][by_use], done[lanes, turns + 2][by_use])

    def due(self, start: float, stop: float) -> np.ndarray:
        return self.blocks[(self.since < stop) & (self.until > start)]


class BlockFetcher:
    """Meant for one pass after another over the steps of a plan; any other order only costs more requests.

    Args:
        edges: block `k` holds the stored positions from `edges[k]` up to `edges[k + 1]`, all in one shard.
        lane_of_block: the lane of each block.
    """

    def __init__(self, split: _Split, edges: np.ndarray, lane_of_block: np.ndarray, host: Host) -> None:
        self._split = split
        self._edges = edges
        self._lane_of_block = lane_of_block
        index = split.index
        starts = index.rows["offset"][edges[:-1]].astype(np.int64)
        lasts = index.rows[edges[1:] - 1]
        stops = lasts["offset"].astype(np.int64) + split.framing.sizes(lasts["lengths"])
        self._blocks = _Blocks(index.shard_of(edges[:-1]), starts, stops - starts)
        self._keeper: _LocalBlocks | _RemoteBlocks
        if isinstance(split.reader, RemoteReader):
            key = derive(split.fingerprint, digest(edges.tobytes()), host.number, host.blocks_in_use)
            most_bytes = _HELD_WINDOWS * host.blocks_in_use * int(self._blocks.sizes.max()) + _SPARE_BYTES
            cache = BlockCache(host.memory, key, self._blocks.sizes, most_bytes)
            self._keeper = _RemoteBlocks(self._blocks, split.reader, cache)
        else:
            self._keeper = _LocalBlocks(self._blocks, split.reader)
        self._timetable: _Timetable | None = None
        self._lock = ForkSafeLock()
        self._reset()

    def _reset(self) -> None:
        self._process = os.getpid()
        self._queue = TaskQueue(self._keeper.threads)
        self._fetches: dict[int, Future[None]] = {}

    def read(
        self, ids: np.ndarray, names: Sequence[str], windows: Mapping[str, Window] | None, order: BlockOrder
    ) -> dict[str, Values]:
        """As `StoredSplit.read`. Safe in several threads, and after a fork."""
        read_bytes = _SPARSE_BYTES + (0 if windows else self._split.files.size // self._split.files.records)
        if self._blocks.sizes[order.reads > 0].sum() > read_bytes * order.reads.sum():
            # As for a few records of many, or cropped chromosomes: a request for each is far cheaper than their blocks.
            return self._split.read(ids, names, windows)
        blocks = self._edges.searchsorted(self._split.index.positions.take(ids), side="right") - 1
        counts = np.bincount(blocks)
        needed = np.flatnonzero(counts)
        for fetch in self._fetch(needed, counts[needed], order):
            fetch.result()
        try:
            return self._split.read(ids, names, windows, self._keeper.reader)
        except DamageError:
            self._keeper.forget(needed)  # so that trying again fetches them anew
            raise

    def _fetch(self, needed: np.ndarray, counts: np.ndarray, order: BlockOrder) -> list[Future[None]]:
        """Starts on all blocks that are due, and gives the fetches of those that are needed now."""
        with self._lock:
            if self._process != os.getpid():
                self._reset()  # the threads that were fetching are not in this process
            if self._timetable is None or self._timetable.epoch != order.epoch:
                self._timetable = _Timetable.of(order, self._lane_of_block)
            due = self._timetable.due(*order.progress)
            strays = needed[(counts <= _STRAY_RECORDS) & ~np.isin(needed, due)]
            missing = self._keeper.want(np.concatenate([needed, due[~np.isin(due, needed)]]))
            self._fetches = {block: fetch for block, fetch in self._fetches.items() if not fetch.done()}
            patience = _IDLE_READS + _IDLE_READS_OF_WORKER * order.workers
            in_a_read = len(self._timetable.blocks) * (order.progress[1] - order.progress[0]) / order.workers
            room = Room(2 * math.ceil(len(due) + patience * in_a_read), patience)
            for block in missing[~np.isin(missing, strays)].tolist():
                if block not in self._fetches:
                    self._fetches[block] = self._queue.submit(self._keeper.fetch, block, room)
            return [self._fetches[block] for block in needed.tolist() if block in self._fetches]


class _LocalBlocks:
    """Blocks in the page cache."""

    threads = _DISK_THREADS

    def __init__(self, blocks: _Blocks, reader: LocalReader) -> None:
        self._blocks = blocks
        self.reader = reader
        self._is_fetched = np.zeros(len(blocks.sizes), bool)
        self._wanted = np.zeros(0, np.int64)

    def want(self, blocks: np.ndarray) -> np.ndarray:
        """Those that are yet to be fetched. The system may drop any that a read has not wanted."""
        self.forget(self._wanted[~np.isin(self._wanted, blocks)])
        self._wanted = blocks
        return blocks[~self._is_fetched[blocks]]

    def fetch(self, block: int, room: Room) -> None:
        self.reader.cache(*(int(column[block]) for column in self._blocks))
        self._is_fetched[block] = True

    def forget(self, blocks: np.ndarray) -> None:
        self._is_fetched[blocks] = False


class _RemoteBlocks:
    """Blocks in a `BlockCache`. Records whose block is not there are fetched by themselves."""

    def __init__(self, blocks: _Blocks, reader: RemoteReader, cache: BlockCache) -> None:
        self._blocks = blocks
        self._remote = reader
        self._cache = cache
        self._block_at = offsets_of(blocks.sizes)  # counted through all shards, which the blocks fill
        self._shard_at = self._block_at[:-1][blocks.starts == 0]
        self.threads = max(CONNECTIONS // len(in_requests(0, int(np.median(blocks.sizes)))), 1)
        self.want, self.forget = cache.want, cache.forget

    @property
    def reader(self) -> RangeReader:
        return self

    def fetch(self, block: int, room: Room) -> None:
        shards, starts, sizes = (column[block : block + 1] for column in self._blocks)
        download = partial(self._remote.fetch, Ranges(shards, starts, offsets_of(sizes)))
        self._cache.fill(block, room, download)

    def read(self, ranges: Ranges) -> np.ndarray:
        at = self._shard_at[ranges.shards] + ranges.starts
        block_of_range = self._block_at.searchsorted(at, side="right") - 1
        is_needed = np.bincount(block_of_range, minlength=1) > 0
        blocks, which = np.flatnonzero(is_needed), (is_needed.cumsum() - 1)[block_of_range]
        slot_at, tickets = self._cache.wait(blocks)
        sources, sizes = (slot_at - self._block_at[blocks])[which] + at, np.diff(ranges.offsets)
        buffer = aligned_bytes(int(ranges.offsets[-1]))
        # A block without a ticket gives some other slot's bytes, which are replaced below.
        load_kernel().copy(self._cache.data, sources, buffer, ranges.offsets, sizes)
        rest = np.flatnonzero(~self._cache.holds(blocks, tickets)[which])
        if len(rest):
            rest = rest[np.argsort(at[rest])]  # so that neighbours share a request
            alone = Ranges(ranges.shards[rest], ranges.starts[rest], offsets_of(sizes[rest]))
            copy_runs(self._remote.read(alone), alone.offsets[:-1], buffer, ranges.offsets[rest], sizes[rest])
        return buffer
