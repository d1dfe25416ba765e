"""A field's options, applied: `field_for` gives the stored type, and `apply_options` the stored values.

Both go in the same order: bits, physical, shape, one-hot, trim, letters or dtype, pad.
"""

from dataclasses import dataclass

import numpy as np

from datapipe._core.base_ids import N
from datapipe._core.ragged import Column, Ragged
from datapipe.format.schema import DTYPES, Field
from datapipe.sources.slab import values_of
from datapipe.sources.syntax import FieldSpec
from datapipe.sources.values import letters, one_hot, reshaping
from datapipe.sources.values.findings import Findings, Unsuitable
from datapipe.sources.values.numbers import Calibration, cast, physical_dtype
from datapipe.sources.values.reshaping import Shape
from datapipe.sources.wording import field_flags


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
    """The field that `apply_options` makes of such values. Raises Unsuitable if the options do not apply."""
    if raw.text:
        return _text_field(spec)
    if spec.bits and raw.dtype.name not in ("uint8", "int8"):
        raise Unsuitable(f"holds {raw.dtype.name}, not packed bytes", "Leave out bits")
    shape = _reshaped(spec, raw)
    if 0 in shape:
        raise Unsuitable(f"has records of the empty shape {list(shape)}", "Leave the field out")
    if spec.trim and not shape:
        raise Unsuitable("holds one number for each record, so there is nothing to trim", "Leave out trim")
    if spec.has_letters:
        length = _sequence_length(spec, raw, shape)
        return _letters_field(spec, None if spec.trim else length)
    if spec.trim:
        shape = (None, *shape[1:])
    if spec.pad:
        shape = reshaping.padded_shape(shape, spec.pad)
    enum = None if spec.physical or spec.bits else raw.enum
    sizes = spec.shape_field if spec.pad else None
    return Field(spec.name, "array", _stored_dtype(spec, raw), shape, enum=enum, sizes=sizes)


def _text_field(spec: FieldSpec) -> Field:
    for_numbers = (spec.order, spec.dtype, spec.trim, spec.invert, spec.bits, spec.physical, spec.pad)
    if any(for_numbers) or spec.shape is not None:
        raise Unsuitable(
            "holds text", "Text takes only the options dna (without an order), protein, alphabet and follows"
        )
    if spec.has_letters:
        return _letters_field(spec, None)
    return Field(spec.name, "array" if spec.follows else "text", "uint8", (None,))


def _letters_field(spec: FieldSpec, length: int | None) -> Field:
    if spec.dna:
        return Field(spec.name, "dna", "uint8", (length,), base_order=spec.order)
    return Field(spec.name, "array", "uint8", (length,), alphabet=spec.alphabet or letters.PROTEIN)


def _reshaped(spec: FieldSpec, raw: RawType) -> Shape:
    shape = reshaping.unpacked_shape(raw.shape, spec.bits) if spec.bits else raw.shape
    return shape if spec.shape is None else reshaping.reshaped_shape(shape, spec.shape)


def _sequence_length(spec: FieldSpec, raw: RawType, shape: Shape) -> int | None:
    if spec.order:
        if raw.dtype.kind == "c" or raw.dtype.itemsize > 8:
            raise Unsuitable(f"holds {raw.dtype}, which is no one-hot", "Leave out dna")
        return one_hot.one_hot_layout(shape, len(spec.order))[0]
    if raw.dtype.name in ("uint8", "int8", "uint16") and len(shape) == 1:
        return shape[0]
    remedy = "Leave out protein and alphabet to store the numbers as they are"
    if spec.dna:
        remedy = (
            "If it is one-hot, give the order of its channels, such as dna=ACGT; the order is never guessed"
        )
    raise Unsuitable(f"holds {raw.dtype.name} {list(shape)}, not letters", remedy)


def _stored_dtype(spec: FieldSpec, raw: RawType) -> str:
    if spec.physical and raw.dtype.kind not in "iuf":
        raise Unsuitable(f"holds {raw.dtype.name}, which has no physical values", "Leave out physical")
    if spec.invert:
        dtype = "bool"
    elif spec.dtype:
        dtype = spec.dtype
    elif spec.physical:
        dtype = physical_dtype(raw.dtype).name
    else:
        dtype = "uint8" if spec.bits else raw.dtype.name
    if dtype not in DTYPES:
        raise Unsuitable(f"holds {dtype}, which TensorFlow lacks", "Convert it, such as with dtype=float64")
    if raw.dtype.kind == "c" and not dtype.startswith("complex"):
        raise Unsuitable(f"holds complex numbers, which {dtype} cannot", "Leave out dtype")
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
        column = reshaping.unpack_bits(column, raw.shape, spec.bits, findings)
    if spec.physical:
        column = _with_values(column, calibration.apply(values_of(column)))
    if spec.shape is not None:
        column = reshaping.reshape(column, _reshaped(spec, raw), findings)
    if spec.order:
        column = one_hot.channels_last(column, len(spec.order))
    if spec.has_letters or spec.trim or spec.dtype or spec.invert:
        column = _convert_positions(spec, column, findings)
    return reshaping.pad(column, spec.pad, findings) if spec.pad else column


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
            runs = _clear_full_positions(runs)
        runs = one_hot.decode_one_hot(runs, spec.order, findings)
    if spec.trim:
        runs = reshaping.trim(runs, findings)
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


def _clear_full_positions(runs: Ragged) -> Ragged:
    """An N of 0.25 in each channel has every bit set once it is packed. It becomes the N of all zeros."""
    return Ragged(runs.values * ~runs.values.all(axis=1, keepdims=True), runs.offsets)


def _encode(spec: FieldSpec, text: Ragged, findings: Findings, otherwise: str) -> Ragged:
    if spec.alphabet:
        return letters.encode_letters(text, spec.alphabet, findings, "Add it to the alphabet")
    if spec.protein:
        return letters.encode_protein(text, findings, "Mend the file, or name all letters with alphabet=")
    plain = field_flags(f"{spec.name}={spec.path}")
    return letters.encode_dna(text, findings, f'Leave out ",dna" to store {otherwise} ({plain})')
