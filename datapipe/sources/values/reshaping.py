"""The options that change a record's shape: `bits`, `shape`, `trim` and `pad`.

Each has a function that gives the new shape, or raises Unsuitable, and one that changes a column. The first
size of a shape is None if it varies.
"""

import math
from typing import Any

import numpy as np

from datapipe._core.ragged import Column, Ragged, offsets_of
from datapipe.sources.values.findings import Findings, Unsuitable

Shape = tuple[Any, ...]


def _packed_axis(shape: Shape, bits: int) -> int:
    """The first axis that has as many bytes as these bits take."""
    size = -(-bits // 8)
    if size not in shape:
        raise Unsuitable(
            f"has records of shape {list(shape)}, with no axis of the {size:,} bytes that hold {bits:,} bits",
            "Give the length of the packed axis before it was packed",
        )
    return shape.index(size)


def unpacked_shape(shape: Shape, bits: int) -> Shape:
    axis = _packed_axis(shape, bits)
    return (*shape[:axis], bits, *shape[axis + 1 :])


def unpack_bits(column: Column, shape: Shape, bits: int, findings: Findings) -> Column:
    """The reverse of `np.packbits`."""
    axis = _packed_axis(shape, bits)
    runs = column if isinstance(column, Ragged) else Ragged(column, np.arange(len(column) + 1))
    if not isinstance(column, Ragged):
        axis += 1
    packed = runs.values.view(np.uint8)
    spare = packed.take(-1, axis) & np.uint8((1 << (-bits % 8)) - 1)
    offsets = runs.offsets * math.prod(spare.shape[1:])
    findings.count("bytes whose set bits beyond the last were cut", spare.reshape(-1) != 0, offsets)
    values = np.unpackbits(packed, axis, count=bits)
    return Ragged(values, column.offsets) if isinstance(column, Ragged) else values


def reshaped_shape(shape: Shape, wanted: tuple[int, ...]) -> Shape:
    open_ended = wanted[:1] == (-1,)
    if shape[:1] == (None,):
        return (None, *wanted[1:]) if open_ended else wanted
    size, unit = math.prod(shape), math.prod(wanted[1:] if open_ended else wanted)
    if size % unit or (size != unit and not open_ended):
        raise Unsuitable(
            f"has {size:,} values in a record of shape {list(shape)}, which do not fill the shape {list(wanted)}",
            "Correct shape",
        )
    return (size // unit, *wanted[1:]) if open_ended else wanted


def reshape(column: Column, shape: Shape, findings: Findings) -> Column:
    if not isinstance(column, Ragged):
        return column.reshape(len(column), *shape)
    variable = shape[:1] == (None,)
    unit_shape = shape[1:] if variable else shape
    unit = math.prod(unit_shape)
    flat = Ragged(column.values.reshape(-1), column.offsets * math.prod(column.values.shape[1:]))
    sizes = flat.lengths
    wrong = sizes % unit != 0 if variable else sizes != unit
    for record in np.flatnonzero(wrong).tolist():
        findings.reject(record, f"its {sizes[record]:,} values do not fill the shape", "Correct shape")
    if wrong.any():
        sizes[wrong] = 0
        flat = flat.cut(sizes)
    values = flat.values.reshape(-1, *unit_shape)
    if variable:
        return Ragged(values, offsets_of(sizes // unit))
    fixed = np.zeros((len(column), *shape), values.dtype)
    fixed[~wrong] = values
    return fixed


def trim(runs: Ragged, findings: Findings) -> Ragged:
    """Cuts each record's trailing all-zero positions."""
    filled = runs.nonzero_positions()
    # Only where a filled stretch ends can a record's values end, unless they reach its last position.
    ends = np.concatenate([[0], np.flatnonzero(filled[:-1] & ~filled[1:]) + 1])
    starts, stops = runs.offsets[:-1], runs.offsets[1:]
    last_end = ends[ends.searchsorted(stops, side="right") - 1]
    full = np.append(False, filled)[stops]
    findings.untrimmed = runs.lengths
    return runs.cut(np.maximum(np.where(full, stops, last_end) - starts, 0))


def padded_shape(shape: Shape, sizes: tuple[int, ...]) -> Shape:
    kept = len(shape) - len(sizes)
    if kept < 0:
        raise Unsuitable(f"has records of shape {list(shape)}, with fewer axes than pad has", "Correct pad")
    if any(size is not None and size > limit for size, limit in zip(shape[kept:], sizes)):
        raise Unsuitable(f"has the shape {list(shape)}, beyond the padded size {list(sizes)}", "Raise pad")
    return (*shape[:kept], *sizes)


def pad(column: Column, sizes: tuple[int, ...], findings: Findings) -> Column:
    """Adds zeros at the end of each of the last axes."""
    if not isinstance(column, Ragged):
        findings.unpadded = np.tile(np.array(column.shape[-len(sizes) :], np.int32), (len(column), 1))
        return _pad_last_axes(column, sizes)
    values, lengths = column.values, column.lengths
    findings.unpadded = np.tile(np.array(values.shape[-len(sizes) :], np.int32), (len(column), 1))
    if len(sizes) < values.ndim:
        return Ragged(_pad_last_axes(values, sizes), column.offsets)
    findings.unpadded[:, 0] = lengths
    for record in np.flatnonzero(lengths > sizes[0]).tolist():
        findings.reject(
            record, f"its length {lengths[record]:,} is beyond the padded {sizes[0]:,}", "Raise pad"
        )
    fitting = column.cut(np.minimum(lengths, sizes[0]))
    padded = np.zeros((len(column), *sizes), values.dtype)
    padded[np.arange(sizes[0]) < lengths[:, None]] = _pad_last_axes(fitting.values, sizes[1:])
    return padded


def _pad_last_axes(array: np.ndarray, sizes: tuple[int, ...]) -> np.ndarray:
    padded = np.zeros((*array.shape[: array.ndim - len(sizes)], *sizes), array.dtype)
    padded[tuple(slice(size) for size in array.shape)] = array
    return padded


def pad_for(shapes: list[Shape]) -> tuple[int, ...] | None:
    """The least `pad` that gives records of these shapes one type, or None if there is none or no need."""
    if len({len(shape) for shape in shapes}) > 1:
        return None
    axes = list(zip(*shapes))
    differing = [axis for axis, sizes in enumerate(axes) if len(set(sizes)) > 1 and None not in sizes]
    return tuple(max(sizes) for sizes in axes[differing[0] :]) if differing else None
