"""Reading whole records, each checked against the index, and taking their values out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from datapipe._core.ragged import Column, Ragged, bytes_of, copy_runs, offsets_of
from datapipe.dataset.ranges import LocalReader, RangeReader, Ranges
from datapipe.format.framing import BadStreamError, Framing, first_mismatch, inflate
from datapipe.format.index import Index, runs_within
from datapipe.format.manifest import DamageError, Split
from datapipe.format.schema import Field
from datapipe.storage import is_remote, join
from datapipe.storage.store import CONNECTIONS, REQUEST_BYTES

_LOCAL_CHUNK_BYTES = 4 << 20
_REMOTE_CHUNK_BYTES = CONNECTIONS * REQUEST_BYTES
_MOST_CHUNK_RECORDS = 1 << 18
UNREAD = np.zeros(0, np.uint8)
"""The buffer of values that a `Fetch` reads later."""
Fetch: TypeAlias = Callable[[int, int], tuple[np.ndarray, int]]
"""Gives the checked bytes of the records from a first up to a stop, and the byte of all at which those begin."""


@dataclass(frozen=True)
class Window:
    """The rows to read of a variable-length field: `count[i]` of them from `first[i]`, in record `i`.

    `limit` is the rows of a full window. Windows that start at multiples of it are the cheapest to check.
    """

    first: np.ndarray
    count: np.ndarray
    limit: int

    def part(self, records: np.ndarray) -> "Window":
        return Window(self.first[records], self.count[records], self.limit)


class Values(NamedTuple):
    """One field of some records, checked and uncompressed.

    Attributes:
        buffer: uint8. Other fields may share it.
        starts: the byte of `buffer` at which each value begins.
        lengths: the rows of each value, or 1 if the field is of fixed size.
    """

    buffer: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    def to_column(self, field: Field) -> Column:
        """A copy of the values: `[records, *shape]`, or ragged if the field is of variable length."""
        offsets = offsets_of(self.lengths)
        unit = field.unit_bytes
        rows = np.empty((offsets[-1], *field.unit_shape), field.dtype)
        copy_runs(self.buffer, self.starts, bytes_of(rows), offsets[:-1] * unit, self.lengths * unit)
        return Ragged(rows, offsets) if field.variable else rows


LaterReader: TypeAlias = Callable[[np.ndarray], tuple[dict[str, Values], Fetch]]
"""Takes ids. The bytes then pass through the processor's cache once, just before they are padded."""


class Frames(NamedTuple):
    """The checked frames of some records, back to back. A frame's first four bytes are not as stored."""

    buffer: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray  # as `Framing` takes them
    ids: np.ndarray
    ranges: Ranges  # where they are stored


class FrameReader:
    """Finds records' frames by the index, checks them, and takes their values out."""

    def __init__(self, folder: str, split: Split, framing: Framing, index: Index) -> None:
        self.folder = folder
        self.split = split
        self.framing = framing
        self.index = index
        self._chunk_bytes = _REMOTE_CHUNK_BYTES if is_remote(folder) else _LOCAL_CHUNK_BYTES

    def path(self, shard: int) -> str:
        return join(self.folder, self.split.shards[shard].name)

    def lengths(self, positions: np.ndarray) -> np.ndarray:
        """The lengths of the records at these stored positions, as `Framing` takes them."""
        return self.index.rows.take(positions)["lengths"].astype(np.int64)

    def chunks(self, positions: np.ndarray, fields: Sequence[Field]) -> Iterator[slice]:
        """Cuts `positions` into runs that take a few megabytes with these fields inflated, or one larger record."""
        for start in range(0, len(positions), _MOST_CHUNK_RECORDS):
            lengths = self.lengths(positions[start : start + _MOST_CHUNK_RECORDS])
            sizes = self.framing.sizes(lengths)
            for field in fields:
                if field.compressed:
                    sizes += self.framing.rows(field, lengths) * field.unit_bytes
            for run in runs_within(sizes, self._chunk_bytes):
                yield slice(start + run.start, start + run.stop)

    def read(self, positions: np.ndarray, reader: RangeReader) -> Frames:
        """The records at these stored positions."""
        frames, checksums = self._find(positions)
        buffer = reader.read(frames.ranges)
        self._check(frames, checksums, 0, buffer, frames.ranges.offsets)
        return frames._replace(buffer=buffer)

    def read_later(self, positions: np.ndarray, reader: LocalReader) -> tuple[Frames, Fetch]:
        """Frames without their bytes, and the function that reads and checks some of them."""
        frames, checksums = self._find(positions)
        read, offsets = reader.prepare(frames.ranges), frames.ranges.offsets

        def fetch(first: int, stop: int) -> tuple[np.ndarray, int]:
            buffer, origin = read(first, stop), int(offsets[first])
            self._check(frames, checksums[first:stop], first, buffer, offsets[first : stop + 1] - origin)
            return buffer, origin

        return frames, fetch

    def _find(self, positions: np.ndarray) -> tuple[Frames, np.ndarray]:
        rows = self.index.rows.take(positions)
        lengths = rows["lengths"].astype(np.int64)
        offsets = offsets_of(self.framing.sizes(lengths))
        ranges = Ranges(self.index.shard_of(positions), rows["offset"].astype(np.int64), offsets)
        return Frames(UNREAD, offsets[:-1], lengths, rows["id"], ranges), rows["checksum"]

    def _check(
        self, frames: Frames, checksums: np.ndarray, first: int, buffer: np.ndarray, offsets: np.ndarray
    ) -> None:
        wrong = first_mismatch(buffer, offsets, checksums)
        if wrong is not None:
            at = first + wrong
            raise self.damage(frames.ranges.shards[at], frames.ids[at], frames.ranges.starts[at])

    def damage(self, shard: int, record_id: int, byte: int) -> DamageError:
        """The error for bytes that fail their checksum. A shard of the wrong size is the likelier cause."""
        self.split.shards[shard].check_size(self.folder)
        return DamageError(
            f"{self.path(shard)} is damaged or swapped: record {record_id}, at byte {byte:,}, fails its checksum"
        )

    def values(self, frames: Frames, fields: Sequence[Field]) -> dict[str, Values]:
        """Only the given fields are inflated."""
        framing = self.framing
        places = framing.variable_at(frames.starts, frames.lengths)
        values = {}
        for field in fields:
            name = field.name
            rows = framing.rows(field, frames.lengths)
            if field.compressed:
                values[name] = self._inflate(frames, field, places[name], rows)
            elif field.variable:
                values[name] = Values(frames.buffer, places[name], rows)
            else:
                values[name] = Values(frames.buffer, frames.starts + framing.fixed_at[name], rows)
        return values

    def _inflate(self, frames: Frames, field: Field, starts: np.ndarray, rows: np.ndarray) -> Values:
        sizes = rows * field.unit_bytes
        try:
            buffer = inflate(frames.buffer, starts, self.framing.stored_sizes(field, frames.lengths), sizes)
        except BadStreamError as error:
            path = self.path(frames.ranges.shards[error.place])
            raise DamageError(f"{path} is damaged: {error.describe(field.name, frames.ids)}") from error
        return Values(buffer, offsets_of(sizes)[:-1], rows)
