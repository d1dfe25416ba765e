"""A slab: neighbouring records of one input, stored by field. A tally counts what the summary says of slabs."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from datapipe import dna
from datapipe._core.base_ids import N
from datapipe._core.notices import counted
from datapipe._core.ragged import Column, Ragged
from datapipe.errors import DataError, UsageError
from datapipe.format.framing import Framing
from datapipe.format.schema import MAX_RECORD_BYTES, Field, Schema

_FLOAT16_EXPONENT = np.uint16(0x7C00)


def too_large(size: int) -> str:
    return (
        f"it has {size:,} bytes, above the limit of {MAX_RECORD_BYTES:,} for a record. "
        "Cut it into shorter records"
    )


@dataclass(frozen=True)
class SkippedRecord:
    """A bad record that was left out. `group` is its HDF5 group, and `line` its first line in a text file."""

    file: str
    split: str
    row: int
    field: str
    reason: str
    group: str | None = None
    line: int | None = None

    def line_in_list(self) -> str:
        """Its line of `skipped.jsonl`."""
        keys = ("file", "split", "row", "group", "line", "field", "reason")
        return json.dumps({key: getattr(self, key) for key in keys if getattr(self, key) is not None}) + "\n"


@dataclass(frozen=True)
class SlabNotes:
    """What happened while a slab was read. Selecting records or changing fields leaves it as it is.

    Attributes:
        first_row: where the reading began. With the file's number, it tells slabs apart.
        groups: the HDF5 group of each row that has one.
        skipped: the bad records that were left out.
        changes: how many values were changed on purpose, by field and kind of change.
        linked: other files that the records turned out to lie in.
    """

    first_row: int = 0
    groups: Mapping[int, str] = field(default_factory=dict)
    skipped: tuple[SkippedRecord, ...] = ()
    changes: Mapping[tuple[str, str], int] = field(default_factory=dict)
    linked: frozenset[str] = frozenset()


@dataclass(frozen=True, eq=False, repr=False)
class Slab:
    """A few MB of records, as `ReadHDF5` gives them and `WriteDataset` takes them. Methods return changed copies.

    `slab[name]` is an array `[records, ...]` for a fixed-size field, a list of arrays for a variable-length
    one and a list of bytes for text. DNA is base ids.

    Attributes:
        schema: the fields.
        split: the split that the records go to.
        file: the input's path.
        rows: each record's row in that file, as int64 `[records]`.
        file_number: the input's place among all inputs.
        columns: each field's values in the form in which they are written.
        notes: what happened while the slab was read.

    Example:
        def keep_good_reads(slab):
            return slab.select(slab["quality"] > 10).without("quality")
    """

    schema: Schema
    split: str
    file: str
    rows: np.ndarray
    file_number: int
    columns: Mapping[str, Column]
    notes: SlabNotes

    @classmethod
    def from_columns(
        cls,
        schema: Schema,
        columns: Mapping[str, Column],
        *,
        split: str = "train",
        file: str = "",
        file_number: int = 0,
        first_row: int = 0,
        rows: np.ndarray | None = None,
        notes: SlabNotes | None = None,
    ) -> "Slab":
        """Makes a slab, and checks that its values have the schema's types.

        Args:
            schema: the fields.
            columns: for each field, an array `[records, ...]`, or a `Ragged` if its length varies.
            split: the split that the records go to.
            file: the path to name as their origin.
            file_number: that file's place among all inputs.
            first_row: the first record's row. The others follow it.
            rows: each record's row, in place of `first_row`, where there are gaps.
            notes: skipped records and changed values, if there are any.
        """
        if set(columns) != set(schema.names):
            raise UsageError(
                f"The columns are {', '.join(columns)}, but the fields {', '.join(schema.names)}."
            )
        if rows is None:
            rows = np.arange(first_row, first_row + len(columns[schema.names[0]]))
        for stored in schema:
            _check_column(stored, columns[stored.name], len(rows))
        if notes is None:
            notes = SlabNotes(int(rows[0]) if len(rows) else first_row)
        return cls(schema, split, file, np.asarray(rows, np.int64), file_number, dict(columns), notes)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, name: str) -> Any:
        kind, column = self.schema[name].kind, self.columns[name]
        if isinstance(column, Ragged):
            return column.byte_rows() if kind == "text" else column.rows()
        return column

    def __repr__(self) -> str:
        return f"Slab({len(self):,} {self.split} records of {self.file!r}: {', '.join(self.schema.names)})"

    def select(self, records: Sequence[int] | Sequence[bool] | np.ndarray) -> "Slab":
        """Keeps some of the records.

        Args:
            records: a bool for each record, or the indices of those to keep.
        """
        chosen = np.asarray(records) if len(records) else np.zeros(0, np.int64)
        columns = {name: column[chosen] for name, column in self.columns.items()}
        return replace(self, rows=self.rows[chosen], columns=columns)

    def in_split(self, split: str) -> "Slab":
        """Moves the records to another split.

        Args:
            split: its name.
        """
        return replace(self, split=split)

    def without(self, name: str) -> "Slab":
        """Drops a field.

        Args:
            name: the field. No other may follow it.
        """
        dropped = self.schema[name]
        columns = {key: column for key, column in self.columns.items() if key != name}
        return self._with_fields([kept for kept in self.schema if kept != dropped], columns)

    def with_field(
        self, name: str, values: Any, *, dna: bool = False, follows: str | None = None, bin: int = 1
    ) -> "Slab":
        """Adds or replaces a field.

        Args:
            name: the field.
            values: one for each record, in one of the forms that `slab[name]` gives.
            dna: whether the values are DNA, as text or as base ids.
            follows: the field that this one is aligned with.
            bin: how many positions of that field each row of this one covers.
        """
        if len(values) != len(self):
            raise UsageError(f"{name} has {len(values):,} values for a slab of {len(self):,} records.")
        if not len(self):
            return self
        kind, column = column_of(name, values, dna)
        new = Field(name, kind, values_of(column).dtype.name, _shape_of(column), follows=follows, bin=bin)
        fields = {old.name: old for old in self.schema} | {name: new}
        return self._with_fields(list(fields.values()), {**self.columns, name: column})

    def _with_fields(self, fields: list[Field], columns: Mapping[str, Column]) -> "Slab":
        """The length field stays, for as long as it can be one."""
        fit = [new.name for new in fields if new.variable and new.kind != "text" and not new.follows]
        length_field = self.schema.length_field if self.schema.length_field in fit else None
        return replace(self, schema=Schema.of(fields, length_field), columns=columns)

    def origins(self) -> np.ndarray:
        """A uint64 for each record that stands for its file and row."""
        return origins(self.file_number, self.rows)

    def record_sizes(self) -> np.ndarray:
        """The bytes that each record takes in a shard, before any compression."""
        framing = Framing(self.schema)
        return framing.sizes(framing.lengths(dict(self.columns)))

    def check(self) -> None:
        """Raises if changes to the slab have left a record misaligned or too large."""
        for follower in self.schema:
            if not follower.follows:
                continue
            wanted = rows_to_follow(follower, first_axis(self.columns[follower.follows]))
            wrong = np.flatnonzero(first_axis(self.columns[follower.name]) != wanted)
            if len(wrong):
                raise UsageError(
                    f"{self.file} row {self.rows[wrong[0]]}: {follower.name} is no longer aligned with "
                    f"{follower.follows}. Change both, or replace {follower.name} without follows."
                )
        if not len(self):
            return
        sizes = self.record_sizes()
        if sizes.max() > MAX_RECORD_BYTES:
            raise DataError(f"{self.file} row {self.rows[sizes.argmax()]}: {too_large(int(sizes.max()))}.")


def origins(file_number: int, rows: np.ndarray) -> np.ndarray:
    """One number for each place in the inputs."""
    return rows.astype(np.uint64) | np.uint64(file_number << 32)


def columns_for(schema: Schema, slab: Slab) -> dict[str, Column]:
    """The slab's columns as a dataset stores them, whichever of the two lets a field's length vary."""
    columns = dict(slab.columns)
    for stored in schema:
        column = columns[stored.name]
        if stored.variable and not isinstance(column, Ragged):
            columns[stored.name] = Ragged.of_matrix(column)
        elif not stored.variable and isinstance(column, Ragged):
            wrong = np.flatnonzero(column.lengths != stored.shape[0])
            if len(wrong):
                raise DataError(
                    f"{slab.file} row {slab.rows[wrong[0]]}: {stored.name} has the length "
                    f"{column.lengths[wrong[0]]:,}, and is {stored.describe()} in the dataset. Convert all inputs "
                    "anew together, which lets its length vary."
                )
            columns[stored.name] = column.values.reshape(len(column), *stored.unit_shape)
    return columns


def values_of(column: Column) -> np.ndarray:
    """All values of a column, as one array."""
    return column.values if isinstance(column, Ragged) else column


def first_axis(column: Column) -> np.ndarray:
    """Each record's length."""
    return column.lengths if isinstance(column, Ragged) else np.full(len(column), column.shape[1])


def rows_to_follow(follower: Field, positions: np.ndarray) -> np.ndarray:
    """The rows that a follower has beside a leader with so many positions."""
    return -(-np.maximum(positions - 2 * follower.crop, 0) // follower.bin)


def _shape_of(column: Column) -> tuple[int | None, ...]:
    return (None, *column.values.shape[1:]) if isinstance(column, Ragged) else column.shape[1:]


def _check_column(stored: Field, column: Column, count: int) -> None:
    dtype, shape = values_of(column).dtype, _shape_of(column)
    if (len(column), dtype, shape) != (count, np.dtype(stored.dtype), stored.shape):
        raise UsageError(
            f"{stored.name} has {len(column):,} values of {dtype} {list(shape)}, and should have {count:,} "
            f"of {stored.describe()}."
        )


def column_of(name: str, values: Any, is_dna: bool) -> tuple[str, Column]:
    """The kind of field and the column for an array, or for a list of arrays, numbers or strings."""
    if isinstance(values[0], str | bytes):
        if not is_dna:
            return "text", Ragged.of_bytes([v.encode() if isinstance(v, str) else bytes(v) for v in values])
        values = [dna.encode(text) for text in values]
    ragged = not isinstance(values, np.ndarray) and np.ndim(values[0]) > 0
    column = Ragged.of_arrays(values) if ragged else np.asarray(values)
    array = values_of(column)
    if is_dna and array.size and not _are_base_ids(array):
        raise UsageError(f"{name} is DNA, so its values must be text or base ids from 1 to 5.")
    array = array.astype("uint8" if is_dna else array.dtype.newbyteorder("<"), copy=False)
    kind = "dna" if is_dna else "array"
    if isinstance(column, Ragged):
        return kind, Ragged(array, column.offsets)
    return kind, array


def _are_base_ids(array: np.ndarray) -> bool:
    return array.dtype.kind in "iu" and bool(1 <= array.min() <= array.max() <= N)


@dataclass(frozen=True)
class NonFinite:
    """How many values of a field are NaN and how many infinite, and the first record that has either."""

    nan: int
    infinite: int
    file_number: int
    file: str
    row: int

    def __add__(self, other: "NonFinite") -> "NonFinite":
        first = min(self, other, key=lambda found: (found.file_number, found.row))
        nan, infinite = self.nan + other.nan, self.infinite + other.infinite
        return NonFinite(nan, infinite, first.file_number, first.file, first.row)


@dataclass(frozen=True)
class Tally:
    """The counts of some slabs, by field. Tallies add up in any order."""

    non_finite: Mapping[str, NonFinite] = field(default_factory=dict)

    @classmethod
    def of(cls, slab: Slab) -> "Tally":
        names = [name for name, column in slab.columns.items() if not _is_finite(values_of(column))]
        return cls({name: _count(slab, name) for name in names})

    def __add__(self, other: "Tally") -> "Tally":
        total = dict(self.non_finite)
        for name, found in other.non_finite.items():
            total[name] = total[name] + found if name in total else found
        return Tally(total)

    def lines(self, place_of: Callable[[NonFinite], str] = lambda at: f"{at.file} row {at.row}") -> list[str]:
        """A sentence for each field that has something to report."""
        return [
            f"{name} has {found.nan:,} NaN and {counted(found.infinite, 'infinite value')}, stored "
            f"as such. The first is in {place_of(found)}."
            for name, found in sorted(self.non_finite.items())
        ]


def _is_finite(values: np.ndarray) -> bool:
    if values.dtype == np.float16:
        # NumPy tests float16 one value at a time. Only NaN and infinity have every bit of the exponent set.
        return bool((values.view(np.uint16) & _FLOAT16_EXPONENT).max(initial=0) != _FLOAT16_EXPONENT)
    return values.dtype.kind not in "fc" or bool(np.isfinite(values).all())


def _count(slab: Slab, name: str) -> NonFinite:
    column = slab.columns[name]
    values = values_of(column)
    odd = ~np.isfinite(values)
    first = int(odd.reshape(len(values), -1).any(axis=1).argmax())
    if isinstance(column, Ragged):
        first = int(column.offsets.searchsorted(first, side="right")) - 1
    nan = int(np.isnan(values).sum())
    return NonFinite(nan, int(odd.sum()) - nan, slab.file_number, slab.file, int(slab.rows[first]))
