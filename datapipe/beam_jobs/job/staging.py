"""Starting a job in an output folder, whatever an earlier one left there, and clearing up after it."""

import contextlib
import json
import os
import tempfile
import uuid
from collections.abc import Callable
from typing import Any

from datapipe._core.hashing import derive
from datapipe.beam_jobs.job.state import PLACEMENT, SEAL, SETTINGS, Job, exists, save
from datapipe.beam_jobs.stages.commit import files_to_replace, swap
from datapipe.errors import DataError, DatapipeError
from datapipe.format.manifest import MANIFEST, STAGING
from datapipe.storage import is_remote, join, store_for


def has_unfinished_work(output: str) -> bool:
    return STAGING in store_for(output).names(output)


def default_scratch(output: str, one_machine: bool) -> str | None:
    """Beside the output (None), unless that is remote and a local disk is at hand."""
    return (
        os.path.join(tempfile.gettempdir(), f"datapipe-{os.getuid()}")
        if one_machine and is_remote(output)
        else None
    )


def _job(output: str, key: str, scratch: str | None) -> Job:
    folder = (
        join(scratch, f"datapipe-{derive(output, key):016x}")
        if scratch
        else join(output, STAGING, key, "scratch")
    )
    return Job(output, key, folder, uuid.uuid4().hex)


def begin(
    output: str, settings: dict[str, Any], scratch: str | None, overwrite: bool, say: Callable[[str], None]
) -> Job:
    """Call this with the folder locked. The job is sealed already if it only had its swap left to do."""
    store = store_for(output)
    job = _job(output, f"{derive(json.dumps(settings, sort_keys=True)):016x}", scratch)
    stale = []
    for key in store.names(join(output, STAGING)):
        earlier = _job(output, key, None)
        with contextlib.suppress(DatapipeError):
            earlier = _job(output, key, earlier.load(earlier.staged(PLACEMENT))["scratch"])
        if earlier.sealed:
            with contextlib.suppress(DataError):  # its files were removed since
                say("Finishing the swap that an earlier run had begun.")
                swap(earlier)
                if key == job.key:
                    return earlier
            clear(earlier)
        elif (key, earlier.scratch) == (job.key, job.scratch) and exists(job.staged(SETTINGS)):
            say("Resuming: the work that an earlier run finished is kept.")
        else:
            stale.append(earlier)
    files_to_replace(output, overwrite)
    for earlier in stale:
        say("Discarding an unfinished run: its inputs or settings have changed, or its files are damaged.")
        clear(earlier)
    if not exists(job.staged(SETTINGS)):
        store_for(job.scratch).delete_tree(job.scratch)
    save(job.staged(PLACEMENT), {"overwrite": overwrite, "scratch": scratch})
    save(job.staged(SETTINGS), settings)
    return job


def is_complete(job: Job) -> bool:
    path = join(job.output, MANIFEST)
    if not job.sealed or not exists(path):
        return False
    return store_for(path).read(path).decode() == job.load(job.staged(SEAL))["manifest"]


def clear(job: Job) -> None:
    """Removes a job's working files."""
    store = store_for(job.output)
    store.delete(job.staged(SETTINGS))
    store_for(job.scratch).delete_tree(job.scratch)
    store.delete_tree(job.staged())
    if not is_remote(job.output):
        with contextlib.suppress(OSError):
            os.rmdir(join(job.output, STAGING))
