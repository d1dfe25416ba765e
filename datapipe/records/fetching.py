"""Reading the frames of chosen records, each checked against the index."""

import mmap
import os
import resource
import threading
import time
from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from datapipe._ragged import offsets_of
from datapipe.errors import DataError
from datapipe.records.framing import Framing, checksums_of, crc32c
from datapipe.records.index import Index
from datapipe.records.manifest import REMEDY, Split
from datapipe.storage import is_remote, join, store_for

# Above this mean size, frames are read straight into one buffer; below it, joining them is cheaper.
_LARGE_FRAME = 8192
# Reads that take this long, beyond their copying, come from a disk and not from the page cache.
_COLD_SECONDS = 30e-6
# After this many reads from the page cache, small frames are copied out of memory maps, at a quarter of
# the cost of a system call each.
_WARM_READS = 64


class Frames(NamedTuple):
    buffer: np.ndarray  # uint8
    starts: np.ndarray  # where each frame begins in it
    lengths: np.ndarray  # [frames, variable-length fields]


class _Handle:
    """An open file that closes once no thread holds it."""

    descriptor = -1

    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        self._map: mmap.mmap | bytes = b""

    def mapped(self) -> mmap.mmap | bytes:
        """The file's bytes. It is mapped again if its size has changed, since reading past its end is fatal."""
        size = os.lseek(self.descriptor, 0, os.SEEK_END)
        if size != len(self._map):
            self._map = mmap.mmap(self.descriptor, size, prot=mmap.PROT_READ) if size else b""
        return self._map

    def __del__(self, close: object = os.close) -> None:
        if self.descriptor >= 0 and callable(close):
            close(self.descriptor)


class _OpenShards:
    """The open shards of the whole process. With their maps they take at most half of its limit on open files."""

    def __init__(self) -> None:
        self._handles: OrderedDict[tuple[object, int], _Handle] = OrderedDict()
        self.lock = threading.RLock()
        soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.limit = 4096 if soft == resource.RLIM_INFINITY else min(max(soft // 4, 8), 4096)

    def get(self, owner: object, shard: int) -> _Handle | None:
        return self._handles.get((owner, shard))

    def add(self, owner: object, shard: int, handle: _Handle) -> None:
        with self.lock:
            self._handles[owner, shard] = handle
            if len(self._handles) > self.limit:
                self._handles.popitem(last=False)

    def release(self, owner: object) -> None:
        with self.lock:
            for key in [key for key in list(self._handles) if key[0] is owner]:
                self._handles.pop(key, None)


_open_shards = _OpenShards()


class Fetcher:
    """Reads records one by one, wherever they lie. Safe in several threads."""

    def __init__(self, folder: str, split: Split, framing: Framing, index: Index) -> None:
        self.folder, self.split, self.framing, self.index = folder, split, framing, index
        self._owner = object()
        self._warm_reads = 1

    def __del__(self, open_shards: _OpenShards = _open_shards) -> None:
        open_shards.release(self._owner)

    def path(self, shard: int) -> str:
        return join(self.folder, self.split.shards[shard].name)

    def fetch(self, ids: np.ndarray) -> Frames:
        positions = self.index.positions.take(ids)
        rows = self.index.rows.take(positions)
        lengths = rows["lengths"].astype(np.int64)
        sizes = self.framing.sizes(lengths)
        offsets = offsets_of(sizes)
        shards = self.index.shard_of(positions)
        buffer, checksums = self._read(positions, shards, rows["offset"].tolist(), sizes.tolist(), offsets)
        expected = rows["checksum"].tolist()
        if checksums != expected or len(buffer) != offsets[-1]:
            at = next((i for i, pair in enumerate(zip(checksums, expected)) if pair[0] != pair[1]), 0)
            self.split.shards[shards[at]].check_size(self.folder)
            raise DataError(
                f"{self.path(shards[at])} is damaged or swapped: record {ids[at]}, at byte "
                f"{rows['offset'][at]:,}, fails its checksum. {REMEDY}"
            )
        return Frames(buffer, offsets[:-1], lengths)

    def _read(
        self, positions: np.ndarray, shards: np.ndarray, at: list[int], sizes: list[int], offsets: np.ndarray
    ) -> tuple[np.ndarray, list[int]]:
        """The frames back to back, and their checksums."""
        numbers = shards.tolist()
        if is_remote(self.folder):
            return joined(store_for(self.folder).map(lambda a: self.read_range(*a), zip(numbers, at, sizes)))
        large = offsets[-1] > _LARGE_FRAME * len(sizes)
        buffer = np.empty(offsets[-1] if large else 0, np.uint8)
        frames: list[bytes] = []
        began = time.perf_counter()
        few_shards = len(self.split.shards) <= _open_shards.limit
        step = max(len(sizes) if few_shards else _open_shards.limit // 4, 1)
        for start in range(0, len(sizes), step):
            part = slice(start, start + step)
            handles = {shard: self._handle(shard) for shard in set(numbers[part])}
            if few_shards and not large and self._warm_reads >= _WARM_READS:
                maps = {shard: handle.mapped() for shard, handle in handles.items()}
                frames += [maps[shard][i : i + size] for shard, i, size in zip(numbers, at, sizes)]
                continue
            descriptors = [handles[shard].descriptor for shard in numbers[part]]
            if not self._warm_reads and hasattr(os, "posix_fadvise"):
                # Lets the disk work on all of them at once.
                for request in zip(descriptors, at[part], sizes[part]):
                    os.posix_fadvise(*request, os.POSIX_FADV_WILLNEED)
            if not large:
                frames += map(os.pread, descriptors, sizes[part], at[part])
                continue
            targets = offsets[part].tolist()
            for descriptor, source, target, size in zip(descriptors, at[part], targets, sizes[part]):
                done = os.preadv(descriptor, [buffer.data[target : target + size]], source)
                buffer[target + done : target + size] = 0
        cold = time.perf_counter() - began > len(sizes) * _COLD_SECONDS + offsets[-1] * 1e-9
        # One slow batch may be the scheduler's doing; several in a row are the disk's.
        self._warm_reads = self._warm_reads // 2 if cold else min(self._warm_reads + 1, 8 * _WARM_READS)
        return (buffer, checksums_of(buffer, offsets[:-1], offsets[1:]).tolist()) if large else joined(frames)

    def read_range(self, shard: int, start: int, size: int) -> bytes:
        try:
            return store_for(self.folder).read(self.path(shard), start, size)
        except FileNotFoundError:
            self.split.shards[shard].check_size(self.folder)
            raise

    def _handle(self, shard: int) -> _Handle:
        handle = _open_shards.get(self._owner, shard)
        if handle is None:
            self.split.shards[shard].check_size(self.folder)
            handle = _Handle(self.path(shard))
            _open_shards.add(self._owner, shard, handle)
        return handle


def joined(frames: list[bytes]) -> tuple[np.ndarray, list[int]]:
    return np.frombuffer(b"".join(frames), np.uint8), list(map(crc32c, frames))
