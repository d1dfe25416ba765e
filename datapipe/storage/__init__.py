"""Files by path or URL: local, `gs://` and `s3://`. Every failure is an OSError that names the path."""

import functools
import io
import os
import re
from typing import Any

from datapipe._core.lru import LruCache
from datapipe._core.threads import ForkSafeLock
from datapipe.errors import UsageError
from datapipe.storage.store import LocalStore, ObjectStore, Stat, Store

__all__ = ["BILLING_VARIABLES", "ObjectStore", "Stat", "Store", "is_remote", "join", "locate", "store_for"]
# Workers on other machines need these settings too.
BILLING_VARIABLES = ("DATAPIPE_BILLING_PROJECT", "DATAPIPE_S3_REQUESTER_PAYS")
_CLIENT_VARIABLES = (
    *BILLING_VARIABLES,
    *("STORAGE_EMULATOR_HOST", "API_ENDPOINT_OVERRIDE", "GOOGLE_APPLICATION_CREDENTIALS"),
    *("AWS_ENDPOINT_URL", "AWS_PROFILE", "AWS_ACCESS_KEY_ID"),
)
_SCHEME = re.compile(r"([a-z][a-z0-9+]*)://")
_LOCAL = LocalStore()
_making_clients = ForkSafeLock()
_BLOCK = 64 << 10
_MOST_AHEAD = 64
# Shared by all files of the process, so that what was fetched to inspect a file serves its conversion too.
_cache = LruCache[bytes](64 << 20)
_lock = ForkSafeLock()


def is_remote(path: str) -> bool:
    return _SCHEME.match(path) is not None


def locate(path: str | os.PathLike[str]) -> str:
    """An absolute path or a URL, without a trailing slash."""
    text = os.fspath(path).removeprefix("file://")
    return text.rstrip("/") if is_remote(text) else os.path.abspath(os.path.expanduser(text))


def join(folder: str, *names: str) -> str:
    return "/".join([folder.rstrip("/"), *names])


def store_for(path: str) -> Store:
    scheme = _SCHEME.match(path)
    if scheme is None:
        return _LOCAL
    # A client belongs to one process, and to the settings that it was made with.
    settings = tuple(map(os.environ.get, _CLIENT_VARIABLES))
    with _making_clients:
        return _object_store(scheme[1], os.getpid(), settings)


@functools.cache
def _object_store(scheme: str, _process: int, _settings: tuple[str | None, ...]) -> ObjectStore:
    if scheme == "gs":
        from datapipe.storage.gcs import GcsStore

        return GcsStore()
    if scheme == "s3":
        from datapipe.storage.s3 import S3Store

        return S3Store()
    raise UsageError(f"{scheme}:// is not supported. Use a local path, gs:// or s3://.")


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
            if (cached := _cache.get(self._key(first))) is not None:
                return memoryview(cached)
            # Read ahead in proportion to the stretch just read, which bounds the waste where it ends.
            behind = 0
            while behind < 4 * _MOST_AHEAD and self._key(first - behind - 1) in _cache:
                behind += 1
            end, wanted = first + 1, min(max(needed_end, first + behind // 4), -(-self._size // _BLOCK))
            while end < wanted and self._key(end) not in _cache:
                end += 1
        data = self._store.read(self._path, first * _BLOCK, min(end * _BLOCK, self._size) - first * _BLOCK)
        with _lock:
            for block, start in enumerate(range(0, len(data), _BLOCK), first):
                _cache.add(self._key(block), data[start : start + _BLOCK], _BLOCK)
        return memoryview(data)
