"""Fields whose every value is an HDF5 object: a dataset or an attribute that a wildcard or a reference leads to."""

import contextlib
import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import h5py
import numpy as np

from datapipe._core.ragged import Ragged
from datapipe.format.schema import Field, Schema
from datapipe.sources.fields import RawType, apply_options, field_for, pad_for
from datapipe.sources.file_reader import FileInfo, FileLimits, RawRecords
from datapipe.sources.hdf5 import access, conventions, types
from datapipe.sources.hdf5.meaning import check_field, check_not_packed, describe_dataset
from datapipe.sources.hdf5.readable import check_readable
from datapipe.sources.hdf5.wildcards import match
from datapipe.sources.syntax import FieldSpec, Key, fill, render_shape, unescape
from datapipe.sources.values import BadRecord, Calibration, Findings, cast

OPENING_BYTES = 16 << 10  # opening an object takes as long as reading this much
_VALUE_OVERHEAD = 256


class ObjectField(ABC):
    """One field, whose `count` values are numbered from 0.

    Attributes:
        linked: other files that the values read so far lie in.
    """

    def __init__(self, file: h5py.File, path: str, spec: FieldSpec, limits: FileLimits, count: int) -> None:
        self.spec, self.count = spec, count
        self._file, self._path, self._limits = file, path, limits
        self.linked: set[str] = set()

    @abstractmethod
    def open(self, number: int) -> Any:
        """A value's dataset, not yet read, or an array. Raises BadRecord if there is none."""

    @abstractmethod
    def name(self, number: int) -> str:
        """Where a value is, for messages."""

    def _shape(self, data: Any) -> tuple[int, ...]:
        return data.shape

    def describe(self, info: FileInfo, specs: Sequence[FieldSpec], records: int) -> None:
        """Adds to `info` what a sample of the values shows. They make so many `records`."""
        sample = range(0, self.count, max(self.count // self._limits.sampled_groups, 1))
        info.fields[self.spec.name] = self._field(sample)
        size = 0
        for number in sample:
            with contextlib.suppress(BadRecord):
                data = self.open(number)
                if isinstance(data, h5py.Dataset):
                    describe_dataset(data, self._path, self.spec, specs, info)
                size += data.nbytes
        info.size += records * (size // len(sample)) + self.count * OPENING_BYTES

    def _field(self, sample: range) -> Field:
        """In a type that holds the sampled values, and of variable length as soon as one's length differs."""
        found = empty = problem = None
        for tried, number in enumerate([*sample, *range(self.count)]):
            try:
                data = self.open(number)
                if isinstance(data, h5py.Dataset):
                    conventions.check_type(data)
                field = self._types(data)[2]
            except BadRecord as error:
                problem = problem or error
                continue
            if not data.size:
                empty = field
                continue
            found = _widened(found or field, field)
            if tried >= len(sample) and (found.variable or not found.shape or self.spec.pad):
                break
        found = found or empty
        if found is None:
            self._explain_absence()
            problem = problem or BadRecord("it matches no record", "Check the path")
            raise problem.at(f"{self._path}: {self.spec.place}")
        is_only_match = self.spec.wildcards and self.count == 1  # as in single-read FAST5 files
        if found.shape and (empty or is_only_match) and len(self.spec.pad or ()) < len(found.shape):
            return replace(found, shape=(None, *found.shape[1:]))
        return found

    def _explain_absence(self) -> None:  # noqa: B027 (optional)
        """Raises a better error than that no value fits, if there is one."""

    def _types(self, data: Any) -> tuple[int, RawType, Field]:
        return _types(self.spec, data.dtype, self._shape(data), str(data.dtype.metadata))

    @functools.cached_property
    def needed_pad(self) -> tuple[int, ...] | None:
        """The `pad` that all values fit in, or None if they need none. This opens every one."""
        shapes = set()
        for number in range(self.count):
            with contextlib.suppress(BadRecord):
                data = self.open(number)
                unpadded = replace(self.spec, pad=None)
                if data.size:
                    shapes.add(
                        _types(unpadded, data.dtype, self._shape(data), str(data.dtype.metadata))[2].shape
                    )
        return pad_for(list(shapes))

    def read(self, number: int, field: Field) -> tuple[np.ndarray, Findings]:
        """A value as `field` stores it. That of a bad record is blank."""
        findings = Findings()
        try:
            value = self._read(number, field, findings)
        except BadRecord as error:
            findings.reject(0, error.reason, error.remedy, error.is_rare)
        except access.READ_ERRORS as error:
            raise access.read_failure(self._path, self.name(number), error) from error
        if findings.bad:
            value = np.zeros([size or 0 for size in field.shape], field.dtype)
        return value, findings

    def _read(self, number: int, field: Field, findings: Findings) -> np.ndarray:
        data, calibration = self.open(number), Calibration()
        if isinstance(data, h5py.Dataset):
            self.linked |= check_field(data, self._path, self.spec)
            check_not_packed(data, self.spec)
            if self.spec.physical:
                calibration = conventions.calibration_of(data)
        if data.nbytes > self._limits.record_bytes:
            reason, remedy = self._limits.oversize(data.nbytes)
            raise BadRecord(f"it is too large: {reason}", remedy)
        axis, raw, found = self._types(data)
        if (field.variable or self.spec.pad) and data.shape and not data.size:
            # `[]` has no type or shape worth comparing.
            return np.zeros([size or 0 for size in field.shape], field.dtype)
        array = data[...].reshape(self._shape(data) + data.dtype.shape)
        rows = (np.moveaxis(array, axis, 0) if axis else array)[None]
        is_empty = self._shape(data)[axis : axis + 1] == (0,)
        column = types.to_column(Ragged.of_matrix(rows) if is_empty else rows, self.spec.column)
        column = apply_options(self.spec, raw, column, findings, calibration)
        value = np.asarray(column.values if isinstance(column, Ragged) else column[0])
        self._check_like_others(value, found, field)
        as_one_run = Ragged.of_matrix(value.reshape(1, -1))
        return cast(as_one_run, field.dtype, findings, rounding=False).values.reshape(value.shape)

    def _check_like_others(self, value: np.ndarray, found: Field, field: Field) -> None:
        same_kind = (found.kind, found.enum) == (field.kind, field.enum)
        unit_shape = value.shape[1:] if field.variable else value.shape
        if not same_kind or value.ndim != len(field.shape) or unit_shape != field.unit_shape:
            reason = f"it is {found.describe()}, unlike the other records, which are {field.describe()}"
            if not same_kind or self.needed_pad is None:
                raise BadRecord(reason, "Leave the field out")
            raise BadRecord(
                reason,
                f"Give all one size with pad={render_shape(self.needed_pad)}. If only their last axis varies, "
                "axis=-1 makes that their length",
                is_rare=False,
            )
        if (value.dtype.kind == "c") != field.dtype.startswith("complex"):
            raise BadRecord(f"it is {found.dtype}, and the other records are {field.dtype}", "Give a dtype")


class MatchedField(ObjectField):
    """The dataset or attribute at a path, for each of `keys`. A path without wildcards has the one key `()`."""

    def __init__(
        self, file: h5py.File, path: str, spec: FieldSpec, limits: FileLimits, keys: Sequence[Key]
    ) -> None:
        super().__init__(file, path, spec, limits, len(keys))
        self._keys = keys

    def name(self, number: int) -> str:
        return f"/{fill(self.spec.path, self._keys[number])}"

    def open(self, number: int) -> Any:
        name = fill(self.spec.path, self._keys[number])
        node = access.lookup(self._file, self._path, name)
        if node is None:
            raise BadRecord(f"it is missing: there is no /{name}", "Add it or narrow the wildcard")
        if node.id.fileno != self._file.id.fileno:
            self.linked.add(os.path.abspath(node.file.filename))
        if self.spec.attribute is not None:
            return types.read_attribute(node, unescape(self.spec.attribute))
        if not isinstance(node, h5py.Dataset) or node.shape is None:
            raise BadRecord(
                "it is a group or has no value",
                "Name a dataset in it, write ** if keys hold a slash, or narrow the wildcard",
            )
        return node

    def _explain_absence(self) -> None:
        access.find(self._file, self._path, fill(self.spec.path, self._keys[0]))


def pad_of_matches(file: h5py.File, path: str, spec: FieldSpec) -> tuple[int, ...] | None:
    """The `pad` that all matches of a wildcard fit in, or None if they need none."""
    return MatchedField(file, path, spec, FileLimits(), match(file, path, [spec]).keys).needed_pad


class CellField(ObjectField):
    """The datasets that a list of references leads to, as in a MATLAB cell array.

    MATLAB has no arrays of one axis. If the cells are all vectors, their axis of size 1 is dropped.
    """

    def __init__(
        self, file: h5py.File, path: str, spec: FieldSpec, limits: FileLimits, cells: h5py.Dataset
    ) -> None:
        super().__init__(file, path, spec, limits, cells.size)
        check_readable(cells, path)
        self._references = cells[()].reshape(-1)

    @staticmethod
    def is_list_of_references(node: Any) -> bool:
        if not isinstance(node, h5py.Dataset) or node.id.get_type().get_class() != h5py.h5t.REFERENCE:
            return False
        is_list = bool(node.shape) and 0 < node.size == max(node.shape)
        return is_list and h5py.check_ref_dtype(node.dtype) is h5py.Reference

    @staticmethod
    def typical_bytes(references: h5py.Dataset) -> int:
        """Of what the first and the last reference lead to."""
        try:
            ends = [references.file[references[(end,) * references.ndim]] for end in (0, -1)]
        except (TypeError, ValueError, IndexError, *access.READ_ERRORS):
            return 0
        return sum(getattr(end, "nbytes", 0) for end in ends) // 2

    def name(self, number: int) -> str:
        return f"{self.spec.place} row {number}"

    def open(self, number: int) -> Any:
        reference = self._references[number]
        try:
            node = self._file[reference] if reference else None
        except (KeyError, ValueError) as error:
            raise access.read_failure(self._path, self.name(number), error) from error
        if not isinstance(node, h5py.Dataset) or node.shape is None:
            raise BadRecord("it is a cell that holds no array", "Save its values as a plain dataset")
        if conventions.is_empty_matlab_array(node):
            return np.zeros(0, np.uint8)
        if (
            node.dtype == np.uint16
            and conventions.text_of(node, "MATLAB_class") == "char"
            and 1 in node.shape
        ):
            text = node[()].astype("<u2").tobytes().decode("utf-16-le", errors="replace")
            return types.attribute_array(text)
        return node

    @functools.cached_property
    def _holds_vectors(self) -> bool:
        shapes = []
        for number in range(0, self.count, max(self.count // self._limits.sampled_groups, 1)):
            with contextlib.suppress(BadRecord):
                shapes.append(self.open(number).shape)
        return all(len(shape) < 2 or _is_vector(shape) for shape in shapes)

    def _shape(self, data: Any) -> tuple[int, ...]:
        if not _is_vector(data.shape) or not self._holds_vectors:
            return data.shape
        return (data.size,)


def holds_cells(file: h5py.File, path: str, spec: FieldSpec) -> bool:
    """Whether a dataset is a MATLAB cell array with an array or a string in its first and its last cell."""
    cells = access.find(file, path, unescape(spec.path))
    if "#refs#" not in file or not CellField.is_list_of_references(cells):
        return False
    field = CellField(file, path, replace(spec, axis=0), FileLimits(), cells)
    try:
        for number in (0, field.count - 1):
            types.raw_type(field.open(number).dtype, (), None)
    except BadRecord:
        return False
    return True


def _is_vector(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and 1 in shape


def read_one_each(
    records: RawRecords, fields: Sequence[ObjectField], schema: Schema, slab_bytes: int
) -> None:
    """Fills the columns with a value for each record, and ends `records` once it is as large as a slab."""
    values: dict[str, list[np.ndarray]] = {field.spec.name: [] for field in fields}
    most, size = records.count, 0
    for record in range(most):
        for field in fields:
            name = field.spec.name
            value, findings = field.read(records.start + record, schema[name])
            records.findings[name].add(findings, range(record, record + 1), most)
            values[name].append(value)
            size += value.nbytes + _VALUE_OVERHEAD
        if size >= slab_bytes:
            records.count = record + 1
            break
    for field in fields:
        arrays = values[field.spec.name]
        is_variable = schema[field.spec.name].variable
        records.columns[field.spec.name] = Ragged.of_arrays(arrays) if is_variable else np.stack(arrays)
        records.linked |= field.linked
        field.linked = set()


class RepeatedValue:
    """One value of a field, read once, for many records that share it."""

    def __init__(self, field: ObjectField, number: int, schema: Schema) -> None:
        self._stored = schema[field.spec.name]
        self._value, self._findings = field.read(number, self._stored)
        self._linked = field.linked
        self.nbytes = self._value.nbytes

    def read(self, records: RawRecords) -> None:
        name, repeated = self._stored.name, np.repeat(self._value[None], records.count, axis=0)
        records.columns[name] = Ragged.of_matrix(repeated) if self._stored.variable else repeated
        records.findings[name].add(self._findings, range(records.count), records.count)
        records.linked |= self._linked


def _widened(found: Field, other: Field) -> Field:
    """A type for the values of both, as far as there is one."""
    if len(other.shape) != len(found.shape) or other.kind != found.kind:
        return found
    shape = found.shape if other.shape[:1] == found.shape[:1] else (None, *found.shape[1:])
    return replace(found, shape=shape, dtype=np.promote_types(found.dtype, other.dtype).name)


@functools.lru_cache(maxsize=1024)
def _types(
    spec: FieldSpec, dtype: np.dtype, shape: tuple[int, ...], _metadata: str
) -> tuple[int, RawType, Field]:
    """The axis along which a record runs, its type, and its field. Dtypes compare without their metadata."""
    if spec.axis and not -len(shape) <= spec.axis < len(shape):
        raise BadRecord(f"it has the shape {list(shape)}, with no axis {spec.axis}", "Correct axis")
    axis = spec.axis % len(shape) if shape else 0
    moved: tuple[Any, ...] = (shape[axis] or None, *shape[:axis], *shape[axis + 1 :]) if shape else ()
    raw = types.raw_type(dtype, moved, spec.column)
    return axis, raw, field_for(spec, raw)
