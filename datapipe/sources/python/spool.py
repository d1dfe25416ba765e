"""Spools: a few MB of checked records in a file, where any worker can read them, and the source that does so.

A field's length is known to be fixed only after the last record, so a spool stores every value as a run of bytes.
"""

import contextlib
import io
import uuid
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, ClassVar, Self

import numpy as np

from datapipe._core import typed_json
from datapipe._core.base_ids import AMBIGUOUS, N
from datapipe._core.hashing import derive
from datapipe._core.ragged import Column, Ragged
from datapipe.errors import DataError, DatapipeError, UsageError
from datapipe.format.framing import crc32c
from datapipe.format.schema import Field, Schema
from datapipe.sources.fields import why_different, with_common_length
from datapipe.sources.python.checker import RecordChecker, check_count
from datapipe.sources.slab import SkippedRecord, Slab, SlabNotes
from datapipe.sources.source import SLAB_BYTES, Input, Source
from datapipe.sources.values import BadRecord
from datapipe.storage import join, store_for

ORIGIN = "<records>"
"""What `records.source(i)` gives as the file of a record that came from Python."""
_VALUE_OVERHEAD = 64  # the memory that Python takes for one


@dataclass(frozen=True)
class Spool:
    """A spool file. `count` includes the skipped records, and `fields` is as `RecordChecker` had it.

    Its name is a checksum of its records, a hyphen and random digits.
    """

    name: str
    count: int
    size: int
    fields: dict[str, Field | None]


@dataclass(frozen=True)
class _SpoolNotes:
    changes: list[tuple[str, str, int]]
    skipped: list[SkippedRecord]


class SpoolWriter:
    """Takes records one by one, and writes a spool whenever it holds enough.

    Args:
        folder: where the spools go.
        split: the split that skipped records are listed under.
        dna: the fields that are DNA.
        declared: fields that are not to be inferred. A Schema also says that there are no others.
        skip_bad_records: whether a bad record is listed instead of raising DataError.
        place_of: what errors call the record with a number, where that is not its number and it cannot be skipped.
        length_field: a field that has a variable length even if all records agree.
        writing: is entered around the writing of each file, to tell its errors from those of the records' maker.
    """

    def __init__(
        self,
        folder: str,
        split: str,
        dna: Collection[str],
        declared: Schema | Collection[Field] = (),
        *,
        skip_bad_records: bool = False,
        place_of: Callable[[int], str] | None = None,
        length_field: str | None = None,
        writing: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        self._folder, self._split, self._writing = folder, split, writing
        self._skip_bad_records, self._place_of = skip_bad_records, place_of
        self._checker = RecordChecker(dna, declared, length_field)
        self._spools: list[Spool] = []
        self._next_row = 0
        self._begin_spool()

    def _begin_spool(self) -> None:
        self._first_row = self._next_row
        self._rows: list[int] = []
        self._records: list[list[bytes]] = []
        self._skipped: list[SkippedRecord] = []
        self._held_bytes = 0

    def add(self, record: object) -> None:
        row = self._next_row
        if not isinstance(record, Mapping):
            raise UsageError(
                f"{self._place(row)} is a {type(record).__name__}, and not a dict of its fields. "
                'Give records such as {"x": value}, or one dict that has an array for each field.'
            )
        self._next_row += 1
        try:
            values = self._checker.to_bytes(record)
        except BadRecord as bad:
            self._reject(row, bad)
            self._held_bytes += 4 * _VALUE_OVERHEAD
        else:
            self._rows.append(row)
            self._records.append(values)
            self._held_bytes += _memory_of(values)
        if self._held_bytes >= SLAB_BYTES:
            self._write_spool()

    def add_columns(self, columns: Mapping[str, Any]) -> None:
        """Takes a few MB of records, as an array or a list for each field."""
        records = self._checker.arrays_to_bytes(columns)
        if records is None:
            for values in zip(*columns.values()):
                self.add(dict(zip(columns, values)))
            return
        self._rows += range(self._next_row, self._next_row + len(records))
        self._next_row += len(records)
        self._records += records
        self._held_bytes += len(records) * _memory_of(records[0])
        if self._held_bytes >= SLAB_BYTES:
            self._write_spool()

    def finish(self) -> list[Spool]:
        """Writes what is held, and returns all spools in order."""
        if self._next_row > self._first_row:
            self._write_spool()
        return self._spools

    def _place(self, row: int) -> str:
        return self._place_of(row) if self._place_of else f"Record {row}"

    def _reject(self, row: int, bad: BadRecord) -> None:
        if not self._skip_bad_records:
            skipping = "" if self._place_of else ", or pass skip_bad_records=True"
            raise DataError(f"{self._place(row)}, field {bad.field}: {bad}{skipping}.") from None
        self._skipped.append(SkippedRecord(ORIGIN, self._split, row, bad.field, bad.reason))

    def _write_spool(self) -> None:
        check_count(self._next_row)
        fields = self._checker.fields
        arrays: dict[str, Any] = {"rows": np.array(self._rows, np.int64) - self._first_row}
        changes = []
        for number, (name, field) in enumerate(fields.items()):
            column = Ragged.of_bytes([values[number] for values in self._records])
            arrays[f"values.{name}"], arrays[f"offsets.{name}"] = column.values, column.offsets
            if field and field.kind == "dna":
                changes.append((name, "ambiguity codes stored as N", int((column.values == AMBIGUOUS).sum())))
                arrays[f"values.{name}"] = np.minimum(column.values, np.uint8(N))
        arrays["notes"] = np.frombuffer(typed_json.encode(_SpoolNotes(changes, self._skipped)), np.uint8)
        # Beam's bundles come in any order. Sorted by these names, the same bundles give the same ids.
        content = derive(*(crc32c(array.data) for array in arrays.values()))
        name = f"{content:016x}-{uuid.uuid4().hex}.npz"
        packed = io.BytesIO()
        np.savez(packed, **arrays)
        with self._writing():
            store_for(self._folder).write(join(self._folder, name), packed.getvalue())
        self._spools.append(Spool(name, self._next_row - self._first_row, packed.tell(), fields))
        self._begin_spool()


def _memory_of(values: list[bytes]) -> int:
    return sum(map(len, values)) + _VALUE_OVERHEAD * len(values)


def read_spool(path: str, schema: Schema, split: str, first_row: int) -> Slab:
    try:
        arrays = dict(np.load(io.BytesIO(store_for(path).read(path)), allow_pickle=False))
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        raise DatapipeError(f"{path} is a working file, and damaged. Write the records again.") from error
    rows = arrays["rows"] + first_row
    columns = {field.name: _column(field, arrays, len(rows)) for field in schema}
    stored = typed_json.decode(_SpoolNotes, arrays["notes"].tobytes())
    notes = SlabNotes(
        first_row,
        skipped=tuple(stored.skipped),
        changes={(name, kind): count for name, kind, count in stored.changes},
    )
    slab = Slab.from_columns(schema, columns, split=split, file=ORIGIN, rows=rows, notes=notes)
    slab.check()
    return slab


def _column(field: Field, arrays: Mapping[str, np.ndarray], count: int) -> Column:
    # A spool whose records were all skipped may have been written before the fields were known.
    data = arrays[f"values.{field.name}"] if count else np.zeros(0, np.uint8)
    values = data.view(field.dtype).reshape(-1, *field.unit_shape)
    if not field.variable:
        return values
    offsets = arrays[f"offsets.{field.name}"] if count else np.zeros(1, np.int64)
    return Ragged(values, offsets // field.unit_bytes)


@dataclass(frozen=True)
class SpooledSource(Source):
    """Records from Python. They count as the rows of one input.

    Attributes:
        folder: of the spools.
        spools: the name and the first row of each.
    """

    kind: ClassVar[str] = "python"
    schema: Schema
    inputs: Sequence[Input]
    folder: str
    spools: list[tuple[str, int]]

    @classmethod
    def of(cls, folder: str, spools: Sequence[Spool], split: str, schema: Schema) -> Self:
        counts = [spool.count for spool in spools]
        whole = Input(ORIGIN, split, sum(counts), sum(spool.size for spool in spools))
        first_rows = accumulate(counts, initial=0)
        return cls(schema, [whole], folder, [(spool.name, row) for spool, row in zip(spools, first_rows)])

    @property
    def content(self) -> list[object]:
        """What is the same whenever the same records are spooled."""
        checksums = [name.partition("-")[0] for name, _ in self.spools]
        return [self.schema, self.inputs[0].split, checksums]

    @cached_property
    def _spools_in_task(self) -> int:
        return max(self.task_bytes // SLAB_BYTES, 1)

    @property
    def task_count(self) -> int:
        return -(-len(self.spools) // self._spools_in_task)

    def read(self, task: int, skip_bad_records: bool = False) -> Iterator[Slab]:
        """Bad records were dealt with when the spools were written."""
        first = task * self._spools_in_task
        for name, first_row in self.spools[first : first + self._spools_in_task]:
            yield read_spool(join(self.folder, name), self.schema, self.inputs[0].split, first_row)


def schema_of_spools(spools: Sequence[Spool], length_field: str | None = None) -> Schema:
    """The schema that holds the records of all spools, which different workers may have checked."""
    described = [spool.fields for spool in spools if spool.fields]
    if not described:
        cause = "Every record was skipped as bad" if spools else "There are no records to write"
        raise DataError(f"{cause}. Check what gives the records.")
    names = list(described[0])
    for fields in described:
        if fields.keys() != set(names):
            raise DataError(
                f"Some records have the fields {', '.join(names)}, and others {', '.join(fields)}. "
                "Give every record the same fields."
            )
    return Schema.of([_merged(name, [fields[name] for fields in described]) for name in names], length_field)


def _merged(name: str, found: list[Field | None]) -> Field:
    distinct = list(dict.fromkeys(found))
    known = [field for field in distinct if field is not None]
    if not known:
        return Field(name, "array", "float64", (None,))  # as NumPy takes an empty list
    if None in distinct:
        known.append(replace(known[0], shape=(None, *known[0].shape[1:])))  # as an empty list would be
    first, *others = with_common_length(known)
    for other in others:
        if difference := why_different(first, "some records", other, "others"):
            raise DataError(
                f"{difference}. Give all records one dtype and shape, as with np.asarray(x, dtype): only the "
                "first axis may vary."
            )
    return first
