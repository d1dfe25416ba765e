"""From values as a source holds them to values as they are stored: the options of a field, applied."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from datapipe._core.ragged import Column, Ragged, offsets_of
from datapipe.dna import _N
from datapipe.format.schema import DTYPES, Field
from datapipe.sources.syntax import FieldSpec
from datapipe.sources.values import letters as bases
from datapipe.sources.values.findings import Findings, Unsuitable, first_in_each


@dataclass(frozen=True)
class RawType:
    """One record's value in a source. Text is uint8 `(None,)`."""

    dtype: np.dtype
    shape: tuple[Any, ...]
    text: bool = False
    enum: tuple[tuple[str, int], ...] | None = None

    @property
    def variable(self) -> bool:
        return self.shape[:1] == (None,)


TEXT = RawType(np.dtype(np.uint8), (None,), text=True)


def field_for(spec: FieldSpec, raw: RawType) -> Field:
    """The field that `convert` makes of such values. Raises Unsuitable if the options do not apply."""
    if raw.text:
        if spec.order or spec.shape is not None or spec.dtype or spec.trim or spec.invert:
            raise Unsuitable("holds text, which takes only the options dna (without an order) and follows")
        kind = "dna" if spec.dna else "array" if spec.follows else "text"
        return Field(spec.name, kind, "uint8", (None,))
    shape = _reshaped(spec, raw)
    if 0 in shape:
        raise Unsuitable(f"has records of the empty shape {list(shape)}. Leave the field out")
    if spec.trim and not shape:
        raise Unsuitable("holds one number for each record, so there is nothing to trim. Leave out trim")
    if spec.order:
        if raw.dtype.kind == "c" or raw.dtype.itemsize > 8:
            raise Unsuitable(f"holds {raw.dtype}, which is no one-hot. Leave out dna")
        shape = (one_hot_layout(shape, len(spec.order))[0],)
    elif spec.dna and (raw.dtype.name not in ("uint8", "int8", "uint16") or len(shape) != 1):
        raise Unsuitable(
            f"holds {raw.dtype.name} {list(shape)}, not letters. If it is one-hot, give the order of its "
            "channels, such as dna=ACGT; the order is never guessed"
        )
    shape = (None, *shape[1:]) if spec.trim else shape
    if spec.dna:
        return Field(spec.name, "dna", "uint8", shape, base_order=spec.order)
    dtype = "bool" if spec.invert else spec.dtype or raw.dtype.name
    if dtype not in DTYPES:
        raise Unsuitable(f"holds {dtype}, which TensorFlow lacks. Convert it, such as with dtype=float64")
    if raw.dtype.kind == "c" and not dtype.startswith("complex"):
        raise Unsuitable(f"holds complex numbers, which {dtype} cannot. Leave out dtype")
    return Field(spec.name, "array", dtype, shape, enum=raw.enum)


def _reshaped(spec: FieldSpec, raw: RawType) -> tuple[Any, ...]:
    if spec.shape is None:
        return raw.shape
    open_ended = spec.shape[:1] == (-1,)
    if raw.variable:
        return (None, *spec.shape[1:]) if open_ended else spec.shape
    size, unit = math.prod(raw.shape), math.prod(spec.shape[open_ended:])
    if size % unit or (size != unit and not open_ended):
        raise Unsuitable(
            f"has {size:,} values in a record of shape {list(raw.shape)}, which do not fill the shape "
            f"{list(spec.shape)}. Correct shape"
        )
    return (size // unit, *spec.shape[1:]) if open_ended else spec.shape


def one_hot_layout(shape: tuple[Any, ...], channels: int) -> tuple[int | None, bool]:
    """The length of a one-hot record and whether its channels come first. Axes of size 1 are ignored."""
    axes = shape if len(shape) == 2 else tuple(size for size in shape if size != 1)
    if len(axes) == 2 and axes[1] == channels:
        return axes[0], False
    if len(axes) == 2 and axes[0] == channels:
        return axes[1], True
    raise Unsuitable(
        f"has records of shape {list(shape)}, not one-hots with {channels} channels first or last. If records "
        f"lie along another axis, add axis=-1; if they are flat, add shape=-1x{channels}"
    )


def convert(spec: FieldSpec, raw: RawType, column: Column, findings: Findings) -> Column:
    """Applies the options. The values of a record that `findings` rejects are arbitrary."""
    if isinstance(column, Ragged) and raw.text:
        remedy = f'Leave out ",dna" to store plain text (-f {spec.name}={spec.path})'
        return bases.from_letters(column, findings, remedy) if spec.dna else column
    column = _native(column)
    if spec.shape is not None:
        column = _reshape(column, _reshaped(spec, raw), findings)
    if spec.order:
        column = _channels_last(column, len(spec.order))
    elif not (spec.dna or spec.trim or spec.dtype or spec.invert):
        return column
    # From here on every record is a run of positions; a lone number is a run of one.
    if isinstance(column, Ragged):
        runs, shape = column, None
    else:
        runs = Ragged.of_matrix(column if column.ndim > 1 else column[:, None])
        shape = column.shape[:2] if spec.order else column.shape
    if spec.order:
        runs = bases.from_one_hot(runs, spec.order, findings)
    if spec.trim:
        findings.untrimmed = runs.lengths
        runs, shape = runs.cut(_filled_lengths(runs)), None
    if spec.order:
        if not runs.values.all():
            runs.values[runs.values == 0] = _N
    elif spec.dna:
        letters = replace(runs, values=runs.values.clip(0, 127).astype(np.uint8))  # MATLAB has 16-bit chars
        runs = bases.from_letters(letters, findings, 'Leave out ",dna" to store the numbers as they are')
    elif spec.dtype or spec.invert:
        runs = cast(runs, "bool" if spec.invert else spec.dtype or "", findings)
        runs = replace(runs, values=~runs.values) if spec.invert else runs
    return runs if shape is None else runs.values.reshape(shape)


def _native(column: Column) -> Column:
    if isinstance(column, Ragged):
        return replace(column, values=column.values.astype(column.values.dtype.name, copy=False))
    return column.astype(column.dtype.name, copy=False)


def _reshape(column: Column, shape: tuple[Any, ...], findings: Findings) -> Column:
    if not isinstance(column, Ragged):
        return column.reshape(len(column), *shape)
    variable = shape[:1] == (None,)
    unit = math.prod(shape[variable:])
    flat = Ragged(column.values.reshape(-1), column.offsets * math.prod(column.values.shape[1:]))
    sizes = flat.lengths
    wrong = sizes % unit != 0 if variable else sizes != unit
    for record in np.flatnonzero(wrong).tolist():
        findings.reject(record, f"its {sizes[record]:,} values do not fill the shape. Correct shape")
    sizes[wrong] = 0
    values = (flat.cut(sizes) if wrong.any() else flat).values.reshape(-1, *shape[variable:])
    if variable:
        return Ragged(values, offsets_of(sizes // unit))
    fixed = np.zeros((len(column), *shape), values.dtype)
    fixed[~wrong] = values
    return fixed


def _channels_last(column: Column, channels: int) -> Column:
    if isinstance(column, Ragged):
        return replace(column, values=column.values.reshape(-1, channels))
    if one_hot_layout(column.shape[1:], channels)[1]:
        return column.reshape(len(column), channels, -1).swapaxes(1, 2)
    return column.reshape(len(column), -1, channels)


def _filled_lengths(runs: Ragged) -> np.ndarray:
    """Each record's length without its trailing all-zero positions."""
    filled = runs.nonzero_positions()
    # Only where a filled stretch ends can a record's values end, unless they reach its last position.
    ends = np.concatenate([[0], np.flatnonzero(filled[:-1] & ~filled[1:]) + 1])
    starts, stops = runs.offsets[:-1], runs.offsets[1:]
    last_end = ends[ends.searchsorted(stops, side="right") - 1]
    full = np.append(False, filled)[stops]
    return np.maximum(np.where(full, stops, last_end) - starts, 0)


def cast(runs: Ragged, dtype: str, findings: Findings, *, rounding: bool = True) -> Ragged:
    """Converts numbers, rejecting records that overflow or lose an integer. Floats may be rounded."""
    values, target = runs.values, np.dtype(dtype)
    if values.dtype == target:
        return runs
    with np.errstate(all="ignore"):
        result = values.astype(target)
        if values.dtype.kind in "fc" and target.kind in "fc":
            changed = np.isinf(result) if rounding else result != values
            wrong = changed & np.isfinite(values)
        elif values.dtype.kind == "b":
            wrong = np.zeros(values.shape, bool)
        else:
            back = result.real.astype(values.dtype)
            wrong = (back != values) | ~_within(values, target) | ~_within(result.real, values.dtype)
    if wrong.any():
        unit = math.prod(values.shape[1:])
        for record, _, at in first_in_each(wrong.reshape(-1), runs.offsets * unit):
            findings.reject(record, f"{values.flat[at]} does not fit {dtype}. Give a wider dtype")
    return replace(runs, values=result)


def _within(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Whether values lie in an integer type's range. A cast from outside it may wrap and still come back."""
    if dtype.kind not in "iu" or values.dtype.kind == "b":
        return np.ones(values.shape, bool)
    limits = np.iinfo(dtype)
    if values.dtype.kind == "f":
        wide = values.astype(np.promote_types(values.dtype, np.float64))
        return (wide >= float(limits.min)) & (wide < float(limits.max + 1))
    own, number = np.iinfo(values.dtype), values.dtype.type
    return (values >= number(max(limits.min, own.min))) & (values <= number(min(limits.max, own.max)))
