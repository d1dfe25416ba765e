"""The first pass: slabs become frames, sorted by their shuffle key, in run files.

A spill is what one worker writes at once: a run for each split, and a note of what went into them. Spills are named
so that they sort in source order. A few records are also compressed on trial, to choose the fields for `--compress`
or to suggest the flag.
"""

import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from datapipe._core.hashing import derive, scramble
from datapipe._core.ragged import Column, Ragged, offsets_of
from datapipe.beam_jobs.job import Job, JobPlan, StepCounts, WriteOptions, exists, save
from datapipe.beam_jobs.stages.runs import SortedRecords, run_path, sort_keys, table_dtype, write_run
from datapipe.format.framing import (
    Framing,
    StoredColumn,
    choose_compressed,
    compress_columns,
    compressed_share,
    crc32c,
)
from datapipe.format.schema import Schema, check_name
from datapipe.sources.slab import SkippedRecord, Slab, SlabNotes, Tally, columns_for
from datapipe.sources.source import Source, stamp_of
from datapipe.storage import store_for

_NOTES_AT_ONCE = 256
_SAMPLED_TASKS = 8
_SAMPLE_BYTES, _SAMPLE_RECORDS = 512 << 10, 120  # from each slab
_SKIPPED_RECORD_BYTES = 256  # about what the note of one takes in memory
_TASKS_THAT_TRY_COMPRESSION = 4


@dataclass(frozen=True)
class RunSize:
    """`rows` has those of each field, in all its records."""

    records: int
    bytes: int
    rows: dict[str, int]


@dataclass(frozen=True)
class SpillNote:
    """What went into a spill.

    Attributes:
        origin: the file number and the row at which it begins. Spills share one only if a user's step made
            several slabs of one, and then they all carry the same groups, skipped records and changes.
        schema: as stored. None if it has no records.
        runs: by split.
        files: the number and the path of each source file.
        groups: the file number, the row and the name of each record that is an HDF5 group.
        changes: the field, the kind of change and how often it was made.
    """

    origin: tuple[int, int]
    schema: Schema | None
    runs: dict[str, RunSize]
    files: list[tuple[int, str]]
    groups: list[tuple[int, int, str]]
    skipped: list[SkippedRecord]
    changes: list[tuple[str, str, int]]
    tally: Tally


@dataclass(frozen=True)
class TaskDone:
    """Marks a task as finished.

    Attributes:
        linked: the stamps of the further files that the task turned out to read.
        compressed_share: what `--compress` would leave of its first slab. Only a few tasks find out.
    """

    spills: list[str]
    linked: dict[str, list[object]]
    compressed_share: float | None = None


def task_marker(job: Job, task: int) -> str:
    return job.spilled("done", f"task-{task}")


def _note_path(job: Job, spill: str) -> str:
    return job.spilled("notes", spill)


def run_name(spill: str, split: str) -> str:
    return f"{spill}.{split}"


def load_notes(job: Job, spills: Sequence[str]) -> Iterator[SpillNote]:
    store = store_for(job.scratch)
    for start in range(0, len(spills), _NOTES_AT_ONCE):
        paths = [_note_path(job, spill) for spill in spills[start : start + _NOTES_AT_ONCE]]
        yield from store.map(lambda path: job.load(SpillNote, path), paths)


def count_tasks(job: Job) -> int:
    """The slabs of a user's pipeline count as one task, which is finished before the stages begin."""
    divided = job.plan.divided
    return divided.source.task_count if divided else 1


def spill_task(job: Job, task: int) -> StepCounts | None:
    """Spills the records of a task, unless that was done before."""
    if job.sealed:
        return None
    marker = task_marker(job, task)
    counts = None
    if not exists(marker):
        done, counts = _read_task(job, task)
        save(marker, done)
    # Each group may link to a file of its own, which only the task that reads it finds out.
    for path, stamp in job.load(TaskDone, marker).linked.items():
        if stamp_of(path) != stamp:
            raise job.start_over(path, "has changed since it was read")
    return counts


def _read_task(job: Job, task: int) -> tuple[TaskDone, StepCounts]:
    plan = job.plan
    assert plan.divided and plan.schema
    source, rule = plan.divided.source, plan.divided.split_rule
    most_bytes = job.limits.spill_bytes or source.task_bytes * 5 // 4 + (8 << 20)
    tries_compression = _tries_compression(plan, task, source.task_count)
    share = None
    names: list[str] = []
    linked: dict[str, list[object]] = {}
    records = size = 0
    spill = _SpillWriter(plan.schema, plan.options)
    for slab in source.read(task, plan.options.skip_bad_records):
        if spill.size > most_bytes:
            names.append(spill.write(job))
            spill = _SpillWriter(plan.schema, plan.options)
        slab = replace(slab, file_number=slab.file_number + plan.next_part.first_file)
        size += spill.add(slab, rule.divide(slab))
        records += len(slab)
        linked.update({path: list(stamp_of(path)) for path in slab.notes.linked - linked.keys()})
        if tries_compression and share is None and len(slab):
            share = _share_if_compressed(slab)
    if spill.size:
        names.append(spill.write(job))
    return TaskDone(names, linked, share), StepCounts(records, size)


def _tries_compression(plan: JobPlan, task: int, task_count: int) -> bool:
    """A few tasks find out what `--compress` would save, if the user could have passed it and has not."""
    assert plan.schema
    if plan.options.compress or plan.next_part.number or any(field.compressed for field in plan.schema):
        return False
    return task % max(task_count // _TASKS_THAT_TRY_COMPRESSION, 1) == 0


def spill_slab(job: Job, options: WriteOptions, slab: Slab) -> str:
    """Spills a slab that has been through a user's steps, which may have altered or repeated it."""
    check_name("split", slab.split)
    slab.check()
    spill = _SpillWriter(slab.schema, options)
    spill.add(slab, [slab])
    return spill.write(job, unique_name=True)


@dataclass(frozen=True)
class _StoredSlab:
    """Records of one file and one split, with their columns as they are stored."""

    file_number: int
    rows: np.ndarray
    keys: np.ndarray
    lengths: np.ndarray
    columns: dict[str, StoredColumn]


class _SpillWriter:
    """Collects slabs, and writes them as one spill.

    Attributes:
        size: about the bytes that it holds. It is above 0 once it has a slab.
    """

    def __init__(self, schema: Schema, options: WriteOptions) -> None:
        self.size = 0
        self._schema, self._options = schema, options
        self._framing = Framing(schema)
        self._by_split: dict[str, list[_StoredSlab]] = defaultdict(list)
        self._paths: dict[int, str] = {}
        self._notes: list[tuple[int, SlabNotes]] = []
        self._tally = Tally()

    def add(self, slab: Slab, pieces: Iterable[Slab]) -> int:
        """Takes a slab, given also as its pieces in each split. Returns the bytes of its frames."""
        self._paths[slab.file_number] = slab.file
        self._notes.append((slab.file_number, slab.notes))
        self._tally += Tally.of(slab)
        size = 0
        for piece in filter(len, pieces):
            columns = compress_columns(self._schema, columns_for(self._schema, piece))
            lengths = self._framing.lengths(columns)
            # A key depends on where a record is in the source alone, and so the order on nothing else.
            keys = scramble(piece.origins(), derive(self._options.seed, piece.split))
            self._by_split[piece.split].append(
                _StoredSlab(piece.file_number, piece.rows, keys, lengths, columns)
            )
            size += int(self._framing.sizes(lengths).sum())
        self.size += size + _SKIPPED_RECORD_BYTES * (len(slab.notes.skipped) + 1)
        return size

    def write(self, job: Job, unique_name: bool = False) -> str:
        """Writes the runs and then the note, and returns the spill's name."""
        first_file, first_notes = self._notes[0]
        name = f"{first_file:08x}{first_notes.first_row:08x}"
        runs = {split: self._encode(slabs) for split, slabs in self._by_split.items()}
        if unique_name:
            # Several slabs may come from one. They sort by their first row and their content, on any runner.
            first_row = next((int(slabs[0].rows[0]) for slabs in self._by_split.values()), 0)
            content = sum(crc32c(records.frames.data) for records in runs.values())
            name += f"{first_row:08x}{content:08x}{uuid.uuid4().hex}"
        for split, records in runs.items():
            write_run(run_path(job, run_name(name, split)), records)
        changes: Counter[tuple[str, str]] = Counter()
        for _, notes in self._notes:
            changes.update(notes.changes)
        note = SpillNote(
            origin=(first_file, first_notes.first_row),
            schema=self._schema if runs else None,
            runs={split: self._size_of(records) for split, records in runs.items()},
            files=list(self._paths.items()),
            groups=[(file, row, group) for file, notes in self._notes for row, group in notes.groups.items()],
            skipped=[record for _, notes in self._notes for record in notes.skipped],
            changes=[(field, kind, count) for (field, kind), count in changes.items() if count],
            tally=self._tally,
        )
        save(_note_path(job, name), note)
        return name

    def _size_of(self, records: SortedRecords) -> RunSize:
        lengths = records.table["lengths"]
        rows = dict.fromkeys(self._schema.names, len(lengths))
        for field in self._schema.variable_fields:
            rows[field.name] = int(self._framing.rows(field, lengths).sum())
        return RunSize(len(lengths), len(records.frames), rows)

    def _encode(self, slabs: Sequence[_StoredSlab]) -> SortedRecords:
        counts = np.array([len(slab.rows) for slab in slabs])
        table = np.empty(counts.sum(), table_dtype(self._framing))
        table["id"] = np.arange(len(table))
        table["file"] = np.repeat([slab.file_number for slab in slabs], counts)
        table["row"] = np.concatenate([slab.rows for slab in slabs])
        table["lengths"] = np.concatenate([slab.lengths for slab in slabs])
        if self._options.shuffle:
            table["key"] = np.concatenate([slab.keys for slab in slabs])
        else:
            table["key"] = table["id"].astype(np.uint64) * np.uint64((2**64 - 1) // len(table))
        order = sort_keys(table["key"])
        table = table.take(order)
        offsets = offsets_of(self._framing.sizes(table["lengths"]))
        starts = np.empty(len(table), np.int64)
        starts[order] = offsets[:-1]
        frames = np.empty(offsets[-1], np.uint8)
        for slab, slab_starts in zip(slabs, np.split(starts, np.cumsum(counts))):
            self._framing.write(slab.columns, frames, slab_starts)
        return SortedRecords(table, frames, offsets)


def _share_if_compressed(slab: Slab) -> float:
    """About what `--compress` would leave of the size of these records."""
    return compressed_share(slab.schema, _sample_of(slab).columns)


def compressed_where_it_gains(source: Source) -> Schema:
    """Decides from a few records of each of several tasks, which are the same on every runner."""
    count = min(source.task_count, _SAMPLED_TASKS)
    samples = []
    for number in range(count):
        slabs = source.read(source.task_count * number // count, skip_bad_records=True)
        slab = next(filter(len, slabs), None)
        if slab is not None:
            samples.append(_sample_of(slab))
    if not samples:
        return source.schema
    columns = {name: _joined([slab.columns[name] for slab in samples]) for name in source.schema.names}
    return choose_compressed(source.schema, columns)


def _sample_of(slab: Slab) -> Slab:
    """The records at evenly spaced bytes, since long records decide a dataset's size."""
    ends = np.cumsum(slab.record_sizes())
    count = int(np.clip(_SAMPLE_BYTES * len(slab) // ends[-1], 1, _SAMPLE_RECORDS))
    places = (2 * np.arange(count) + 1) * ends[-1] // (2 * count)
    return slab.select(np.unique(ends.searchsorted(places, side="right")))


def _joined(columns: list[Column]) -> Column:
    ragged = [column for column in columns if isinstance(column, Ragged)]
    if ragged:
        return Ragged.of_arrays([row for column in ragged for row in column.rows()])
    return np.concatenate([column for column in columns if isinstance(column, np.ndarray)])
