"""The last pass: each shard is an even share of the final order, merged from the runs a block at a time."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from datapipe._core.ragged import offsets_of
from datapipe.beam_jobs.job.state import Job, exists, save
from datapipe.beam_jobs.stages.free_space import free_after_shard
from datapipe.beam_jobs.stages.layout import load_layout, locate_step, runs_of_stretch
from datapipe.beam_jobs.stages.run_files import Block, expect, gather, open_runs
from datapipe.format.framing import Framing, crc32c
from datapipe.format.index import row_dtype
from datapipe.format.manifest import StoredFile, shard_name
from datapipe.storage import is_remote, store_for

# A block is worked on while it is in the processor's cache, unless that would make reads too small.
_BLOCK_BYTES, _BLOCKS_AHEAD = 4 << 20, 8
_LOCAL_READ_BYTES, _REMOTE_READ_BYTES = 128 << 10, 1 << 20
_MOST_BLOCK_BYTES = {False: 32 << 20, True: 128 << 20}


def write_shards(steps: range, job: Job) -> None:
    """Stages these shards, unless that was done before."""
    for step in () if not steps or job.sealed else steps:
        layout, framing = load_layout(job)
        name, number = locate_step(layout, "shards", step)
        split = layout["splits"][name]
        number = split["shards"] - 1 - number  # from the last on, which `freeing` relies on
        file = shard_name(name, number, split["shards"])
        marker = job.spilled("done", file)
        if exists(marker) and _is_intact(job, StoredFile(**job.load(marker)["shard"])):
            continue
        first, end = (split["records"] * edge // split["shards"] for edge in (number, number + 1))
        size = checksum = rows_checksum = 0
        shard_path, rows_path = job.staged(file), job.spilled("rows", file)
        with (
            store_for(shard_path).create(shard_path) as shard,
            store_for(rows_path).create(rows_path) as index,
        ):
            for block in _blocks(job, framing, name, split, first, end):
                rows = np.empty(len(block.table), row_dtype(framing.schema))
                for column in ("id", "file", "row", "lengths"):
                    rows[column] = block.table[column]
                rows["offset"] = block.offsets[:-1] + size
                rows["checksum"] = framing.seal(block.frames, block.offsets, block.table["id"])
                shard.write(block.frames.data)
                index.write(data := rows.tobytes())
                size += len(block.frames)
                checksum, rows_checksum = crc32c(block.frames.data, checksum), crc32c(data, rows_checksum)
                del block  # before the next one is gathered
        save(marker, {"shard": asdict(StoredFile(file, size, checksum, end - first)), "rows": rows_checksum})
        free_after_shard(job, framing, name, split, number)


def _is_intact(job: Job, shard: StoredFile) -> bool:
    """A local file that was written just before a power cut may have its name and not its bytes."""
    if is_remote(job.output):
        return exists(job.staged(shard.name))
    return shard.find_damage(job.staged()) is None


def _blocks(
    job: Job, framing: Framing, name: str, split: dict[str, Any], first: int, end: int
) -> Iterator[Block]:
    """The records from place `first` up to `end` of the final order."""
    edges = offsets_of(np.array(split["stretches"]))
    remote = is_remote(job.scratch)
    for stretch in range(edges.searchsorted(first, side="right") - 1, edges.searchsorted(end)):
        runs = open_runs(job, runs_of_stretch(name, split, stretch))
        places = sum((run.directory["records"] for run in runs), edges[stretch : stretch + 1])
        filled = np.sum([run.directory["bytes"] for run in runs], axis=0)
        wanted = len(runs) * (_REMOTE_READ_BYTES if remote else _LOCAL_READ_BYTES)
        budget = min(max(wanted, _BLOCK_BYTES), _MOST_BLOCK_BYTES[remote])
        low = max(int(places.searchsorted(first, side="right")) - 1, 0)
        last = min(int(places.searchsorted(end)), len(places) - 1)
        expected = low  # the bin up to which the disk has been told what comes
        while low < last:
            high = _end_of_block(filled, low, budget, last)
            if expected < min(high + 1, last):
                ahead = _end_of_block(filled, low, _BLOCKS_AHEAD * budget, last)
                expect(job, framing, runs, range(expected, ahead))
                expected = ahead
            if places[high] > places[low]:
                keep = slice(max(first - places[low], 0), end - places[low])
                yield gather(job, framing, runs, range(low, high), keep)
            low = high


def _end_of_block(filled: np.ndarray, low: int, budget: int, last: int) -> int:
    """The bin up to which those from `low` on hold at most `budget` bytes, though one bin is always taken."""
    return min(max(int(filled.searchsorted(filled[low] + budget, side="right")) - 1, low + 1), last)
