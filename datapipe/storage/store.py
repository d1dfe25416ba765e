"""What datapipe needs of a place that holds files."""

import contextlib
import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from datapipe._core.threads import parallel_map

Item = TypeVar("Item")
Result = TypeVar("Result")

CONNECTIONS = 16
_WEB_PAGE = re.compile(r"<(!doctype|html).*", re.IGNORECASE | re.DOTALL)  # as proxies answer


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
    def delete_tree(self, folder: str) -> None: ...

    @abstractmethod
    def move(self, source: str, target: str) -> None: ...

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
    def _upload(self, path: str, file: IO[bytes]) -> None: ...

    @abstractmethod
    def _list(self, folder: str, recursive: bool) -> list[str]:
        """Names relative to `folder`."""

    @abstractmethod
    def write_if(self, path: str, data: bytes, version: str | None) -> bool:
        """Writes only if the object has this version, or with None if there is no object."""

    @abstractmethod
    def _status(self, error: Exception) -> int | None:
        """The HTTP status behind an error of the client."""

    @staticmethod
    def _split(path: str) -> tuple[str, str]:
        bucket, _, key = path.partition("://")[2].partition("/")
        return bucket, key

    def _call(self, path: str, request: Callable[[], Any], answers: dict[int, Any] | None = None) -> Any:
        """Makes a request. `answers` holds the result for each failing status that is expected."""
        try:
            return request()
        except Exception as error:
            status = self._status(error)
            if answers and status in answers:
                return answers[status]
            if status == 404:
                raise FileNotFoundError(f"{path} does not exist.") from error
            advice = (
                "Check your credentials." if status in (401, 403) else "Check the connection and try again."
            )
            cause = " ".join(_WEB_PAGE.sub("", str(error)).split())[:300].rstrip(".:")
            raise OSError(f"{path}: {cause}. {advice}") from error

    @contextlib.contextmanager
    def create(self, path: str) -> Iterator[IO[bytes]]:
        # An upload from a file can be repeated; one from a stream cannot.
        with tempfile.SpooledTemporaryFile(8 << 20) as file:
            yield file
            self._call(path, lambda: self._upload(path, file))

    def names(self, folder: str) -> list[str]:
        names = self._call(folder, lambda: self._list(folder, False), {404: []})
        return sorted({name.rstrip("/") for name in names} - {""})

    def delete_tree(self, folder: str) -> None:
        names = self._call(folder, lambda: self._list(folder, True), {404: []})
        self.map(self.delete, [f"{folder}/{name}" for name in names])

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        return parallel_map(function, items, CONNECTIONS)
