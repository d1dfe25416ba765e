"""Between the passes: record ids, shard counts, and which runs hold which stretch of the final order.

The final order of a split is a list of *stretches*, each made by merging some runs. With a shuffle there is
one stretch over all runs. When that would mean too many small reads, `regroup` first makes stretches that each
cover a range of keys. Without a shuffle each run is a stretch.
"""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from datapipe._core.ragged import offsets_of
from datapipe.beam_jobs.job.state import Job, save
from datapipe.beam_jobs.stages.run_files import BIN_BITS, BINS, RunEntry, open_runs
from datapipe.beam_jobs.stages.spill import count_tasks
from datapipe.beam_jobs.stages.spill_notes import RunSize, TaskDone, load_notes, run_name, task_marker
from datapipe.errors import DataError
from datapipe.format.manifest import MAX_SHARDS
from datapipe.format.schema import Schema
from datapipe.sources.slab import SkippedRecord
from datapipe.storage import store_for

LAYOUT = "layout/layout.json"
_SHARD_BYTES = 128 << 20
_RUNS_AT_ONCE = 256
_STRETCHES_IN_STEP = 8  # they share the reading of their group's directories


@dataclass(frozen=True)
class SplitLayout:
    """The final order of the records that the job writes to one split.

    Attributes:
        runs: in source order.
        stretches: the records in each.
        regroup_bits: the split is regrouped into `2**regroup_bits` stretches, from groups of as many runs.
            With 0 it is not regrouped.
    """

    name: str
    records: int
    shard_files: list[str]
    runs: list[RunEntry]
    stretches: list[int]
    regroup_bits: int

    @property
    def stretch_edges(self) -> np.ndarray:
        """The place in the final order at which each stretch begins, and the record count."""
        return offsets_of(np.array(self.stretches))

    def shard_start(self, number: int) -> int:
        """The place in the final order at which a shard begins."""
        return self.records * number // self.shards

    @property
    def shards(self) -> int:
        return len(self.shard_files)

    @property
    def groups(self) -> int:
        return math.ceil(len(self.runs) / len(self.stretches)) if self.regroup_bits else 0

    def runs_of_group(self, group: int) -> list[RunEntry]:
        return self.runs[group << self.regroup_bits : (group + 1) << self.regroup_bits]

    def runs_of_stretch(self, stretch: int) -> list[RunEntry]:
        if self.regroup_bits:
            return [RunEntry(run_name(f"{group}-{stretch}", self.name), 0) for group in range(self.groups)]
        return self.runs if len(self.stretches) == 1 else [self.runs[stretch]]

    @property
    def regroupings(self) -> int:
        """The steps of `regroup`."""
        return self.groups * math.ceil(len(self.stretches) / _STRETCHES_IN_STEP)

    def regrouping(self, number: int) -> tuple[int, range]:
        """The group and the stretches of one of those steps."""
        batch, group = divmod(number, self.groups)
        first = batch * _STRETCHES_IN_STEP
        return group, range(first, min(first + _STRETCHES_IN_STEP, len(self.stretches)))


@dataclass(frozen=True)
class JobLayout:
    """The splits that get records. `compressed_share` is about what `--compress` would leave of their size."""

    schema: Schema
    spills: list[str]
    splits: list[SplitLayout]
    compressed_share: float | None

    def find_shard(self, step: int) -> tuple[SplitLayout, int]:
        """The split of one of the job's shards, and its number there."""
        return self._find(step, [split.shards for split in self.splits])

    def find_regrouping(self, step: int) -> tuple[SplitLayout, int]:
        return self._find(step, [split.regroupings for split in self.splits])

    def _find(self, step: int, counts: list[int]) -> tuple[SplitLayout, int]:
        for split, count in zip(self.splits, counts):
            if step < count:
                return split, step
            step -= count
        raise IndexError(step)


def load_layout(job: Job) -> JobLayout:
    return job.load_once(JobLayout, job.spilled(LAYOUT))


def count_shards(job: Job) -> int:
    return sum(split.shards for split in load_layout(job).splits)


def count_regroupings(job: Job) -> int:
    return sum(split.regroupings for split in load_layout(job).splits)


def shard_count(records: int, size: int, asked: int | None) -> int:
    """Of about 128 MiB. Above 16 MiB a multiple of 8, which suits most counts of workers and hosts."""
    automatic = 1 if size <= 16 << 20 else 8 * math.ceil(size / _SHARD_BYTES / 8)
    return min(asked or automatic, records, MAX_SHARDS)


def lay_out(job: Job, _step: int) -> None:
    """Writes the layout, from the notes of all spills."""
    if job.sealed:
        return
    markers = [task_marker(job, task) for task in range(count_tasks(job))]
    tasks = store_for(job.scratch).map(lambda path: job.load(TaskDone, path), markers)
    spills = sorted({spill for task in tasks for spill in task.spills})
    schema: Schema | None = None
    first_skipped: list[SkippedRecord] = []
    paths: dict[int, str] = {}
    runs: dict[str, dict[str, RunSize]] = defaultdict(dict)
    for spill, note in zip(spills, load_notes(job, spills)):
        schema = schema or note.schema
        first_skipped = first_skipped or note.skipped[:1]
        if note.schema not in (None, schema):
            raise DataError(
                f"The slabs of {note.files[0][1]} differ in their fields from others. Treat all alike."
            )
        for number, path in note.files:
            if paths.setdefault(number, path) != path:
                raise DataError(
                    "These slabs come from several ReadHDF5 steps. Give all inputs to one of them."
                )
        for split, size in note.runs.items():
            runs[split][run_name(spill, split)] = size
    names = _split_names(job, list(runs), first_skipped)
    assert schema is not None
    splits = [_lay_out_split(job, name, runs[name]) for name in names]
    shares = [task.compressed_share for task in tasks if task.compressed_share is not None]
    save(job.spilled(LAYOUT), JobLayout(schema, spills, splits, statistics.mean(shares) if shares else None))


def _split_names(job: Job, filled: list[str], first_skipped: list[SkippedRecord]) -> list[str]:
    """The splits to write, in the manifest's order. A new dataset must have records for each."""
    plan = job.plan
    names = plan.divided.split_rule.splits if plan.divided else sorted(filled)
    empty = [name for name in names if name not in filled]
    if not filled or (empty and not plan.next_part.number):
        cause = f" The first that was skipped: {first_skipped[0].reason}." if first_skipped else ""
        what = empty[0] if empty else "the dataset"
        raise DataError(f"There are no records to write for {what}.{cause} Check the inputs and the fields.")
    return [name for name in names if name in filled]


def _lay_out_split(job: Job, name: str, runs: dict[str, RunSize]) -> SplitLayout:
    plan = job.plan
    counts = [run.records for run in runs.values()]
    records = sum(counts)
    shards = shard_count(records, sum(run.bytes for run in runs.values()), plan.options.num_shards)
    plan.next_part.check_room(name, records, shards)
    first_id = plan.next_part.first_id(name)
    entries = list(map(RunEntry, runs, (offsets_of(np.array(counts)) + first_id).tolist()))
    bits = 0
    if not plan.options.shuffle:
        stretches = counts
    elif len(runs) <= job.limits.most_runs:
        stretches = [records]
    else:
        bits = min(round(math.log2(len(runs)) / 2), BIN_BITS)
        stretches = _records_by_key_range(job, entries, bits)
    files = [plan.next_part.shard_name(name, number, shards) for number in range(shards)]
    return SplitLayout(name, records, files, runs=entries, stretches=stretches, regroup_bits=bits)


def _records_by_key_range(job: Job, entries: list[RunEntry], bits: int) -> list[int]:
    """How many records have each value of the top `bits` of the key."""
    reached = np.zeros((1 << bits) + 1, np.int64)
    for start in range(0, len(entries), _RUNS_AT_ONCE):
        for run in open_runs(job, entries[start : start + _RUNS_AT_ONCE]):
            reached += run.directory["records"][:: BINS >> bits]
    return np.diff(reached).tolist()
