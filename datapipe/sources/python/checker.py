"""From one record's Python values to bytes.

The first record settles the fields and their types. A later value may have another dtype if it converts exactly,
and another size along its first axis, which makes the field one of variable length.
"""

import functools
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from datapipe._core.base_ids import BASES, ID_OF_LETTER, INVALID
from datapipe._core.checks import did_you_mean
from datapipe.errors import DataError, UsageError
from datapipe.format.manifest import MAX_RECORDS
from datapipe.format.schema import DTYPES, MAX_RECORD_BYTES, Field, Schema, check_name
from datapipe.sources.slab import rows_to_follow
from datapipe.sources.values import BadRecord, converted, ids_in

_EXACT_IN_FLOAT64 = 2**53


def check_count(count: int) -> None:
    if count > MAX_RECORDS:
        raise DataError(
            f"These are {count:,} records, above the limit of {MAX_RECORDS:,}. Put several values into each "
            "record, or write several datasets."
        )


class RecordChecker:
    """Checks records against the ones before them, and against the fields that are declared.

    Args:
        dna: the names of the fields that are DNA.
        declared: fields that are not to be inferred. A Schema also says that there are no others.
        length_field: a field that has a variable length even if all records agree.

    Attributes:
        fields: as the records so far have them. None for a field that has had only empty lists.
    """

    def __init__(
        self, dna: Collection[str], declared: Schema | Collection[Field], length_field: str | None
    ) -> None:
        self._dna = set(dna)
        self._declared = {field.name: field for field in declared}
        self._followers = [field for field in declared if field.follows]
        self._variable = {length_field, *(field.follows for field in self._followers if field.variable)}
        self._had_empty_list: set[str] = set()
        self.fields: dict[str, Field | None] = {}
        if isinstance(declared, Schema):
            self.fields = self._first_fields(declared.names)

    def to_bytes(self, record: Mapping[str, Any]) -> list[bytes]:
        """Each field's value, with DNA as `ID_OF_LETTER` has it. Raises BadRecord, and then has learnt nothing."""
        fields = self.fields or self._first_fields(list(record))
        if record.keys() != fields.keys():
            raise _other_fields(record, fields)
        _check_size(record)
        learnt: dict[str, Field | None] = {}
        values: dict[str, bytes] = {}
        for name, field in fields.items():
            try:
                learnt[name], values[name] = self._check(name, record[name], field)
            except BadRecord as error:
                error.field = name
                raise
        for follower in self._followers:
            _check_aligned(follower, learnt, values)
        self.fields = learnt
        self._had_empty_list.update(name for name, field in learnt.items() if field is None)
        return list(values.values())

    def arrays_to_bytes(self, arrays: Mapping[str, Any]) -> list[list[bytes]] | None:
        """`to_bytes` for all rows of these arrays at once, or None unless they are exactly like the fields."""
        if self._followers or arrays.keys() != self.fields.keys():
            return None
        by_field = []
        for name, field in self.fields.items():
            array = arrays[name]
            if field is None or not _is_exactly(field, array):
                return None
            by_field.append(np.frombuffer(array.tobytes(), f"V{field.unit_bytes}").tolist())
        return [list(values) for values in zip(*by_field)]

    def _first_fields(self, names: list[str]) -> dict[str, Field | None]:
        if not names:
            raise UsageError("The first record is an empty dict. A dataset needs at least one field.")
        for name in names:
            check_name("field", name)
        leaders = [str(follower.follows) for follower in self._followers]
        for keyword, named in (("dna", sorted(self._dna)), ("fields", [*self._declared, *leaders])):
            unknown = [name for name in named if name not in names]
            if unknown:
                raise UsageError(
                    f"{keyword} names {unknown[0]!r}, which is no field of the records."
                    f"{did_you_mean(unknown[0], names)} The fields are {', '.join(names)}."
                )
        for field in self._declared.values():
            if field.name in self._dna and field.kind != "dna":
                raise UsageError(f"dna names {field.name}, which is {field.describe()}. Leave it out of dna.")
        return {name: self._declared.get(name) for name in names}

    def _check(self, name: str, value: Any, field: Field | None) -> tuple[Field | None, bytes]:
        """The field as it is after this value, and the value's bytes."""
        is_dna = field.kind == "dna" if field else name in self._dna
        if isinstance(value, str | bytes | bytearray):
            if is_dna:
                data = _ids_of_bases(name, value)
                field = field or self._first_field(name, np.frombuffer(data, np.uint8), is_dna)
            elif field and field.alphabet:
                data = _ids_of_letters(field, value)
            elif field and field.kind == "array":
                raise _differs(field, "text")
            else:
                data, field = _encoded(value), field or Field(name, "text", "uint8", (None,))
            return self._with_length(field, len(data)), data
        if isinstance(value, np.ndarray) and value.dtype == object:  # such as the rows of a nested list
            value = value.tolist()
            if not isinstance(value, list):
                return self._check(name, value, field)
        if isinstance(value, list | tuple) and not value:
            return self._check_empty_list(field), b""
        array = _as_array(value)
        if is_dna:
            array = _as_base_ids(array)
        field = field or self._first_field(name, array, is_dna)
        if field.kind == "text" or array.ndim != len(field.shape) or array.shape[1:] != field.shape[1:]:
            raise _differs(field, _describe(array))
        if array.dtype.kind in "mM":
            array = _time_steps(field, array)
        if array.dtype != field.dtype:
            array = _exactly_as(field, array)
        if field.alphabet and not _are_ids(array, len(field.alphabet)):
            raise BadRecord(f"it has an id outside 1 to {len(field.alphabet)}", "Give letters, or their ids")
        return (self._with_length(field, len(array)) if array.ndim else field), array.tobytes()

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
            raise BadRecord(f"it is {_describe(array)}", "Only the first axis may be empty")
        if name in self._had_empty_list and not shape:
            raise BadRecord("it is a number, and an empty list in earlier records", "Give lists throughout")
        if name in self._had_empty_list or shape[:1] == (0,) or (shape and name in self._variable):
            shape = (None, *shape[1:])
        if array.dtype.kind in "mM":
            return Field(name, "array", "int64", shape, time_dtype=array.dtype.name)
        return Field(name, "dna" if is_dna else "array", array.dtype.name, shape)

    def _with_length(self, field: Field, length: int) -> Field:
        if field.variable or field.shape[0] == length:
            return field
        if field.name in self._declared:
            raise BadRecord(
                f"it has the length {length:,}, and the field is {field.describe()}",
                "Pad or cut it to that size, or write the dataset anew with fields= and None as this field's length",
            )
        return replace(field, shape=(None, *field.shape[1:]))


def _check_size(record: Mapping[str, Any]) -> None:
    """Before any value is copied, or read from its disk. An item of a list or a text takes at least a byte."""
    total = 0
    for name, value in record.items():
        total += getattr(value, "nbytes", None) or _least_bytes(value)
        if total > MAX_RECORD_BYTES:
            reason = f"with it the record has {total:,} bytes, above the limit of {MAX_RECORD_BYTES:,}"
            raise BadRecord(reason, "Cut it into shorter records", field=name)


def _least_bytes(value: Any) -> int:
    if isinstance(value, list | tuple) and value and hasattr(value[0], "nbytes"):
        return sum(getattr(row, "nbytes", 1) for row in value)
    return len(value) if isinstance(value, str | bytes | bytearray | list | tuple | range) else 0


def _encoded(text: str | bytes | bytearray) -> bytes:
    try:
        return text.encode(errors="surrogateescape") if isinstance(text, str) else bytes(text)
    except UnicodeEncodeError as error:
        raise BadRecord(f"position {error.start} is no Unicode character", "Give it as bytes") from None


def _as_array(value: Any) -> np.ndarray:
    if value is None:
        raise BadRecord("it is None", "Put a value in its place, such as NaN, -1 or an empty text")
    is_list = isinstance(value, list | tuple)
    has_rows = is_list and isinstance(value[0], np.ndarray)
    if np.ma.is_masked(value) or (has_rows and any(map(np.ma.is_masked, value))):
        remedy = "Fill them first, as with value.filled(-1), fillna or fill_null"
        raise BadRecord("it has null or masked values", remedy)
    try:
        array = np.asarray(value)
    except ValueError:
        raise BadRecord("its rows differ in length", "Pad them: only the first axis may vary") from None
    if array.dtype.kind in "SUT":
        raise BadRecord("it holds several texts", "Join them into one, or store ids")
    if array.dtype.kind not in "biufcmM" or (array.itemsize > 8 and array.dtype.name not in DTYPES):
        what = type(value).__name__ if array.dtype == object else array.dtype.name
        remedy = "Give numbers of up to 64 bits, np.datetime64, an array of these, str or bytes"
        raise BadRecord(f"it is a {what}, which cannot be stored", remedy)
    if is_list and array.dtype.kind in "fc" and (np.abs(array) >= np.float64(_EXACT_IN_FLOAT64)).any():
        return _without_rounding(value, array)
    return array


def _without_rounding(value: Any, array: np.ndarray) -> np.ndarray:
    """NumPy makes floats of a list in which whole numbers stand beside a float, or beside one from 2**63 up."""
    items = np.array(value, object).reshape(-1).tolist()
    items = [item.item() if hasattr(item, "item") else item for item in items]
    if all(isinstance(item, int) and item >= 0 for item in items):
        return np.array(items, np.uint64).reshape(array.shape)
    for item, stored in zip(items, array.reshape(-1).tolist()):
        if isinstance(item, int) and item != stored:
            reason = f"no dtype holds {item} together with the list's other numbers"
            raise BadRecord(reason, "Put them into separate fields, or round them with float()")
    return array


def _time_steps(field: Field, times: np.ndarray) -> np.ndarray:
    """Times as int64 in the field's unit."""
    if field.time_dtype is None or np.dtype(field.time_dtype).kind != times.dtype.kind:
        raise _differs(field, _describe(times))
    if np.isnat(times).any():
        raise BadRecord("it has NaT, which is no time", "Put a time in its place")
    converted = times.astype(field.time_dtype)
    if not np.array_equal(converted.astype(times.dtype), times):
        reason = f"it is {_describe(times)}, which does not fit the field's {field.time_dtype}"
        raise BadRecord(reason, f'Give every record the same unit, as with x.astype("{times.dtype}")')
    return converted.astype(np.int64)


def _are_ids(array: np.ndarray, last_id: int) -> bool:
    return array.dtype.kind in "iu" and bool(array.min(initial=1) >= 1 and array.max(initial=1) <= last_id)


def _is_exactly(field: Field, array: Any) -> bool:
    """Whether each row of an array is a sound value of a field, as it stands."""
    if not isinstance(array, np.ndarray) or np.ma.isMaskedArray(array) or field.alphabet:
        return False
    if array.dtype != (field.time_dtype or field.dtype) or array.shape[1:] != field.shape:
        return False
    if field.time_dtype:
        return not np.isnat(array).any()
    return field.kind != "dna" or _are_ids(array, len(BASES))


def _ids_of_bases(name: str, text: str | bytes | bytearray) -> bytes:
    ids = bytes(text.encode("ascii", "replace") if isinstance(text, str) else text).translate(ID_OF_LETTER)
    at = ids.find(INVALID)
    if at >= 0:
        letter = repr(text[at] if isinstance(text, str) else bytes(text[at : at + 1])).removeprefix("b")
        remedy = f"Put N in its place, or leave {name} out of dna to store plain text"
        raise BadRecord(f"{letter} at position {at} is not a base", remedy)
    return ids


@functools.lru_cache(maxsize=16)
def _letter_tables(alphabet: str) -> tuple[dict[int, None], dict[int, int]]:
    """For `str.translate`: one that removes the alphabet's letters, and one that gives their ids."""
    ids = {ord(letter): code for letter, code in ids_in(alphabet).items()}
    return dict.fromkeys(ids), ids


def _ids_of_letters(field: Field, text: str | bytes | bytearray) -> bytes:
    letters = text if isinstance(text, str) else text.decode(errors="surrogateescape")
    removing, encoding = _letter_tables(str(field.alphabet))
    others = letters.translate(removing)
    if others:
        raise BadRecord(
            f"{others[0]!r} at position {letters.index(others[0])} is not in the alphabet",
            f"Use only the letters {field.alphabet}",
        )
    return letters.translate(encoding).encode("latin-1")


def _check_aligned(follower: Field, fields: Mapping[str, Field | None], values: Mapping[str, bytes]) -> None:
    def length(name: str) -> int:
        field = fields[name]
        if field is None or not field.shape:
            return 0
        return field.shape[0] or len(values[name]) // field.unit_bytes

    rows, positions = length(follower.name), length(str(follower.follows))
    wanted = int(rows_to_follow(follower, np.array(positions)))
    if rows != wanted:
        raise BadRecord(
            f"it has {rows:,} rows, and needs {wanted:,} to follow the {positions:,} positions of {follower.follows}",
            "Correct the values, or the field's follows, bin and crop",
            field=follower.name,
        )


def _as_base_ids(array: np.ndarray) -> np.ndarray:
    if array.ndim != 1 or not _are_ids(array, len(BASES)):
        raise BadRecord(
            f"it is {_describe(array)}, which is neither text nor base ids from 1 to 5",
            "For one-hot ACGT, give np.where(x.any(1), x.argmax(1) + 1, 5)",
        )
    return array.astype(np.uint8, copy=False)


def _exactly_as(field: Field, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind != "c" or np.dtype(field.dtype).kind == "c":
        result, wrong = converted(array, np.dtype(field.dtype), rounding=False)
        if not wrong.any():
            return result
    shown = repr(array.item()) if array.ndim == 0 else _describe(array)
    raise BadRecord(
        f"it is {shown}, which does not fit the field's {field.dtype}",
        "Give every record the same dtype, as with float(x) or np.asarray(x, dtype), or declare it in fields=",
    )


def _describe(array: np.ndarray) -> str:
    return f"{array.dtype.name} {list(array.shape)}" if array.ndim else f"a single {array.dtype.name}"


def _differs(field: Field, found: str) -> BadRecord:
    return BadRecord(
        f"it is {found}, and the field is {field.describe()}",
        "Give all records one type and shape: only the first axis may vary, so pad any other",
    )


def _other_fields(record: Mapping[str, Any], fields: Collection[str]) -> BadRecord:
    remedy = f"Give every record the fields {', '.join(fields)}"
    for name in fields:
        if name not in record:
            return BadRecord("it is missing", remedy, field=name)
    extra = next(name for name in record if name not in fields)
    return BadRecord("the other records have no such field", remedy, field=str(extra))
