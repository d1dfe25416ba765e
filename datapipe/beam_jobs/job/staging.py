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
    Seal,
    exists,
    save,
)
from datapipe.beam_jobs.job.swap import holds_manifest, swap, undo_append
from datapipe.beam_jobs.job_options import DISK_LIMITS, OBJECT_STORE_LIMITS, Limits
from datapipe.errors import DataError, DatapipeError
from datapipe.format.manifest import STAGING
from datapipe.storage import is_remote, join, store_for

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


def finish_swaps(job: Job, say: Say) -> None:
    """Completes any job that had only its swap left to do. If that was `job` itself, it stays sealed.

    Another job's append is undone instead. Its user saw it fail, and may be adding the same records again.
    """
    for earlier in earlier_jobs(job.output):
        if not earlier.sealed:
            continue
        is_another = earlier.key != job.key
        if is_another and undo_append(earlier):
            say("Discarding an unfinished append.")
            clear(earlier)
            continue
        say("Finishing the swap that an earlier run had begun.")
        try:
            swap(earlier)
        except DataError:  # its files were removed since
            undo_append(earlier)
            clear(earlier)
        if is_another:
            clear(earlier)


def discard_other_jobs(job: Job, say: Say) -> None:
    for earlier in earlier_jobs(job.output):
        if earlier.key != job.key:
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
    return job.sealed and holds_manifest(job.output, job.load(Seal, job.staged(SEAL)).manifest.encode())


def clear(job: Job) -> None:
    """Removes a job's working files."""
    store = store_for(job.output)
    store.delete(job.staged(PLAN))
    store_for(job.scratch).delete_tree(job.scratch)
    store.delete_tree(job.staged())
    if not is_remote(job.output):
        with contextlib.suppress(OSError):
            os.rmdir(join(job.output, STAGING))
