"""A job's life in its output folder: starting after whatever came before, swapping its dataset in, clearing up.

A reader sees the old dataset, no dataset or the new one. The swap may be stopped at any point and run again, and
a cluster may even run it twice at once. Whatever changes the folder needs it locked.
"""

import contextlib
import os
import tempfile
import uuid

from datapipe._core import typed_json
from datapipe._core.hashing import derive
from datapipe._core.notices import say
from datapipe.beam_jobs.job import (
    DISK_LIMITS,
    OBJECT_STORE_LIMITS,
    PLAN,
    RUN_CHOICES,
    SEAL,
    SOURCE_FOLDER,
    Job,
    JobPlan,
    Limits,
    RunChoices,
    Seal,
    exists,
    save,
)
from datapipe.errors import DataError, DatapipeError, UsageError
from datapipe.format.manifest import (
    INDEX_NAME,
    MANIFEST,
    SHARD_NAME,
    STAGING,
    TFDS_FILES,
    DamageError,
    Manifest,
    StoredFile,
    is_dataset_file,
    read_manifest,
)
from datapipe.format.tfds import is_exported, refresh_tfds
from datapipe.storage import is_remote, join, store_for
from datapipe.storage.store import remove_partial_files


def files_to_replace(output: str, overwrite: bool) -> list[str]:
    """The files of the dataset that is in a folder. Raises if any file in the way is not ours to remove."""
    names = store_for(output).names(output)
    indexed = {match[1] for match in map(INDEX_NAME.fullmatch, names) if match}
    split_of_shard = {match[0]: match[1] for match in map(SHARD_NAME.fullmatch, names) if match}
    reserved = set(filter(is_dataset_file, names))
    try:
        ours = {MANIFEST, *(file.name for file in read_manifest(output).files())}
    except DataError:
        # Without a sound manifest, an index beside its shards shows that the folder was ours.
        our_splits = indexed & set(split_of_shard.values())
        other_shards = {name for name, split in split_of_shard.items() if split not in our_splits}
        ours = reserved - other_shards if our_splits else set()
    refuse_foreign_files(output, reserved - ours)
    if reserved and not overwrite:
        raise UsageError(
            f"{output} already exists and holds a dataset. Pass --overwrite to replace it or --append to add "
            "to it, or choose another folder."
        )
    if TFDS_FILES[0] in names and is_exported(output):
        reserved.update(TFDS_FILES)
    return sorted(reserved)


def refuse_foreign_files(output: str, names: set[str]) -> None:
    if names:
        raise UsageError(
            f"{join(output, min(names))} already exists and is no part of a dataset that datapipe wrote, so "
            "not even --overwrite removes it. Move it away, or choose another folder."
        )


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


def settle_swaps(job: Job, overwrite: bool) -> None:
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


def discard_other_jobs(job: Job) -> None:
    for earlier in earlier_jobs(job.output):
        if earlier.key == job.key:
            continue
        if exists(earlier.staged(PLAN)) and not earlier.sealed:
            say("Discarding an unfinished run: its inputs or settings have changed.")
        clear(earlier)


def adopt_plan(job: Job, plan: JobPlan) -> None:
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


def swap(job: Job) -> None:
    seal, store = job.seal, store_for(job.output)
    text = seal.manifest.encode()
    files = _files_of(job, seal)
    waiting = sorted(files.keys() & set(store.names(job.staged())))
    if waiting or not holds_manifest(job.output, text):
        _replace_files(job, seal, files, waiting)
    if seal.kept:
        refresh_tfds(job.output)


def take_back(job: Job) -> bool:
    """Takes a sealed job's files out of the dataset's folder, which is then as it was before the job.

    Returns False if it is too late for that: the new manifest is in place, or the old one is gone.
    """
    seal, store = job.seal, store_for(job.output)
    if holds_manifest(job.output, seal.manifest.encode()):
        return False
    if seal.old and store.stat(join(job.output, MANIFEST)) is None:
        return False
    moved = _files_of(job, seal).keys() - {*seal.kept, *seal.old}
    with contextlib.suppress(DataError):  # another dataset may have been copied here since
        moved -= {file.name for file in read_manifest(job.output).files()}
    store.map(store.delete, [join(job.output, name) for name in moved])
    return True


def holds_manifest(output: str, text: bytes) -> bool:
    try:
        return store_for(output).read(join(output, MANIFEST)) == text
    except FileNotFoundError:
        return False


def _files_of(job: Job, seal: Seal) -> dict[str, StoredFile]:
    return {file.name: file for file in Manifest.decode(seal.manifest.encode(), job.staged(SEAL)).files()}


def _replace_files(job: Job, seal: Seal, files: dict[str, StoredFile], waiting: list[str]) -> None:
    store, text = store_for(job.output), seal.manifest.encode()
    if waiting and not seal.kept:
        _remove_old_manifest(job, text, sorted(files.keys() - set(waiting)))
    store.map(lambda name: _move(job, files[name]), waiting)
    obsolete = (set(store.names(job.output)) & set(seal.old)) - files.keys() - {MANIFEST}
    store.map(store.delete, [join(job.output, name) for name in obsolete])
    store.map(lambda name: files[name].check_size(job.output), files.keys() - set(seal.kept))
    store.write(join(job.output, MANIFEST), text)


def _remove_old_manifest(job: Job, new_text: bytes, not_staged: list[str]) -> None:
    """Removes only the version that was seen to be the old one, since a twin may have written the new one."""
    store, path = store_for(job.output), join(job.output, MANIFEST)
    stat = store.stat(path)
    if stat is None or holds_manifest(job.output, new_text):
        return
    if not_staged:  # no file is moved while the old manifest is there
        raise DamageError(f"{job.staged(not_staged[0])} is missing")
    store.delete_if(path, stat.version)


def _move(job: Job, file: StoredFile) -> None:
    try:
        store_for(job.output).move(job.staged(file.name), join(job.output, file.name))
    except FileNotFoundError:
        file.check_size(job.output)  # a twin has moved it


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
