"""Local and mounted file systems."""

import contextlib
import fcntl
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from typing import IO

import numpy as np

from datapipe._core.threads import parallel_map
from datapipe.storage.store import Stat, Store

_PARTIAL_NAME = re.compile(r"\.(.+)\.[0-9a-f]{32}")


def remove_partial_files(folder: str, names: Collection[str]) -> None:
    """Removes what processes have left that were killed while they created files of these names."""
    store = LocalStore()
    for match in map(_PARTIAL_NAME.fullmatch, store.names(folder)):
        if match and match[1] in names:
            store.delete(os.path.join(folder, match[0]))


class LocalStore(Store):
    def stat(self, path: str) -> Stat | None:
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return Stat(status.st_size, str(status.st_mtime_ns))

    def read(self, path: str, start: int = 0, size: int | None = None) -> bytes:
        with open(path, "rb") as file:
            file.seek(start)
            return file.read(size)

    def read_into(self, path: str, start: int, target: np.ndarray) -> int:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            done = 0
            while done < len(target) and (count := os.preadv(descriptor, [target.data[done:]], start + done)):
                done += count
            return done
        finally:
            os.close(descriptor)

    def expect(self, path: str, ranges: Iterable[range]) -> None:
        if hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
                for part in filter(None, ranges):  # a size of 0 would mean the rest of the file
                    os.posix_fadvise(file.fileno(), part.start, len(part), os.POSIX_FADV_WILLNEED)

    @contextlib.contextmanager
    def create(self, path: str) -> Iterator[IO[bytes]]:
        folder, name = os.path.split(path)
        os.makedirs(folder, exist_ok=True)
        partial = os.path.join(folder, f".{name}.{uuid.uuid4().hex}")
        try:
            with open(partial, "wb") as file:
                yield file
            os.replace(partial, path)
        except OSError as error:
            if error.errno and not error.filename:
                error.filename = path
            raise
        finally:
            with contextlib.suppress(OSError):
                os.remove(partial)

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(folder))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.remove(path)

    def delete_if(self, path: str, version: str) -> None:
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            # Callers take turns, so that none removes the file which another has put in the old one's place.
            with contextlib.suppress(OSError):  # not every file system has locks
                fcntl.flock(file, fcntl.LOCK_EX)
            stat = self.stat(path)
            if stat and stat.version == version:
                os.remove(path)

    def delete_tree(self, folder: str) -> None:
        # Freeing the pages of large files takes a core a noticeable share of a conversion's time.
        files = (os.path.join(root, name) for root, _, names in os.walk(folder) for name in names)
        parallel_map(self.delete, files, os.cpu_count() or 1)
        shutil.rmtree(folder, ignore_errors=True)

    def move(self, source: str, target: str) -> None:
        os.replace(source, target)
