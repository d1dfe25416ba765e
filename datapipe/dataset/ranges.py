"""Reading ranges of bytes from a split's shards: from local files, or with requests to an object store.

Many small local ranges are gathered from memory maps, since a `pread` for each costs up to eight times as much.
Copying them with NumPy would be as fast, but a file that is truncated meanwhile, or a failing disk, would end the
process with SIGBUS. So Linux copies them, with `process_vm_writev`, and reports such trouble as an error.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import resource
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from datapipe._core.arrays import aligned_bytes, load_kernel
from datapipe._core.ragged import copy_runs, offsets_of
from datapipe._core.threads import ForkSafeLock
from datapipe.format.manifest import DamageError, Split, vanished
from datapipe.storage import join, store_for
from datapipe.storage.store import REQUEST_BYTES

_FEWEST_PIECES = 8
_LARGEST_MEAN_PIECE = 64 << 10
_MOST_OPEN = 4096
_mapping = ForkSafeLock()
_REMOTE_GAP_BYTES = 64 << 10  # fetching this much more is cheaper than another request
_PAGE_BYTES = 4096
_COLD_SHARE = 1 / 32  # of a read's pages: if more came from the disk, the next read is announced to it
_BYTES_PER_SEEK = 64 << 10  # a disk reads about this much in a row in the time of one scattered page
_ADVISED_AT_ONCE = 1024
_MOST_SWEPT_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
_CAN_ADVISE = hasattr(os, "posix_fadvise") and hasattr(resource, "RUSAGE_THREAD")


@functools.cache
def _system_call() -> int | None:
    """The address of `process_vm_writev`. None where the system lacks the call, or a sandbox forbids it."""
    function = getattr(ctypes.CDLL(None), "process_vm_writev", None)
    if function is None or ctypes.sizeof(ctypes.c_void_p) != 8:
        return None
    pointer, count = ctypes.c_void_p, ctypes.c_ulong
    function.argtypes = [ctypes.c_int, pointer, count, pointer, count, ctypes.c_ulong]
    function.restype = ctypes.c_ssize_t
    copied_nothing = function(os.getpid(), None, 0, None, 0, 0) == 0
    return ctypes.cast(function, pointer).value if copied_nothing else None


def gather_pays(offsets: np.ndarray) -> bool:
    """Whether `gather` is available, and faster for these pieces than a call for each."""
    count = len(offsets) - 1
    many_and_small = count >= _FEWEST_PIECES and offsets[-1] <= _LARGEST_MEAN_PIECE * count
    return many_and_small and _system_call() is not None


def gather(addresses: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Bytes in which the piece at `addresses[i]` fills `offsets[i]` to `offsets[i + 1]`. Raises OSError."""
    joined = aligned_bytes(int(offsets[-1]))
    if not load_kernel().gather(_system_call(), os.getpid(), addresses, offsets, joined):
        raise OSError("A mapped file could not be read.")
    return joined


class Handle:
    """An open file of `size` bytes that closes once no thread holds it."""

    def __init__(self, path: str, size: int) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        self._size = size
        self._mapped: np.ndarray | None = None
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    def address(self) -> int:
        """Where the file is mapped, for `gather` alone. Raises OSError or ValueError if it cannot be mapped."""
        with _mapping:
            if self._mapped is None:
                mapped = mmap.mmap(self.descriptor, self._size, prot=mmap.PROT_READ)
                mapped.madvise(mmap.MADV_RANDOM)
                self._mapped = np.frombuffer(mapped, np.uint8)
        return self._mapped.ctypes.data


class OpenShards:
    """With their maps, which hold a descriptor too, they take at most half of the limit."""

    def __init__(self) -> None:
        self._handles: OrderedDict[tuple[object, int], Handle] = OrderedDict()
        self._lock = ForkSafeLock()
        self.limit = _MOST_OPEN
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if allowed != resource.RLIM_INFINITY:
            self.limit = min(max(allowed // 4, 8), _MOST_OPEN)

    def get(self, owner: object, shard: int) -> Handle | None:
        return self._handles.get((owner, shard))

    def add(self, owner: object, shard: int, handle: Handle) -> None:
        with self._lock:
            self._handles[owner, shard] = handle
            if len(self._handles) > self.limit:
                self._handles.popitem(last=False)

    def release(self, owner: object) -> None:
        with self._lock:
            for key in list(self._handles):
                if key[0] is owner:
                    self._handles.pop(key, None)


open_shards = OpenShards()


class Ranges(NamedTuple):
    """Range `i` begins at byte `starts[i]` of shard `shards[i]`, and fills `offsets[i]` to `offsets[i + 1]`."""

    shards: np.ndarray
    starts: np.ndarray
    offsets: np.ndarray

    def merged(self, gap: int = 0) -> tuple["Ranges", np.ndarray]:
        """Joins ranges that follow each other in a shard with at most `gap` bytes between, up to a few megabytes.

        Returns:
            the joined ranges, and where in their bytes each of the given ranges begins.
        """
        sizes = np.diff(self.offsets)
        gaps = self.starts[1:] - self.starts[:-1] - sizes[:-1]
        joins = (gaps >= 0) & (gaps <= gap) & (self.shards[1:] == self.shards[:-1])
        if not joins.any():
            return self, self.offsets[:-1]
        joins &= np.diff(self.starts // REQUEST_BYTES) == 0
        sizes[:-1] += gaps * joins
        offsets = offsets_of(sizes)
        firsts = np.flatnonzero(np.concatenate([[True], ~joins]))
        joined = Ranges(self.shards[firsts], self.starts[firsts], np.append(offsets[firsts], offsets[-1]))
        return joined, offsets[:-1]

    def targets(self, buffer: np.ndarray) -> list[tuple[int, int, np.ndarray]]:
        """The shard and start of each range, and the part of `buffer` that it fills."""
        parts = [buffer[start:stop] for start, stop in pairwise(self.offsets.tolist())]
        return list(zip(self.shards.tolist(), self.starts.tolist(), parts))


def in_requests(start: int, size: int) -> list[range]:
    """Cuts a large range into equal parts that can be fetched at once, since one connection is slow."""
    count = max(round(size / REQUEST_BYTES), 1)
    return [range(start + size * part // count, start + size * (part + 1) // count) for part in range(count)]


class RangeReader(Protocol):
    def read(self, ranges: Ranges) -> np.ndarray:
        """The ranges back to back, as uint8. Zeros stand for what lies beyond the end of a shard."""


class RemoteReader:
    """One request for each run of nearby ranges, several at a time."""

    def __init__(self, folder: str, split: Split) -> None:
        self._folder = folder
        self._split = split

    def read(self, ranges: Ranges) -> np.ndarray:
        merged, places = ranges.merged(_REMOTE_GAP_BYTES)
        fetched = np.empty(merged.offsets[-1], np.uint8)

        def write(at: int, data: bytes) -> None:
            fetched[at : at + len(data)] = np.frombuffer(data, np.uint8)

        self.fetch(merged, write)
        if len(fetched) == ranges.offsets[-1]:
            return fetched
        buffer = np.empty(ranges.offsets[-1], np.uint8)
        copy_runs(fetched, places, buffer, ranges.offsets[:-1], np.diff(ranges.offsets))
        return buffer

    def fetch(self, ranges: Ranges, write: Callable[[int, bytes], None]) -> None:
        """Gives `write` each answer, and where it belongs in the ranges' bytes."""

        def request(shard: int, part: range, at: int) -> None:
            file = self._split.shards[shard]
            path = join(self._folder, file.name)
            try:
                data = store.read(path, part.start, len(part))
            except FileNotFoundError:
                file.check_size(self._folder)
                raise vanished(path) from None
            write(at, data.ljust(len(part), b"\0"))

        store, spans = store_for(self._folder), pairwise(ranges.offsets.tolist())
        requests = [
            (shard, part, at + part.start - start)
            for shard, start, (at, end) in zip(ranges.shards.tolist(), ranges.starts.tolist(), spans)
            for part in in_requests(start, end - at)
        ]
        store.map(lambda arguments: request(*arguments), requests)


def _bytes_from_disk() -> int:
    """What this thread has read so far that was not in the page cache."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock * 512 if _CAN_ADVISE else 0


def _came_from_disk(ranges: Ranges, before: int) -> bool:
    touched = int(ranges.offsets[-1]) + _PAGE_BYTES * len(ranges.shards)
    return _bytes_from_disk() - before > _COLD_SHARE * touched


class _Mapped(NamedTuple):
    addresses: np.ndarray  # of each range
    handles: list[Handle]  # which keep the maps alive


class LocalReader:
    """Many small ranges are gathered from maps of the shards. Others get a system call each."""

    def __init__(self, folder: str, split: Split) -> None:
        self._folder = folder
        self._split = split
        self._owner = object()
        self._cold = _CAN_ADVISE
        swept = split.shards if split.size <= _MOST_SWEPT_BYTES else ()
        self._unswept = deque(
            (number, start)
            for number, shard in enumerate(swept)
            for start in range(0, shard.size, REQUEST_BYTES)
        )
        weakref.finalize(self, open_shards.release, self._owner).atexit = False

    def read(self, ranges: Ranges) -> np.ndarray:
        ranges, _ = ranges.merged()
        return self.prepare(ranges)(0, len(ranges.shards))

    def prepare(self, ranges: Ranges) -> Callable[[int, int], np.ndarray]:
        """Sets a cold disk to work on all the ranges, and gives a function that reads those from a first to a stop."""
        if self._cold and len(ranges.shards) > 1:
            before = _bytes_from_disk()
            self._advise(ranges.merged()[0])
            self._cold = _came_from_disk(ranges, before)
        return functools.partial(self._read, ranges, self._map(ranges))

    def _read(self, ranges: Ranges, mapped: _Mapped | None, first: int, stop: int) -> np.ndarray:
        before, buffer = _bytes_from_disk(), None
        offsets = ranges.offsets[first : stop + 1] - ranges.offsets[first]
        ranges = Ranges(ranges.shards[first:stop], ranges.starts[first:stop], offsets)
        if mapped is not None:
            with contextlib.suppress(OSError):  # plain reads can say what is wrong with a file
                buffer = gather(mapped.addresses[first:stop], offsets)
        if buffer is None:
            buffer = self._read_each(ranges)
        if _came_from_disk(ranges, before):
            self._cold = True
        return buffer

    def cache(self, shard: int, start: int, size: int) -> None:
        """Brings bytes into the page cache. It never fails: reading them will say what is wrong.

        Sending them to the null device copies nothing, and takes a third of the processor time that advice does.
        """
        self._cold = False  # so the next read needs no advice
        with contextlib.suppress(OSError, DamageError), open(os.devnull, "wb", buffering=0) as nowhere:
            handle = self._handle(shard)
            os.sendfile(nowhere.fileno(), handle.descriptor, start, size)

    def _advise(self, ranges: Ranges) -> None:
        """Lets the disk work on all ranges at once."""
        spans = list(zip(ranges.shards.tolist(), ranges.starts.tolist(), np.diff(ranges.offsets).tolist()))
        are_scattered = ranges.offsets[-1] < _BYTES_PER_SEEK * len(spans)
        for first in range(0, len(spans), _ADVISED_AT_ONCE):
            before = _bytes_from_disk()
            for shard, start, size in spans[first : first + _ADVISED_AT_ONCE]:
                handle = self._handle(shard)
                if size:  # 0 would mean the rest of the file
                    os.posix_fadvise(handle.descriptor, start, size, os.POSIX_FADV_WILLNEED)
            if are_scattered:
                self._sweep(min((_bytes_from_disk() - before) // _PAGE_BYTES, _ADVISED_AT_ONCE))

    def _sweep(self, seeks: int) -> None:
        """Goes on bringing the shards into the page cache front to back, for about as long as these seeks took.

        So a few records cost few bytes, and an epoch soon comes from memory. No order depends on it.
        """
        for _ in range(round(seeks * _BYTES_PER_SEEK / REQUEST_BYTES)):
            with contextlib.suppress(IndexError):
                self.cache(*self._unswept.popleft(), REQUEST_BYTES)

    def _map(self, ranges: Ranges) -> _Mapped | None:
        """None leaves the ranges to plain reads."""
        if not gather_pays(ranges.offsets) or len(self._split.shards) > open_shards.limit:
            return None
        shards = np.flatnonzero(np.bincount(ranges.shards))
        handles = [self._handle(shard) for shard in shards.tolist()]
        addresses = np.zeros(len(self._split.shards), np.int64)
        try:
            addresses[shards] = [handle.address() for handle in handles]
        except (OSError, ValueError):
            return None
        return _Mapped(addresses[ranges.shards] + ranges.starts, handles)

    def _read_each(self, ranges: Ranges) -> np.ndarray:
        buffer = aligned_bytes(int(ranges.offsets[-1]))
        for shard, start, target in ranges.targets(buffer):
            handle = self._handle(shard)
            try:
                done = os.preadv(handle.descriptor, [target.data], start)
            except OSError as error:
                error.filename = join(self._folder, self._split.shards[shard].name)
                raise
            if done < len(target):
                target[done:] = 0
        return buffer

    def _handle(self, shard: int) -> Handle:
        handle = open_shards.get(self._owner, shard)
        if handle is None:
            file = self._split.shards[shard]
            file.check_size(self._folder)
            handle = Handle(join(self._folder, file.name), file.size)
            open_shards.add(self._owner, shard, handle)
        return handle
