"""The source made of files: its tasks, and the slabs that it makes of what a reader gives."""

import bisect
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from datapipe._core.ragged import Column, Ragged, round_up
from datapipe._core.typed_json import NOT_STORED
from datapipe.errors import DataError
from datapipe.format.framing import Framing
from datapipe.format.schema import MAX_RECORD_BYTES, Field, Schema
from datapipe.sources import paths
from datapipe.sources.file_reader import FileLimits, FileOptions, Legend, RawRecords
from datapipe.sources.files.formats import READERS
from datapipe.sources.files.joining import SourceFile, join_files
from datapipe.sources.slab import SkippedRecord, Slab, SlabNotes, first_axis, rows_to_follow
from datapipe.sources.source import Input, Source, check_unchanged
from datapipe.sources.syntax import FieldSpec, parse_field
from datapipe.sources.values import count_in_each
from datapipe.storage import BlockFile, is_remote, store_for
from datapipe.storage.streams import opening_as

_FILES_AT_ONCE, _PREFETCHED_BYTES = 32, 1 << 20  # together, half of the cache of blocks
_framing_of = functools.lru_cache(maxsize=8)(Framing)  # making one costs as much as reading a small block


@dataclass
class _TaskSeries:
    """One task of whole files, or with `rows` the tasks of one large file, which have so many rows each."""

    first_task: int
    file_numbers: list[int]
    rows: int | None = None


class _FileTasks:
    """The tasks of some files, in the files' order."""

    def __init__(self, files: Sequence[SourceFile], task_bytes: int) -> None:
        self._files = files
        self._series: list[_TaskSeries] = []
        self.count = 0
        room = 0  # in the last task, for more whole files
        for number, file in enumerate(files):
            if file.runs == []:
                continue
            if file.runs and file.weight > task_bytes:
                first, end = file.runs[0][0], file.runs[-1][1]
                rows = max(task_bytes * (end - first) // file.weight, file.least_rows)
                rows = round_up(rows, file.chunk_rows)
                self._series.append(_TaskSeries(self.count, [number], rows))
                self.count += (end - 1) // rows - first // rows + 1
                room = 0
            elif self._series and 0 < file.weight <= room:
                self._series[-1].file_numbers.append(number)
                room -= file.weight
            else:
                self._series.append(_TaskSeries(self.count, [number]))
                self.count += 1
                room = task_bytes - file.weight

    def spans(self, task: int) -> Iterator[tuple[int, list[range] | None]]:
        """The number of each of a task's files, and the rows to read of it. None is all."""
        place = bisect.bisect_right(self._series, task, key=lambda series: series.first_task)
        series = self._series[place - 1]
        for number in series.file_numbers:
            runs = self._files[number].runs
            if runs is None:
                yield number, None
            elif series.rows is None:
                yield number, [range(start, stop) for start, stop in runs]
            else:
                low = (runs[0][0] // series.rows + task - series.first_task) * series.rows
                inside = (range(max(start, low), min(stop, low + series.rows)) for start, stop in runs)
                yield number, [rows for rows in inside if rows]


def _make_slab(
    records: RawRecords,
    specs: Sequence[FieldSpec],
    schema: Schema,
    file: Input,
    file_number: int,
    skip_bad_records: bool | None,
) -> Slab:
    """A bad record raises DataError, or with `skip_bad_records` is listed in the slab's notes."""
    if len(records.columns) == len(specs):  # or else its one record was too large to read
        _add_true_shapes(records, specs)
        _let_lengths_vary(records, schema)
        for field in schema:
            _align(records, field)
        _check_sizes(records, schema)
    skipped = _bad_records(records, specs, file, skip_bad_records)
    good = np.ones(records.count, bool)
    good[[entry.row - records.start for entry in skipped]] = False
    rows = np.arange(records.start, records.start + records.count)
    notes = SlabNotes(
        first_row=records.start,
        groups=dict(enumerate(records.groups, records.start)),
        skipped=tuple(skipped),
        changes=_changes(records, good),
        linked=frozenset(records.linked),
    )
    columns = {
        field.name: records.columns[field.name] if field.name in records.columns else _blank(field)
        for field in schema
    }
    slab = Slab(schema, file.split, file.path, rows, file_number, columns, notes)
    return slab.select(good) if skipped else slab


def _blank(field: Field) -> Column:
    """Stands in for one record that was too large to read."""
    nothing = np.zeros((), field.dtype)
    if field.variable:
        return Ragged(np.broadcast_to(nothing, (0, *field.unit_shape)), np.zeros(2, np.int64))
    return np.broadcast_to(nothing, (1, *field.unit_shape))


def _add_true_shapes(records: RawRecords, specs: Sequence[FieldSpec]) -> None:
    for spec in specs:
        if spec.pad:
            sizes = records.findings[spec.name].unpadded
            if sizes is None:  # every record is empty or bad
                sizes = np.zeros((records.count, len(spec.pad)), np.int32)
            records.columns[spec.shape_field] = sizes[: records.count]


def _let_lengths_vary(records: RawRecords, schema: Schema) -> None:
    """The rows of one block or file have one length, and those of the next may have another."""
    for field in schema.variable_fields:
        column = records.columns[field.name]
        if isinstance(column, np.ndarray) and not field.follows:
            records.columns[field.name] = Ragged.of_matrix(column)


def _align(records: RawRecords, field: Field) -> None:
    """Cuts a padded follower to its leader's length. One that has a length of its own must agree."""
    if not field.follows or not field.variable:
        return
    column, findings = records.columns[field.name], records.findings[field.name]
    of_leader = records.findings[field.follows]
    positions = first_axis(records.columns[field.follows])
    have, wanted = first_axis(column), rows_to_follow(field, positions)
    if of_leader.untrimmed is not None:
        positions = of_leader.untrimmed[: records.count]
        wrong = (have != rows_to_follow(field, positions)) & (have != wanted)
    else:
        wrong = have != wanted if isinstance(column, Ragged) else have < wanted
    for record in np.flatnonzero(wrong).tolist():
        if record not in of_leader.bad:
            cropped = f", less {field.crop:,} at each end" if field.crop else ""
            findings.reject(
                record,
                f"it has {have[record]:,} rows, not one for every {field.bin} of the {positions[record]:,} "
                f"positions of {field.follows}{cropped}",
                "Correct bin or crop, or leave out follows",
            )
    runs = column if isinstance(column, Ragged) else Ragged.of_matrix(column)
    if (have > wanted).any():
        kept = np.minimum(have, wanted)
        tails = np.stack([runs.offsets[:-1] + kept, runs.offsets[1:]], axis=1).reshape(-1)
        lost = count_in_each(runs.nonzero_positions(), tails)[::2]
        findings.changes["non-zero rows cut with the padding"] = lost
        runs = runs.cut(kept)
    records.columns[field.name] = runs


def _check_sizes(records: RawRecords, schema: Schema) -> None:
    framing = _framing_of(schema)
    sizes = framing.sizes(framing.lengths(records.columns))
    for record in np.flatnonzero(sizes > MAX_RECORD_BYTES).tolist():
        records.findings[schema.names[0]].reject(record, *FileLimits().oversize(int(sizes[record])))


def _changes(records: RawRecords, good: np.ndarray) -> dict[tuple[str, str], int]:
    totals = {
        (name, what): int(counts[: records.count][good].sum())
        for name, findings in records.findings.items()
        for what, counts in findings.changes.items()
    }
    return {key: total for key, total in totals.items() if total}


def _bad_records(
    records: RawRecords, specs: Sequence[FieldSpec], file: Input, skip: bool | None
) -> list[SkippedRecord]:
    """Each with the first field that is at fault."""
    culprits = {record: spec for spec in reversed(specs) for record in records.findings[spec.name].bad}
    skipped = []
    for record in sorted(culprits):
        spec = culprits[record]
        problem = records.findings[spec.name].bad[record]
        if not skip:
            other_way = ", or pass --skip-bad-records" if problem.is_rare and skip is not None else ""
            place = _place(records, spec, record)
            raise DataError(f"{file.path}: {place}: {problem}{other_way}.")
        group = records.block[0] if records.block else records.groups[record] if records.groups else None
        line = records.lines[record] if records.lines else None
        row = records.start + record
        skipped.append(SkippedRecord(file.path, file.split, row, spec.name, problem.reason, group, line))
    return skipped


def _place(records: RawRecords, spec: FieldSpec, record: int) -> str:
    row = records.start + record
    if records.lines:
        place = f"{spec.path} row {row} (the record at line {records.lines[record]})"
    elif records.block:
        place = f"{spec.place} row {row} (row {records.block[1] + record} of {records.block[0]})"
    elif records.groups:
        place = f"{spec.place} row {row} (group {records.groups[record]})"
    else:
        place = f"{spec.place} row {row}"
    return place if spec.name == spec.path else f"field {spec.name}, {place}"


def _get_ready(file: SourceFile) -> None:
    """A small remote file goes into the cache of blocks. The check after reading it then suffices."""
    if is_remote(file.path) and file.stat.size <= _PREFETCHED_BYTES:
        with contextlib.suppress(OSError):  # reading it will say what is wrong
            BlockFile(file.path, file.stat).read(file.stat.size)
    else:
        check_unchanged(file.stamps)


def _opened_as_described(file: SourceFile, blocks: Iterator[RawRecords]) -> Iterator[RawRecords]:
    """Whatever goes wrong with a file that has changed since, the change is the cause to name."""
    while True:
        try:
            with opening_as(file.path, file.stat):
                records = next(blocks, None)
        except (DataError, OSError):
            check_unchanged(file.stamps)
            raise
        if records is None:
            return
        yield records


@dataclass(frozen=True)
class FileSource(Source):
    """Files whose records follow each other. `open_files` makes one.

    Attributes:
        specs: the fields as the user asked for them. The schema has one more for each that has `pad`.
        file_options: what holds for all files.
        legends: what the fields' numbers stand for. The manifest keeps them, to check appended files by.
    """

    kind: ClassVar[str] = "files"
    schema: Schema
    inputs: Sequence[SourceFile]
    specs: Sequence[FieldSpec]
    file_options: FileOptions
    legends: Sequence[Legend] = dataclasses.field(default=(), metadata=NOT_STORED)

    @property
    def task_bytes(self) -> int:
        return self.file_options.limits.task_bytes or super().task_bytes

    @cached_property
    def _tasks(self) -> _FileTasks:
        return _FileTasks(self.inputs, self.task_bytes)

    @property
    def task_count(self) -> int:
        return self._tasks.count

    def read(self, task: int, skip_bad_records: bool = False) -> Iterator[Slab]:
        return self.read_rows(self._tasks.spans(task), skip_bad_records)

    def read_rows(
        self, spans: Iterable[tuple[int, list[range] | None]], skip_bad_records: bool | None
    ) -> Iterator[Slab]:
        """Some rows, or all, of each numbered input. `skip_bad_records` is None where skipping is no remedy.

        The readers take one file after the other. So a store is asked about many beforehand, side by side.
        """
        spans = iter(spans)
        while batch := list(itertools.islice(spans, _FILES_AT_ONCE)):
            files = [self.inputs[number] for number, _ in batch]
            store = store_for(files[0].path)
            store.map(_get_ready, files)
            for file, (number, runs) in zip(files, batch):
                specs = [spec.in_split(file.split) for spec in self.specs]
                blocks = READERS[file.format].read(file.path, specs, self.schema, runs, self.file_options)
                for records in _opened_as_described(file, blocks):
                    yield _make_slab(records, specs, self.schema, file, number, skip_bad_records)
            store.map(lambda file: check_unchanged(file.stamps), files)

    def options(self) -> dict[str, Any]:
        return {
            "fields": [str(spec) for spec in self.specs],
            "inputs": [[file.path, file.split] for file in self.inputs],
            "quality_offset": self.file_options.quality_offset or 33,
            "marked_splits": self.file_options.marked_splits,
            "legends": [[legend.field, legend.topic, list(legend.entries)] for legend in self.legends],
        }

    @classmethod
    def reopen(cls, options: Mapping[str, Any]) -> "FileSource":
        specs, file_options = as_converted(options)
        inputs = [(paths.expand([path])[0], split) for path, split in options["inputs"]]
        joined = join_files(inputs, specs, file_options)
        return cls(joined.schema, joined.files, specs, file_options)

    def only(self, names: Collection[str]) -> Source:
        """Fields with wildcards stay, since together they decide what the records are."""
        needed = {
            spec.name
            for spec in self.specs
            if spec.name in names or spec.wildcards or (spec.pad and spec.shape_field in names)
        }
        needed |= {self.schema[name].follows or name for name in needed}
        specs = [spec for spec in self.specs if spec.name in needed]
        needed |= {spec.shape_field for spec in specs if spec.pad}
        return replace(self, schema=Schema.of([f for f in self.schema if f.name in needed]), specs=specs)


def as_converted(made: Mapping[str, Any]) -> tuple[list[FieldSpec], FileOptions]:
    """The fields and options that read a dataset's inputs as they were read then, with nothing left to decide."""
    specs = [parse_field(text) for text in made["fields"]]
    settled = [replace(spec, fill=True, raw=not spec.physical) for spec in specs]
    options = FileOptions(
        made.get("quality_offset", 33), made.get("marked_splits", False), are_steps="piece" in made
    )
    return settled, options
