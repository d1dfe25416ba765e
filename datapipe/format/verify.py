"""Checking every byte of a dataset against its manifest and indexes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from datapipe._core.ragged import offsets_of
from datapipe.format.compression import BadStreamError, inflate
from datapipe.format.framing import Framing, checksums_of, crc32c
from datapipe.format.index import Index
from datapipe.format.manifest import Manifest, Split
from datapipe.format.stored_file import DamageError, StoredFile, altered, checksum_of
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
    yield from _check_files(folder, *manifest.lists())


def _check_files(folder: str, *files: StoredFile) -> Iterator[Damage]:
    for file in files:
        problem = file.find_damage(folder)
        if problem:
            yield Damage(file.name, problem)


def _check_split(folder: str, split: Split, framing: Framing) -> Iterator[Damage]:
    try:
        index = Index(folder, split, framing)
    except DamageError as error:
        yield from list(_check_files(folder, *split.indexes)) or [Damage(split.index.name, error.problem)]
        yield from _check_files(folder, *split.shards)
        return
    for shard, start in zip(split.shards, index.shard_starts.tolist()):
        problem = shard.find_damage(folder, thorough=False)
        if not problem:
            rows = index.rows[start : start + shard.records]
            problem = _check_records(join(folder, shard.name), shard, rows, framing)
        if problem:
            yield Damage(shard.name, problem)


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
    plain_edges = offsets_of(framing.plain_sizes(rows["lengths"]))
    wrong_ids: list[int] = []
    bad_stream = None
    checksum = 0
    first = 0
    while first < len(rows):
        end = max(
            int(plain_edges.searchsorted(plain_edges[first] + _READ_BYTES, side="right")) - 1, first + 1
        )
        frames = np.zeros(edges[end] - edges[first], np.uint8)
        store_for(path).read_into(path, int(edges[first]), frames)
        offsets = edges[first : end + 1] - edges[first]
        part = rows[first:end]
        differs = checksums_of(frames, offsets[:-1], offsets[1:]) != part["checksum"]
        differs |= framing.ids(frames, offsets[:-1]) != part["id"]
        wrong_ids += part["id"][differs].tolist()
        if not wrong_ids and not bad_stream:
            bad_stream = _check_streams(frames, offsets[:-1], part, framing)
        checksum = crc32c(frames.data, checksum)
        first = end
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
