"""The last pass: each shard is an even share of the final order, merged from the runs a block at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from datapipe.beam_jobs.job.state import Job, StepCounts, exists, save
from datapipe.beam_jobs.stages.free_space import free_after_shard
from datapipe.beam_jobs.stages.layout import SplitLayout, load_layout
from datapipe.beam_jobs.stages.run_files import (
    RunFile,
    SortedRecords,
    bin_places,
    merge_runs,
    open_runs,
    read_ahead,
)
from datapipe.format.framing import Framing, crc32c
from datapipe.format.index import row_dtype
from datapipe.format.stored_file import StoredFile
from datapipe.storage import is_remote, store_for

# A block is worked on while it is in the processor's cache, unless that would make reads too small.
_BLOCK_BYTES = 4 << 20
_BLOCKS_AHEAD = 8


@dataclass(frozen=True)
class ShardDone:
    """Marks a shard as staged. Its rows of the index wait in a working file, which has this checksum."""

    shard: StoredFile
    rows_checksum: int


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
    number = split.shards - 1 - from_last  # the order that `free_space` relies on
    marker = shard_marker(job, split.shard_files[number])
    if exists(marker) and _is_intact(job, job.load(ShardDone, marker).shard):
        return None
    framing = Framing(layout.schema)
    done = _stage_shard(job, framing, split, number)
    save(marker, done)
    free_after_shard(job, framing, split, number)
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
            del block  # before the next one is merged
    return ShardDone(StoredFile(name, size, checksum, len(places)), rows_checksum)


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
