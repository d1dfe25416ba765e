"""Run files, the shuffle's spill: frames sorted by a 64-bit key, and readable by range of keys.

A file is a directory, a table with one row for each record, and the frames. The top bits of a key are its
*bin*. The directory says where each bin begins in both parts, and what their running checksums are there.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from datapipe._core.hashing import derive
from datapipe._core.ragged import bytes_of, copy_runs, offsets_of
from datapipe.beam_jobs.job import Job
from datapipe.format.framing import Framing, crc32c
from datapipe.storage import store_for

BIN_BITS = 10
BINS = 1 << BIN_BITS
_ENTRY = np.dtype([("bytes", "<i8"), ("records", "<u4"), ("table_crc", "<u4"), ("frames_crc", "<u4")])
_DIRECTORY_BYTES = (BINS + 1) * _ENTRY.itemsize + 4


@functools.lru_cache(maxsize=4)
def table_dtype(framing: Framing) -> np.dtype:
    """`id` counts from the run's first record in source order."""
    lengths = ("lengths", "<u4", (framing.length_columns,))
    return np.dtype([("key", "<u8"), ("id", "<u4"), ("file", "<u4"), ("row", "<u4"), lengths])


@dataclass(frozen=True)
class SortedRecords:
    """Records in the order of their keys. Frame `i` is `frames[offsets[i]:offsets[i + 1]]`."""

    table: np.ndarray
    frames: np.ndarray
    offsets: np.ndarray


@dataclass(frozen=True)
class RunEntry:
    """A run's name, and what to add to its ids."""

    name: str
    first_id: int


@dataclass(frozen=True)
class RunFile:
    """A run whose directory has been read."""

    path: str
    first_id: int
    directory: np.ndarray

    def rows_at(self, framing: Framing, first_bin: int) -> int:
        """Where in the file the table's rows of a bin begin."""
        return _DIRECTORY_BYTES + int(self.directory["records"][first_bin]) * table_dtype(framing).itemsize

    def frames_at(self, framing: Framing, first_bin: int) -> int:
        """Where in the file the frames of a bin begin."""
        return self.rows_at(framing, BINS) + int(self.directory["bytes"][first_bin])


def run_path(job: Job, name: str) -> str:
    """An object store spreads its load by name, and throttles names that follow each other. Hence the hash."""
    return job.spilled("runs", f"{derive(name) & 0xFFFF:04x}-{name}")


def write_run(path: str, records: SortedRecords) -> None:
    bins = (records.table["key"] >> np.uint64(64 - BIN_BITS)).astype(np.int64)
    edges = bins.searchsorted(np.arange(BINS + 1))
    table = bytes_of(records.table)
    directory = np.zeros(BINS + 1, _ENTRY)
    directory["records"] = edges
    directory["bytes"] = records.offsets[edges]
    directory["table_crc"] = _running_checksums(table, edges * records.table.itemsize)
    directory["frames_crc"] = _running_checksums(records.frames, directory["bytes"])
    head = directory.tobytes()
    with store_for(path).create(path) as file:
        file.writelines([head, crc32c(head).to_bytes(4, "little"), table.data, records.frames.data])


def _running_checksums(data: np.ndarray, edges: np.ndarray) -> list[int]:
    view, checksums = data.data, [0]
    for start, stop in pairwise(edges.tolist()):
        checksums.append(crc32c(view[start:stop], checksums[-1]))
    return checksums


def open_runs(job: Job, entries: Sequence[RunEntry]) -> list[RunFile]:
    """Reads the directories of runs."""

    def open_run(entry: RunEntry) -> RunFile:
        path = run_path(job, entry.name)
        head = np.zeros(_DIRECTORY_BYTES, np.uint8)
        _read(job, path, 0, head)
        if crc32c(head[:-4].data) != head[-4:].view("<u4")[0]:
            raise job.start_over(path)
        return RunFile(path, entry.first_id, head[:-4].view(_ENTRY))

    return store_for(job.scratch).map(open_run, entries)


def bin_places(runs: Sequence[RunFile], first_place: int) -> np.ndarray:
    """The place in the final order at which each bin of these runs begins, and at which the last one ends."""
    return np.array([run.directory["records"] for run in runs], np.int64).sum(axis=0) + first_place


def _read(job: Job, path: str, start: int, target: np.ndarray) -> None:
    try:
        size = store_for(path).read_into(path, start, target)
    except FileNotFoundError:
        raise job.start_over(path, "is a working file, and missing") from None
    if size != len(target):
        raise job.start_over(path)


def _read_checked(job: Job, path: str, start: int, target: np.ndarray, checksums: np.ndarray) -> None:
    """`checksums` are the running ones before and after these bytes."""
    _read(job, path, start, target)
    if crc32c(target.data, int(checksums[0])) != checksums[1]:
        raise job.start_over(path)


def read_ahead(job: Job, framing: Framing, runs: Sequence[RunFile], bins: range) -> None:
    """Lets a disk fetch from all runs at once what `merge_runs` will read from one after the other."""
    store = store_for(job.scratch)
    for run in runs:
        rows = range(run.rows_at(framing, bins.start), run.rows_at(framing, bins.stop))
        frames = range(run.frames_at(framing, bins.start), run.frames_at(framing, bins.stop))
        store.expect(run.path, [rows, frames])


def merge_runs(
    job: Job, framing: Framing, runs: Sequence[RunFile], bins: range, keep: slice = slice(None)
) -> SortedRecords:
    """Merges the records that `runs` have in `bins`, and keeps a slice of them. Equal keys keep their order."""
    ends = np.array([[run.directory[bins.start], run.directory[bins.stop]] for run in runs], _ENTRY)
    record_at = offsets_of(np.diff(ends["records"])[:, 0]).tolist()
    byte_at = offsets_of(np.diff(ends["bytes"])[:, 0]).tolist()
    table = np.empty(record_at[-1], table_dtype(framing))
    frames = np.empty(byte_at[-1], np.uint8)

    def read(number: int) -> None:
        run, run_ends = runs[number], ends[number]
        rows = table[record_at[number] : record_at[number + 1]]
        run_frames = frames[byte_at[number] : byte_at[number + 1]]
        _read_checked(job, run.path, run.rows_at(framing, bins.start), bytes_of(rows), run_ends["table_crc"])
        _read_checked(job, run.path, run.frames_at(framing, bins.start), run_frames, run_ends["frames_crc"])
        rows["id"] += np.uint32(run.first_id)

    store_for(job.scratch).map(read, np.flatnonzero(np.diff(record_at)).tolist())
    sizes = framing.sizes(table["lengths"])
    order = sort_keys(table["key"])[keep]
    offsets = offsets_of(sizes[order])
    merged = np.empty(offsets[-1], np.uint8)
    copy_runs(frames, offsets_of(sizes)[order], merged, offsets[:-1], sizes[order])
    return SortedRecords(table.take(order), merged, offsets)


def sort_keys(keys: np.ndarray) -> np.ndarray:
    """A stable argsort. Keys repeat only when a user's step repeats records, so the fast sort nearly always does."""
    keys = np.ascontiguousarray(keys)
    order = np.argsort(keys)
    return order if np.diff(keys[order]).all() else np.argsort(keys, kind="stable")
