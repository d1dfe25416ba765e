"""Comparing a dataset with its sources: each row is converted again, and must have its record's values."""

import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from datapipe._core.ragged import offsets_of
from datapipe.dataset.records import Records, open_records
from datapipe.errors import DataError
from datapipe.format.framing import Framing, compress_columns
from datapipe.format.index import shared_index
from datapipe.format.manifest import Manifest, Part, as_stored
from datapipe.format.schema import Schema
from datapipe.sources.registry import reopen_source
from datapipe.sources.slab import Slab, columns_for, origins
from datapipe.sources.source import Source

_LISTED = 10  # differences of one file

Difference = tuple[str, str]
"""A source's path, and a sentence about it."""


def find_differences(folder: str, manifest: Manifest) -> Iterator[Difference]:
    """The dataset's own files must be sound."""
    sources = [reopen_source(part.made.source) for part in manifest.parts]
    comparison = _Comparison(folder, StoredRows(folder, manifest))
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
    if set(found.names) != set(stored.names):
        return False
    return all(as_stored(found[field.name], field) == field for field in stored)


class StoredRows:
    """The records of all splits, sorted by their places in the sources.

    Attributes:
        rows: their rows of the indexes.
    """

    def __init__(self, folder: str, manifest: Manifest) -> None:
        self._folder, self._schema, self._splits = folder, manifest.schema, list(manifest.splits)
        self._framing = Framing(manifest.schema)
        self._opened: dict[str, Records] = {}
        indexes = [shared_index(folder, split, self._framing) for split in manifest.splits.values()]
        rows = np.concatenate([index.rows for index in indexes])
        places = rows["file"].astype(np.uint64) << np.uint64(32) | rows["row"]
        self._order = np.argsort(places)
        self.rows, self._places = rows[self._order], places[self._order]
        self._split_ends = np.cumsum([len(index.rows) for index in indexes])

    def find(self, file_number: int, rows: np.ndarray) -> np.ndarray:
        """Where in `rows` these rows of a source file are, or -1."""
        wanted = origins(file_number, rows)
        at = np.minimum(self._places.searchsorted(wanted), len(self._places) - 1)
        return np.where(self._places[at] == wanted, at, -1)

    def differ(self, slab: Slab, at: np.ndarray) -> np.ndarray:
        """Whether each of a slab's records has other values than the one at its place in `rows`."""
        framing, columns = self._framing, columns_for(self._schema, slab)
        stored = compress_columns(self._schema, columns)
        offsets = offsets_of(framing.sizes(framing.lengths(stored)))
        frames = np.empty(offsets[-1], np.uint8)
        framing.write(stored, frames, offsets[:-1])
        differs = framing.seal(frames, offsets, self.rows["id"][at]) != self.rows["checksum"][at]
        if framing.compressed_fields:  # another version of the compressor gives equal values other bytes
            splits = self._split_ends.searchsorted(self._order[at], side="right")
            for split in np.unique(splits[differs]).tolist():
                doubtful = np.flatnonzero(differs & (splits == split))
                records = self._open(self._splits[split]).select(self.rows["id"][at[doubtful]])
                new = slab.select(doubtful)
                for place, record, values in zip(
                    doubtful, records, zip(*(new[n] for n in self._schema.names))
                ):
                    differs[place] = [_bytes(record[n]) for n in self._schema.names] != list(
                        map(_bytes, values)
                    )
        return differs

    def _open(self, split: str) -> Records:
        if split not in self._opened:
            self._opened[split] = open_records(self._folder, split)
        return self._opened[split]


def _bytes(value: bytes | np.ndarray) -> bytes:
    return value if isinstance(value, bytes) else value.tobytes()


class _Comparison:
    def __init__(self, folder: str, stored: StoredRows) -> None:
        self._folder, self._stored = folder, stored
        self._seen = np.zeros(len(stored.rows), bool)
        self.counts: Counter[str] = Counter()

    def compare(self, part: Part, source: Source) -> Iterator[Difference]:
        lines = part.skipped.read(self._folder).splitlines() if part.skipped else []
        skipped = {(entry["file"], entry["split"], entry["row"]) for entry in map(json.loads, lines)}
        # Inputs at the end that had no records are not listed, and their numbers belong to the next part.
        listed = part.sources.records
        for task in range(source.task_count):
            for slab in source.read(task, skip_bad_records=True):
                newly_bad = [
                    bad.row for bad in slab.notes.skipped if (bad.file, bad.split, bad.row) not in skipped
                ]
                yield from self._report(slab.file, np.array(newly_bad, np.int64), "is a bad record now")
                at = self._stored.find(part.first_file + slab.file_number, slab.rows)
                present = (at >= 0) & (slab.file_number < listed)
                yield from self._report(slab.file, slab.rows[~present], "is not in the dataset")
                if present.any():
                    self._seen[at[present]] = True
                    differs = self._stored.differ(slab.select(present), at[present])
                    rows = slab.rows[present][differs]
                    steps_of = partial(source.place_of, slab.file_number) if source.layout else None
                    yield from self._report(slab.file, rows, "differs from its stored record", steps_of)
        unseen = self._stored.rows[~self._seen]
        for number, file in enumerate(source.inputs[:listed], part.first_file):
            gone = unseen["row"][unseen["file"] == number]
            yield from self._report(
                file.path, gone, "is in the dataset, and no longer a good record of the source"
            )

    def _report(
        self, path: str, rows: np.ndarray, what: str, steps_of: Callable[[int], str] | None = None
    ) -> Iterator[Difference]:
        for row in rows[: max(_LISTED - self.counts[path], 0)].tolist():
            place = f"{path}: the piece with {steps_of(row)}" if steps_of else f"{path} row {row}"
            yield path, f"{place} {what}"
        self.counts[path] += len(rows)
