"""Putting a staged dataset in the place of what the output folder holds.

A reader sees the old dataset, no dataset or the new one. The swap may be stopped at any point and run again, and
a cluster may even run it twice at once.
"""

import contextlib

from datapipe.beam_jobs.job.state import SEAL, Job, Seal
from datapipe.errors import DataError, UsageError
from datapipe.format.manifest import (
    INDEX_NAME,
    MANIFEST,
    SHARD_NAME,
    TFDS_FILES,
    Manifest,
    is_dataset_file,
    read_manifest,
)
from datapipe.format.stored_file import DamageError, StoredFile
from datapipe.format.tfds import is_exported, refresh_tfds
from datapipe.storage import join, store_for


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


def holds_manifest(output: str, text: bytes) -> bool:
    try:
        return store_for(output).read(join(output, MANIFEST)) == text
    except FileNotFoundError:
        return False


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
