"""HDF5 files as records. Each field lies in one of five ways, and they can be combined.

| A record's value is | Written as |
|---|---|
| a row of a dataset | `data/x`, also with `offsets` or `lengths` |
| an object of its own | `read_*/signal`, `read_*@id`, or a list of references |
| a row of one of several datasets | `block*/x,rows` |
| shared by the rows of a block | `block*/z` beside a field with `rows` |
| shared by the whole file | a single value, or `image,whole` |
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

import h5py
import numpy as np

from datapipe._core.ragged import offsets_of
from datapipe.errors import DataError, UsageError
from datapipe.format.schema import Schema
from datapipe.sources.file_reader import Choice, FileInfo, FileLimits, FileOptions, RawRecords
from datapipe.sources.hdf5 import marked_splits
from datapipe.sources.hdf5.access import is_hdf5, lookup, open_hdf5, stored
from datapipe.sources.hdf5.choice import choose
from datapipe.sources.hdf5.object_fields import (
    CellField,
    MatchedField,
    ObjectField,
    RepeatedValue,
    read_one_each,
)
from datapipe.sources.hdf5.row_fields import Blocks, RowField, SharedReaders, check_counts, open_block
from datapipe.sources.hdf5.wildcards import Matches, match, pair_with_rows
from datapipe.sources.syntax import FieldSpec, literals, unescape
from datapipe.storage.streams import stat_of


@dataclass(frozen=True)
class _Listing:
    """What the wildcards match in one file."""

    matches: Matches
    blocks: Blocks | None
    notices: list[str]


# A worker reads many tasks of one file, and listing its groups can take seconds. The fields of a series may
# take a listing for each of their rates.
_KEPT_LISTINGS = 4
_listings: dict[tuple[object, ...], _Listing] = {}


class _FileFields:
    """The fields of one open file, sorted by the way in which they lie."""

    def __init__(self, file: h5py.File, path: str, specs: Sequence[FieldSpec], limits: FileLimits) -> None:
        self._file, self._path, self._specs, self._limits = file, path, specs, limits
        wild = [spec for spec in specs if spec.wildcards]
        single = [spec for spec in specs if not spec.wildcards and self._is_single(spec)]
        self._singles = [MatchedField(file, path, spec, limits, [()]) for spec in single]
        self._rows: list[RowField] = []
        self._objects: list[ObjectField] = []
        readers: SharedReaders = {}
        for spec in specs:
            if spec.wildcards or spec in single:
                continue
            node = None if spec.attribute else lookup(file, path, unescape(spec.path))
            if CellField.is_list_of_references(node):
                self._objects.append(CellField(file, path, spec, limits, node))
            else:
                self._rows.append(RowField(file, path, spec, limits, readers))
        self._block_specs = [spec for spec in wild if spec.rows]
        self._listing = self._list(wild) if wild else None
        self._per_block: list[ObjectField] = []
        if self._listing:
            keys = self._listing.matches.keys
            matched = [MatchedField(file, path, spec, limits, keys) for spec in wild if not spec.rows]
            (self._per_block if self._block_specs else self._objects).extend(matched)

    def _is_single(self, spec: FieldSpec) -> bool:
        """Whether a path has one value for the whole file."""
        if spec.whole or spec.cut_by or spec.rows:
            return spec.whole
        node = lookup(self._file, self._path, unescape(spec.path))
        if node is None or spec.attribute is None:
            return getattr(node, "shape", None) == ()
        name = stored(unescape(spec.attribute))
        if name not in node.attrs:
            return False
        shape = node.attrs.get_id(name).shape
        # NetCDF saves a dataset's single numbers as lists of one.
        return shape == () or (shape == (1,) and isinstance(node, h5py.Dataset) and node.shape[:1] != (1,))

    def _list(self, wild: list[FieldSpec]) -> _Listing:
        key = (self._path, stat_of(self._path), self._limits, *self._specs)
        listing = _listings.get(key)
        if listing:
            return listing
        if any(spec.wildcards < other.wildcards for spec in self._block_specs for other in wild):
            raise UsageError("A field with rows needs as many wildcards as any other field has.")
        matches, blocks, notices = match(self._file, self._path, wild), None, []
        if not matches.keys:
            raise DataError(f"{self._path}: {wild[0].place} matches no record. Check the path.")
        if matches.strangers:
            notices.append(f"Not records, as they hold no field: {', '.join(matches.strangers[:8])}.")
        if self._block_specs:
            blocks = Blocks.count_rows(self._file, self._path, self._block_specs, matches, self._limits)
            if self._rows:
                notices.append(
                    f"Rows of {self._rows[0].place} are paired with the blocks' rows, in natural order."
                )
        elif self._rows:
            matches, notice = pair_with_rows(
                self._file, self._path, [row.spec for row in self._rows], matches
            )
            notices.append(notice)
        listing = _Listing(matches, blocks, notices)
        if len(_listings) >= _KEPT_LISTINGS:
            _listings.clear()
        _listings[key] = listing
        return listing

    def describe(self) -> FileInfo:
        blocks = self._listing.blocks if self._listing else None
        counts = {field.spec.place: field.count for field in self._rows}
        counts |= {field.spec.place: field.count for field in self._objects}
        if blocks:
            counts[self._block_specs[0].place] = int(blocks.starts[-1])
        if not any(spec.rows or spec.wildcards for spec in self._specs):
            counts |= {spec.place: 1 for spec in self._specs if spec.whole}
        if not counts:
            raise DataError(
                f"{self._path}: {self._specs[0].place} is a single value, not one for each record. Add a field "
                "with rows or a wildcard, for whose records it is repeated, or add whole to make the file a record."
            )
        check_counts(self._path, counts)
        count = next(iter(counts.values()))
        info = FileInfo(count)
        for row_field in self._rows:
            row_field.describe(info, self._specs)
        for field in (*self._objects, *self._per_block, *self._singles):
            field.describe(info, self._specs, count)
        _plan_chunks(info, self._rows)
        if blocks:
            blocks.describe(self._file, self._path, self._specs, self._limits, info)
        if self._listing:
            info.notices += self._listing.notices
            info.parted_groups = self._listing.matches.parted()
        info.marked_runs = self._marked_runs()
        return info

    def _marked_runs(self) -> dict[str, marked_splits.Runs]:
        if not marked_splits.split_names(self._file):
            return {}
        if self._listing is None:
            return marked_splits.rows_in_table(self._file, self._specs)
        matches, blocks = self._listing.matches, self._listing.blocks
        groups = [matches.name(number) for number in range(len(matches.keys))]
        starts = blocks.starts if blocks else np.arange(len(groups) + 1)
        return marked_splits.rows_in_lists(self._file, self._path, groups, starts)

    def read(self, schema: Schema, rows: range) -> Iterator[RawRecords]:
        shared = [RepeatedValue(field, 0, schema) for field in self._singles]
        blocks = self._listing.blocks if self._listing else None
        if blocks is None:
            yield from self._read_rows(schema, rows, [(field, 0) for field in self._rows], shared)
            return
        first = int(blocks.starts.searchsorted(rows.start, side="right")) - 1
        for number in range(first, int(blocks.starts.searchsorted(rows.stop))):
            begin, end = blocks.starts[number : number + 2].tolist()
            if begin == end:
                continue
            opened = open_block(
                self._file, self._path, self._block_specs, blocks.matches, number, self._limits
            )
            for field in opened:
                field.check()  # only a sample of the blocks is described
            fields = [(field, 0) for field in self._rows] + [(field, begin) for field in opened]
            repeated = shared + [RepeatedValue(field, number, schema) for field in self._per_block]
            for records in self._read_rows(
                schema, range(max(begin, rows.start), min(end, rows.stop)), fields, repeated
            ):
                records.block = (blocks.matches.name(number), records.start - begin)
                records.linked = records.linked.union(*(field.linked for field in opened))
                yield records

    def _read_rows(
        self, schema: Schema, rows: range, fields: list[tuple[RowField, int]], repeated: list[RepeatedValue]
    ) -> Iterator[RawRecords]:
        """Each of `fields` comes with the record at which its own rows begin."""
        limits = self._limits
        for window in range(rows.start, rows.stop, limits.slab_rows):
            end = min(window + limits.slab_rows, rows.stop)
            sizes = np.full(end - window, sum(value.nbytes for value in repeated), np.int64)
            for field, begin in fields:
                sizes += field.sizes(window - begin, end - begin)
            filled, at = offsets_of(sizes), 0
            while window + at < end:
                fitting = int(filled.searchsorted(filled[at] + limits.slab_bytes, side="right")) - 1 - at
                records = RawRecords.blank(window + at, max(fitting, 1), self._specs)
                if self._objects:
                    read_one_each(records, self._objects, schema, limits.slab_bytes)
                if self._listing and not self._listing.blocks:
                    numbers = range(records.start, records.start + records.count)
                    records.groups = [self._listing.matches.name(number) for number in numbers]
                for field, begin in fields:
                    field.read(records, records.start - begin, rows.stop - begin)
                for value in repeated:
                    value.read(records)
                yield records
                at += records.count


def _plan_chunks(info: FileInfo, fields: list[RowField]) -> None:
    """Tasks follow the heaviest chunks, and are long enough that straddling the others costs little."""
    one_for_each_reader = {id(field.reader): field for field in fields}.values()
    uncut = [field.reader for field in one_for_each_reader if not field.spec.cut_by]
    if uncut:
        info.chunk_rows = max(uncut, key=lambda reader: reader.band_bytes).band_rows
    straddled = sum(
        field.reader.band_bytes
        for field in one_for_each_reader
        if field.spec.cut_by or info.chunk_rows % field.reader.band_rows
    )
    info.least_rows = max(4 * straddled * (info.count or 0) // max(info.size, 1), 1)


def _has_no_rows(file: h5py.File, path: str, specs: Sequence[FieldSpec]) -> bool:
    """Whether all that could hold records is empty. Such datasets often lack the shape and type of full ones."""
    sizes = []
    for spec in specs:
        if spec.wildcards:
            home = lookup(file, path, literals(spec.path)[0].rpartition("/")[0])
            sizes.append(len(home) if isinstance(home, h5py.Group) else None)
        elif spec.attribute is None:
            shape = getattr(lookup(file, path, unescape(spec.path)), "shape", None)
            if shape != ():
                has_rows = not (spec.cut_by or spec.whole)
                sizes.append(shape[spec.axis % len(shape)] if shape and has_rows else None)
    return set(sizes) == {0}


def sniff(path: str, file: IO[bytes], within: int) -> str | None:
    return "HDF5" if is_hdf5(file, within) else None


def suggest(path: str, splits: list[str], several_files: bool, options: FileOptions) -> Choice:
    with open_hdf5(path) as file:
        return choose(file, path, splits, several_files, options.are_steps)


def listed_splits(path: str) -> tuple[list[str], list[str]]:
    with open_hdf5(path) as file:
        return marked_splits.split_names(file), marked_splits.usual_names(file)


def describe(path: str, specs: Sequence[FieldSpec], options: FileOptions) -> FileInfo:
    with open_hdf5(path) as file:
        if _has_no_rows(file, path, specs):
            return FileInfo(count=0)
        return _FileFields(file, path, specs, options.limits).describe()


def read(
    path: str, specs: Sequence[FieldSpec], schema: Schema, runs: list[range] | None, options: FileOptions
) -> Iterator[RawRecords]:
    assert runs is not None
    with open_hdf5(path) as file:
        fields = _FileFields(file, path, specs, options.limits)
        for rows in runs:
            yield from fields.read(schema, rows)
