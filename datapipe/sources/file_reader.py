"""What the reader of one file format is given, and what it gives."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import IO, Protocol

from datapipe._core.notices import some
from datapipe._core.ragged import Column
from datapipe.format.schema import MAX_RECORD_BYTES, Field, Schema
from datapipe.sources.source import SLAB_BYTES
from datapipe.sources.syntax import FieldSpec
from datapipe.sources.values import Findings

PACKING, UNITS = "packing attributes", "units"  # topics of legends
SERIES_FLAG = "--series"
_MOST_KEPT_ENTRIES = 16


@dataclass(frozen=True)
class FileLimits:
    """Sizes at which reading takes another path. Tests give small ones, so that small files take every path.

    Attributes:
        slab_bytes: about how large a slab is, with at most `slab_rows` records.
        record_bytes: above this a record is bad, and is not read.
        task_bytes: about how large a task is. By default it depends on the whole source.
        direct_chunk_bytes: from this size on, libdeflate saves more than Python costs for each chunk.
        band_bytes: how many decompressed or transposed bytes of one dataset may be held.
        sampled_groups: how many groups decide a field's type.
    """

    slab_bytes: int = SLAB_BYTES
    slab_rows: int = 1 << 16
    record_bytes: int = MAX_RECORD_BYTES
    task_bytes: int | None = None
    direct_chunk_bytes: int = 16 << 10
    band_bytes: int = 512 << 20
    sampled_groups: int = 16

    def oversize(self, size: int) -> tuple[str, str]:
        """The reason and the remedy for a record of this size."""
        reason = f"it has {size:,} bytes, above the limit of {self.record_bytes:,} for a record"
        return reason, "Cut it into shorter records"


@dataclass(frozen=True)
class FileOptions:
    """What holds for all files of a source.

    Attributes:
        quality_offset: the ASCII code of a FASTQ quality of 0. None is 33, for files that do not look like 64.
        marked_splits: whether a split has only the records that its file lists for it.
        follows_phred64: whether the files are appended to reads whose offset was 64.
        are_steps: whether the rows are the steps of series.
    """

    quality_offset: int | None = None
    marked_splits: bool = False
    limits: FileLimits = FileLimits()
    follows_phred64: bool = False
    are_steps: bool = False


@dataclass(frozen=True)
class Legend:
    """What a field's numbers stand for. Records can be joined only if their legends are equal.

    Attributes:
        field: the field's name.
        topic: what the entries are, in the plural, such as "genes".
        entries: in order.
        remedy: what to do if they differ, as a sentence without its full stop.
    """

    field: str
    topic: str
    entries: tuple[str, ...]
    remedy: str = ""

    def brief(self) -> "Legend":
        """As a manifest keeps it: a long list becomes its length and its checksum."""
        if len(self.entries) <= _MOST_KEPT_ENTRIES:
            return self
        checksum = hashlib.sha256(json.dumps(self.entries).encode()).hexdigest()[:16]
        return replace(self, entries=(f"{len(self.entries):,} with the checksum {checksum}",))


@dataclass
class FileInfo:
    """What can be known of a file before its records are read.

    Attributes:
        count: its records, or None if only reading it from start to end can tell.
        size: about how many bytes its records have when decoded.
        fields: the type of each field, by name.
        chunk_rows: tasks should start at multiples of this.
        least_rows: shorter tasks would decompress the same chunks again and again.
        linked: other files that hold some of its data.
        legends: what its numbers stand for, each after the path of its dataset.
        marked_runs: the rows of each split that the file lists itself, as `(start, stop)`.
        parted_groups: a group of records that is named for training, and one that is named as held out.
        packed: the fields whose values need `physical` and lack it, each with the attributes that say so.
        blocks: of each match whose rows are records, what the wildcards stand for, its name and its rows.
        notices: sentences for the user.
    """

    count: int | None
    size: int = 0
    fields: dict[str, Field] = field(default_factory=dict)
    chunk_rows: int = 1
    least_rows: int = 1
    linked: set[str] = field(default_factory=set)
    legends: list[tuple[str, Legend]] = field(default_factory=list)
    marked_runs: dict[str, list[tuple[int, int]]] = field(default_factory=dict)
    parted_groups: tuple[str, str] | None = None
    packed: dict[str, tuple[str, ...]] = field(default_factory=dict)
    blocks: list[tuple[str, str, int]] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


@dataclass
class RawRecords:
    """Records from the row `start` on, with each field's options applied, but not yet aligned or filtered.

    Attributes:
        columns: by field. One may be missing if every record is bad.
        findings: by field.
        groups: the HDF5 group of each record, if each has one.
        block: the HDF5 group that all the records are rows of, and the first record's row in it.
        lines: the first line of each record of a text file.
        linked: other files that these records were read from.
    """

    start: int
    count: int
    columns: dict[str, Column]
    findings: dict[str, Findings]
    groups: Sequence[str] = ()
    block: tuple[str, int] | None = None
    lines: Sequence[int] = ()
    linked: set[str] = field(default_factory=set)

    @classmethod
    def blank(cls, start: int, count: int, specs: Sequence[FieldSpec]) -> "RawRecords":
        return cls(start, count, {}, {spec.name: Findings() for spec in specs})


@dataclass
class Reading:
    """One way to convert a file.

    Attributes:
        left_out: the reason for each path that gives no field.
        hints: sentences for the user.
        options: further flags.
        result: what it gives. If this is empty, the reading is tried before it is offered.
    """

    fields: list[FieldSpec] = field(default_factory=list)
    splits: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    hints: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    result: str = ""

    def flags(self) -> list[str]:
        pairs = [*(("-f", str(spec)) for spec in self.fields), *(("--split", split) for split in self.splits)]
        return list(itertools.chain(*pairs, self.options))

    def notes(self) -> Iterator[str]:
        for reason in dict.fromkeys(self.left_out.values()):
            patterns = [pattern for pattern, own in self.left_out.items() if own == reason]
            yield f"Leaving out {some(patterns, 6)}: {reason}."
        yield from self.hints


@dataclass(frozen=True)
class Item:
    """Something that a file holds, as `datapipe inspect` lists it.

    Attributes:
        path: in the field syntax.
        shape: None along an axis whose size varies.
        size: about how many bytes it has.
        members: how many things the path stands for, if it has a wildcard.
        storage: its chunks and compression, in a few words.
    """

    path: str
    type: str
    shape: tuple[int | None, ...]
    size: int
    is_attribute: bool = False
    members: int | None = None
    storage: str = ""


@dataclass(frozen=True)
class Choice:
    """The readings of a file, likeliest first. Without a `doubt` there is one, or none if the file has no rows."""

    path: str
    readings: list[Reading]
    doubt: str | None = None
    items: Sequence[Item] = ()
    remarks: Sequence[str] = ()


class FileReader(Protocol):
    """A module that reads one format, or a few like ones. `files/formats.py` lists it under their names."""

    def sniff(self, path: str, file: IO[bytes], within: int) -> str | None:
        """The name of the file's format, if it is one of this reader's. It seeks no further than `within`."""

    def suggest(self, path: str, splits: list[str], several_files: bool, options: FileOptions) -> Choice:
        """How to read the file if the user names no fields. `splits` are those asked for, if any."""

    def listed_splits(self, path: str) -> tuple[list[str], list[str]]:
        """All the splits that the file lists itself, and those to take unasked."""

    def describe(self, path: str, specs: Sequence[FieldSpec], options: FileOptions) -> FileInfo:
        """Raises DataError if the file cannot give these fields."""

    def read(
        self,
        path: str,
        specs: Sequence[FieldSpec],
        schema: Schema,
        runs: list[range] | None,
        options: FileOptions,
    ) -> Iterator[RawRecords]:
        """The records in these runs of rows. There are no `runs` if `describe` gave no count."""
