"""Keeping two jobs from writing to one folder."""

import atexit
import contextlib
import fcntl
import json
import os
import socket
import threading
import time
import uuid
import weakref
from abc import ABC, abstractmethod
from dataclasses import dataclass

from datapipe.beam_jobs.job import Job
from datapipe.errors import DatapipeError, UsageError
from datapipe.storage import is_remote, join, store_for
from datapipe.storage.store import ObjectStore

LOCK = ".datapipe-lock"
_RENEW_SECONDS = 20
_EXPIRY_SECONDS = 120


class LockLost(DatapipeError):
    """The folder may be another job's by now, so nothing in it may be touched."""


class FolderLock(ABC):
    """A claim on a folder. It is taken when it is made, and ends with `release` or a `with` block."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.path = join(folder, LOCK)

    @abstractmethod
    def is_held(self) -> bool: ...

    @abstractmethod
    def release(self) -> None: ...

    def check(self) -> None:
        """Raises if the claim is known to be lost. A store that does not answer is no proof of that."""
        with contextlib.suppress(OSError):
            if not self.is_held():
                raise LockLost(
                    f"This job has lost its lock on {self.folder}, so it has stopped: another job took the "
                    "folder over, or the lock was removed. Run the command again once nothing else writes there."
                )

    def _busy(self, advice: str = "") -> DatapipeError:
        return DatapipeError(
            f"Another job is writing to {self.folder}. Wait for it, or choose another folder.{advice}"
        )

    def __enter__(self) -> "FolderLock":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def lock_folder(folder: str) -> FolderLock:
    """Raises if another job holds the folder."""
    return _Lease(folder) if is_remote(folder) else _FileLock(folder)


class _FileLock(FolderLock):
    """The kernel releases this lock however its holder ends."""

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self._made_folder = not os.path.isdir(folder)
        os.makedirs(folder, exist_ok=True)
        with contextlib.ExitStack() as cleanup:
            self._file = cleanup.enter_context(open(self.path, "ab"))
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise self._busy() from None
            except OSError as error:
                raise DatapipeError(
                    f"{folder} is on a file system without locks ({error}). Choose another."
                ) from error
            # A job that just ended may have removed the file between our opening and locking it.
            if not self.is_held():
                raise self._busy()
            cleanup.pop_all()

    def is_held(self) -> bool:
        try:
            return not self._file.closed and os.path.samestat(
                os.fstat(self._file.fileno()), os.stat(self.path)
            )
        except FileNotFoundError:
            return False

    def release(self) -> None:
        with contextlib.suppress(OSError):
            if self.is_held():
                os.remove(self.path)
                if self._made_folder:
                    os.rmdir(self.folder)  # fails unless the job has left nothing
        self._file.close()


class _Lease(FolderLock):
    """An object that its holder renews. It is taken over once it is old, or its holder is known to be dead."""

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        store = store_for(folder)
        assert isinstance(store, ObjectStore)
        self._store = store
        self._token = uuid.uuid4().hex
        stat = store.stat(self.path)
        if (stat and _is_alive(store.read(self.path))) or not self._claim(stat.version if stat else None):
            raise self._busy(f" If that job is dead, its claim ends within {_EXPIRY_SECONDS} seconds.")
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)
        self._renewer.start()

    def _claim(self, version: str | None) -> bool:
        holder = {
            "token": self._token,
            "host": socket.gethostname(),
            "process": os.getpid(),
            "time": time.time(),
        }
        written = self._store.write_if(self.path, json.dumps(holder).encode(), version)
        return written or self.is_held()  # a write that was retried may have succeeded the first time

    def _keep_renewing(self) -> None:
        while not self._released.wait(_RENEW_SECONDS):
            with contextlib.suppress(OSError):
                stat = self._store.stat(self.path)
                if stat is None or not self.is_held():
                    return
                self._claim(stat.version)

    def is_held(self) -> bool:
        try:
            return self._token.encode() in self._store.read(self.path)
        except FileNotFoundError:
            return False

    def release(self) -> None:
        self._released.set()
        self._renewer.join()
        with contextlib.suppress(OSError):
            if self.is_held():
                self._store.delete(self.path)


def _is_alive(lease: bytes) -> bool:
    try:
        holder = json.loads(lease)
        if holder["host"] == socket.gethostname():
            with contextlib.suppress(PermissionError):
                os.kill(holder["process"], 0)  # signal 0 only asks whether the process exists
        return time.time() - holder["time"] < _EXPIRY_SECONDS
    except (ProcessLookupError, ValueError, KeyError, TypeError):
        return False


@dataclass(frozen=True)
class _Holder:
    lock: FolderLock
    attempt: str
    thread: threading.Thread
    pipeline: weakref.ref[object]


_holders: dict[str, _Holder] = {}  # by output folder


def hold_for_pipeline(job: Job, pipeline: object) -> None:
    """Takes the lock of a `WriteDataset`, which the process that builds the pipeline holds while it runs.

    Beam tells a transform neither when its pipeline ends nor that it has failed. So the lock is given up when the
    dataset is complete, when one of its steps fails in this process, when the same thread builds a new pipeline for
    the folder, and when the process ends.
    """
    earlier = _holders.get(job.output)
    if earlier and earlier.pipeline() is pipeline:
        raise UsageError(
            f"This pipeline writes to {job.output} twice. Flatten the records into one WriteDataset."
        )
    if earlier and earlier.thread is threading.current_thread():
        _holders.pop(job.output).lock.release()
    lock = lock_folder(job.output)
    _holders[job.output] = _Holder(lock, job.attempt, threading.current_thread(), weakref.ref(pipeline))


def release_if_held_here(job: Job) -> bool:
    holder = _holders.get(job.output)
    if holder is None or holder.attempt != job.attempt:
        return False
    _holders.pop(job.output).lock.release()
    return True


def remove_lock_file(job: Job) -> None:
    """Ends the lock from a worker in another process."""
    store_for(job.output).delete(join(job.output, LOCK))


@atexit.register
def _release_all() -> None:
    while _holders:
        _holders.popitem()[1].lock.release()
