"""Fields whose records are the rows of a dataset or of many blocks, or runs of rows that offsets or lengths cut."""

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import h5py
import numpy as np

from datapipe._core.ragged import Column, Ragged, offsets_of
from datapipe.errors import DataError
from datapipe.format.schema import Field
from datapipe.sources.fields import apply_options, common_field, field_for
from datapipe.sources.file_reader import FileInfo, FileLimits, RawRecords
from datapipe.sources.hdf5 import access, conventions, types
from datapipe.sources.hdf5.access import lookup
from datapipe.sources.hdf5.chunks import RowReader, TransposedValues
from datapipe.sources.hdf5.meaning import category_names, check_field, check_not_packed, describe_dataset
from datapipe.sources.hdf5.object_fields import OPENING_BYTES
from datapipe.sources.hdf5.readable import check_readable
from datapipe.sources.hdf5.wildcards import Matches
from datapipe.sources.syntax import FieldSpec, Key, fill, unescape
from datapipe.sources.values import BadRecord, Calibration

_SAMPLES, _SAMPLE_ROWS = 8, 64
_MOST_CATEGORIES = 4096
_RUN_OVERHEAD = 16  # bytes that a variable-length row takes beside its values
SharedReaders = dict[tuple[str, str | None, int], RowReader]
"""By dataset, attribute and axis, so that the columns of a table decompress it once."""


def holds_only_ends(offsets: h5py.Dataset) -> bool:
    """Whether offsets lack their leading 0, as NWB's do. Its first run may be empty, so it is known by name."""
    return bool(offsets[0]) or "VectorIndex" in str(offsets.attrs.get("neurodata_type"))


class RowField:
    """One field of one dataset. `key` fills the wildcards of its paths.

    Attributes:
        count: its records.
        field: their type.
        linked: other files that hold its values.
    """

    def __init__(
        self,
        file: h5py.File,
        path: str,
        spec: FieldSpec,
        limits: FileLimits,
        readers: SharedReaders,
        key: Key = (),
    ) -> None:
        self.spec, self._file, self._path, self._limits = spec, file, path, limits
        self._name = fill(spec.path, key)
        self._cutter = fill(spec.cut_by, key) if spec.cut_by else ""
        self.place = f"/{self._name}" if spec.wildcards else spec.place
        self.linked: set[str] = set()
        self._notices: list[str] = []
        self._offsets: RowReader | None = None
        self._unpadded: np.ndarray | None = None  # the length of each row, where rows are padded
        try:
            self._open(readers)
        except BadRecord as error:
            raise error.at(f"{path}: {self.place}") from None
        self.count = self._offsets.count - 1 if self._offsets else self.reader.count

    def _open(self, readers: SharedReaders) -> None:
        spec = self.spec
        if spec.attribute:
            self._data = types.read_attribute(
                access.find(self._file, self._path, self._name), unescape(spec.attribute)
            )
        else:
            self._data = self._dataset(self._name)
        shape = self._data.shape
        if not shape:
            raise BadRecord(
                "it is a single value, not one for each record",
                "Add a field that has rows or a wildcard, for whose records it is repeated, or add whole",
            )
        if spec.offsets and spec.axis == 1 and len(shape) == 1:
            self._open_transposed()
        else:
            if not -len(shape) <= spec.axis < len(shape):
                raise BadRecord(f"it has the shape {list(shape)}, with no axis {spec.axis}", "Correct axis")
            key = (self._name, spec.attribute, spec.axis % len(shape))
            if key not in readers:
                readers[key] = RowReader(self._data, self._path, key[2], self._limits)
            self.reader = readers[key]
            if spec.offsets:
                self._offsets = RowReader(self._open_offsets(), self._path, 0, self._limits)
            elif spec.lengths:
                self._open_lengths()
        row_shape: tuple[int | None, ...] = self.reader.row_shape
        if spec.cut_by:
            row_shape = (None, *(row_shape if self._offsets else row_shape[1:]))
        self._raw = types.raw_type(self.reader.data.dtype, row_shape, spec.column)
        self.field = field_for(spec, self._raw)
        is_calibrated = spec.physical and not spec.attribute
        self._calibration = conventions.calibration_of(self._data) if is_calibrated else Calibration()
        if self.reader.row_bytes > self._limits.record_bytes:
            reason, remedy = self._limits.oversize(self.reader.row_bytes)
            raise BadRecord(f"it has rows that are too large: {reason}", f"{remedy}, or correct axis")

    def _dataset(self, name: str) -> h5py.Dataset:
        dataset = access.find(self._file, self._path, name)
        if not isinstance(dataset, h5py.Dataset):
            members = list(itertools.islice(access.names_in(dataset), _SAMPLES + 1))
            if len(members) > _SAMPLES:
                members[-1] = "..."
            raise BadRecord(
                f"it is a group ({', '.join(members) or 'empty'})",
                f"Name a dataset in it, or if each member is a record, {name}/*",
            )
        conventions.check_type(dataset)
        # The values' chunks are counted once, by `describe`, and not for each task.
        self.linked |= check_readable(dataset, self._path, fill=self.spec.fill or name == self._name)
        return dataset

    def _checked_offsets(self, values: int) -> h5py.Dataset:
        offsets = self._dataset(self._cutter)
        if offsets.dtype.kind not in "iu" or offsets.ndim != 1 or not len(offsets):
            raise BadRecord(
                f"it cannot be cut by /{self._cutter}, which is not a list of integers", "Correct offsets"
            )
        if offsets[-1] != values or offsets[0] < 0:
            raise BadRecord(
                f"it has {values:,} values, but /{self._cutter} runs from {offsets[0]:,} to {offsets[-1]:,}",
                "Offsets must count from 0 and end at the number of values. If these are lengths, write lengths=",
            )
        return offsets

    def _open_offsets(self) -> h5py.Dataset | np.ndarray:
        offsets = self._checked_offsets(self.reader.count)
        if conventions.is_stored_by_column(offsets.parent) and not self.spec.raw:
            raise BadRecord(
                "it is stored by column (CSC), so its runs are not the matrix's rows",
                "Add axis=1 to each of its fields for the rows, or raw for the columns",
            )
        if not holds_only_ends(offsets):
            return offsets
        self._notices.append(f"/{self._cutter} has no leading 0, and is read as the records' ends.")
        return np.concatenate([[0], offsets[:].astype(np.int64)])

    def _open_transposed(self) -> None:
        values = TransposedValues(self._data, self._checked_offsets(len(self._data)), self._path)
        self.reader = RowReader(values, self._path, 0, self._limits)
        self.reader.hold(max(self._limits.band_bytes // 32, 1))  # sorting a value takes about 32 bytes
        self._offsets = RowReader(values.offsets, self._path, 0, self._limits)

    def _open_lengths(self) -> None:
        """They cut values that lie back to back, or else the padding off each row."""
        dataset, column = self._dataset(self._cutter), self.spec.lengths_column
        is_list = dataset.ndim == 1 or (dataset.ndim == 2 and 1 in dataset.shape)
        has_column = dataset.ndim == 2 and column is not None and column < dataset.shape[1]
        if dataset.dtype.kind not in "iuf" or not (is_list if column is None else has_column):
            raise BadRecord(
                f"it cannot be cut by /{self._cutter}, which is {dataset.dtype} {list(dataset.shape or ())}",
                "Name a list of lengths, or a column of a matrix as PATH[:,0]",
            )
        stored = dataset[()].reshape(-1) if column is None else dataset[:, column]
        wrong = np.flatnonzero((stored < 0) | (stored != np.floor(stored)))
        if len(wrong):
            raise BadRecord(
                f"it cannot be cut by /{self._cutter}, whose row {wrong[0]} is {stored[wrong[0]]}", "Mend it"
            )
        total = stored.sum(dtype=np.float64)
        width = self.reader.row_shape[0] if self.reader.row_shape else -1
        if total == self.reader.count:
            self._offsets = RowReader(offsets_of(stored.astype(np.int64)), self._path, 0, self._limits)
        elif len(stored) == self.reader.count and stored.max() <= width:
            self._unpadded = stored.astype(np.int64)
        else:
            raise BadRecord(
                f"it has the shape {list(self._data.shape)}, but the {len(stored):,} lengths in /{self._cutter} add "
                f"up to {total:,.0f}",
                "Lengths must add up to the number of rows, or else each must fit its row",
            )

    def describe(self, info: FileInfo, specs: Sequence[FieldSpec]) -> None:
        info.fields[self.spec.name] = self.field
        info.linked |= self.linked
        info.size += self.reader.count * self.mean_row_bytes
        if isinstance(self._data, h5py.Dataset):
            try:
                describe_dataset(self._data, self._path, self.spec, specs, info)
            except BadRecord as error:
                raise error.at(f"{self._path}: {self.place}") from None
            names = category_names(self._data, self._path)
            if 0 < len(names) <= _MOST_CATEGORIES:
                enum = tuple((name, code) for code, name in enumerate(names))
                info.fields[self.spec.name] = replace(self.field, enum=enum)
        info.notices += self._notices
        if self.reader.passes > 1:
            info.notices.append(
                f"The chunks of {self.spec.place} span too many rows to hold, so each is decompressed "
                f"{self.reader.passes} times. h5repack can give it chunks of fewer rows."
            )
        if self.spec.order and self._raw.shape == (4, 4) and not self.spec.bits:
            info.notices.append(f"Records of {self.spec.place} are 4 x 4, and read as channels last.")
        if self.spec.bits and self._raw.shape.count(-(-self.spec.bits // 8)) > 1:
            info.notices.append(
                f"Several axes of {self.spec.place} could hold the bits; the first is unpacked."
            )

    def check(self) -> None:
        """Raises where `describe` would for the dataset's values, at less cost."""
        if isinstance(self._data, h5py.Dataset):
            try:
                check_field(self._data, self._path, self.spec)
                check_not_packed(self._data, self.spec)
            except BadRecord as error:
                raise error.at(f"{self._path}: {self.place}") from None

    def _run_bytes(self, start: int, stop: int) -> np.ndarray | None:
        lengths = self.reader.run_lengths(start, stop)
        if lengths is None:
            return None
        item_bytes = 1 if self._raw.text else np.dtype(h5py.check_vlen_dtype(self._data.dtype)).itemsize
        return _RUN_OVERHEAD + lengths * item_bytes

    @functools.cached_property
    def mean_row_bytes(self) -> int:
        """Of the dataset's rows; sampled where they vary."""
        if not self._data.dtype.hasobject or not self.reader.count:
            return self.reader.row_bytes
        means = []
        for start in sorted({self.reader.count * i // _SAMPLES for i in range(_SAMPLES)}):
            sizes = self._run_bytes(start, min(start + _SAMPLE_ROWS, self.reader.count))
            if sizes is None:
                means.append(_RUN_OVERHEAD + self._values(start, start + 1, None).nbytes)
            else:
                means.append(sizes.mean())
        return math.ceil(np.mean(means))

    def sizes(self, start: int, stop: int) -> np.ndarray:
        """The bytes that reading each of these records will take."""
        if self._offsets:
            sizes = np.diff(self._edges(start, stop)) * self.reader.row_bytes
        else:
            found = self._run_bytes(start, stop)
            sizes = np.full(stop - start, self.mean_row_bytes) if found is None else found
        return sizes if self.field.variable else np.maximum(sizes, self.field.unit_bytes)

    def _edges(self, start: int, stop: int) -> np.ndarray:
        assert self._offsets
        edges = self._offsets.read(start, stop + 1).astype(np.int64)
        wrong = np.flatnonzero((np.diff(edges) < 0) | (edges[1:] > self.reader.count) | (edges[:-1] < 0))
        if len(wrong):
            raise DataError(
                f"{self._path}: /{self._cutter} row {start + wrong[0]}: the offsets go from "
                f"{edges[wrong[0]]:,} to {edges[wrong[0] + 1]:,}. They must rise, and stay within the "
                f"{self.reader.count:,} values. Mend the file."
            )
        return edges

    def _values(self, start: int, stop: int, limit: int | None) -> Column:
        rows: Column
        if self._offsets:
            edges = self._edges(start, stop)
            rows = Ragged(self.reader.read(edges[0], edges[-1]), edges - edges[0])
        elif self._unpadded is not None:
            rows = Ragged.of_matrix(self.reader.read(start, stop, limit)).cut(self._unpadded[start:stop])
        else:
            rows = self.reader.read(start, stop, limit)
        return types.to_column(rows, self.spec.column)

    def read(self, records: RawRecords, start: int, limit: int) -> None:
        """Fills the field's column with its records from `start` on. None from `limit` on will be asked for."""
        findings, stop = records.findings[self.spec.name], start + records.count
        try:
            size = int(self.sizes(start, stop)[0]) if records.count == 1 else 0
            if size > self._limits.record_bytes:
                findings.reject(0, *self._limits.oversize(size))
                return
            column = self._values(start, stop, limit)
        except access.READ_ERRORS as error:
            raise access.read_failure(
                self._path, f"{self.place} rows {start} to {stop - 1}", error
            ) from error
        records.columns[self.spec.name] = apply_options(
            self.spec, self._raw, column, findings, self._calibration
        )


@dataclass(frozen=True)
class Blocks:
    """The blocks of one file.

    Attributes:
        matches: one for each block.
        starts: the first record of each, and then the number of records.
        examples: the numbers of some blocks that between them have every type of row that occurs.
    """

    matches: Matches
    starts: np.ndarray
    examples: list[int]

    @classmethod
    def count_rows(
        cls, file: h5py.File, path: str, specs: Sequence[FieldSpec], matches: Matches, limits: FileLimits
    ) -> "Blocks":
        """`specs` are the fields with `rows`. They must agree on every block's records."""
        counts = []
        example_of: dict[Hashable, int] = {}
        for number, key in enumerate(matches.keys):
            count_of = {}
            for spec in specs:
                count, row_type = _count_and_type(file, path, spec, key, limits)
                count_of[f"/{fill(spec.path, key)}"] = count
                if count:
                    example_of.setdefault((spec.name, row_type), number)
            check_counts(path, count_of)
            counts.append(count)
        return cls(matches, offsets_of(np.array(counts, np.int64)), list(example_of.values()))

    def describe(
        self, file: h5py.File, path: str, specs: Sequence[FieldSpec], limits: FileLimits, info: FileInfo
    ) -> None:
        """Every type of row has a say in the fields. The sizes and notices are those of a sample."""
        in_rows = [spec for spec in specs if spec.rows and spec.wildcards]
        counts = np.diff(self.starts)
        keys = enumerate(self.matches.keys)
        info.blocks = [
            ("/".join(key), self.matches.name(number), int(counts[number])) for number, key in keys
        ]
        filled = np.flatnonzero(counts).tolist() or [0]
        opened = sorted({*filled[:: max(len(filled) // limits.sampled_groups, 1)], *self.examples})
        types: dict[str, dict[Field, str]] = {spec.name: {} for spec in in_rows}
        size_before = info.size
        for number in opened:
            for field in open_block(file, path, in_rows, self.matches, number, limits):
                field.describe(info, specs)
                info.least_rows = max(info.least_rows, field.reader.band_rows)
                types[field.spec.name].setdefault(info.fields[field.spec.name], f"{path} {field.place}")
        row_bytes = (info.size - size_before) / max(int(counts[opened].sum()), 1)
        info.size = (
            size_before + int(row_bytes * self.starts[-1]) + OPENING_BYTES * len(filled) * len(in_rows)
        )
        for spec in in_rows:
            info.fields[spec.name] = common_field(
                spec, [(at, found) for found, at in types[spec.name].items()]
            )


def _count_and_type(
    file: h5py.File, path: str, spec: FieldSpec, key: Key, limits: FileLimits
) -> tuple[int, Hashable]:
    """Of one block's rows. A file may have many thousand blocks, so a plain dataset is only asked for its shape."""
    data = None if spec.attribute or spec.cut_by else lookup(file, path, fill(spec.path, key))
    shape = data.shape if isinstance(data, h5py.Dataset) else None
    if data is not None and shape and -len(shape) <= spec.axis < len(shape):
        axis = spec.axis % len(shape)
        return shape[axis], (data.id.get_type().encode(), shape[:axis] + shape[axis + 1 :])
    field = RowField(file, path, spec, limits, {}, key)
    return field.count, field.field


def open_block(
    file: h5py.File, path: str, specs: Sequence[FieldSpec], matches: Matches, number: int, limits: FileLimits
) -> list[RowField]:
    readers: SharedReaders = {}
    return [RowField(file, path, spec, limits, readers, matches.keys[number]) for spec in specs]


def check_counts(path: str, counts: dict[str, int]) -> None:
    if len(set(counts.values())) > 1:
        raise DataError(
            f"{path}: the fields have different numbers of records: "
            + ", ".join(f"{place} has {count:,}" for place, count in counts.items())
            + ". Leave out what is not per record, or add axis=-1 where records lie along the last axis. If each "
            "file is one record, add whole to every field."
        )
