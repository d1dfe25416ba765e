"""Fields whose records are the rows of a dataset, or runs of it between offsets."""

import functools
import itertools
import math

import h5py
import numpy as np

from datapipe._core.ragged import Column, Ragged
from datapipe.errors import DataError
from datapipe.format.schema import MAX_RECORD_BYTES
from datapipe.sources.file_reader import Description, Reading, too_large
from datapipe.sources.hdf5 import access as files
from datapipe.sources.hdf5 import types
from datapipe.sources.hdf5.chunks import RowReader
from datapipe.sources.syntax import FieldSpec, unescape
from datapipe.sources.values import field_options as values
from datapipe.sources.values.findings import Unsuitable

_SAMPLES, _SAMPLE_ROWS = 8, 64


def holds_only_ends(offsets: h5py.Dataset) -> bool:
    """Whether offsets lack their leading 0, as NWB's do. Its first run may be empty, so it is known by name."""
    return bool(offsets[0]) or "VectorIndex" in str(offsets.attrs.get("neurodata_type"))


class RowField:
    def __init__(
        self, file: h5py.File, path: str, spec: FieldSpec, readers: dict[tuple[str, int], RowReader]
    ) -> None:
        self.spec, self._path = spec, path
        self._linked: set[str] = set()
        try:
            data = self._attribute(file) if spec.attribute else self._dataset(file, spec.path)
            if not data.shape:
                raise Unsuitable(
                    "is a single value, not one for each record. Leave it out, or name a value in each of "
                    "several groups with a wildcard"
                )
            if not -len(data.shape) <= spec.axis < len(data.shape):
                raise Unsuitable(f"has the shape {list(data.shape)}, with no axis {spec.axis}. Correct axis")
            axis = spec.axis % len(data.shape)
            key = (f"{spec.path}@{spec.attribute}", axis)
            self.reader = readers[key] = readers.get(key) or RowReader(data, path, axis)
            shape = (None,) * bool(spec.offsets) + self.reader.row_shape
            self._raw = types.raw_type(data.dtype, shape, spec.column)
            self._field = values.field_for(spec, self._raw)
            if self.reader.row_bytes > MAX_RECORD_BYTES:
                raise Unsuitable(
                    f"has rows that are too large: {too_large(self.reader.row_bytes)}, or correct axis"
                )
            self._offsets = self._open_offsets(file, spec.offsets) if spec.offsets else None
        except Unsuitable as error:
            raise DataError(f"{path}: {spec.place} {error}.") from None
        self.count = self._offsets.count - 1 if self._offsets else self.reader.count

    def _dataset(self, file: h5py.File, name: str) -> h5py.Dataset:
        dataset = files.find(file, self._path, unescape(name))
        if not isinstance(dataset, h5py.Dataset):
            members = list(itertools.islice(files.names_in(dataset), _SAMPLES + 1))
            shown = ", ".join(members[:_SAMPLES]) + ", ..." * (len(members) > _SAMPLES)
            raise Unsuitable(
                f"is a group ({shown or 'empty'}). Name a dataset in it, or if each member is a record, {name}/*"
            )
        self._linked |= files.check_readable(dataset, self._path)
        return dataset

    def _attribute(self, file: h5py.File) -> np.ndarray:
        node = files.find(file, self._path, unescape(self.spec.path))
        return types.read_attribute(node, unescape(self.spec.attribute or ""))

    def _open_offsets(self, file: h5py.File, name: str) -> RowReader:
        offsets = self._dataset(file, name)
        if offsets.dtype.kind not in "iu" or offsets.ndim != 1 or not len(offsets):
            raise Unsuitable(f"cannot be cut by /{name}, which is not a list of integers. Correct offsets")
        if offsets[-1] != self.reader.count or offsets[0] < 0:
            raise Unsuitable(
                f"has {self.reader.count:,} values, but /{name} runs from {offsets[0]:,} to {offsets[-1]:,}. "
                "Offsets must count from 0 and end at the number of values"
            )
        if holds_only_ends(offsets):
            offsets = np.concatenate([[0], offsets[:].astype(np.int64)])
        return RowReader(offsets, self._path, 0)

    def describe(self, description: Description) -> None:
        description.fields.append(self._field)
        description.linked |= self._linked
        description.size += self.reader.count * self._mean_row_bytes
        if isinstance(self.reader.data, h5py.Dataset):
            description.notices += files.notices_for(self.reader.data, self.spec.place)
        if self._offsets and isinstance(self._offsets.data, np.ndarray):
            description.notices.append(
                f"/{self.spec.offsets} has no leading 0, and is read as the records' ends."
            )
        if self.reader.passes > 1:
            description.notices.append(
                f"The chunks of {self.spec.place} span too many rows to hold, so each is decompressed "
                f"{self.reader.passes} times. h5repack can give it chunks of fewer rows."
            )
        if self.spec.order and self._raw.shape == (4, 4):
            description.notices.append(f"Records of {self.spec.place} are 4 x 4, and read as channels last.")

    def _run_bytes(self, start: int, stop: int) -> np.ndarray | None:
        lengths = self.reader.run_lengths(start, stop)
        element = h5py.check_vlen_dtype(self.reader.data.dtype)
        return (
            None if lengths is None else 16 + lengths * (1 if self._raw.text else np.dtype(element).itemsize)
        )

    @functools.cached_property
    def _mean_row_bytes(self) -> int:
        """Of the dataset's rows; sampled where they vary."""
        if not self.reader.data.dtype.hasobject or not self.reader.count:
            return self.reader.row_bytes
        means = []
        for start in sorted({self.reader.count * i // _SAMPLES for i in range(_SAMPLES)}):
            sizes = self._run_bytes(start, min(start + _SAMPLE_ROWS, self.reader.count))
            means.append(16 + self._values(start, start + 1, None).nbytes if sizes is None else sizes.mean())
        return math.ceil(np.mean(means))

    def sizes(self, start: int, stop: int) -> np.ndarray:
        """The bytes that reading each of these records will take."""
        if self._offsets:
            return np.diff(self._edges(start, stop)) * self.reader.row_bytes
        sizes = self._run_bytes(start, stop)
        return np.full(stop - start, self._mean_row_bytes) if sizes is None else sizes

    def _edges(self, start: int, stop: int) -> np.ndarray:
        assert self._offsets
        edges = self._offsets.read(start, stop + 1).astype(np.int64)
        if len(
            wrong := np.flatnonzero((np.diff(edges) < 0) | (edges[1:] > self.reader.count) | (edges[:-1] < 0))
        ):
            raise DataError(
                f"{self._path}: /{self.spec.offsets} row {start + wrong[0]}: the offsets go from "
                f"{edges[wrong[0]]:,} to {edges[wrong[0] + 1]:,}. They must rise, and stay within the "
                f"{self.reader.count:,} values. Mend the file."
            )
        return edges

    def _values(self, start: int, stop: int, limit: int | None) -> Column:
        rows: Column
        if self._offsets:
            edges = self._edges(start, stop)
            rows = Ragged(self.reader.read(edges[0], edges[-1]), edges - edges[0])
        else:
            rows = self.reader.read(start, stop, limit)
        return types.to_column(rows, self.spec.column)

    def read(self, reading: Reading, limit: int) -> None:
        start, stop = reading.start, reading.start + reading.count
        try:
            column = self._values(start, stop, limit)
        except files.READ_ERRORS as error:
            raise files.damaged(self._path, f"{self.spec.place} rows {start} to {stop - 1}", error) from error
        name = self.spec.name
        reading.columns[name] = values.convert(self.spec, self._raw, column, reading.findings[name])
