"""Keeping two jobs from writing to one folder."""

import contextlib
import fcntl
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator

from datapipe.errors import DatapipeError
from datapipe.storage import join, store_for
from datapipe.storage.store import ObjectStore

LOCK = ".datapipe-lock"
_RENEW_SECONDS, _EXPIRY_SECONDS = 20, 120


@contextlib.contextmanager
def locked(output: str) -> Iterator[None]:
    store = store_for(output)
    with _lease(store, output) if isinstance(store, ObjectStore) else _flock(output):
        yield


def _busy(output: str, advice: str = "") -> DatapipeError:
    return DatapipeError(
        f"Another job is writing to {output}. Wait for it, or choose another folder.{advice}"
    )


@contextlib.contextmanager
def _flock(output: str) -> Iterator[None]:
    """The kernel releases this lock however its holder ends."""
    created = not os.path.isdir(output)
    os.makedirs(output, exist_ok=True)
    path = join(output, LOCK)
    with open(path, "ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A job that just ended may have removed the file between our opening and locking it.
            if os.fstat(file.fileno()).st_ino != os.stat(path).st_ino:
                raise _busy(output)
        except (BlockingIOError, FileNotFoundError):
            raise _busy(output) from None
        except OSError as error:
            raise DatapipeError(
                f"{output} is on a file system without locks ({error}). Choose another."
            ) from error
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                os.remove(path)
                if created:
                    os.rmdir(output)


@contextlib.contextmanager
def _lease(store: ObjectStore, output: str) -> Iterator[None]:
    """An object that its holder renews. It is taken over once it is old, or its holder is known to be dead."""
    path, token = join(output, LOCK), uuid.uuid4().hex

    def claim(version: str | None) -> bool:
        holder = {"token": token, "host": socket.gethostname(), "process": os.getpid(), "time": time.time()}
        # A write that was retried may have succeeded the first time.
        return store.write_if(path, json.dumps(holder).encode(), version) or is_ours()

    def is_ours() -> bool:
        with contextlib.suppress(FileNotFoundError):
            return token.encode() in store.read(path)
        return False

    def renew() -> None:
        while not released.wait(_RENEW_SECONDS):
            with contextlib.suppress(OSError):
                if (current := store.stat(path)) and is_ours():
                    claim(current.version)

    stat = store.stat(path)
    if (stat and _is_held(store.read(path))) or not claim(stat.version if stat else None):
        raise _busy(output, f" If that job is dead, its claim ends within {_EXPIRY_SECONDS} seconds.")
    released = threading.Event()
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        with contextlib.suppress(OSError):
            if is_ours():
                store.delete(path)


def _is_held(lease: bytes) -> bool:
    try:
        holder = json.loads(lease)
        if holder["host"] == socket.gethostname():
            with contextlib.suppress(PermissionError):
                os.kill(holder["process"], 0)  # signal 0 only asks whether the process exists
        return time.time() - holder["time"] < _EXPIRY_SECONDS
    except (ProcessLookupError, ValueError, KeyError, TypeError):
        return False
