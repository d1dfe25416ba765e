"""The first pass: slabs become frames, sorted by their shuffle key, in run files."""

import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from datapipe._core.hashing import derive, scramble
from datapipe._core.ragged import offsets_of
from datapipe.beam_jobs.job.job_plan import JobPlan
from datapipe.beam_jobs.job.state import Job, StepCounts, exists, save
from datapipe.beam_jobs.job_options import WriteOptions
from datapipe.beam_jobs.stages.compression_trial import share_if_compressed
from datapipe.beam_jobs.stages.run_files import SortedRecords, run_path, sort_keys, table_dtype, write_run
from datapipe.beam_jobs.stages.spill_notes import (
    RunSize,
    SpillNote,
    TaskDone,
    note_path,
    run_name,
    task_marker,
)
from datapipe.format.compression import compress_columns
from datapipe.format.framing import Framing, StoredColumn, crc32c
from datapipe.format.schema import Schema, check_name
from datapipe.sources.slab import Slab, SlabNotes, columns_for
from datapipe.sources.source import stamp_of
from datapipe.sources.tally import Tally

_SKIPPED_RECORD_BYTES = 256  # about what the note of one takes in memory
_TASKS_THAT_TRY_COMPRESSION = 4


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
            share = share_if_compressed(slab)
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
            runs={split: RunSize(len(records.table), len(records.frames)) for split, records in runs.items()},
            files=list(self._paths.items()),
            groups=[(file, row, group) for file, notes in self._notes for row, group in notes.groups.items()],
            skipped=[record for _, notes in self._notes for record in notes.skipped],
            changes=[(field, kind, count) for (field, kind), count in changes.items() if count],
            tally=self._tally,
        )
        save(note_path(job, name), note)
        return name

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
