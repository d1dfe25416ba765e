"""A field's options, applied: `field_for` gives the stored type, and `apply_options` the stored values.

Both go in the same order: bits, physical, shape, one-hot, trim, letters or dtype, pad. An option that changes a
record's shape has one function that gives the new shape, and one that changes a column. The first size of a shape is
None if it varies.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from datapipe._core.base_ids import N
from datapipe._core.ragged import Column, Ragged, offsets_of
from datapipe.errors import DataError
from datapipe.format.schema import DTYPES, Field
from datapipe.sources.slab import values_of
from datapipe.sources.syntax import FieldSpec, field_flags
from datapipe.sources.values import (
    PROTEIN,
    BadRecord,
    Calibration,
    Findings,
    cast,
    channels_last,
    decode_one_hot,
    encode_dna,
    encode_letters,
    encode_protein,
    one_hot_layout,
    physical_dtype,
    without_full_positions,
)

Shape = tuple[Any, ...]


def _packed_axis(shape: Shape, bits: int) -> int:
    """The first axis that has as many bytes as these bits take."""
    size = -(-bits // 8)
    if size not in shape:
        raise BadRecord(
            f"it has records of shape {list(shape)}, with no axis of the {size:,} bytes that hold {bits:,} bits",
            "Give the length of the packed axis before it was packed",
        )
    return shape.index(size)


def _unpacked_shape(shape: Shape, bits: int) -> Shape:
    axis = _packed_axis(shape, bits)
    return (*shape[:axis], bits, *shape[axis + 1 :])


def _unpack_bits(column: Column, shape: Shape, bits: int, findings: Findings) -> Column:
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


def _reshaped_shape(shape: Shape, wanted: tuple[int, ...]) -> Shape:
    open_ended = wanted[:1] == (-1,)
    if shape[:1] == (None,):
        return (None, *wanted[1:]) if open_ended else wanted
    size, unit = math.prod(shape), math.prod(wanted[1:] if open_ended else wanted)
    if size % unit or (size != unit and not open_ended):
        raise BadRecord(
            f"it has {size:,} values in a record of shape {list(shape)}, which do not fill the shape {list(wanted)}",
            "Correct shape",
        )
    return (size // unit, *wanted[1:]) if open_ended else wanted


def _reshape(column: Column, shape: Shape, findings: Findings) -> Column:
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


def _trim(runs: Ragged, findings: Findings) -> Ragged:
    """Cuts each record's trailing all-zero positions."""
    filled = runs.nonzero_positions()
    # Only where a filled stretch ends can a record's values end, unless they reach its last position.
    ends = np.concatenate([[0], np.flatnonzero(filled[:-1] & ~filled[1:]) + 1])
    starts, stops = runs.offsets[:-1], runs.offsets[1:]
    last_end = ends[ends.searchsorted(stops, side="right") - 1]
    full = np.append(False, filled)[stops]
    findings.untrimmed = runs.lengths
    return runs.cut(np.maximum(np.where(full, stops, last_end) - starts, 0))


def _padded_shape(shape: Shape, sizes: tuple[int, ...]) -> Shape:
    kept = len(shape) - len(sizes)
    if kept < 0:
        raise BadRecord(f"it has records of shape {list(shape)}, with fewer axes than pad has", "Correct pad")
    if any(size is not None and size > limit for size, limit in zip(shape[kept:], sizes)):
        raise BadRecord(f"it has the shape {list(shape)}, beyond the padded size {list(sizes)}", "Raise pad")
    return (*shape[:kept], *sizes)


def _pad(column: Column, sizes: tuple[int, ...], findings: Findings) -> Column:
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


@dataclass(frozen=True)
class RawType:
    """One record's value in a file. The first size of its shape is None if it varies. Text is uint8 `(None,)`."""

    dtype: np.dtype
    shape: Shape
    text: bool = False
    enum: tuple[tuple[str, int], ...] | None = None

    @property
    def variable(self) -> bool:
        return self.shape[:1] == (None,)


TEXT = RawType(np.dtype(np.uint8), (None,), text=True)
_UNCALIBRATED = Calibration()


def field_for(spec: FieldSpec, raw: RawType) -> Field:
    """The field that `apply_options` makes of such values. Raises BadRecord if the options do not apply."""
    if raw.text:
        return _text_field(spec)
    if spec.bits and raw.dtype.name not in ("uint8", "int8"):
        raise BadRecord(f"it holds {raw.dtype.name}, not packed bytes", "Leave out bits")
    shape = _reshaped(spec, raw)
    if 0 in shape:
        raise BadRecord(f"it has records of the empty shape {list(shape)}", "Leave the field out")
    if spec.trim and not shape:
        raise BadRecord("it holds one number for each record, so there is nothing to trim", "Leave out trim")
    if spec.has_letters:
        length = _sequence_length(spec, raw, shape)
        return _letters_field(spec, None if spec.trim else length)
    if spec.trim:
        shape = (None, *shape[1:])
    if spec.pad:
        shape = _padded_shape(shape, spec.pad)
    enum = None if spec.physical or spec.bits else raw.enum
    sizes = spec.shape_field if spec.pad else None
    return Field(spec.name, "array", _stored_dtype(spec, raw), shape, enum=enum, sizes=sizes)


def _text_field(spec: FieldSpec) -> Field:
    for_numbers = (spec.order, spec.dtype, spec.trim, spec.invert, spec.bits, spec.physical, spec.pad)
    if any(for_numbers) or spec.shape is not None:
        raise BadRecord(
            "it holds text",
            "Text takes only the options dna (without an order), protein, alphabet and follows",
        )
    if spec.has_letters:
        return _letters_field(spec, None)
    return Field(spec.name, "array" if spec.follows else "text", "uint8", (None,))


def _letters_field(spec: FieldSpec, length: int | None) -> Field:
    if spec.dna:
        return Field(spec.name, "dna", "uint8", (length,), base_order=spec.order)
    return Field(spec.name, "array", "uint8", (length,), alphabet=spec.alphabet or PROTEIN)


def _reshaped(spec: FieldSpec, raw: RawType) -> Shape:
    shape = _unpacked_shape(raw.shape, spec.bits) if spec.bits else raw.shape
    return shape if spec.shape is None else _reshaped_shape(shape, spec.shape)


def _sequence_length(spec: FieldSpec, raw: RawType, shape: Shape) -> int | None:
    if spec.order:
        if raw.dtype.kind == "c" or raw.dtype.itemsize > 8:
            raise BadRecord(f"it holds {raw.dtype}, which is no one-hot", "Leave out dna")
        return one_hot_layout(shape, len(spec.order))[0]
    if raw.dtype.name in ("uint8", "int8", "uint16") and len(shape) == 1:
        return shape[0]
    remedy = "Leave out protein and alphabet to store the numbers as they are"
    if spec.dna:
        remedy = (
            "If it is one-hot, give the order of its channels, such as dna=ACGT; the order is never guessed"
        )
    raise BadRecord(f"it holds {raw.dtype.name} {list(shape)}, not letters", remedy)


def _stored_dtype(spec: FieldSpec, raw: RawType) -> str:
    if spec.physical and raw.dtype.kind not in "iuf":
        raise BadRecord(f"it holds {raw.dtype.name}, which has no physical values", "Leave out physical")
    if spec.invert:
        dtype = "bool"
    elif spec.dtype:
        dtype = spec.dtype
    elif spec.physical:
        dtype = physical_dtype(raw.dtype).name
    else:
        dtype = "uint8" if spec.bits else raw.dtype.name
    if dtype not in DTYPES:
        raise BadRecord(f"it holds {dtype}, which TensorFlow lacks", "Convert it, such as with dtype=float64")
    if raw.dtype.kind == "c" and not dtype.startswith("complex"):
        raise BadRecord(f"it holds complex numbers, which {dtype} cannot", "Leave out dtype")
    return dtype


def apply_options(
    spec: FieldSpec,
    raw: RawType,
    column: Column,
    findings: Findings,
    calibration: Calibration = _UNCALIBRATED,
) -> Column:
    """The stored values. Those of a record that `findings` rejects are arbitrary."""
    if raw.text:
        assert isinstance(column, Ragged)
        return _encode(spec, column, findings, "plain text") if spec.has_letters else column
    values = values_of(column)
    column = _with_values(column, values.astype(values.dtype.name, copy=False))  # in native byte order
    if spec.bits:
        column = _unpack_bits(column, raw.shape, spec.bits, findings)
    if spec.physical:
        column = _with_values(column, calibration.apply(values_of(column)))
    if spec.shape is not None:
        column = _reshape(column, _reshaped(spec, raw), findings)
    if spec.order:
        column = channels_last(column, len(spec.order))
    if spec.has_letters or spec.trim or spec.dtype or spec.invert:
        column = _convert_positions(spec, column, findings)
    return _pad(column, spec.pad, findings) if spec.pad else column


def _with_values(column: Column, values: np.ndarray) -> Column:
    return Ragged(values, column.offsets) if isinstance(column, Ragged) else values


def _convert_positions(spec: FieldSpec, column: Column, findings: Findings) -> Column:
    """The options that treat each record as a run of positions. A lone number is a run of one."""
    runs = (
        column
        if isinstance(column, Ragged)
        else Ragged.of_matrix(column if column.ndim > 1 else column[:, None])
    )
    if spec.order:
        if spec.bits:
            runs = without_full_positions(runs)
        runs = decode_one_hot(runs, spec.order, findings)
    if spec.trim:
        runs = _trim(runs, findings)
    if spec.order:
        if not runs.values.all():
            runs.values[runs.values == 0] = N
    elif spec.has_letters:
        codes = runs.values.clip(0, 127).astype(np.uint8)  # MATLAB has 16-bit chars
        runs = _encode(spec, Ragged(codes, runs.offsets), findings, "the numbers as they are")
    elif spec.invert:
        runs = Ragged(~cast(runs, "bool", findings).values, runs.offsets)
    elif spec.dtype:
        runs = cast(runs, spec.dtype, findings)
    if spec.trim or isinstance(column, Ragged):
        return runs
    return runs.values.reshape(column.shape[:2] if spec.order else column.shape)


def _encode(spec: FieldSpec, text: Ragged, findings: Findings, otherwise: str) -> Ragged:
    if spec.alphabet:
        return encode_letters(text, spec.alphabet, findings, "Add it to the alphabet")
    if spec.protein:
        return encode_protein(text, findings, "Mend the file, or name all letters with alphabet=")
    plain = field_flags(f"{spec.name}={spec.path}")
    return encode_dna(text, findings, f'Leave out ",dna" to store {otherwise} ({plain})')


class Mismatch(DataError):
    """Files or blocks differ. They agree once `field` gives way to `mended`, which may be nothing."""

    def __init__(self, message: str, field: str = "", mended: Sequence[FieldSpec] = ()) -> None:
        super().__init__(message)
        self.field, self.mended = field, mended

    def mend(self, specs: Sequence[FieldSpec]) -> list[FieldSpec]:
        return [new for spec in specs for new in (self.mended if spec.name == self.field else [spec])]


def with_common_length(fields: Sequence[Field]) -> list[Field]:
    """The same fields, of variable length if their first axes differ."""
    if len({field.shape[:1] for field in fields}) == 1:
        return list(fields)
    return [replace(field, shape=(None, *field.shape[1:])) if field.shape else field for field in fields]


def why_different(first: Field, first_place: str, other: Field, place: str) -> str | None:
    """The first difference between a field in one place and in another, as a sentence without its full stop."""
    if first == other:
        return None
    if members := set(first.enum or ()) ^ set(other.enum or ()):
        name, code = min(members, key=lambda member: (member[1], member[0]))
        return (
            f"The codes of {first.name} mean different things in {first_place} and {place}: only one has "
            f"{name}={code}"
        )
    if first.describe() != other.describe():
        return f"{first.name} is {first.describe()} in {first_place} but {other.describe()} in {place}"
    theirs = asdict(other)
    key, ours = next((key, value) for key, value in asdict(first).items() if value != theirs[key])
    pair = ours, theirs[key]
    if all(isinstance(value, tuple) for value in pair):  # such as thousands of tracks
        pair = next(items for items in itertools.zip_longest(*pair) if items[0] != items[1])
    return f"The {key} of {first.name}: {first_place} has {pair[0]}, but there is {pair[1]} in {place}"


def common_field(spec: FieldSpec, found: Sequence[tuple[str, Field]]) -> Field:
    """The one type that a field has in all of some files or blocks, each given after its name.

    The first axis may differ where a record is a dataset or a block's row, and the length then varies.
    """
    places, fields = [place for place, _ in found], [field for _, field in found]
    if spec.wildcards or spec.rows or spec.whole:
        fields = with_common_length(fields)
    for place, field in zip(places, fields):
        difference = why_different(fields[0], places[0], field, place)
        if difference is None:
            continue
        if field.enum != fields[0].enum:
            raise DataError(
                f"{difference}. Save both with the same categories, leave the field out, or convert the files apart."
            )
        sizes = None if spec.has_letters else pad_for([field.shape for field in fields])
        mended = replace(spec, pad=sizes, as_typed=None) if sizes else spec
        raise Mismatch(f"{difference}. {_remedy(spec, fields)}, or convert them apart.", spec.name, [mended])
    return fields[0]


def _remedy(spec: FieldSpec, fields: list[Field]) -> str:
    shapes = [field.shape for field in fields]
    if len(set(shapes)) == 1:
        return "Make them agree with dtype"
    sizes = pad_for(shapes)
    if sizes is None:
        return "Make them agree with shape"
    if spec.has_letters:
        return f"Let the length vary, with {field_flags(replace(spec, rows=True).render())}"
    remedy = f"Pad them to one size, with {field_flags(replace(spec, pad=sizes).render())}"
    if not (spec.wildcards or spec.rows or spec.whole):
        remedy += " (if each file is one record, add whole to every field instead)"
    return remedy
