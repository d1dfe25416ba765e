"""What a conversion needs of whatever gives it records."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from datapipe.errors import DataError, UsageError
from datapipe.format.schema import Schema
from datapipe.format.series import Layout
from datapipe.sources.slab import Slab, too_large
from datapipe.storage import store_for

__all__ = ["SLAB_BYTES", "Input", "Source", "Stamp", "check_unchanged", "stamp_of", "too_large"]

# Small enough for a slab's temporaries to stay in the processor's cache and be reused by the allocator.
SLAB_BYTES = 4 << 20
_RECORD_OVERHEAD = 128  # bytes of framing, and of the shuffle's keys and offsets

Stamp = list[int | str]
"""A file's size and version. It is empty if there is no such file."""


@dataclass(frozen=True)
class Input:
    """A file whose rows become records. Its place in `Source.inputs` is its number in the dataset's index.

    Attributes:
        path: what the dataset names as its records' origin.
        split: the split that it is read for.
        count: its records, or None if only reading it from start to end can tell.
        size: about how many bytes its records have when decoded.
    """

    path: str
    split: str
    count: int | None
    size: int

    @property
    def weight(self) -> int:
        """The bytes that converting it takes in memory."""
        return self.size + _RECORD_OVERHEAD * (self.count or 0)


class Source(ABC):
    """Records in a fixed order, cut into tasks that any worker can read on its own.

    A subclass is a frozen dataclass, and has a line in `datapipe.sources.registry`. Workers get its fields as JSON.
    These include the files' stamps, so that they change whenever the records may.

    Attributes:
        kind: its name in the registry.
        schema: the fields of every slab.
        inputs: the files that the records' rows belong to. A source may read others beside them.
        layout: of its series, if the records are their pieces. They then come in the order of `Layout.pieces`.
    """

    kind: ClassVar[str]
    schema: Schema
    inputs: Sequence[Input]
    layout: Layout | None = None

    @property
    def splits(self) -> list[str]:
        """Every split that a slab may have."""
        return list(dict.fromkeys(file.split for file in self.inputs))

    @property
    def worker_paths(self) -> list[str]:
        """The files that workers must be able to reach."""
        return [file.path for file in self.inputs]

    @property
    def size(self) -> int:
        """About how many bytes of work there are."""
        return sum(file.size for file in self.inputs)

    @property
    def task_bytes(self) -> int:
        """Enough tasks for many cores. Huge jobs get larger ones, since the shuffle reads from each."""
        weight = sum(file.weight for file in self.inputs)
        if weight > 64 << 30:
            return 128 << 20
        return min(max(weight // 32, 2 << 20), 32 << 20)

    @property
    @abstractmethod
    def task_count(self) -> int:
        """The number of tasks. It never depends on the workers."""

    def prepare(self, folder: str) -> "Source":
        """Puts what all tasks need into a folder that every worker sees, and gives the source that reads it there.

        It runs before any `read`, and may be repeated.
        """
        return self

    @abstractmethod
    def read(self, task: int, skip_bad_records: bool = False) -> Iterator[Slab]:
        """The records of one task.

        Over all tasks in turn, `(slab.file_number, slab.notes.first_row)` rises.

        Args:
            task: from 0 to `task_count - 1`.
            skip_bad_records: whether a bad record is listed in its slab's notes instead of raising DataError.
        """

    def place_of(self, file_number: int, row: int) -> str:
        """Where a record comes from, for messages."""
        return f"{self.inputs[file_number].path} row {row}"

    def options(self) -> dict[str, Any] | None:
        """What a manifest keeps so that `reopen` can give these records again, or None if nothing can."""
        return None

    @classmethod
    def reopen(cls, options: Mapping[str, Any]) -> "Source":
        """Opens the files anew, as they are now."""
        raise UsageError(f"A source of the kind {cls.kind} cannot be read again. Leave out --source.")

    def only(self, names: Collection[str]) -> "Source":
        """The same records with at least these fields. A source that reads faster without the rest drops them."""
        return self


def stamp_of(path: str) -> Stamp:
    stat = store_for(path).stat(path)
    return [] if stat is None else [stat.size, stat.version]


def check_unchanged(stamps: Mapping[str, Stamp]) -> None:
    for path, stamp in stamps.items():
        if stamp_of(path) != stamp:
            raise DataError(f"{path} changed or vanished during the conversion. Run the command again.")
