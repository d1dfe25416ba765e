"""Reading windows of a long record without reading all of it again for each.

A record has one checksum, so it is first read whole and checked. That read leaves a table of checksums along
each long value, against which a window can later be checked by itself. Values that are short, or that cannot be
read in part because they are compressed, are kept in memory instead.
"""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from datapipe._core.lru import LruCache
from datapipe._core.notices import warn
from datapipe._core.ragged import offsets_of
from datapipe._core.threads import ForkSafeLock
from datapipe.dataset.frames import FrameReader, Values, Window
from datapipe.dataset.ranges import RangeReader, Ranges
from datapipe.format.framing import crc32c
from datapipe.format.schema import Field

_LONG_BYTES = 64 << 10
_KEPT_VALUE_BYTES = 4096
_SMALLEST_CHUNK = 256
_LARGE_CHUNK = 4096
_ENTRY_BYTES = 1024  # about what Python needs for a record's objects
_BUDGET = min(4 << 30, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4)


class ChecksumTable(NamedTuple):
    """A value of `size` bytes from byte `start` of a shard, and the CRC-32C of its first 0, 1, 2, ... chunks."""

    shard: int
    start: int
    size: int
    chunk: int
    checksums: np.ndarray

    @classmethod
    def of(cls, value: np.ndarray, shard: int, start: int, window_bytes: int) -> "ChecksumTable":
        """Chunks end where windows do, so that consecutive windows read no byte twice."""
        chunk = window_bytes * -(-_SMALLEST_CHUNK // window_bytes)
        while chunk > _LARGE_CHUNK and chunk % 2 == 0:
            chunk //= 2
        view = value.data
        checksums = np.zeros(-(-len(value) // chunk) + 1, np.uint32)
        checksum = 0
        for number, at in enumerate(range(0, len(value), chunk), 1):
            checksum = checksums[number] = crc32c(view[at : at + chunk], checksum)
        return cls(shard, start, len(value), chunk, checksums)

    @property
    def nbytes(self) -> int:
        return self.checksums.nbytes

    def cover(self, first: int, size: int) -> range:
        """The bytes of the value that must be read to check `size` of them from `first`."""
        stop = -(-(first + size) // self.chunk) * self.chunk
        return range(first - first % self.chunk, min(stop, self.size))

    def matches(self, covered: range, data: memoryview) -> bool:
        before = self.checksums.item(covered.start // self.chunk)
        return bool(crc32c(data, before) == self.checksums.item(-(-covered.stop // self.chunk)))


LongRecord = dict[str, np.ndarray | ChecksumTable]
"""For each field, its plain bytes or a table to check them by."""


def _size_of(record: LongRecord) -> int:
    return _ENTRY_BYTES + sum(value.nbytes for value in record.values())


class LongRecordReader:
    """Safe in several threads."""

    def __init__(self, frames: FrameReader) -> None:
        self._frames = frames
        self._cache = LruCache[LongRecord](_BUDGET)
        self._lock = ForkSafeLock()

    def which_are_long(self, ids: np.ndarray, windows: Mapping[str, Window]) -> np.ndarray:
        """A mask of the records that are large, and more than two windows long."""
        framing = self._frames.framing
        lengths = self._frames.lengths(self._frames.index.positions.take(ids))
        several_windows = np.zeros(len(ids), bool)
        for name, window in windows.items():
            several_windows |= framing.rows(framing.schema[name], lengths) > 2 * window.limit
        return several_windows & (framing.plain_sizes(lengths) >= _LONG_BYTES)

    def read(
        self, ids: np.ndarray, fields: Sequence[Field], windows: Mapping[str, Window], reader: RangeReader
    ) -> dict[str, Values]:
        lengths = self._frames.lengths(self._frames.index.positions.take(ids))
        whole = {field.name: self._frames.framing.rows(field, lengths) for field in fields}
        first = {name: np.zeros(len(ids), np.int64) for name in whole}
        first |= {name: window.first for name, window in windows.items()}
        count = whole | {name: window.count for name, window in windows.items()}
        records = self._records(ids, fields, windows, reader)
        values = {}
        for field in fields:
            name = field.name
            sizes = count[name] * field.unit_bytes
            sources = [records[record_id][name] for record_id in ids.tolist()]
            parts = self._parts(
                ids, sources, (first[name] * field.unit_bytes).tolist(), sizes.tolist(), reader
            )
            buffer = np.frombuffer(bytearray().join(parts), np.uint8)
            values[name] = Values(buffer, offsets_of(sizes)[:-1], count[name])
        return values

    def _records(
        self, ids: np.ndarray, fields: Sequence[Field], windows: Mapping[str, Window], reader: RangeReader
    ) -> dict[int, LongRecord]:
        """By id. A record that is not in the cache is read whole, by one thread, while the others wait for it."""
        limits = {name: window.limit for name, window in windows.items()}
        shape = tuple((field.name, limits.get(field.name)) for field in fields)
        with self._lock:
            cached = {record_id: self._cache.get((record_id, shape)) for record_id in set(ids.tolist())}
            records = {record_id: record for record_id, record in cached.items() if record is not None}
            missing = np.array(sorted(cached.keys() - records.keys()), np.int64)
            positions = self._frames.index.positions.take(missing)
            was_enough = not self._cache.has_forgotten
            for chunk in self._frames.chunks(positions, fields):
                found = self._read_whole(positions[chunk], fields, limits, reader)
                for record_id, record in zip(missing[chunk].tolist(), found):
                    self._cache.add((record_id, shape), record, _size_of(record))
                    records[record_id] = record
            if was_enough and self._cache.has_forgotten:
                self._warn_of_rereading(fields)
        return records

    def _warn_of_rereading(self, fields: Sequence[Field]) -> None:
        names = [field.name for field in fields if field.compressed]
        if names:
            warn(
                f"The long records of {self._frames.folder} take more than {_BUDGET / 2**30:.1f} GiB with "
                f"{', '.join(names)} inflated, so a whole record may be read again for each of its windows. "
                "Convert the dataset without --compress."
            )

    def _read_whole(
        self, positions: np.ndarray, fields: Sequence[Field], limits: Mapping[str, int], reader: RangeReader
    ) -> list[LongRecord]:
        frames = self._frames.read(positions, reader)
        values = self._frames.values(frames, fields)
        records: list[LongRecord] = [{} for _ in positions]
        for field in fields:
            buffer, starts, lengths = values[field.name]
            for number, record in enumerate(records):
                value = buffer[starts[number] : starts[number] + lengths[number] * field.unit_bytes]
                if field.compressed or len(value) <= _KEPT_VALUE_BYTES:
                    # A view would keep the rest of the buffer alive.
                    record[field.name] = value if len(value) == len(buffer) else value.copy()
                    continue
                shard = int(frames.ranges.shards[number])
                start = int(frames.ranges.starts[number] + starts[number] - frames.starts[number])
                window_bytes = limits[field.name] * field.unit_bytes if field.name in limits else len(value)
                record[field.name] = ChecksumTable.of(value, shard, start, window_bytes)
        return records

    def _parts(
        self,
        ids: np.ndarray,
        sources: list[np.ndarray | ChecksumTable],
        firsts: list[int],
        sizes: list[int],
        reader: RangeReader,
    ) -> list[memoryview]:
        """`sizes[i]` bytes from byte `firsts[i]` of each value."""
        parts = [memoryview(b"")] * len(sources)
        stored = []
        for number, source in enumerate(sources):
            if isinstance(source, np.ndarray):
                parts[number] = source.data[firsts[number] : firsts[number] + sizes[number]]
            elif sizes[number]:
                stored.append((number, source, source.cover(firsts[number], sizes[number])))
        if not stored:
            return parts
        ranges = Ranges(
            shards=np.array([table.shard for _, table, _ in stored]),
            starts=np.array([table.start + covered.start for _, table, covered in stored]),
            offsets=offsets_of(np.array([len(covered) for _, _, covered in stored])),
        )
        buffer = reader.read(ranges).data
        for (number, table, covered), offset in zip(stored, ranges.offsets.tolist()):
            data = buffer[offset : offset + len(covered)]
            if not table.matches(covered, data):
                raise self._frames.damage(table.shard, ids[number], table.start + covered.start)
            skipped = firsts[number] - covered.start
            parts[number] = data[skipped : skipped + sizes[number]]
        return parts
