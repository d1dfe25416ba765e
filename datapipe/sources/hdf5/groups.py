"""Fields with a wildcard: one record in each matching group or dataset."""

import contextlib
import functools
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import h5py
import numpy as np

from datapipe._core.ragged import Ragged
from datapipe.errors import DataError
from datapipe.format.schema import MAX_RECORD_BYTES, Field, Schema
from datapipe.sources.file_reader import SLAB_BYTES, Description, Reading, too_large
from datapipe.sources.hdf5 import access as files
from datapipe.sources.hdf5 import conventions, types
from datapipe.sources.hdf5.wildcards import Key, Matches, fill, match, stem
from datapipe.sources.syntax import FieldSpec, unescape
from datapipe.sources.values import field_options as values
from datapipe.sources.values.findings import Findings, Unsuitable
from datapipe.storage import store_for

_SAMPLES = 16
_GROUP_COST_BYTES = 16 << 10  # opening a group takes as long as reading this much

_last_matches: dict[tuple[Any, ...], Matches] = {}


class GroupFields:
    def __init__(self, file: h5py.File, path: str, specs: Sequence[FieldSpec]) -> None:
        self._file, self._path, self.specs = file, path, specs
        # A worker reads many tasks of one file, and listing its groups can take seconds.
        key = (path, store_for(path).stat(path), tuple(specs))
        matches = _last_matches.get(key) or match(file, path, specs)
        _last_matches.clear()
        _last_matches[key] = matches
        self._keys, self._strangers = matches
        self._linked: set[str] = set()
        self._stem = stem(max(specs, key=lambda spec: spec.wildcards).path)

    def __len__(self) -> int:
        return len(self._keys)

    def __bool__(self) -> bool:
        return True

    def names(self, start: int, stop: int) -> list[str]:
        return [fill(self._stem, key) for key in self._keys[start:stop]]

    def _open(self, spec: FieldSpec, key: Key) -> Any:
        """A record's dataset, not yet read, or its attribute's value."""
        name = fill(spec.path, key)
        node = files.lookup(self._file, self._path, name)
        if node is None:
            raise Unsuitable(f"is missing: there is no /{name}. Add it or narrow the wildcard")
        if node.id.fileno != self._file.id.fileno:
            self._linked.add(os.path.abspath(node.file.filename))
        if spec.attribute is not None:
            return types.read_attribute(node, unescape(spec.attribute))
        if not isinstance(node, h5py.Dataset) or node.shape is None:
            raise Unsuitable("is a group or has no value. Name a dataset in it, or narrow the wildcard")
        return node

    def describe(self, description: Description) -> None:
        sample = self._keys[:: max(len(self) // _SAMPLES, 1)]
        for spec in self.specs:
            description.fields.append(self._field(spec, sample))
            sizes = [0]
            for key in sample:
                with contextlib.suppress(Unsuitable):
                    data = self._open(spec, key)
                    if isinstance(data, h5py.Dataset):
                        description.linked |= files.check_readable(data, self._path)
                        description.notices += files.notices_for(data, spec.place)
                    sizes.append(data.nbytes)
            description.size += len(self) * (sum(sizes) // len(sample) + _GROUP_COST_BYTES)
        if self._strangers:
            description.notices.append(
                f"Not records, as they hold no field: {', '.join(self._strangers[:8])}."
            )

    def _field(self, spec: FieldSpec, sample: list[Key]) -> Field:
        """In a type that holds the sampled records, and of variable length as soon as one's length differs."""
        found = empty = problem = None
        for number, key in enumerate([*sample, *self._keys]):
            try:
                data = self._open(spec, key)
                if isinstance(data, h5py.Dataset):
                    conventions.check_type(data)
                field = _types(spec, data.dtype, data.shape, str(data.dtype.metadata))[2]
            except Unsuitable as error:
                problem = problem or error
                continue
            if not data.size:
                empty = field
                continue
            found = found or field
            if len(field.shape) == len(found.shape) and field.kind == found.kind:
                shape = found.shape if field.shape[:1] == found.shape[:1] else (None, *found.shape[1:])
                found = replace(found, shape=shape, dtype=np.promote_types(found.dtype, field.dtype).name)
            if number >= len(sample) and (found.variable or not found.shape):
                break
        found = found or empty
        if found is None:
            if self._keys:
                files.find(self._file, self._path, fill(spec.path, self._keys[0]))
            raise DataError(f"{self._path}: {spec.place} {problem or 'matches no record. Check the path'}.")
        return (
            replace(found, shape=(None, *found.shape[1:]))
            if found.shape and (empty or len(self) == 1)
            else found
        )

    def read(self, reading: Reading, schema: Schema) -> None:
        """Fills `reading`, and ends it early once it is as large as a slab should be."""
        rows: dict[str, list[np.ndarray]] = {spec.name: [] for spec in self.specs}
        untrimmed: dict[str, list[int]] = {spec.name: [] for spec in self.specs if spec.trim}
        size = 0
        for record, key in enumerate(self._keys[reading.start : reading.start + reading.count]):
            for spec in self.specs:
                field, findings, own = schema[spec.name], reading.findings[spec.name], Findings()
                try:
                    value = self._value(spec, field, key, own)
                except Unsuitable as error:
                    own.reject(0, f"it {error}")
                except files.READ_ERRORS as error:
                    raise files.damaged(self._path, f"/{fill(spec.path, key)}", error) from error
                if own.bad:
                    findings.reject(record, own.bad[0])
                    value = np.zeros([axis or 0 for axis in field.shape], field.dtype)
                for what, counts in own.changes.items():
                    findings.changes.setdefault(what, np.zeros(reading.count, np.int64))[record] = counts[0]
                if spec.trim:
                    untrimmed[spec.name].append(0 if own.untrimmed is None else own.untrimmed[0])
                rows[spec.name].append(value)
                size += value.nbytes + 256
            if size >= SLAB_BYTES:
                reading.count = record + 1
                break
        reading.linked, self._linked = self._linked, set()
        reading.groups = self.names(reading.start, reading.start + reading.count)
        for name, lengths in untrimmed.items():
            reading.findings[name].untrimmed = np.array(lengths)
        for name, arrays in rows.items():
            reading.columns[name] = Ragged.of_arrays(arrays) if schema[name].variable else np.stack(arrays)

    def _value(self, spec: FieldSpec, field: Field, key: Key, findings: Findings) -> np.ndarray:
        data = self._open(spec, key)
        if isinstance(data, h5py.Dataset):
            self._linked |= files.check_readable(data, self._path)
        if data.nbytes > MAX_RECORD_BYTES:
            raise Unsuitable(f"is too large: {too_large(data.nbytes)}")
        axis, raw, own = _types(spec, data.dtype, data.shape, str(data.dtype.metadata))
        if field.variable and data.shape and not data.size:
            return np.zeros((0, *field.unit_shape), field.dtype)  # `[]` has no type or shape worth comparing
        array = data[...]
        rows = (np.moveaxis(array, axis, 0) if axis else array)[None]
        column = types.to_column(
            Ragged.of_matrix(rows) if data.shape[axis : axis + 1] == (0,) else rows, spec.column
        )
        column = values.convert(spec, raw, column, findings)
        value = np.asarray(column.values if isinstance(column, Ragged) else column[0])
        same_shape = value.ndim == len(field.shape) and value.shape[field.variable :] == field.unit_shape
        if not same_shape or (own.kind, own.enum) != (field.kind, field.enum):
            remedy = (
                "Only the first axis may vary; axis=-1 moves the last one there"
                if (own.kind, own.enum) == (field.kind, field.enum)
                else "Leave the field out"
            )
            raise Unsuitable(
                f"is {own.describe()}, unlike the other records, which are {field.describe()}. {remedy}"
            )
        if (value.dtype.kind == "c") != field.dtype.startswith("complex"):
            raise Unsuitable(f"is {own.dtype}, and the other records are {field.dtype}. Give a dtype")
        whole = Ragged.of_matrix(value.reshape(1, -1))
        return values.cast(whole, field.dtype, findings, rounding=False).values.reshape(value.shape)


@functools.lru_cache(maxsize=1024)
def _types(
    spec: FieldSpec, dtype: np.dtype, shape: tuple[int, ...], _metadata: str
) -> tuple[int, values.RawType, Field]:
    """The axis along which a record runs, its type, and its field. Dtypes compare without their metadata."""
    if spec.axis and not -len(shape) <= spec.axis < len(shape):
        raise Unsuitable(f"has the shape {list(shape)}, with no axis {spec.axis}. Correct axis")
    axis = spec.axis % len(shape) if shape else 0
    moved: tuple[Any, ...] = (shape[axis] or None, *shape[:axis], *shape[axis + 1 :]) if shape else ()
    raw = types.raw_type(dtype, moved, spec.column)
    return axis, raw, values.field_for(spec, raw)
