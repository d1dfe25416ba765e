"""A remote object as a seekable file, for h5py, fetched in blocks so that each byte comes about once."""

import io
from collections import OrderedDict
from typing import Any

from datapipe._core.threads import ForkSafeLock
from datapipe.storage import Stat, is_remote, store_for

_BLOCK = 64 << 10
_MOST_AHEAD = 64
_CACHED_BLOCKS = 1024

# Shared by all files of the process, so that what was fetched to inspect a file serves its conversion too.
_cache: OrderedDict[tuple[str, str, int], bytes] = OrderedDict()
_lock = ForkSafeLock()


def open_binary(path: str) -> io.BufferedReader:
    return io.BufferedReader(BlockFile(path), _BLOCK) if is_remote(path) else open(path, "rb")


class BlockFile(io.RawIOBase):
    def __init__(self, path: str, stat: Stat | None = None) -> None:
        self._store = store_for(path)
        stat = stat or self._store.stat(path)
        if stat is None:
            raise FileNotFoundError(f"{path} does not exist.")
        self._path, self._size, self._version, self._at = path, stat.size, stat.version, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        start, stop = self._at, min(self._at + len(target), self._size)
        while self._at < stop:
            block, skip = divmod(self._at, _BLOCK)
            data = self._from(block, -(-stop // _BLOCK))[skip : skip + stop - self._at]
            if not data:
                raise OSError(f"{self._path} became shorter while it was read. Run the command again.")
            target[self._at - start : self._at - start + len(data)] = data
            self._at += len(data)
        return self._at - start

    def _key(self, block: int) -> tuple[str, str, int]:
        return self._path, self._version, block

    def _from(self, first: int, needed_end: int) -> memoryview:
        """Bytes from the start of block `first`, at least that block's."""
        with _lock:
            if self._key(first) in _cache:
                _cache.move_to_end(self._key(first))
                return memoryview(_cache[self._key(first)])
            # Read ahead in proportion to the stretch just read, which bounds the waste where it ends.
            behind = 0
            while behind < 4 * _MOST_AHEAD and self._key(first - behind - 1) in _cache:
                behind += 1
            end, wanted = first + 1, min(max(needed_end, first + behind // 4), -(-self._size // _BLOCK))
            while end < wanted and self._key(end) not in _cache:
                end += 1
        data = self._store.read(self._path, first * _BLOCK, min(end * _BLOCK, self._size) - first * _BLOCK)
        with _lock:
            for block in range(max(first, end - _CACHED_BLOCKS), end):
                _cache[self._key(block)] = data[(block - first) * _BLOCK : (block - first + 1) * _BLOCK]
            while len(_cache) > _CACHED_BLOCKS:
                _cache.popitem(last=False)
        return memoryview(data)
