"""Reading the frames of chosen records, each checked against the index."""

import os
import resource
from typing import NamedTuple

import numpy as np

from datapipe._core.ragged import offsets_of
from datapipe.dataset.fetch import gather
from datapipe.dataset.fetch.open_shards import Handle, OpenShards, open_shards
from datapipe.errors import DataError
from datapipe.format.framing import Framing, first_mismatch
from datapipe.format.index import Index
from datapipe.format.manifest import REMEDY, Split
from datapipe.storage import is_remote, join, store_for

# Above this mean size, frames are read straight into one buffer; below it, joining them is cheaper.
_LARGE_FRAME = 8192
# Many small frames come from memory maps, but only while those are in the page cache: a disk is faster with plain
# reads, of which it can be told in advance. So maps are tried after a pause, which doubles whenever they wait.
_LEAST_GATHERED = 32
_FIRST_PAUSE, _LONGEST_PAUSE = 4, 1024  # in fetches


class Frames(NamedTuple):
    buffer: np.ndarray  # uint8; a frame's first four bytes are not as they are stored
    starts: np.ndarray  # where each frame begins in it
    lengths: np.ndarray  # [frames, variable-length fields]

    def part(self, frames: slice) -> "Frames":
        return Frames(self.buffer, self.starts[frames], self.lengths[frames])


class Fetcher:
    """Reads records one by one, wherever they lie. Safe in several threads."""

    def __init__(self, folder: str, split: Split, framing: Framing, index: Index) -> None:
        self.folder, self.split, self.framing, self.index = folder, split, framing, index
        self._owner = object()
        self._pause = self._until_mapping = _FIRST_PAUSE
        self._blocks_read = -1

    def __del__(self, shards: OpenShards = open_shards) -> None:
        shards.release(self._owner)

    def path(self, shard: int) -> str:
        return join(self.folder, self.split.shards[shard].name)

    def fetch(self, ids: np.ndarray) -> Frames:
        positions = self.index.positions.take(ids)
        rows = self.index.rows.take(positions)
        lengths = rows["lengths"].astype(np.int64)
        offsets = offsets_of(self.framing.sizes(lengths))
        shards = self.index.shard_of(positions)
        buffer = self._read(positions, shards, rows["offset"].astype(np.int64), offsets)
        if (at := first_mismatch(buffer, offsets, rows["checksum"])) is not None:
            self.split.shards[shards[at]].check_size(self.folder)
            raise DataError(
                f"{self.path(shards[at])} is damaged or swapped: record {ids[at]}, at byte "
                f"{rows['offset'][at]:,}, fails its checksum. {REMEDY}"
            )
        return Frames(buffer, offsets[:-1], lengths)

    def _read(
        self, positions: np.ndarray, shards: np.ndarray, at: np.ndarray, offsets: np.ndarray
    ) -> np.ndarray:
        """The frames back to back. Where a shard ends too early, the buffer is short or holds zeros."""
        if is_remote(self.folder):
            requests = zip(shards.tolist(), at.tolist(), np.diff(offsets).tolist())
            return joined(store_for(self.folder).map(lambda request: self.read_range(*request), requests))
        large = offsets[-1] > _LARGE_FRAME * len(at)
        few_shards = len(self.split.shards) <= open_shards.limit
        if gather.AVAILABLE and few_shards and not large and len(at) >= _LEAST_GATHERED:
            self._until_mapping -= 1
            if self._until_mapping < 0 and (buffer := self._gather(shards, at, offsets)) is not None:
                return buffer
        return self._read_each(shards, at, offsets, large, len(at) if few_shards else open_shards.limit // 4)

    def _read_each(
        self, shards: np.ndarray, at: np.ndarray, offsets: np.ndarray, large: bool, step: int
    ) -> np.ndarray:
        """With a system call for each frame, `step` frames at a time."""
        buffer = np.empty(offsets[-1] if large else 0, np.uint8)
        frames: list[bytes] = []
        # Advice lets the disk work on all at once. Large frames skip it while nothing comes from a disk.
        blocks, self._blocks_read = self._blocks_read, resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        advise = len(at) > 1 and hasattr(os, "posix_fadvise") and (not large or blocks != self._blocks_read)
        for start in range(0, len(at), max(step, 1)):
            numbers, sources = shards[start : start + step].tolist(), at[start : start + step].tolist()
            targets = offsets[start : start + step + 1]
            sizes = np.diff(targets).tolist()
            handles = {shard: self._handle(shard) for shard in set(numbers)}
            descriptors = [handles[shard].descriptor for shard in numbers]
            for request in zip(descriptors, sources, sizes) if advise else ():
                os.posix_fadvise(*request, os.POSIX_FADV_WILLNEED)
            if not large:
                frames += map(os.pread, descriptors, sizes, sources)
                continue
            for descriptor, source, target, size in zip(descriptors, sources, targets.tolist(), sizes):
                done = os.preadv(descriptor, [buffer.data[target : target + size]], source)
                buffer[target + done : target + size] = 0
        return buffer if large else joined(frames)

    def _gather(self, shards: np.ndarray, at: np.ndarray, offsets: np.ndarray) -> np.ndarray | None:
        """None leaves it to plain reads, which can say what is wrong."""
        handles = {shard: self._handle(shard) for shard in np.flatnonzero(np.bincount(shards)).tolist()}
        addresses, waits = np.zeros(len(self.split.shards), np.int64), gather.disk_waits()
        try:
            maps = [handle.mapped for handle in handles.values()]
            addresses[list(handles)] = [mapped.ctypes.data for mapped in maps]
            buffer = gather.gather(addresses[shards] + at, offsets)
        except (OSError, ValueError):
            buffer = None
        if buffer is None or (gather.disk_waits() - waits) * _LEAST_GATHERED > len(at):
            self._pause = self._until_mapping = min(2 * self._pause, _LONGEST_PAUSE)
        else:
            self._pause = _FIRST_PAUSE
        return buffer

    def read_range(self, shard: int, start: int, size: int) -> bytes:
        try:
            return store_for(self.folder).read(self.path(shard), start, size)
        except FileNotFoundError:
            self.split.shards[shard].check_size(self.folder)
            raise

    def _handle(self, shard: int) -> Handle:
        handle = open_shards.get(self._owner, shard)
        if handle is None:
            self.split.shards[shard].check_size(self.folder)
            handle = Handle(self.path(shard), self.split.shards[shard].size)
            open_shards.add(self._owner, shard, handle)
        return handle


def joined(frames: list[bytes]) -> np.ndarray:
    return np.frombuffer(bytearray().join(frames), np.uint8)
