"""What the stored bytes of each field mean."""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from datapipe._core import typed_json
from datapipe._core.checks import did_you_mean
from datapipe.errors import UsageError

MAX_RECORD_BYTES = 1 << 30
_RESERVED_NAMES = ("record_id", "row_mask", "segment_ids", "positions", "record_offset", "batch_bucket")
# Only a mixture's batches have `dataset_id`. A field may have that name, and then a mixture cannot read it.
BATCH_KEYS = (*_RESERVED_NAMES, "dataset_id")
DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")
_TIME = re.compile(r"(datetime|timedelta)64(\[[0-9]{0,9}([YMWDhm]|[munpfa]?s)\])?")
_MAX_AXES = 16
_MAX_LETTERS = 255


def check_name(what: str, name: str) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise UsageError(f"{name!r} cannot name a {what}. Use up to 100 letters, digits, '_', '.' and '-'.")


def collides(name: str, variable_fields: Collection[str]) -> bool:
    """Whether every batch would hold another value under this name."""
    if name in _RESERVED_NAMES:
        return True
    return name.endswith("_length") and name.removesuffix("_length") in variable_fields


def _is_count(value: object, minimum: int) -> bool:
    return type(value) is int and value >= minimum


def _is_enum_member(member: object) -> bool:
    if not isinstance(member, tuple) or len(member) != 2:
        return False
    return all(isinstance(part, str | int | float) for part in member)


@dataclass(frozen=True)
class Field:
    """One value that every record has, such as its sequence or its label.

    Args:
        name: its key in records and batches.
        kind: "array", "dna" (one base id per byte) or "text" (bytes, as the source has them).
        dtype: NumPy's name for the values, which are little-endian.
        shape: of one record's value. The first axis is None if its length varies.
        base_order: the channel order of the one-hot source, if there was one.
        follows: the field that this one is aligned with, which is called its leader.
        bin: how many of the leader's positions each row of this field covers.
        enum: `(name, value)` for each member, if the source is an HDF5 enum.
        alphabet: the letters that a uint8 array stands for. Id 1 is the first letter, and 0 is padding.
        crop: how many of the leader's positions this field leaves uncovered at each end.
        margin: how many of the leader's positions are stored extra at each end, for `transforms.Jitter`.
            They count in `shape`. A leader and its followers have the same margin.
        tracks: a name for each channel of the last axis.
        strand_pairs: for each channel of the last axis, the channel that holds the other strand. An
            unstranded channel names itself.
        compressed: whether each value is stored as a zlib stream. Readers give plain values either way.
        sizes: the field that holds how large each record's last axes were before they were padded.
        scaling: for each channel of the last axis, a text that says how its values were made. Channels with equal
            texts are in the same units.
        time_dtype: of int64 values that stand for times, NumPy's name for those, such as "datetime64[s]".

    Example:
        >>> Field("targets", "array", "float16", (896, 2), follows="sequence", bin=128).describe()
        'float16 [896, 2], follows sequence in bins of 128'
    """

    name: str
    kind: str
    dtype: str
    shape: tuple[int | None, ...]
    base_order: str | None = None
    follows: str | None = None
    bin: int = 1
    enum: tuple[tuple[str, int], ...] | None = None
    alphabet: str | None = None
    crop: int = 0
    margin: int = 0
    tracks: tuple[str, ...] | None = None
    strand_pairs: tuple[int, ...] | None = None
    compressed: bool = False
    sizes: str | None = None
    scaling: tuple[str, ...] | None = None
    time_dtype: str | None = None

    def __post_init__(self) -> None:
        check_name("field", self.name)
        self._check_type()
        self._check_alphabet()
        self._check_ends()
        self._check_channels()

    def _check_type(self) -> None:
        valid = (
            self.kind in ("array", "dna", "text")
            and self.dtype in DTYPES
            and len(self.shape) <= _MAX_AXES
            and all(_is_count(size, 1) for size in (*self.unit_shape, self.bin))
            and (self.kind == "array" or (self.dtype == "uint8" and len(self.shape) == 1))
            and (self.kind != "text" or self.variable)
            and type(self.compressed) is bool
            and isinstance(self.base_order, str | None)
            and isinstance(self.sizes, str | None)
            and (self.time_dtype is None or (self.dtype == "int64" and _TIME.fullmatch(str(self.time_dtype))))
            and isinstance(self.enum, tuple | None)
            and all(_is_enum_member(member) for member in self.enum or ())
        )
        if not valid:
            raise UsageError(
                f"Field {self.name} cannot be stored as {self.kind} of {self.dtype} {list(self.shape)}. Use a "
                f"shape without empty axes and one of {', '.join(DTYPES)}."
            )

    def _check_alphabet(self) -> None:
        letters = self.alphabet
        if letters is None:
            return
        if (self.kind, self.dtype, len(self.shape)) != ("array", "uint8", 1):
            raise UsageError(f"Field {self.name} cannot have an alphabet: it is not a row of uint8 ids.")
        if not isinstance(letters, str) or not 0 < len(set(letters)) == len(letters) <= _MAX_LETTERS:
            raise UsageError(
                f"{letters!r} cannot be the alphabet of {self.name}. Give 1 to {_MAX_LETTERS} letters, each once."
            )

    def _check_ends(self) -> None:
        for option, value in (("crop", self.crop), ("margin", self.margin)):
            if not _is_count(value, 0):
                raise UsageError(f"The {option} of {self.name} must be a whole number from 0, not {value!r}.")
        if self.crop and self.follows is None:
            raise UsageError(f"{self.name} has a crop but follows no field. Name the field with follows=.")
        if not self.margin:
            return
        if self.margin % self.bin:
            raise UsageError(
                f"The margin of {self.margin} is not a whole number of {self.name}'s bins. Use a multiple "
                f"of {self.bin}."
            )
        rows = self.shape[0] if self.shape else None
        if rows is None or rows * self.bin <= 2 * self.margin:
            raise UsageError(
                f"{self.name} of shape {list(self.shape)} cannot have a margin of {self.margin}. It needs a "
                "fixed length that is more than both margins."
            )

    def _check_channels(self) -> None:
        channels = self.shape[-1] if self.shape else None
        for option in ("tracks", "strand_pairs", "scaling"):
            values = getattr(self, option)
            if values is not None and (not isinstance(values, tuple) or len(values) != channels):
                raise UsageError(
                    f"The {option} of {self.name} must be a tuple with an entry for each channel of its last "
                    f"axis, and its shape is {list(self.shape)}."
                )
        if not all(isinstance(text, str) for text in (*(self.tracks or ()), *(self.scaling or ()))):
            raise UsageError(f"The tracks of {self.name}, and their scaling, must be texts.")
        pairs = self.strand_pairs or ()
        for channel, partner in enumerate(pairs):
            if not _is_count(partner, 0) or partner >= len(pairs) or pairs[partner] != channel:
                raise UsageError(
                    f"Track {channel} of {self.name} has the strand pair {partner!r}, which does not name it in "
                    "return. Partners name each other, and an unstranded track names itself."
                )

    @cached_property
    def variable(self) -> bool:
        """Whether the length of the first axis differs between records."""
        return self.shape[:1] == (None,)

    @cached_property
    def unit_shape(self) -> tuple[Any, ...]:
        """The shape of one position of a variable-length field, or the whole shape of a fixed one."""
        return self.shape[1:] if self.variable else self.shape

    @cached_property
    def unit_bytes(self) -> int:
        """The bytes of `unit_shape`, uncompressed."""
        return math.prod(self.unit_shape) * np.dtype(self.dtype).itemsize

    def channel_axis(self, axis: int) -> int:
        """Checks an axis of channels, and counts it from the end. -1 serves also where no axis is fixed.

        Args:
            axis: counted within one record's value, from either end.
        """
        from_end = axis - len(self.shape) if isinstance(axis, int) and axis >= 0 else axis
        if axis != -1 and from_end not in range(-len(self.unit_shape), 0):
            raise UsageError(
                f"{self.name} is {self.describe()}, so axis={axis!r} cannot hold its channels. Name an axis of "
                "fixed size, counted within one record."
            )
        return from_end

    def describe(self) -> str:
        """The field in a few words, as `datapipe inspect` prints it."""
        parts = [self._describe_values()]
        if self.follows:
            bins = f" in bins of {self.bin}" if self.bin > 1 else ""
            parts.append(f"follows {self.follows}{bins}")
        if self.crop:
            parts.append(f"cropped by {self.crop} at each end")
        if self.margin:
            parts.append(f"with a margin of {self.margin}")
        if self.compressed:
            parts.append("compressed")
        return ", ".join(parts)

    def _describe_values(self) -> str:
        if self.kind == "text":
            return "text"
        words = "DNA" if self.kind == "dna" else self.dtype
        if self.shape:
            sizes = ["*" if size is None else str(size) for size in self.shape]
            words += f" [{', '.join(sizes)}]"
        if self.enum:
            members = [f"{name}={value}" for name, value in self.enum[:8]]
            words += f" ({', '.join(members)})"
        if self.time_dtype:
            words += f" ({self.time_dtype})"
        if self.alphabet:
            words += f" (ids of {self.alphabet})"
        return words


@dataclass(frozen=True)
class Schema:
    """The fields of a dataset. Iterate over it, or look a field up by name.

    Args:
        fields: in stored order.
        length_field: the name of the field whose length batches are planned by, if any length varies.

    Example:
        >>> schema = Schema.of([Field("sequence", "dna", "uint8", (None,)), Field("label", "array", "int32", ())])
        >>> schema.names, schema.length_field, schema["label"].dtype
        (['sequence', 'label'], 'sequence', 'int32')
    """

    fields: tuple[Field, ...]
    length_field: str | None

    @classmethod
    def of(cls, fields: Collection[Field], length_field: str | None = None) -> "Schema":
        """Makes a schema, and chooses its length field unless one is given.

        Args:
            fields: in stored order.
            length_field: by default, the first variable-length field that is not plain text.
        """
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
                _check_follower(field, self[field.follows])
            if sizes := self.sizes_of(field):
                _check_sizes(field, sizes)
        if self.length_field is not None:
            field = self[self.length_field]
            if not field.variable or field.kind == "text" or field.follows:
                raise UsageError(
                    f"{field.name} is {field.describe()}, so it cannot be the length field. Name a "
                    "variable-length field that is not plain text and follows no other."
                )

    @cached_property
    def names(self) -> list[str]:
        """Of the fields, in stored order."""
        return [field.name for field in self.fields]

    @cached_property
    def variable_fields(self) -> list[Field]:
        """The fields whose length varies, in the order of the index's lengths."""
        return [field for field in self.fields if field.variable]

    def sizes_of(self, field: Field) -> Field | None:
        """The field that tells a field's padding from its values, if it has padding inside and that one is here.

        Args:
            field: one of the schema's.
        """
        return self[field.sizes] if field.sizes and field.sizes in self else None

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

    def to_json(self) -> dict[str, Any]:
        """The schema as the manifest holds it, ready for `json.dumps`."""
        return typed_json.to_plain(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Schema":
        """The reverse of `to_json`.

        Args:
            data: the `schema` of a manifest.
        """
        return typed_json.from_plain(cls, data)


def _check_sizes(field: Field, sizes: Field) -> None:
    is_vector = sizes.kind == "array" and len(sizes.shape) == 1 and not sizes.variable
    if not is_vector or np.dtype(sizes.dtype).kind not in "iu" or sizes.unit_shape[0] > len(field.unit_shape):
        raise UsageError(
            f"{sizes.name} is {sizes.describe()}, so it cannot hold the sizes of {field.name}, which is "
            f"{field.describe()}. It needs a whole number for each of the last axes that are padded."
        )


def _check_follower(field: Field, leader: Field) -> None:
    if leader.follows or not leader.shape or not field.shape or leader.variable != field.variable:
        raise UsageError(
            f"{field.name} cannot follow {leader.name}, which is {leader.describe()}. Both need an "
            "axis of positions, and the followed field cannot follow another."
        )
    if field.margin != leader.margin:
        raise UsageError(
            f"{field.name} has a margin of {field.margin}, and {leader.name}, which it follows, of "
            f"{leader.margin}. Give both the same."
        )
    rows, positions = field.shape[0], leader.shape[0]
    if rows is None or positions is None or not (field.crop or field.margin):
        return
    if rows * field.bin != positions - 2 * field.crop:
        raise UsageError(
            f"{field.name} cannot follow {leader.name}: its {rows:,} bins of {field.bin} cover "
            f"{rows * field.bin:,} positions, and {positions:,} less a crop of {field.crop:,} at each end "
            f"leave {positions - 2 * field.crop:,}. Correct bin= or crop=."
        )
