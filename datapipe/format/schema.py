"""What the stored bytes of each field mean."""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from datapipe._core.checks import did_you_mean
from datapipe.errors import UsageError

MAX_RECORD_BYTES = 1 << 30
BATCH_KEYS = ("record_id", "row_mask", "segment_ids", "positions", "record_offset", "batch_bucket")
DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")


def check_name(what: str, name: str) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise UsageError(f"{name!r} cannot name a {what}. Use up to 100 letters, digits, '_', '.' and '-'.")


def collides(name: str, variable_fields: Collection[str]) -> bool:
    """Whether a batch would hold another value under this name."""
    return name in BATCH_KEYS or (name.endswith("_length") and name[: -len("_length")] in variable_fields)


@dataclass(frozen=True)
class Field:
    """One value of every record.

    Attributes:
        kind: "array", "dna" (one base id per byte) or "text" (bytes, as the source has them).
        dtype: NumPy's name for the values, which are little-endian.
        shape: of one record's value. The first axis is None if its length varies.
        base_order: the channel order of the one-hot source, if there was one.
        follows: the field that this one is aligned with, at one row for every `bin` positions.
        enum: `(name, value)` for each member, if the source is an HDF5 enum.
    """

    name: str
    kind: str
    dtype: str
    shape: tuple[int | None, ...]
    base_order: str | None = None
    follows: str | None = None
    bin: int = 1
    enum: tuple[tuple[str, int], ...] | None = None

    def __post_init__(self) -> None:
        check_name("field", self.name)
        valid = (
            self.kind in ("array", "dna", "text")
            and self.dtype in DTYPES
            and len(self.shape) <= 16
            and all(type(size) is int and size > 0 for size in (*self.unit_shape, self.bin))
            and (self.kind == "array" or (self.dtype == "uint8" and len(self.shape) == 1))
            and (self.kind != "text" or self.variable)
        )
        if not valid:
            raise UsageError(
                f"Field {self.name} cannot be stored as {self.kind} of {self.dtype} {list(self.shape)}. Use a "
                f"shape without empty axes and one of {', '.join(DTYPES)}."
            )

    @cached_property
    def variable(self) -> bool:
        return self.shape[:1] == (None,)

    @cached_property
    def unit_shape(self) -> tuple[Any, ...]:
        """The shape of one position of a variable-length field, or the whole shape of a fixed one."""
        return self.shape[1:] if self.variable else self.shape

    @cached_property
    def unit_bytes(self) -> int:
        return math.prod(self.unit_shape) * np.dtype(self.dtype).itemsize

    def describe(self) -> str:
        if self.kind == "text":
            return "text"
        shape = ", ".join("*" if size is None else str(size) for size in self.shape)
        words = ("DNA" if self.kind == "dna" else self.dtype) + (f" [{shape}]" if shape else "")
        if self.enum:
            words += " (" + ", ".join(f"{name}={value}" for name, value in self.enum[:8]) + ")"
        if self.follows:
            words += f", follows {self.follows}" + (f" in bins of {self.bin}" if self.bin > 1 else "")
        return words


@dataclass(frozen=True)
class Schema:
    """The fields of a dataset, in order, and the one whose length batches are planned by."""

    fields: tuple[Field, ...]
    length_field: str | None

    @classmethod
    def of(cls, fields: Collection[Field], length_field: str | None = None) -> "Schema":
        """By default the length field is the first variable-length one that is not plain text."""
        if length_field is None:
            candidates = (f.follows or f.name for f in fields if f.variable and f.kind != "text")
            length_field = next(candidates, None)
        return cls(tuple(fields), length_field)

    def __post_init__(self) -> None:
        if not self.fields:
            raise UsageError("A dataset needs at least one field.")
        variable = [field.name for field in self.variable_fields]
        for field in self.fields:
            if self.names.count(field.name) > 1:
                raise UsageError(f"Two fields are named {field.name}. Rename one.")
            if collides(field.name, variable):
                raise UsageError(
                    f"Batches have a key {field.name} of their own. Give the field another name."
                )
            if field.follows is not None:
                leader = self[field.follows]
                if leader.follows or not leader.shape or not field.shape or leader.variable != field.variable:
                    raise UsageError(
                        f"{field.name} cannot follow {leader.name}, which is {leader.describe()}. Both need an "
                        "axis of positions, and the followed field cannot follow another."
                    )
        if self.length_field is not None:
            field = self[self.length_field]
            if not field.variable or field.kind == "text" or field.follows:
                raise UsageError(
                    f"{field.name} is {field.describe()}, so it cannot be the length field. Name a "
                    "variable-length field that is not plain text and follows no other."
                )

    @cached_property
    def names(self) -> list[str]:
        return [field.name for field in self.fields]

    @cached_property
    def variable_fields(self) -> list[Field]:
        """In the order of the index's lengths."""
        return [field for field in self.fields if field.variable]

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[Field]:
        return iter(self.fields)

    def __getitem__(self, name: str) -> Field:
        if name not in self.names:
            raise UsageError(
                f"There is no field {name!r}.{did_you_mean(str(name), self.names)} "
                f"The fields are {', '.join(self.names)}."
            )
        return self.fields[self.names.index(name)]

    def _to_json(self) -> dict[str, Any]:
        return {"fields": [asdict(field) for field in self.fields], "length_field": self.length_field}

    @classmethod
    def _from_json(cls, data: dict[str, Any]) -> "Schema":
        fields = []
        for item in data["fields"]:
            enum = item["enum"] and tuple((name, value) for name, value in item["enum"])
            fields.append(Field(**{**item, "shape": tuple(item["shape"]), "enum": enum}))
        return cls(tuple(fields), data["length_field"])
