"""From runs to shards: laying out the final order, regrouping the runs of a large job, and merging each shard.

The final order of a split is a list of *stretches*, each made by merging some runs, and a shard is an even share of
it. Without a shuffle each run is a stretch. With one there is one stretch over all runs.

When that would mean too many small reads, `regroup` first takes the runs in groups, and merges each group into one new
run for each range of keys. Each range is then a stretch, with about the square root of the number of the first runs.
"""

import math
import os
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from datapipe._core.ragged import offsets_of
from datapipe.beam_jobs.job import Job, StepCounts, exists, save
from datapipe.beam_jobs.stages.runs import (
    BIN_BITS,
    BINS,
    RunEntry,
    RunFile,
    SortedRecords,
    bin_places,
    merge_runs,
    open_runs,
    read_ahead,
    run_path,
    write_run,
)
from datapipe.beam_jobs.stages.spill import RunSize, TaskDone, count_tasks, load_notes, run_name, task_marker
from datapipe.errors import DataError
from datapipe.format.extract import ShardExtract, fields_to_copy
from datapipe.format.framing import Framing, crc32c
from datapipe.format.index import row_dtype
from datapipe.format.manifest import MAX_SHARDS, StoredFile
from datapipe.format.schema import Schema
from datapipe.sources.slab import SkippedRecord
from datapipe.storage import is_remote, store_for

LAYOUT = "layout/layout.json"
_SHARD_BYTES = 128 << 20
_RUNS_AT_ONCE = 256
_STRETCHES_IN_STEP = 8  # they share the reading of their group's directories
# Cutting a file takes a disk as long for a little as for a lot.
_CUTS = 8
# A block is worked on while it is in the processor's cache, unless that would make reads too small.
_BLOCK_BYTES = 4 << 20
_BLOCKS_AHEAD = 8


@dataclass(frozen=True)
class SplitLayout:
    """The final order of the records that the job writes to one split.

    Attributes:
        runs: in source order.
        stretches: the records in each.
        regroup_bits: the split is regrouped into `2**regroup_bits` stretches, from groups of as many runs.
            With 0 it is not regrouped.
        copied: the fields that its extract has a copy of.
    """

    name: str
    records: int
    shard_files: list[str]
    runs: list[RunEntry]
    stretches: list[int]
    regroup_bits: int
    copied: list[str]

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
    splits = [_lay_out_split(job, schema, name, runs[name]) for name in names]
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


def _lay_out_split(job: Job, schema: Schema, name: str, runs: dict[str, RunSize]) -> SplitLayout:
    plan = job.plan
    counts = [run.records for run in runs.values()]
    records = sum(counts)
    size = sum(run.bytes for run in runs.values())
    shards = shard_count(records, size, plan.options.num_shards)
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
    rows = {field: sum(run.rows[field] for run in runs.values()) for field in schema.names}
    are_pieces = plan.divided and plan.divided.source.layout  # whose fields nobody needs one by one
    copied = [] if are_pieces else fields_to_copy(schema, records, rows, size)
    return SplitLayout(name, records, files, entries, stretches, regroup_bits=bits, copied=copied)


def _records_by_key_range(job: Job, entries: list[RunEntry], bits: int) -> list[int]:
    """How many records have each value of the top `bits` of the key."""
    reached = np.zeros((1 << bits) + 1, np.int64)
    for start in range(0, len(entries), _RUNS_AT_ONCE):
        for run in open_runs(job, entries[start : start + _RUNS_AT_ONCE]):
            reached += run.directory["records"][:: BINS >> bits]
    return np.diff(reached).tolist()


def regroup(job: Job, step: int) -> StepCounts | None:
    """Writes some of the new runs of one group, unless that was done before."""
    if job.sealed:
        return None
    layout = load_layout(job)
    split, number = layout.find_regrouping(step)
    group, stretches = split.regrouping(number)
    framing = Framing(layout.schema)
    runs = open_runs(job, split.runs_of_group(group))
    bins_in_stretch = BINS >> split.regroup_bits
    records = size = 0
    for stretch in stretches:
        path = run_path(job, split.runs_of_stretch(stretch)[group].name)
        if exists(path):
            continue
        bins = range(stretch * bins_in_stretch, (stretch + 1) * bins_in_stretch)
        block = merge_runs(job, framing, runs, bins)
        # The bits that these keys share make room for finer bins.
        block.table["key"] <<= np.uint64(split.regroup_bits)
        write_run(path, block)
        records += len(block.table)
        size += len(block.frames)
    return StepCounts(records, size)


@dataclass(frozen=True)
class ShardDone:
    """Marks a shard as staged.

    Its rows of the index wait in a working file with this checksum. They are followed there by its share of each
    section of the extract, of these sizes.
    """

    shard: StoredFile
    rows_checksum: int
    section_sizes: list[int]


def shard_marker(job: Job, file: str) -> str:
    return job.spilled("done", file)


def rows_path(job: Job, file: str) -> str:
    return job.spilled("rows", file)


def write_shard(job: Job, step: int) -> StepCounts | None:
    """Stages one shard, unless that was done before."""
    if job.sealed:
        return None
    layout = load_layout(job)
    split, from_last = layout.find_shard(step)
    number = split.shards - 1 - from_last  # the order that `_free_after_shard` relies on
    marker = shard_marker(job, split.shard_files[number])
    if exists(marker) and _is_intact(job, job.load(ShardDone, marker).shard):
        return None
    framing = Framing(layout.schema)
    done = _stage_shard(job, framing, split, number)
    save(marker, done)
    _free_after_shard(job, framing, split, number)
    return StepCounts(done.shard.records, done.shard.size)


def _is_intact(job: Job, shard: StoredFile) -> bool:
    """A local file that was written just before a power cut may have its name and not its bytes."""
    if is_remote(job.output):
        return exists(job.staged(shard.name))
    return shard.find_damage(job.staged()) is None


def _stage_shard(job: Job, framing: Framing, split: SplitLayout, number: int) -> ShardDone:
    name = split.shard_files[number]
    places = range(split.shard_start(number), split.shard_start(number + 1))
    size = checksum = rows_checksum = 0
    extract, section_sizes = ShardExtract(framing, split.copied), []
    with (
        store_for(job.output).create(job.staged(name)) as shard,
        store_for(job.scratch).create(rows_path(job, name)) as index,
    ):
        for block in _blocks(job, framing, split, places):
            rows = np.empty(len(block.table), row_dtype(framing.schema))
            for column in ("id", "file", "row", "lengths"):
                rows[column] = block.table[column]
            rows["offset"] = block.offsets[:-1] + size
            rows["checksum"] = framing.seal(block.frames, block.offsets, block.table["id"])
            row_bytes = rows.tobytes()
            shard.write(block.frames.data)
            index.write(row_bytes)
            size += len(block.frames)
            checksum = crc32c(block.frames.data, checksum)
            rows_checksum = crc32c(row_bytes, rows_checksum)
            extract.add(block.frames, block.offsets[:-1], block.table["lengths"])
            del block  # before the next one is merged
        for section in extract.sections():
            index.write(section)
            rows_checksum = crc32c(section, rows_checksum)
            section_sizes.append(len(section))
    return ShardDone(StoredFile(name, size, checksum, len(places)), rows_checksum, section_sizes)


def _blocks(job: Job, framing: Framing, split: SplitLayout, wanted: range) -> Iterator[SortedRecords]:
    """The records at these places of the final order."""
    edges = split.stretch_edges
    for stretch in range(edges.searchsorted(wanted.start, side="right") - 1, edges.searchsorted(wanted.stop)):
        runs = open_runs(job, split.runs_of_stretch(stretch))
        yield from _blocks_of_stretch(job, framing, runs, bin_places(runs, edges[stretch]), wanted)


def _blocks_of_stretch(
    job: Job, framing: Framing, runs: Sequence[RunFile], places: np.ndarray, wanted: range
) -> Iterator[SortedRecords]:
    bytes_before = np.sum([run.directory["bytes"] for run in runs], axis=0)
    block_bytes = min(max(len(runs) * job.limits.read_bytes, _BLOCK_BYTES), job.limits.most_block_bytes)
    low = max(int(places.searchsorted(wanted.start, side="right")) - 1, 0)
    last = min(int(places.searchsorted(wanted.stop)), len(places) - 1)

    def end_of_block(start: int, size: int) -> int:
        """The bin up to which those from `start` on hold at most `size` bytes. One bin is always taken."""
        end = int(bytes_before.searchsorted(bytes_before[start] + size, side="right")) - 1
        return min(max(end, start + 1), last)

    announced = low  # the bin up to which the disk has been told what comes
    while low < last:
        high = end_of_block(low, block_bytes)
        if announced < min(high + 1, last):
            ahead = end_of_block(low, _BLOCKS_AHEAD * block_bytes)
            read_ahead(job, framing, runs, range(announced, ahead))
            announced = ahead
        if places[high] > places[low]:
            keep = slice(max(wanted.start - places[low], 0), wanted.stop - places[low])
            yield merge_runs(job, framing, runs, range(low, high), keep)
        low = high


def _free_after_shard(job: Job, framing: Framing, split: SplitLayout, number: int) -> None:
    """Gives the runs' disk space back while the shards are written, so that the two together barely grow.

    Shards are written from the last to the first, so what they have used up lies at the end of each run, and can
    be cut off. A repeated step would miss it, so this is done only on runners that repeat none.
    """
    if not job.steps_run_once or is_remote(job.scratch):
        return
    if number % max(split.shards // _CUTS, 1):
        return
    done = set(os.listdir(job.spilled("done")))
    unfinished = [shard for shard, file in enumerate(split.shard_files) if file not in done]
    end = split.shard_start(max(unfinished, default=-1) + 1)  # no place from here on is needed
    edges = split.stretch_edges
    for stretch in range(edges.searchsorted(end, side="right") - 1, len(split.stretches)):
        _cut_stretch(job, framing, split, stretch, end)
    if split.regroup_bits:
        # The runs that were regrouped keep their directories, which a rerun reads.
        for entry in split.runs:
            _cut(open_runs(job, [entry])[0], framing, 0)


def _cut_stretch(job: Job, framing: Framing, split: SplitLayout, stretch: int, end: int) -> None:
    runs = open_runs(job, split.runs_of_stretch(stretch))
    first_bin = int(bin_places(runs, split.stretch_edges[stretch]).searchsorted(end))
    for run in runs:
        _cut(run, framing, first_bin)


def _cut(run: RunFile, framing: Framing, first_bin: int) -> None:
    # Two workers may cut at once. One that lengthens the file again adds only a hole that nobody reads.
    size = run.frames_at(framing, first_bin)
    if os.path.getsize(run.path) > size:
        os.truncate(run.path, size)
