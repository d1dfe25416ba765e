"""Comparing a dataset with its sources: each row is converted again, and must have its record's checksum."""

import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from datapipe._core.ragged import Column, Ragged, offsets_of
from datapipe.errors import DataError
from datapipe.format.compression import compress_columns
from datapipe.format.framing import Framing
from datapipe.format.index import Index
from datapipe.format.manifest import Manifest, Part
from datapipe.format.schema import Schema
from datapipe.sources.registry import reopen_source
from datapipe.sources.slab import Slab, origins
from datapipe.sources.source import Source

_LISTED = 10  # differences of one file

Difference = tuple[str, str]
"""A source's path, and a sentence about it."""


def find_differences(folder: str, manifest: Manifest) -> Iterator[Difference]:
    """The dataset's own files must be sound."""
    sources = [reopen_source(part.made) for part in manifest.parts]
    comparison = _Comparison(folder, manifest)
    for part, source in zip(manifest.parts, sources):
        if not _can_be_stored(source.schema, manifest.schema):
            raise DataError(
                f"The fields of {source.inputs[0].path} no longer have the types that {folder} stores. "
                "Convert it anew."
            )
        with tempfile.TemporaryDirectory() as scratch:
            yield from comparison.compare(part, source.prepare(scratch))
    for path, count in comparison.counts.items():
        if count > _LISTED:
            yield path, f"{path} has {count - _LISTED:,} more such differences"


def _can_be_stored(found: Schema, stored: Schema) -> bool:
    """An appended file's field may have one length where the dataset's varies."""
    if found.names != stored.names:
        return False
    for ours, theirs in zip(found, stored):
        shape = (None, *ours.shape[1:]) if theirs.variable and ours.shape else ours.shape
        if (
            theirs.scaling is None
        ):  # format 2 has none, and takes tracks for unstranded where that is in doubt
            ours = replace(ours, scaling=None, strand_pairs=ours.strand_pairs or theirs.strand_pairs)
        if replace(ours, shape=shape, compressed=theirs.compressed) != theirs:
            return False
    return True


class _Comparison:
    """Holds the index of all splits, sorted by the records' places in the sources."""

    def __init__(self, folder: str, manifest: Manifest) -> None:
        self._folder, self._schema = folder, manifest.schema
        self._framing = Framing(manifest.schema)
        rows = np.concatenate(
            [Index(folder, split, self._framing).rows for split in manifest.splits.values()]
        )
        places = rows["file"].astype(np.uint64) << np.uint64(32) | rows["row"]
        order = np.argsort(places)
        self._stored, self._places = rows[order], places[order]
        self._seen = np.zeros(len(rows), bool)
        self.counts: Counter[str] = Counter()

    def compare(self, part: Part, source: Source) -> Iterator[Difference]:
        lines = part.skipped.read(self._folder).splitlines() if part.skipped else []
        skipped = {(entry["file"], entry["split"], entry["row"]) for entry in map(json.loads, lines)}
        for task in range(source.task_count):
            for slab in source.read(task, skip_bad_records=True):
                newly_bad = [
                    bad.row for bad in slab.notes.skipped if (bad.file, bad.split, bad.row) not in skipped
                ]
                yield from self._report(slab.file, np.array(newly_bad, np.int64), "is a bad record now")
                yield from self._compare_slab(slab, part.first_file + slab.file_number)
        unseen = self._stored[~self._seen]
        for number, file in enumerate(source.inputs, part.first_file):
            gone = unseen["row"][unseen["file"] == number]
            yield from self._report(
                file.path, gone, "is in the dataset, and no longer a good record of the source"
            )

    def _compare_slab(self, slab: Slab, file_number: int) -> Iterator[Difference]:
        wanted = origins(file_number, slab.rows)
        at = np.minimum(self._places.searchsorted(wanted), len(self._places) - 1)
        present = self._places[at] == wanted
        yield from self._report(slab.file, slab.rows[~present], "is not in the dataset")
        slab, at = slab.select(present), at[present]
        if len(slab):
            self._seen[at] = True
            differs = self._checksums(slab, self._stored["id"][at]) != self._stored["checksum"][at]
            yield from self._report(slab.file, slab.rows[differs], "differs from its stored record")

    def _checksums(self, slab: Slab, ids: np.ndarray) -> np.ndarray:
        columns: dict[str, Column] = {}
        for field in self._schema:
            column = slab.columns[field.name]
            if field.variable and isinstance(column, np.ndarray):
                column = Ragged.of_matrix(column)
            columns[field.name] = column
        framing, stored = self._framing, compress_columns(self._schema, columns)
        offsets = offsets_of(framing.sizes(framing.lengths(stored)))
        frames = np.empty(offsets[-1], np.uint8)
        framing.write(stored, frames, offsets[:-1])
        return framing.seal(frames, offsets, ids)

    def _report(self, path: str, rows: np.ndarray, what: str) -> Iterator[Difference]:
        for row in rows[: max(_LISTED - self.counts[path], 0)].tolist():
            yield path, f"{path} row {row} {what}"
        self.counts[path] += len(rows)
