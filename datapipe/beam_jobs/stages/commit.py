"""Completing the staged dataset, and swapping it into the output folder."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from datapipe.beam_jobs.job.state import PLACEMENT, SEAL, Job, exists, save
from datapipe.beam_jobs.stages.layout import load_layout, notes_of
from datapipe.errors import DataError, UsageError
from datapipe.format import index
from datapipe.format.framing import crc32c
from datapipe.format.manifest import (
    MANIFEST,
    SHARD_NAME,
    SKIPPED,
    SOURCES,
    TFDS_FILES,
    TFDS_MARK,
    Manifest,
    Split,
    StoredFile,
    index_name,
    read_manifest,
    shard_name,
)
from datapipe.format.schema import Schema
from datapipe.storage import join, store_for


def files_to_replace(output: str, overwrite: bool) -> list[str]:
    """The files of the dataset that is in a folder. Raises if any file in the way is not ours to remove."""
    store = store_for(output)
    names = store.names(output)
    indexed = {name.removesuffix(index_name("")) for name in names if name.endswith(index_name(""))}
    shards = {name: match[1] for name in names if (match := SHARD_NAME.fullmatch(name))}
    reserved = {*shards, *map(index_name, indexed), *({MANIFEST, SOURCES, SKIPPED} & set(names))}
    try:
        ours = {MANIFEST, *(file.name for file in read_manifest(output).files())}
    except DataError:
        # Without a sound manifest, an index beside its shards shows that the folder was ours.
        own = indexed & set(shards.values())
        ours = reserved - {name for name, split in shards.items() if split not in own} if own else set()
    if foreign := sorted(reserved - ours):
        raise UsageError(
            f"{join(output, foreign[0])} already exists and is no part of a dataset that datapipe wrote, so "
            "not even --overwrite removes it. Move it away, or choose another folder."
        )
    if reserved and not overwrite:
        raise UsageError(
            f"{output} already exists and holds a dataset. Pass --overwrite, or choose another folder."
        )
    if TFDS_FILES[0] in names and TFDS_MARK.encode() in store.read(join(output, TFDS_FILES[0])):
        reserved.update(TFDS_FILES)
    return sorted(reserved)


def commit(job: Job) -> None:
    """May be repeated at any point, and then goes on where it was."""
    if not job.sealed:
        manifest = _stage_the_rest(job)
        old = files_to_replace(job.output, job.load(job.staged(PLACEMENT))["overwrite"])
        save(job.staged(SEAL), {"manifest": manifest.encode().decode(), "old": old})
    swap(job)
    store_for(job.scratch).delete_tree(job.scratch)


def swap(job: Job) -> None:
    seal, store = job.load(job.staged(SEAL)), store_for(job.output)
    text, path = seal["manifest"].encode(), join(job.output, MANIFEST)
    files = list(Manifest.decode(text, job.staged(SEAL)).files())
    waiting = sorted({file.name for file in files} & set(store.names(job.staged())))
    if waiting or not exists(path) or store.read(path) != text:
        store.delete(path)
        store.map(lambda name: store.move(job.staged(name), join(job.output, name)), waiting)
        obsolete = set(store.names(job.output)) & set(seal["old"]) - {file.name for file in files}
        store.map(store.delete, [join(job.output, name) for name in obsolete])
        store.map(lambda file: file.check_size(job.output), files)
        store.write(path, text)


def _stage(job: Job, name: str, pieces: Iterable[bytes], records: int) -> StoredFile:
    size = checksum = 0
    with store_for(job.output).create(job.staged(name)) as file:
        for piece in pieces:
            file.write(piece)
            size, checksum = size + len(piece), crc32c(piece, checksum)
    return StoredFile(name, size, checksum, records)


def _stage_split(job: Job, schema: Schema, name: str, split: dict[str, Any]) -> Split:
    store = store_for(job.scratch)
    names = [shard_name(name, number, split["shards"]) for number in range(split["shards"])]
    markers = store.map(job.load, [job.spilled("done", shard) for shard in names])

    def pieces() -> Iterator[bytes]:
        yield index.header(schema, split["records"])
        for shard, marker in zip(names, markers):
            path = job.spilled("rows", shard)
            if not exists(path) or crc32c(rows := store.read(path)) != marker["rows"]:
                raise job.start_over(path)
            yield rows

    shards = tuple(StoredFile(**marker["shard"]) for marker in markers)
    return Split(split["records"], _stage(job, index_name(name), pieces(), split["records"]), shards)


def _stage_the_rest(job: Job) -> Manifest:
    layout, framing = load_layout(job)
    splits = {
        name: _stage_split(job, framing.schema, name, split) for name, split in layout["splits"].items()
    }
    paths: dict[int, str] = {}
    groups: dict[int, dict[int, str]] = defaultdict(dict)
    changes: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    skipped = 0

    def skipped_lines() -> Iterator[bytes]:
        nonlocal skipped
        last = None
        for part, note in zip(layout["parts"], notes_of(job, layout["parts"])):
            if last == (last := part[:16]):
                continue  # a user's step made several slabs of one, and each carries the same note
            paths.update(note["files"])
            for file, row, group in note["groups"]:
                groups[file][row] = group
            for field, what, count in note["changes"]:
                changes[field][what] += count
            skipped += len(note["skipped"])
            yield "".join(json.dumps(entry) + "\n" for _, entry in note["skipped"]).encode()

    listed = _stage(job, SKIPPED, skipped_lines(), 0)
    sources = [
        {
            "path": paths.get(file),
            "groups": [groups[file].get(row) for row in range(max(groups[file], default=-1) + 1)],
        }
        for file in range(max(paths) + 1)
    ]
    written = sum(split.records for split in splits.values())
    return Manifest(
        framing.schema,
        splits,
        _stage(job, SOURCES, [json.dumps(sources).encode() + b"\n"], len(sources)),
        StoredFile(SKIPPED, listed.size, listed.crc32c, skipped) if skipped else None,
        {
            "read": written + skipped,
            "written": written,
            "skipped": skipped,
            "changes": {field: dict(sorted(counts.items())) for field, counts in sorted(changes.items())},
        },
        job.settings["made"],
    )
