"""What datapipe needs of a place that holds files, and the store for local and mounted file systems."""

import contextlib
import fcntl
import os
import random
import re
import shutil
import tempfile
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from datapipe._core.threads import parallel_map

Item = TypeVar("Item")
Result = TypeVar("Result")
REQUEST_BYTES = 8 << 20  # one connection is slow, so more than this is fetched in parts
CONNECTIONS = 16  # of one `Store.map`
POOLED_CONNECTIONS = 4 * CONNECTIONS  # several threads may each be in a `Store.map`
_THROTTLED_SECONDS = 900  # a bucket takes minutes to scale up to a new rate of requests
_LONGEST_PAUSE_SECONDS = 30
_WEB_PAGE = re.compile(r"<(!doctype|html).*", re.IGNORECASE | re.DOTALL)  # as proxies answer
_PARTIAL_NAME = re.compile(r"\.(.+)\.[0-9a-f]{32}")


class Stat(NamedTuple):
    size: int
    version: str  # changes whenever the file is written


class Store(ABC):
    """Paths are absolute, or whole URLs."""

    @abstractmethod
    def stat(self, path: str) -> Stat | None:
        """None if there is no such file."""

    @abstractmethod
    def read(self, path: str, start: int = 0, size: int | None = None) -> bytes:
        """Gives fewer than `size` bytes only at the end of the file."""

    @abstractmethod
    def create(self, path: str) -> AbstractContextManager[IO[bytes]]:
        """A file to write. It appears whole when the block ends, and not at all after an error."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """The files and folders directly in `folder`; none if it does not exist."""

    @abstractmethod
    def delete(self, path: str) -> None:
        """Does nothing if there is no such file."""

    @abstractmethod
    def delete_if(self, path: str, version: str) -> None:
        """Does nothing unless the file still has this `Stat.version`."""

    @abstractmethod
    def delete_tree(self, folder: str) -> None: ...

    @abstractmethod
    def move(self, source: str, target: str) -> None:
        """Replaces `target`. Raises FileNotFoundError without `source`, as after a move whose answer was lost."""

    def write(self, path: str, data: bytes) -> None:
        with self.create(path) as file:
            file.write(data)

    def read_into(self, path: str, start: int, target: np.ndarray) -> int:
        """Fills the bytes `target`, and returns how many there were."""
        data = self.read(path, start, len(target))
        target[: len(data)] = np.frombuffer(data, np.uint8)
        return len(data)

    def expect(self, path: str, ranges: Iterable[range]) -> None:  # noqa: B027 (only a disk takes advice)
        """Says that these bytes will be read soon. It never fails: the read will say what is wrong."""

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Calls a function that waits for this store on each item, side by side where that helps."""
        return list(map(function, items))


class ObjectStore(Store):
    """A store that is reached by requests. Its client retries passing errors."""

    @abstractmethod
    def _upload(self, path: str, file: IO[bytes]) -> None:
        """Sends all of a seekable file, wherever it stands."""

    @abstractmethod
    def _list(self, bucket: str, prefix: str, recursive: bool) -> dict[str, Stat | None]:
        """By key. Unless `recursive`, the keys below a further slash are one entry, with no `Stat`."""

    @abstractmethod
    def write_if(self, path: str, data: bytes, version: str | None) -> bool:
        """Writes only if the object has this version, or with None if there is no object."""

    @abstractmethod
    def _status(self, error: Exception) -> int | None:
        """The HTTP status behind an error of the client. Any request to slow down counts as 429."""

    @abstractmethod
    def _advice(self, error: Exception) -> str | None:
        """The remedy for an error that has to do with credentials or billing."""

    def _renew_credentials(self) -> bool:
        """Called when a request is refused. Whether there are now other credentials to try."""
        return False

    @staticmethod
    def _split(path: str) -> tuple[str, str]:
        bucket, _, key = path.partition("://")[2].partition("/")
        return bucket, key

    def _call(self, path: str, request: Callable[[], Any], answers: dict[int, Any] | None = None) -> Any:
        """Makes a request. `answers` holds the result for each failing status that is expected."""
        deadline = time.monotonic() + _THROTTLED_SECONDS
        renewed = False
        while True:
            try:
                return request()
            except Exception as error:
                status = self._status(error)
                if answers and status in answers:
                    return answers[status]
                if status == 429 and time.monotonic() < deadline:
                    time.sleep(random.SystemRandom().uniform(0, _LONGEST_PAUSE_SECONDS))
                elif status in (401, 403) and not renewed and self._renew_credentials():
                    renewed = True
                else:
                    raise self._explain(path, error, status) from error

    def _explain(self, path: str, error: Exception, status: int | None) -> OSError:
        if status == 404:
            return FileNotFoundError(f"{path} does not exist.")
        if status == 429:
            advice = "The bucket cannot take this many requests: use fewer workers."
        elif status == 400:
            advice = "Check the URL."
        else:
            advice = "Check the connection and try again."
        return OSError(f"{path}: {cause_of(error)}. {self._advice(error) or advice}")

    @contextlib.contextmanager
    def create(self, path: str) -> Iterator[IO[bytes]]:
        # An upload from a file can be repeated; one from a stream cannot.
        with tempfile.SpooledTemporaryFile(8 << 20) as file:
            yield file
            self._call(path, lambda: self._upload(path, file))

    def _entries(self, prefix: str, recursive: bool) -> dict[str, Stat | None]:
        """As `_list`, by URL."""
        scheme = prefix.partition("://")[0]
        bucket, key = self._split(prefix)
        entries = self._call(prefix, lambda: self._list(bucket, key, recursive), {404: {}})
        return {f"{scheme}://{bucket}/{name}": stat for name, stat in entries.items()}

    def files(self, prefix: str, *, recursive: bool = True) -> dict[str, Stat]:
        """The objects whose URLs begin with `prefix`, at one request for each thousand.

        The prefix may end inside a name. Unless `recursive`, objects below a further slash are left out.
        """
        entries = self._entries(prefix, recursive)
        # Consoles show a folder by means of an empty object whose name ends in a slash.
        return {url: stat for url, stat in entries.items() if stat and not url.endswith("/")}

    def names(self, folder: str) -> list[str]:
        prefix = folder.rstrip("/") + "/"
        names = {url.removeprefix(prefix).rstrip("/") for url in self._entries(prefix, recursive=False)}
        return sorted(names - {""})

    def delete_tree(self, folder: str) -> None:
        self.map(self.delete, self._entries(folder.rstrip("/") + "/", recursive=True))

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        return parallel_map(function, items, CONNECTIONS)


def cause_of(error: Exception) -> str:
    """A client's error as part of a sentence."""
    return " ".join(_WEB_PAGE.sub("", str(error)).split())[:400].rstrip(".:")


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
