"""The lock of a `WriteDataset`, which the process that builds the pipeline holds while the pipeline runs.

Beam tells a transform neither when its pipeline ends nor that it has failed. So the lock is given up when the
dataset is complete, when one of its steps fails in this process, when the same thread builds a new
pipeline for the folder, and when the process ends.
"""

import atexit
import threading
import weakref
from dataclasses import dataclass

from datapipe.beam_jobs.job.lock import LOCK, FolderLock, lock_folder
from datapipe.beam_jobs.job.state import Job
from datapipe.errors import UsageError
from datapipe.storage import join, store_for


@dataclass(frozen=True)
class _Holder:
    lock: FolderLock
    attempt: str
    thread: threading.Thread
    pipeline: weakref.ref[object]


_holders: dict[str, _Holder] = {}  # by output folder


def hold(job: Job, pipeline: object) -> None:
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
