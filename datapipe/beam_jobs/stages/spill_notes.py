"""A spill is what one worker writes at once: a run for each split, and a note of what went into them.

Spills are named so that they sort in source order.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from datapipe.beam_jobs.job.state import Job
from datapipe.format.schema import Schema
from datapipe.sources.slab import SkippedRecord
from datapipe.sources.tally import Tally
from datapipe.storage import store_for

_NOTES_AT_ONCE = 256


@dataclass(frozen=True)
class RunSize:
    records: int
    bytes: int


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


def note_path(job: Job, spill: str) -> str:
    return job.spilled("notes", spill)


def run_name(spill: str, split: str) -> str:
    return f"{spill}.{split}"


def load_notes(job: Job, spills: Sequence[str]) -> Iterator[SpillNote]:
    store = store_for(job.scratch)
    for start in range(0, len(spills), _NOTES_AT_ONCE):
        paths = [note_path(job, spill) for spill in spills[start : start + _NOTES_AT_ONCE]]
        yield from store.map(lambda path: job.load(SpillNote, path), paths)
