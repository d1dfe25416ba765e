"""A slab: neighbouring records of one source file, stored by field."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from datapipe import dna
from datapipe._core.ragged import Column, Ragged
from datapipe.errors import UsageError
from datapipe.format.schema import Field, Schema


@dataclass(frozen=True, eq=False)
class Slab:
    """What `ReadHDF5` gives and `WriteDataset` takes. Its methods return changed copies.

    `slab[name]` is an array `[records, ...]` for a fixed-size field, a list of arrays for a variable-length
    one and a list of bytes for text. DNA is base ids.

    Attributes:
        file: the source's path.
        rows: each record's row in that file.
    """

    schema: Schema
    split: str
    file: str
    rows: np.ndarray
    _file_number: int
    _columns: dict[str, Column]
    _first_row: int
    _groups: dict[int, str] = field(default_factory=dict)
    _skipped: list[dict[str, Any]] = field(default_factory=list)
    _changes: Counter[tuple[str, str]] = field(default_factory=Counter)
    _linked: frozenset[str] = frozenset()

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, name: str) -> Any:
        kind, column = self.schema[name].kind, self._columns[name]
        if isinstance(column, Ragged):
            return column.byte_rows() if kind == "text" else column.rows()
        return column

    def select(self, records: Sequence[int] | Sequence[bool] | np.ndarray) -> "Slab":
        """Keeps the records that a mask or a list of indices chooses."""
        chosen = np.asarray(records) if len(records) else np.zeros(0, np.int64)
        columns = {name: column[chosen] for name, column in self._columns.items()}
        return replace(self, rows=self.rows[chosen], _columns=columns)

    def in_split(self, split: str) -> "Slab":
        return replace(self, split=split)

    def without(self, name: str) -> "Slab":
        dropped = self.schema[name]
        columns = {key: column for key, column in self._columns.items() if key != name}
        return replace(self, schema=Schema.of([f for f in self.schema if f != dropped]), _columns=columns)

    def with_field(
        self, name: str, values: Any, *, dna: bool = False, follows: str | None = None, bin: int = 1
    ) -> "Slab":
        """Adds or replaces a field. `values` has one of the forms that `slab[name]` gives."""
        if len(values) != len(self):
            raise UsageError(f"{name} has {len(values):,} values for a slab of {len(self):,} records.")
        if not len(self):
            return self
        kind, column = _column_of(name, values, dna)
        array = column.values if isinstance(column, Ragged) else column
        shape = (None, *array.shape[1:]) if isinstance(column, Ragged) else array.shape[1:]
        new = Field(name, kind, array.dtype.name, shape, follows=follows, bin=bin)
        fields = [new if old.name == name else old for old in self.schema] + [new] * (name not in self.schema)
        return replace(self, schema=Schema.of(fields), _columns={**self._columns, name: column})

    def _check_alignment(self) -> None:
        for follower in self.schema:
            if follower.follows:
                wanted = -(-first_axis(self._columns[follower.follows]) // follower.bin)
                if len(wrong := np.flatnonzero(first_axis(self._columns[follower.name]) != wanted)):
                    raise UsageError(
                        f"{self.file} row {self.rows[wrong[0]]}: {follower.name} is no longer aligned with "
                        f"{follower.follows}. Change both, or replace {follower.name} without follows."
                    )


def first_axis(column: Column) -> np.ndarray:
    return column.lengths if isinstance(column, Ragged) else np.full(len(column), column.shape[1])


def _column_of(name: str, values: Any, is_dna: bool) -> tuple[str, Column]:
    if isinstance(values[0], str | bytes):
        if not is_dna:
            return "text", Ragged.of_bytes([v.encode() if isinstance(v, str) else bytes(v) for v in values])
        values = [dna.encode(text) for text in values]
    ragged = not isinstance(values, np.ndarray) and np.ndim(values[0]) > 0
    column = Ragged.of_arrays(values) if ragged else np.asarray(values)
    array = column.values if isinstance(column, Ragged) else column
    if is_dna and array.size and not (array.dtype.kind in "iu" and 1 <= array.min() <= array.max() <= dna._N):
        raise UsageError(f"{name} is DNA, so its values must be text or base ids from 1 to 5.")
    array = array.astype("uint8" if is_dna else array.dtype.newbyteorder("<"), copy=False)
    return "dna" if is_dna else "array", replace(column, values=array) if isinstance(
        column, Ragged
    ) else array
