"""From one record's Python values to bytes.

The first record settles the fields and their types. A later value may have another dtype if it converts exactly,
and another size along its first axis, which makes the field one of variable length.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from datapipe._core.checks import did_you_mean
from datapipe.errors import UsageError
from datapipe.format.schema import DTYPES, Field, Schema, check_name

_LETTER_OF_ID = bytes.maketrans(bytes(range(1, 6)), b"ACGTN")


class BadValue(Exception):
    """A record cannot be stored. `reason` and `remedy` are each a sentence without its full stop."""

    def __init__(self, field: str, reason: str, remedy: str) -> None:
        super().__init__(field, reason, remedy)
        self.field, self.reason, self.remedy = field, reason, remedy


class RecordChecker:
    """Checks records against the ones before them, or against a schema.

    Attributes:
        fields: as the records so far have them. None for a field that has had only empty lists.
    """

    def __init__(self, dna: Collection[str], schema: Schema | None) -> None:
        self._dna = set(dna)
        self._inferring = schema is None
        self.fields: dict[str, Field | None] = {}
        self._had_empty_list: set[str] = set()
        if schema is not None:
            self._check_dna_names(schema.names)
            self.fields = {field.name: field for field in schema}

    def to_bytes(self, record: Mapping[str, Any]) -> list[bytes]:
        """Each field's value, with DNA as letters. Raises BadValue, and then has learnt nothing of the record."""
        fields = self.fields or self._first_names(record)
        if record.keys() != fields.keys():
            raise _other_fields(record, fields)
        checked = [self._check(name, record[name], field) for name, field in fields.items()]
        self.fields = {name: field for name, (field, _) in zip(fields, checked)}
        if None in self.fields.values():
            self._had_empty_list.update(name for name, field in self.fields.items() if field is None)
        return [data for _, data in checked]

    def _first_names(self, record: Mapping[str, Any]) -> dict[str, Field | None]:
        if not record:
            raise UsageError("The first record is an empty dict. A dataset needs at least one field.")
        for name in record:
            check_name("field", name)
        self._check_dna_names(list(record))
        return dict.fromkeys(record)

    def _check_dna_names(self, names: list[str]) -> None:
        for name in sorted(self._dna.difference(names)):
            raise UsageError(
                f"dna names {name!r}, which is no field of the records.{did_you_mean(name, names)} "
                f"The fields are {', '.join(names)}."
            )

    def _check(self, name: str, value: Any, field: Field | None) -> tuple[Field | None, bytes]:
        """The field as it is after this value, and the value's bytes."""
        is_dna = field.kind == "dna" if field else name in self._dna
        if isinstance(value, str | bytes | bytearray):
            text = _encoded(name, value)
            field = field or Field(name, "dna" if is_dna else "text", "uint8", (None,))
            if field.kind == "array":
                raise _differs(field, "text")
            return self._with_length(field, len(text)), text
        if isinstance(value, list | tuple) and not value:
            return self._check_empty_list(field), b""
        array = _as_array(name, value)
        if is_dna:
            array = _as_base_ids(name, array)
        field = field or self._first_field(name, array, is_dna)
        if field.kind == "text" or array.ndim != len(field.shape) or array.shape[1:] != field.shape[1:]:
            raise _differs(field, _describe(array))
        if array.dtype != field.dtype:
            array = _converted(field, array)
        data = array.tobytes().translate(_LETTER_OF_ID) if is_dna else array.tobytes()
        return (self._with_length(field, len(array)) if array.ndim else field), data

    def _check_empty_list(self, field: Field | None) -> Field | None:
        """It has neither a dtype nor inner axes, so it suits any field with a first axis."""
        if field is None:
            return None
        if not field.shape:
            raise _differs(field, "an empty list")
        return self._with_length(field, 0)

    def _first_field(self, name: str, array: np.ndarray, is_dna: bool) -> Field:
        shape: tuple[int | None, ...] = array.shape
        if 0 in shape[1:]:
            raise BadValue(name, f"it is {_describe(array)}", "Only the first axis may be empty")
        if name in self._had_empty_list and not shape:
            raise BadValue(
                name, "it is a number, and an empty list in earlier records", "Give lists throughout"
            )
        if name in self._had_empty_list or shape[:1] == (0,):
            shape = (None, *shape[1:])
        return Field(name, "dna" if is_dna else "array", array.dtype.name, shape)

    def _with_length(self, field: Field, length: int) -> Field:
        if field.variable or field.shape[0] == length:
            return field
        if not self._inferring:
            raise BadValue(
                field.name,
                f"it has the length {length:,}, and the field is {field.describe()}",
                "Pad or cut it to that size",
            )
        return replace(field, shape=(None, *field.shape[1:]))


def _encoded(name: str, text: str | bytes | bytearray) -> bytes:
    try:
        return text.encode(errors="surrogateescape") if isinstance(text, str) else bytes(text)
    except UnicodeEncodeError as error:
        raise BadValue(name, f"position {error.start} is no Unicode character", "Give it as bytes") from None


def _as_array(name: str, value: Any) -> np.ndarray:
    if value is None:
        raise BadValue(name, "it is None", "Put a value in its place, such as NaN, -1 or an empty text")
    if np.ma.is_masked(value):
        raise BadValue(name, "it has masked values", "Fill them first, as with value.filled(np.nan)")
    try:
        array = np.asarray(value)
    except ValueError:
        raise BadValue(name, "its rows differ in length", "Pad them: only the first axis may vary") from None
    if array.dtype.kind in "SU":
        raise BadValue(name, "it holds several texts", "Join them into one, or store ids")
    if array.dtype.kind not in "biufc" or (array.itemsize > 8 and array.dtype.name not in DTYPES):
        what = type(value).__name__ if array.dtype == object else array.dtype.name
        raise BadValue(
            name, f"it is a {what}, which cannot be stored", "Give numbers, an array, str or bytes"
        )
    return array


def _as_base_ids(name: str, array: np.ndarray) -> np.ndarray:
    if (
        array.ndim != 1
        or array.dtype.kind not in "iu"
        or array.min(initial=1) < 1
        or array.max(initial=1) > 5
    ):
        raise BadValue(
            name,
            f"it is {_describe(array)}, which is neither text nor base ids from 1 to 5",
            "For one-hot ACGT, give np.where(x.any(1), x.argmax(1) + 1, 5)",
        )
    return array.astype(np.uint8, copy=False)


def _converted(field: Field, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind != "c" or np.dtype(field.dtype).kind == "c":
        with np.errstate(all="ignore"):
            converted = array.astype(field.dtype)
            back = converted.real.astype(array.dtype) if array.dtype.kind != "c" else converted
        # Comparing promotes, which can hide a rounding; converting back can hide a changed sign.
        if np.array_equal(converted, array, equal_nan=True) and np.array_equal(back, array, equal_nan=True):
            return converted
    shown = repr(array.item()) if array.ndim == 0 else _describe(array)
    raise BadValue(
        field.name,
        f"it is {shown}, which does not fit the field's {field.dtype}",
        "Give every record the same dtype, as with float(x) or np.asarray(x, dtype)",
    )


def _describe(array: np.ndarray) -> str:
    return f"{array.dtype.name} {list(array.shape)}" if array.ndim else f"a single {array.dtype.name}"


def _differs(field: Field, found: str) -> BadValue:
    return BadValue(
        field.name,
        f"it is {found}, and the field is {field.describe()}",
        "Give all records one type and shape: only the first axis may vary, so pad any other",
    )


def _other_fields(record: Mapping[str, Any], fields: Collection[str]) -> BadValue:
    remedy = f"Give every record the fields {', '.join(fields)}"
    for name in fields:
        if name not in record:
            return BadValue(name, "it is missing", remedy)
    extra = next(name for name in record if name not in fields)
    return BadValue(str(extra), "the other records have no such field", remedy)
