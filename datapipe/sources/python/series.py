"""Tables from Python as series. They are spooled in blocks of many pieces, which the workers cut."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from datapipe._core.ragged import offsets_of
from datapipe.dataset.records import Records
from datapipe.errors import DataError, UsageError
from datapipe.format.schema import Field, Schema
from datapipe.format.series import Layout
from datapipe.sources.python.checker import RecordChecker
from datapipe.sources.python.forms import columns_of, count_rows, plain_rows, readable_columns, rows_at_once
from datapipe.sources.python.spool import ORIGIN, SpooledSource, SpoolWriter
from datapipe.sources.series import (
    Division,
    Series,
    check_rows,
    piece_schema,
    place_of_piece,
    slabs_of_pieces,
)
from datapipe.sources.slab import Slab, values_of
from datapipe.sources.source import SLAB_BYTES
from datapipe.sources.values import BadRecord

_Table = dict[str, Any]


@dataclass(frozen=True)
class SpooledSeries(SpooledSource):
    """Each record of the spools is a block. `first_pieces` has the first piece of each, and then their count."""

    kind: ClassVar[str] = "python series"
    first_pieces: Sequence[int] = ()
    layout: Layout = field(kw_only=True)

    @property
    def splits(self) -> list[str]:
        return list(self.layout.splits)

    @property
    def content(self) -> list[object]:
        return [*super().content, self.layout.lengths]

    @cached_property
    def _pieces(self) -> np.ndarray:
        return self.layout.pieces()

    def read(self, task: int, skip_bad_records: bool = False) -> Iterator[Slab]:
        for blocks in super().read(task):
            first, end = self.first_pieces[blocks.rows[0]], self.first_pieces[blocks.rows[-1] + 1]
            values = {name: values_of(column) for name, column in blocks.columns.items()}
            notes = replace(blocks.notes, first_row=first)
            yield from slabs_of_pieces(
                self.schema, self.splits, self._pieces[first:end], values, ORIGIN, 0, notes
            )

    def place_of(self, file_number: int, row: int) -> str:
        return place_of_piece(self.layout, self._pieces[row])


class SeriesTables:
    """The series that `datapipe.write` was given. Making it checks their form and their lengths.

    Args:
        records: a table, a list of tables, or a dict of tables by name.
        dna, declared, length_field: as for a `RecordChecker`. The first axis of a declared field is None.
        earlier: the layout of the dataset that they join.
    """

    def __init__(
        self,
        records: Any,
        dna: Collection[str],
        declared: Schema | Collection[Field],
        length_field: str | None,
        earlier: Layout | None,
    ) -> None:
        self._dna, self._earlier = dna, earlier
        self._tables = _tables_of(records, first_number=len(earlier.names) if earlier else 0)
        texts = {*dna, *(known.name for known in declared if known.kind == "dna" or known.alphabet)}
        rows = {name: _count_steps(name, table, texts) for name, table in self._tables.items()}
        first = next((name for name in rows if all(rows[name].values())), None)
        if first is None:
            raise DataError("There are no steps to write: the arrays are empty. Check what gives them.")
        fields = self._fields_of(first, declared, texts)
        self.schema = piece_schema(fields, length_field or getattr(declared, "length_field", None))
        for name, counts in rows.items():
            if counts.keys() != set(self.schema.names):
                raise DataError(
                    f"The series {name} has the fields {', '.join(counts)}, and the others have "
                    f"{', '.join(self.schema.names)}. Give every series the same fields."
                )
        self._lengths = {name: check_rows(f"The series {name}", self.schema, rows[name]) for name in rows}

    def _fields_of(self, name: str, declared: Schema | Collection[Field], texts: set[str]) -> list[Field]:
        """From the first row of an array, or from all of a list, whose later numbers may need a wider type."""
        for known in declared:
            if not known.variable:
                raise UsageError(
                    f"{known.name} is {known.describe()}, and the first axis of a series counts its steps. Give it "
                    f"a shape such as {(None, *known.shape)}."
                )
        sample = {
            key: values if isinstance(values, list | tuple) else plain_rows(values, 0, 1)
            for key, values in self._tables[name].items()
        }
        for key, values in sample.items():
            if key not in texts and isinstance(values[0], str | bytes):
                raise DataError(
                    f"{key} is text, and each step of a series has a fixed size. Give times as datetime64, as with "
                    "pandas' parse_dates, and categories as numbers; or leave it out."
                )
        checker = RecordChecker(self._dna, [replace(f, follows=None, crop=0) for f in declared], None)
        try:
            checker.to_bytes(sample)
        except BadRecord as bad:
            raise DataError(f"The series {name}, field {bad.field}: {bad}.") from None
        found = {key: replace(f, shape=(None, *f.shape[1:])) for key, f in checker.fields.items() if f}
        fields = {known.name: known for known in declared}
        return list(fields.values()) if isinstance(declared, Schema) else list((found | fields).values())

    def spool(
        self, folder: str, split: str, division: Division, writing: Callable[[], AbstractContextManager[None]]
    ) -> SpooledSeries:
        """Reads the tables a few MB at a time. The arguments are as for a `SpoolWriter`."""
        found = [Series(name, length, split) for name, length in self._lengths.items()]
        layout = division.lay_out(found, self.schema, self._earlier)
        blocks = list(self._blocks(layout))
        writer = SpoolWriter(
            folder,
            split,
            self._dna,
            self.schema,
            place_of=lambda row: (
                f"The series {blocks[row][0]}, steps {blocks[row][1]:,} to {blocks[row][2] - 1:,}"
            ),
            writing=writing,
        )
        for name, start, end in blocks:
            table = self._tables[name]
            writer.add(
                {f.name: plain_rows(table[f.name], start // f.bin, -(-end // f.bin)) for f in self.schema}
            )
            self._check_times(name, start, end)
        spooled = SpooledSource.of(folder, writer.finish(), split, self.schema)
        first_pieces = offsets_of(np.array([-((start - end) // layout.piece) for _, start, end in blocks]))
        return SpooledSeries(
            self.schema, spooled.inputs, folder, spooled.spools, first_pieces.tolist(), layout=layout
        )

    def _check_times(self, name: str, start: int, end: int) -> None:
        """A table that is newest first, or has several series below each other, would give wrong windows."""
        clock = next((f for f in self.schema if f.time_dtype and f.time_dtype.startswith("datetime")), None)
        if clock is None or clock.unit_shape:
            return
        first = max(start // clock.bin - 1, 0)
        times = np.asarray(plain_rows(self._tables[name][clock.name], first, -(-end // clock.bin)))
        falls = np.flatnonzero(times[1:] < times[:-1])
        if len(falls):
            before, after = times[falls[0] : falls[0] + 2]
            raise DataError(
                f"The series {name}, row {first + falls[0] + 1:,}: {clock.name} goes back from {before} to {after}. "
                "Sort the rows by time, and give each series a table of its own. If the order is right, give "
                f'{clock.name} as numbers, with astype("int64").'
            )

    def _blocks(self, layout: Layout) -> Iterator[tuple[str, int, int]]:
        """The series, the start and the end of each run of whole pieces that is read at once."""
        names = list(self._tables)
        step_bytes = max(int(sum(stored.unit_bytes / stored.bin for stored in self.schema)), 1)
        for series, start, end, _ in layout.stretch_rows:
            rows = rows_at_once(self._tables[names[series]], step_bytes, least=SLAB_BYTES // step_bytes)
            steps = max(rows // layout.piece, 1) * layout.piece
            for first in range(start, end, steps):
                yield names[series], first, min(first + steps, end)


def _tables_of(records: Any, first_number: int) -> dict[str, _Table]:
    """By the series' names."""
    columns = None if isinstance(records, Records) else columns_of(records)
    if columns is not None:
        tables = {str(name): columns_of(values) for name, values in columns.items()}
        if not any(tables.values()):
            tables = {str(first_number): columns}
        elif len(tables) < len(columns):
            raise UsageError("Two series have the same name when it is taken as text. Rename one.")
    elif isinstance(records, list | tuple):
        tables = {str(number): columns_of(table) for number, table in enumerate(records, first_number)}
    else:
        tables = {}
    if not tables or not all(tables.values()):
        raise UsageError(
            "A series is one table: a dict with an array [steps, ...] for each field, a DataFrame, an Arrow table, or "
            "a Zarr or HDF5 group, which is read in slices. Join the parts of one series into one table. For several "
            "series, give a list of tables, or a dict of them by name."
        )
    return {name: readable_columns(table) for name, table in tables.items() if table}


def _count_steps(name: str, table: _Table, texts: set[str]) -> dict[str, int]:
    """The rows of each field. Those of `texts` may be one text, with a letter for each step."""
    rows = {}
    for key, values in table.items():
        count = len(values) if key in texts and isinstance(values, str | bytes) else count_rows(key, values)
        if count is None:
            raise UsageError(
                f"{key} of the series {name} is a single {type(values).__name__}, and not an array with a row for "
                "each step. Give each series as one dict of such arrays, and repeat a value of a whole series with "
                "np.full(steps, value)."
            )
        rows[key] = count
    return rows
