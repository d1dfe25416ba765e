"""Files by path or URL: local, `gs://` and `s3://`. Every failure is an OSError that names the path."""

import functools
import os
import re

from datapipe.errors import UsageError
from datapipe.storage.local import LocalStore
from datapipe.storage.store import Stat, Store

__all__ = ["Stat", "Store", "is_remote", "join", "locate", "store_for"]

_SCHEME = re.compile(r"([a-z][a-z0-9+]*)://")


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
    # A client belongs to one process and one endpoint.
    endpoints = tuple(map(os.environ.get, ("STORAGE_EMULATOR_HOST", "AWS_ENDPOINT_URL"))) if scheme else ()
    return _store(scheme[1] if scheme else "", os.getpid(), endpoints)


@functools.cache
def _store(scheme: str, _process: int, _endpoints: tuple[str | None, ...]) -> Store:
    if not scheme:
        return LocalStore()
    if scheme == "gs":
        from datapipe.storage.gcs import GcsStore

        return GcsStore()
    if scheme == "s3":
        from datapipe.storage.s3 import S3Store

        return S3Store()
    raise UsageError(f"{scheme}:// is not supported. Use a local path, gs:// or s3://.")
