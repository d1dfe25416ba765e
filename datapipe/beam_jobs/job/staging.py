"""Starting a job in an output folder, whatever an earlier one left there, and clearing up after it.

Call everything here with the folder locked.
"""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Callable

from datapipe._core.hashing import derive
from datapipe.beam_jobs.job import typed_json
from datapipe.beam_jobs.job.job_plan import JobPlan
from datapipe.beam_jobs.job.state import (
    PLAN,
    RUN_CHOICES,
    SEAL,
    SOURCE_FOLDER,
    Job,
    RunChoices,
    exists,
    save,
)
from datapipe.beam_jobs.job.swap import holds_manifest, swap, take_back
from datapipe.beam_jobs.job_options import DISK_LIMITS, OBJECT_STORE_LIMITS, Limits
from datapipe.errors import DataError, DatapipeError
from datapipe.format.manifest import MANIFEST, STAGING, TFDS_FILES
from datapipe.storage import is_remote, join, store_for
from datapipe.storage.local import remove_partial_files

Say = Callable[[str], None]


def has_unfinished_work(output: str) -> bool:
    return STAGING in store_for(output).names(output)


def default_scratch(output: str, one_machine: bool) -> str | None:
    """Beside the output (None), unless that is remote and a local disk is at hand."""
    if one_machine and is_remote(output):
        return os.path.join(tempfile.gettempdir(), f"datapipe-{os.getuid()}")
    return None


def new_job(output: str, key: str, scratch: str | None, limits: Limits | None = None) -> Job:
    """Names a job's folders, and creates nothing. `scratch` is the folder that the user named."""
    folder = join(output, STAGING, key, "scratch")
    if scratch:
        folder = join(scratch, f"datapipe-{derive(output, key):016x}")
    usual_limits = OBJECT_STORE_LIMITS if is_remote(folder) else DISK_LIMITS
    return Job(output, key, folder, uuid.uuid4().hex, limits or usual_limits)


def earlier_jobs(output: str) -> list[Job]:
    """The jobs that have left working files in the folder."""
    jobs = []
    for key in store_for(output).names(join(output, STAGING)):
        job = new_job(output, key, None)
        with contextlib.suppress(DatapipeError):
            job = new_job(output, key, job.load(RunChoices, job.staged(RUN_CHOICES)).scratch)
        jobs.append(job)
    return jobs


def settle_swaps(job: Job, overwrite: bool, say: Say) -> None:
    """Ends the swap of any job that was stopped in it. A job that this finishes stays sealed.

    A rerun of the same job finishes it. Any other takes it back if that can be done: its user saw it fail.
    """
    for earlier in earlier_jobs(job.output):
        if not earlier.sealed:
            continue
        is_rerun = earlier.key == job.key and (overwrite or not earlier.seal.old)
        if not is_rerun and take_back(earlier):
            say("Discarding an unfinished run, which no reader has seen.")
            clear(earlier)
            continue
        if not is_complete(earlier):
            say("Finishing the swap that an earlier run had begun.")
        try:
            swap(earlier)
        except DataError:  # its files were removed since
            take_back(earlier)
            clear(earlier)


def find_unreported(job: Job, request: str) -> Job | None:
    """An earlier job that stored these very records, and was stopped before it could tell its caller."""
    for earlier in earlier_jobs(job.output):
        if is_complete(earlier) and earlier.load(RunChoices, earlier.staged(RUN_CHOICES)).request == request:
            return earlier
    return None


def discard_other_jobs(job: Job, say: Say) -> None:
    for earlier in earlier_jobs(job.output):
        if earlier.key == job.key:
            continue
        if exists(earlier.staged(PLAN)) and not earlier.sealed:
            say("Discarding an unfinished run: its inputs or settings have changed.")
        clear(earlier)


def adopt_plan(job: Job, plan: JobPlan, say: Say) -> None:
    """Gives the workers their plan. Earlier work is kept only if it followed the same one."""
    path, store = job.staged(PLAN), store_for(job.output)
    if exists(path) and store.read(path) == typed_json.encode(plan):
        say("Resuming: the work that an earlier run finished is kept.")
        return
    if has_finished_steps(job):
        say("Discarding an unfinished run: its inputs have changed, or its files are damaged.")
    store.delete(path)
    scratch = store_for(job.scratch)
    for name in set(scratch.names(job.scratch)) - {SOURCE_FOLDER}:
        scratch.delete_tree(job.spilled(name))
    save(path, plan)


def has_finished_steps(job: Job) -> bool:
    return bool(store_for(job.scratch).names(job.spilled("done")))


def is_complete(job: Job) -> bool:
    return job.sealed and holds_manifest(job.output, job.seal.manifest.encode())


def clear(job: Job) -> None:
    """Removes a job's working files, in an order that may be stopped at any point.

    The seal outlasts the slow part, so that a retry can tell a complete job. It goes before the staged shards,
    so that no swap begins without them.
    """
    store = store_for(job.output)
    store.delete(job.staged(PLAN))
    store_for(job.scratch).delete_tree(job.scratch)
    if not is_remote(job.output):
        remove_partial_files(job.output, [MANIFEST, *TFDS_FILES])
    store.delete(job.staged(SEAL))
    with contextlib.suppress(OSError):  # the rest means nothing to any job, and the next one removes it
        store.delete_tree(job.staged())
        if not is_remote(job.output):
            os.rmdir(join(job.output, STAGING))
