"""Files by path or URL: local, `gs://` and `s3://`. Every failure is an OSError that names the path."""

import functools
import os
import re

from datapipe._core.threads import ForkSafeLock
from datapipe.errors import UsageError
from datapipe.storage.local import LocalStore
from datapipe.storage.store import ObjectStore, Stat, Store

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
