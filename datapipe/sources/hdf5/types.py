"""HDF5's types as datapipe's: numbers, text and variable-length runs."""

import functools
import io
from typing import Any

import h5py
import numpy as np

from datapipe._core.checks import did_you_mean
from datapipe._core.ragged import Column, Ragged
from datapipe.sources.fields import TEXT, RawType
from datapipe.sources.hdf5.access import names_in, stored
from datapipe.sources.values import BadRecord


def column_path(dtype: np.dtype, column: str | None) -> list[str]:
    """The names that lead to a column, which is `outer.inner` in a nested table."""
    steps: list[str] = []
    while column is not None:
        names = dtype.base.names
        if not names:
            raise BadRecord(f"it is not a table, so it has no column {column}", "Leave out column")
        name, rest = column, ""
        if column not in names:
            name, _, rest = column.partition(".")
        if name not in names:
            raise BadRecord(
                "it is not there", f"{did_you_mean(column, names)} The columns are {', '.join(names)}".strip()
            )
        steps.append(name)
        dtype, column = dtype.base[name], rest or None
    return steps


def raw_type(dtype: np.dtype, shape: tuple[Any, ...], column: str | None) -> RawType:
    """The type of a record that is `shape` elements of an h5py dtype."""
    element = h5py.check_vlen_dtype(dtype.base)
    if isinstance(element, np.dtype):
        if any(size != 1 for size in (*shape, *dtype.shape)):
            raise BadRecord("it has several variable-length values in a record", "Only one axis may vary")
        return raw_type(element, (None,), column)
    steps = column_path(dtype, column)
    if steps:
        return raw_type(dtype.base[steps[0]], (*shape, *dtype.shape), ".".join(steps[1:]) or None)
    shape, dtype = (*shape, *dtype.shape), dtype.base
    if dtype.names:
        raise BadRecord(
            "it is a table", f"Choose a column, such as column={dtype.names[0]}, of {', '.join(dtype.names)}"
        )
    if h5py.check_ref_dtype(dtype):
        raise BadRecord(
            "it holds object references, which can be read only as a list with one for each record",
            "Save their values as a plain or variable-length dataset",
        )
    if h5py.check_string_dtype(dtype) or is_opaque(dtype):
        axes = [size for size in shape if size != 1]
        is_letters = dtype.kind == "S" and dtype.itemsize == 1 and len(axes) == 1
        if axes and not is_letters:
            raise BadRecord(
                "it has several strings in a record, which is not supported", "Join them, or leave it out"
            )
        return TEXT
    if dtype.kind not in "biufc":
        raise BadRecord(f"it holds {dtype}, which is neither numbers nor text", "Leave it out")
    members = h5py.check_enum_dtype(dtype) or {}
    enum = tuple((name, int(members[name])) for name in sorted(members, key=members.__getitem__))
    return RawType(np.dtype(dtype.name), shape, enum=enum or None)


def is_opaque(dtype: np.dtype) -> bool:
    """Whether values are plain bytes, as `np.void` saves them."""
    return dtype.kind == "V" and not dtype.names and not dtype.shape


def name_of_type(dtype: np.dtype) -> str:
    """For a person."""
    if dtype.shape:
        return f"{name_of_type(dtype.base)}{list(dtype.shape)}"
    if h5py.check_string_dtype(dtype):
        return "text"
    if h5py.check_ref_dtype(dtype):
        return "reference"
    element = h5py.check_vlen_dtype(dtype)
    if element is not None:
        return f"variable-length {name_of_type(np.dtype(element))}"
    if dtype.names:
        return "table of " + ", ".join(f"{name} {name_of_type(dtype[name])}" for name in dtype.names)
    if is_opaque(dtype):
        return "bytes"
    return "enum" if h5py.check_enum_dtype(dtype) else dtype.name


def to_column(rows: Column, column: str | None) -> Column:
    """What h5py read, as the values that `raw_type` describes."""
    array = rows.values if isinstance(rows, Ragged) else rows
    element = h5py.check_vlen_dtype(array.dtype)
    if isinstance(element, np.dtype):
        return to_column(_join_runs(array.reshape(-1).tolist(), element), column)
    if element is not None:
        return Ragged.of_bytes(array.reshape(-1).tolist())
    steps = column_path(array.dtype, column)
    if steps:
        array = array[steps[0]]
        inner = Ragged(array, rows.offsets) if isinstance(rows, Ragged) else array
        return to_column(inner, ".".join(steps[1:]) or None)
    if array.dtype.kind != "S" and not is_opaque(array.dtype):
        return rows
    letters = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if isinstance(rows, Ragged):
        return Ragged(letters, rows.offsets)
    matrix = letters.reshape(len(array), -1)
    if is_opaque(array.dtype):
        return Ragged.of_matrix(matrix)
    return Ragged.of_matrix(matrix).cut(np.char.str_len(matrix.view(f"S{matrix.shape[1]}")[:, 0]))


def _join_runs(runs: list[np.ndarray], element: np.dtype) -> Ragged:
    joined = Ragged.of_arrays(runs)
    if not element.isnative and not element.names and _h5py_forgets_to_swap():
        return Ragged(joined.values.view(element), joined.offsets)
    return joined


@functools.cache
def _h5py_forgets_to_swap() -> bool:
    """h5py 3.14 labels the bytes of big-endian variable-length numbers as little-endian."""
    with h5py.File(io.BytesIO(), "w") as file:
        probe = file.create_dataset("probe", (1,), h5py.vlen_dtype(np.dtype(">i2")))
        probe[0] = np.array([1, 1], ">i2")
        return bool(probe[:][0][0] != 1)


def read_attribute(node: Any, name: str) -> np.ndarray:
    if stored(name) not in node.attrs:
        raise BadRecord(
            "it is missing", f"{did_you_mean(name, names_in(node.attrs))} Correct its name, or add it".strip()
        )
    try:
        return attribute_array(node.attrs[stored(name)])
    except TypeError as error:
        raise BadRecord(f"it has a type that h5py cannot read ({error})", "Leave it out") from None


def attribute_array(value: Any) -> np.ndarray:
    """An attribute's value in the form in which h5py gives a dataset's."""
    if isinstance(value, h5py.Empty):
        raise BadRecord("it is empty", "Give it a value")
    if isinstance(value, h5py.Reference):
        return np.array(value, h5py.ref_dtype)
    array = np.asarray(value, object if isinstance(value, str | bytes) else None)
    if array.dtype.kind == "O" and all(isinstance(item, str | bytes) for item in array.flat):
        encoded = [
            s.encode("utf-8", "surrogateescape") if isinstance(s, str) else bytes(s) for s in array.flat
        ]
        return np.array(encoded, h5py.string_dtype()).reshape(array.shape)
    return array
