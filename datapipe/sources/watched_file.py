"""A file that remembers when its disk or store failed.

Libraries that read through a file report that failure and a damaged file in the same way. Only the first may
pass, and so it must never be blamed on the file.
"""

import contextlib
import io
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

from datapipe.storage import BlockFile, Stat, is_remote

_known: ContextVar[Mapping[str, Stat]] = ContextVar("known", default=MappingProxyType({}))


@contextlib.contextmanager
def opening_as(path: str, stat: Stat) -> Iterator[None]:
    """Within the block, this thread opens a remote file without asking its store for the size again."""
    token = _known.set({path: stat})
    try:
        yield
    finally:
        _known.reset(token)


class WatchedFile(io.RawIOBase):
    """A local or remote file to read. It has no name, so that no library takes its format from one."""

    _file: io.RawIOBase | None = None

    def __init__(self, path: str) -> None:
        self._path = path
        self._file = BlockFile(path, _known.get().get(path)) if is_remote(path) else io.FileIO(path)
        self._failure: OSError | None = None

    def raise_failure(self) -> None:
        """Raises the error of the last read that failed, if any has."""
        if self._failure is not None:
            raise self._failure

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        assert self._file
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int | None:
        assert self._file
        try:
            return self._file.readinto(buffer)
        except OSError as error:
            if error.errno and not error.filename:
                error.filename = self._path
            self._failure = error
            raise

    def close(self) -> None:
        if self._file:
            self._file.close()
        super().close()
