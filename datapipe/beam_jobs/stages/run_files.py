"""Run files, the shuffle's spill: frames sorted by a 64-bit key, and readable by range of keys.

A file is a directory, a table with one row for each record, and the frames. The top bits of a key are its
*bin*. The directory says where each bin begins in both parts, and what their running checksums are there.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from datapipe._core.ragged import bytes_of, copy_runs, offsets_of
from datapipe.beam_jobs.job.state import Job
from datapipe.format.framing import Framing, crc32c
from datapipe.storage import store_for

BIN_BITS = 10
BINS = 1 << BIN_BITS
_ENTRY = np.dtype([("bytes", "<i8"), ("records", "<u4"), ("table_crc", "<u4"), ("frames_crc", "<u4")])
_DIRECTORY_BYTES = (BINS + 1) * _ENTRY.itemsize + 4


@functools.lru_cache(maxsize=4)
def table_dtype(framing: Framing) -> np.dtype:
    """`id` counts from the run's first record in source order."""
    lengths = ("lengths", "<u4", (len(framing.schema.variable_fields),))
    return np.dtype([("key", "<u8"), ("id", "<u4"), ("file", "<u4"), ("row", "<u4"), lengths])


class Block(NamedTuple):
    """Records in the order of their keys."""

    table: np.ndarray
    frames: np.ndarray
    offsets: np.ndarray


class Run(NamedTuple):
    path: str
    first_id: int
    directory: np.ndarray

    def rows_at(self, framing: Framing, first_bin: int) -> int:
        """Where in the file the table's rows of a bin begin."""
        return _DIRECTORY_BYTES + int(self.directory["records"][first_bin]) * table_dtype(framing).itemsize

    def frames_at(self, framing: Framing, first_bin: int) -> int:
        """Where in the file the frames of a bin begin."""
        return self.rows_at(framing, BINS) + int(self.directory["bytes"][first_bin])


def write_run(path: str, block: Block) -> None:
    directory = np.zeros(BINS + 1, _ENTRY)
    edges = (
        (block.table["key"] >> np.uint64(64 - BIN_BITS)).astype(np.int64).searchsorted(np.arange(BINS + 1))
    )
    directory["records"], directory["bytes"] = edges, block.offsets[edges]
    table = bytes_of(block.table)
    for name, data, ends in (
        ("table_crc", table.data, edges * block.table.itemsize),
        ("frames_crc", block.frames.data, directory["bytes"]),
    ):
        checksums, cuts = [0], ends.tolist()
        for number in range(BINS):
            checksums.append(crc32c(data[cuts[number] : cuts[number + 1]], checksums[-1]))
        directory[name] = checksums
    head = directory.tobytes()
    with store_for(path).create(path) as file:
        file.writelines([head, crc32c(head).to_bytes(4, "little"), table.data, block.frames.data])


def open_runs(job: Job, entries: Sequence[tuple[str, int]]) -> list[Run]:
    """Reads the directories of runs, given by name and first id."""

    def open_run(entry: tuple[str, int]) -> Run:
        path = job.spilled("runs", entry[0])
        head = np.zeros(_DIRECTORY_BYTES, np.uint8)
        _read_checked(job, path, 0, head, None)
        if crc32c(head[:-4].data) != head[-4:].view("<u4")[0]:
            raise job.start_over(path)
        return Run(path, entry[1], head[:-4].view(_ENTRY))

    return store_for(job.scratch).map(open_run, entries)


def _read_checked(job: Job, path: str, start: int, target: np.ndarray, checksums: np.ndarray | None) -> None:
    try:
        whole = store_for(path).read_into(path, start, target) == len(target)
    except FileNotFoundError:
        whole = False
    if not whole or (checksums is not None and crc32c(target.data, int(checksums[0])) != checksums[1]):
        raise job.start_over(path)


def expect(job: Job, framing: Framing, runs: Sequence[Run], bins: range) -> None:
    """Lets a disk fetch from all runs at once what `gather` will read from one after the other."""
    store = store_for(job.scratch)
    for run in runs:
        parts = (run.rows_at, run.frames_at)
        store.expect(run.path, [range(at(framing, bins.start), at(framing, bins.stop)) for at in parts])


def gather(job: Job, framing: Framing, runs: Sequence[Run], bins: range, keep: slice = slice(None)) -> Block:
    """Merges the records that `runs` have in `bins`, and keeps a slice of them. Equal keys keep their order."""
    spans = np.array([[run.directory[bins.start], run.directory[bins.stop]] for run in runs], _ENTRY)
    record_at = offsets_of(np.diff(spans["records"])[:, 0]).tolist()
    byte_at = offsets_of(np.diff(spans["bytes"])[:, 0]).tolist()
    table = np.empty(record_at[-1], table_dtype(framing))
    frames = np.empty(byte_at[-1], np.uint8)

    def read(number: int) -> None:
        run, span, rows = runs[number], spans[number], table[record_at[number] : record_at[number + 1]]
        _read_checked(job, run.path, run.rows_at(framing, bins.start), bytes_of(rows), span["table_crc"])
        start = run.frames_at(framing, bins.start)
        _read_checked(job, run.path, start, frames[byte_at[number] : byte_at[number + 1]], span["frames_crc"])
        rows["id"] += np.uint32(run.first_id)

    store_for(job.scratch).map(read, np.flatnonzero(np.diff(record_at)).tolist())
    sizes = framing.sizes(table["lengths"])
    order = sort_keys(table["key"])[keep]
    offsets = offsets_of(sizes[order])
    merged = np.empty(offsets[-1], np.uint8)
    copy_runs(frames, offsets_of(sizes)[order], merged, offsets[:-1], sizes[order])
    return Block(table.take(order), merged, offsets)


def sort_keys(keys: np.ndarray) -> np.ndarray:
    """A stable argsort. Keys repeat only when a user's step repeats records, so the fast sort nearly always does."""
    keys = np.ascontiguousarray(keys)
    order = np.argsort(keys)
    return order if np.diff(keys[order]).all() else np.argsort(keys, kind="stable")
