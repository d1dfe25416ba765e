"""What every kind of source file provides."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from datapipe._core.ragged import Column
from datapipe.format.schema import Field, Schema
from datapipe.sources.source import SLAB_BYTES as SLAB_BYTES
from datapipe.sources.source import too_large as too_large
from datapipe.sources.syntax import FieldSpec
from datapipe.sources.values.findings import Findings

SLAB_ROWS = 1 << 16


@dataclass
class Description:
    """What can be known of a file before its records are read.

    Attributes:
        count: its records, or None if only reading it from start to end can tell.
        size: about how many bytes its records have when decoded.
        chunk_rows: tasks should start at multiples of this.
        least_rows: shorter tasks would decompress the same chunks again and again.
        linked: other files that hold some of its data.
    """

    fields: list[Field]
    count: int | None
    size: int
    chunk_rows: int = 1
    least_rows: int = 1
    linked: set[str] = field(default_factory=set)
    notices: list[str] = field(default_factory=list)


@dataclass
class Reading:
    """Records from `start` on, with each field's options applied but not yet aligned or filtered."""

    start: int
    count: int
    columns: dict[str, Column]  # may be incomplete if every record is bad
    findings: dict[str, Findings]
    groups: Sequence[str] = ()
    lines: Sequence[int] = ()
    linked: set[str] = field(default_factory=set)  # other files that these records were read from


class FileReader(Protocol):
    """A module that reads one kind of file."""

    def describe(self, path: str, specs: Sequence[FieldSpec]) -> Description: ...

    def read(
        self, path: str, specs: Sequence[FieldSpec], schema: Schema, start: int, stop: int | None
    ) -> Iterator[Reading]: ...
