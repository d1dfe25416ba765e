"""Checking every byte of a dataset against its manifest and indexes."""

from collections.abc import Iterator

import numpy as np

from datapipe.errors import DataError
from datapipe.format.framing import Framing, checksums_of, crc32c
from datapipe.format.index import Index
from datapipe.format.manifest import REMEDY, Manifest, StoredFile, checksum_of
from datapipe.storage import join, store_for

_READ_BYTES = 16 << 20


def find_damage(folder: str, manifest: Manifest) -> Iterator[tuple[str, str]]:
    """Each damaged file's name, and what is wrong with it."""
    framing = Framing(manifest.schema)
    for split in manifest.splits.values():
        index = None
        try:
            index = Index(folder, split, framing)
        except DataError as error:
            yield (
                split.index.name,
                _swapped(folder, manifest, split.index) or str(error).removesuffix(f". {REMEDY}"),
            )
        for number, shard in enumerate(split.shards):
            damage = shard.find_damage(folder, thorough=index is None)
            if index and not damage:
                rows = index.rows[index.shard_starts[number] : index.shard_starts[number + 1]]
                damage = _check_records(join(folder, shard.name), shard, rows, framing)
            if damage:
                yield shard.name, _swapped(folder, manifest, shard) or damage
    for file in filter(None, (manifest.sources, manifest.skipped)):
        if damage := file.find_damage(folder):
            yield file.name, damage


def _swapped(folder: str, manifest: Manifest, file: StoredFile) -> str | None:
    path = join(folder, file.name)
    stat = store_for(path).stat(path)
    others = {
        other.crc32c: other
        for other in manifest.files()
        if stat and other.size == stat.size and other != file
    }
    other = others.get(checksum_of(path, stat.size)) if stat and others else None
    return f"{path} is swapped: it holds the bytes of {other.name}" if other else None


def _check_records(path: str, shard: StoredFile, rows: np.ndarray, framing: Framing) -> str | None:
    edges = np.append(rows["offset"].astype(np.int64), shard.size)
    wrong: list[int] = []
    checksum = first = 0
    while first < len(rows):
        end = max(int(edges.searchsorted(edges[first] + _READ_BYTES, side="right")) - 1, first + 1)
        frames = np.zeros(edges[end] - edges[first], np.uint8)
        store_for(path).read_into(path, int(edges[first]), frames)
        offsets, own = edges[first : end + 1] - edges[first], rows[first:end]
        differs = checksums_of(frames, offsets[:-1], offsets[1:]) != own["checksum"]
        wrong += own["id"][differs | (framing.ids(frames, offsets[:-1]) != own["id"])].tolist()
        checksum, first = crc32c(frames.data, checksum), end
    if wrong:
        return f"{path} is altered: {len(wrong):,} of its {len(rows):,} records fail their checksums, first {wrong[0]}"
    return None if checksum == shard.crc32c else f"{path} is altered: its checksum is not the manifest's"
