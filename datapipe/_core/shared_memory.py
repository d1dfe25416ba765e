"""Memory that a reader shares with its forked and unpickled copies on one machine.

It is a file without a name, so nothing is left when its processes end, however they do. On Linux it is no part of
/dev/shm, which containers keep small. Only the pages that are written take memory.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import secrets
import struct
import tempfile
import time
import weakref
from typing import Any

import numpy as np

from datapipe._core.ragged import round_up
from datapipe._core.threads import ForkSafeLock

_HEADER = struct.Struct("<QQ")  # a region's key and size, in the page before it
_PAGE = mmap.ALLOCATIONGRANULARITY
_CLOSE_ON_EXEC = 1
POLL_SECONDS = 0.002


class SharedLock:
    """A re-entrant lock on one byte of a file, among threads and processes. A process that dies lets go.

    Args:
        polls: whether to wait by asking again and again. The system takes all threads of a process for one, and
            would see deadlocks that are none if they could wait for two locks.
    """

    def __init__(self, descriptor: int, byte: int, polls: bool) -> None:
        self._descriptor, self._byte, self._polls = descriptor, byte, polls
        self._among_threads = ForkSafeLock()
        self._depths: dict[int, int] = {}  # by process, since a forked child holds nothing

    def __enter__(self) -> None:
        self._among_threads.__enter__()
        self._depths = {os.getpid(): self._depths.get(os.getpid(), 0) + 1}
        try:
            while not _lock_byte(self._descriptor, self._byte, waits=not self._polls):
                time.sleep(POLL_SECONDS)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self._depths[os.getpid()] -= 1
            if not self._depths[os.getpid()]:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, self._byte)
        finally:
            self._among_threads.__exit__()


def _lock_byte(descriptor: int, byte: int, waits: bool) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX if waits else fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
    except (BlockingIOError, PermissionError):
        return False
    return True


class SharedMemory:
    """A copy that cannot reach the original, as on another machine, has memory of its own.

    Attributes:
        lock: for the moment that a look or a change takes.
        long_lock: for as long as a download takes. `lock` may be taken inside it, and not the other way round.
    """

    def __init__(self, name: str | None = None, descriptor: int | None = None) -> None:
        self._name = name or f"datapipe-{secrets.token_hex(16)}"
        self._descriptor = _nameless_file(self._name) if descriptor is None else descriptor
        # Closing any descriptor of the file would drop this process's locks, and each map has one. So all stay.
        self._regions: dict[int, np.ndarray] = {}
        self._offsets: dict[int, int] = {}
        self.lock = SharedLock(self._descriptor, 0, polls=False)
        self.long_lock = SharedLock(self._descriptor, 1, polls=True)
        self._marks: dict[int, int] = {}
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        _in_process[self._name] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (self._name, os.getpid(), self._descriptor)

    def region(self, key: int, size: int) -> np.ndarray:
        """The same bytes in every process that gives this key and size. They are zeros at first."""
        with self.lock:
            if key not in self._regions:
                offset = self._offsets[key] = self._offset_of(key, size)
                self._regions[key] = np.frombuffer(mmap.mmap(self._descriptor, size, offset=offset), np.uint8)
            return self._regions[key]

    def write(self, key: int, at: int, data: bytes) -> None:
        """Into a region. New pages cost half as much this way, since they need no clearing and no fault."""
        rest = memoryview(data)
        while rest:
            rest = rest[os.pwrite(self._descriptor, rest, self._offsets[key] + at + len(data) - len(rest)) :]

    def _offset_of(self, key: int, size: int) -> int:
        at = 0
        while header := os.pread(self._descriptor, _HEADER.size, at):
            its_key, its_size = _HEADER.unpack(header)
            if (its_key, its_size) == (key, size):
                return at + _PAGE
            at += _PAGE + round_up(its_size, _PAGE)
        os.ftruncate(self._descriptor, at + _PAGE + round_up(size, _PAGE))
        os.pwrite(self._descriptor, _HEADER.pack(key, size), at)
        return at + _PAGE

    def mark(self) -> int:
        """A number above 0 that stands for this process. It holds a lock on that byte for as long as it lives."""
        with self.lock:
            if os.getpid() not in self._marks:
                mark = secrets.randbits(62) + 2
                _lock_byte(self._descriptor, mark, waits=False)
                self._marks = {os.getpid(): mark}
            return self._marks[os.getpid()]

    def is_alive(self, mark: int) -> bool:
        """Whether the process with this mark is."""
        if mark == self.mark() or not _lock_byte(self._descriptor, mark, waits=False):
            return True
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, mark)
        return False


_in_process: weakref.WeakValueDictionary[str, SharedMemory] = weakref.WeakValueDictionary()


def _nameless_file(name: str) -> int:
    # Conda's Python lacks `os.memfd_create`, since it is built for an older C library than it runs on.
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if create and (descriptor := create(name.encode(), _CLOSE_ON_EXEC)) >= 0:
        return int(descriptor)
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _find(name: str, process: int, descriptor: int) -> SharedMemory:
    if known := _in_process.get(name):
        return known
    path = f"/proc/{process}/fd/{descriptor}"
    with contextlib.suppress(OSError):
        if name in os.readlink(path):
            ours = os.open(path, os.O_RDWR)
            if name in os.readlink(
                f"/proc/self/fd/{ours}"
            ):  # the number may have gone to another file meanwhile
                return SharedMemory(name, ours)
            os.close(ours)
    return SharedMemory()
