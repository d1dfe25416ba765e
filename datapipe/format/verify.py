"""Checking every byte of a dataset against its manifest and indexes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from datapipe.format.framing import BadStreamError, Framing, checksums_of, crc32c, first_mismatch, inflate
from datapipe.format.index import Index, runs_within
from datapipe.format.manifest import DamageError, Manifest, Split, StoredFile, altered, checksum_of
from datapipe.storage import join, store_for

_READ_BYTES = 16 << 20


class Damage(NamedTuple):
    """A damaged file's name, and a sentence on what is wrong with it."""

    file: str
    problem: str


def find_damage(folder: str, manifest: Manifest) -> Iterator[Damage]:
    """Reads the whole dataset. A file that cannot be read is not damage: that raises OSError."""
    framing = Framing(manifest.schema)
    files = {file.name: file for file in manifest.files()}
    for split in manifest.splits.values():
        for name, problem in _check_split(folder, split, framing):
            yield Damage(name, _swapped(folder, manifest, files[name]) or problem)
        yield from _check_files(folder, *(extract.file for extract in split.extracts))
    yield from _check_files(folder, *manifest.lists())


def _check_files(folder: str, *files: StoredFile) -> Iterator[Damage]:
    problems = store_for(folder).map(lambda file: file.find_damage(folder), files)
    yield from (Damage(file.name, problem) for file, problem in zip(files, problems) if problem)


def _check_split(folder: str, split: Split, framing: Framing) -> Iterator[Damage]:
    try:
        index = Index(folder, split, framing)
    except DamageError as error:
        yield from list(_check_files(folder, *split.indexes)) or [
            Damage(split.indexes[0].name, error.problem)
        ]
        yield from _check_files(folder, *split.shards)
        return

    def check_shard(number: int) -> str | None:
        shard = split.shards[number]
        rows = index.rows[index.shard_starts[number] : index.shard_starts[number + 1]]
        wrong_size = shard.find_damage(folder, thorough=False)
        return wrong_size or _check_records(join(folder, shard.name), shard, rows, framing)

    problems = store_for(folder).map(check_shard, range(len(split.shards)))
    yield from (Damage(shard.name, problem) for shard, problem in zip(split.shards, problems) if problem)


def _swapped(folder: str, manifest: Manifest, file: StoredFile) -> str | None:
    """Says so if the file holds the bytes of another file of the dataset."""
    path = join(folder, file.name)
    stat = store_for(path).stat(path)
    if stat is None:
        return None
    others = {other.crc32c: other for other in manifest.files() if other.size == stat.size and other != file}
    if not others:
        return None
    other = others.get(checksum_of(path, stat.size))
    return f"{path} is swapped: it holds the bytes of {other.name}" if other else None


def _check_records(path: str, shard: StoredFile, rows: np.ndarray, framing: Framing) -> str | None:
    edges = np.append(rows["offset"].astype(np.int64), shard.size)
    wrong_ids: list[int] = []
    bad_stream = None
    checksum = 0
    for run in runs_within(framing.plain_sizes(rows["lengths"]), _READ_BYTES):
        offsets = edges[run.start : run.stop + 1] - edges[run.start]
        frames = np.zeros(offsets[-1], np.uint8)
        store_for(path).read_into(path, int(edges[run.start]), frames)
        checksum = crc32c(frames.data, checksum)
        part = rows[run]
        differs = framing.ids(frames, offsets[:-1]) != part["id"]
        if first_mismatch(frames, offsets, part["checksum"]) is not None:
            differs |= checksums_of(frames, offsets[:-1], offsets[1:]) != part["checksum"]
        wrong_ids += part["id"][differs].tolist()
        if not wrong_ids and not bad_stream:
            bad_stream = _check_streams(frames, offsets[:-1], part, framing)
    if wrong_ids:
        return (
            f"{path} is altered: {len(wrong_ids):,} of its {len(rows):,} records fail their checksums, "
            f"first {wrong_ids[0]}"
        )
    if bad_stream:
        return f"{path} is damaged: {bad_stream}"
    return None if checksum == shard.crc32c else altered(path)


def _check_streams(frames: np.ndarray, starts: np.ndarray, rows: np.ndarray, framing: Framing) -> str | None:
    lengths = rows["lengths"]
    places = framing.variable_at(starts, lengths)
    for field in framing.compressed_fields:
        plain_sizes = framing.rows(field, lengths) * field.unit_bytes
        try:
            inflate(frames, places[field.name], framing.stored_sizes(field, lengths), plain_sizes)
        except BadStreamError as error:
            return error.describe(field.name, rows["id"])
    return None
