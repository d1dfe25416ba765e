"""TFRecord frames of `tf.train.Example`, assembled and taken apart for many records at once.

A frame is `length (8 bytes) | its checksum (4) | Example | its checksum (4)`. Inside the Example come the
record id, the fixed-size fields and then the variable-length ones. Every varint that differs between records
is padded to five bytes, which protobuf allows. So where each value lies follows from the lengths alone.
"""

from collections.abc import Mapping

import numpy as np
from fastcrc.crc32 import iscsi as crc32c

from datapipe._core.ragged import Column, Ragged, bytes_of, cells, copy_runs
from datapipe.format.schema import Schema

_HEADER, _TRAILER, _WIDE = 12, 4, 5


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _wide_varints(values: np.ndarray) -> np.ndarray:
    """`[count, 5]` bytes."""
    x = values.astype("<u8")
    spread = np.full(len(x), 0x80808080, "<u8")
    for group in range(_WIDE):
        spread |= (x & np.uint64(127 << 7 * group)) << np.uint64(group)
    return spread.view(np.uint8).reshape(-1, 8)[:, :_WIDE]


def _entry(name: str, size: int, list_tag: bytes = b"\x0a") -> bytes:
    """A map entry of `Features`, up to its one value of `size` bytes."""
    head = b""
    for tag in (b"\x0a", list_tag, b"\x0a" + _varint(len(name)) + name.encode() + b"\x12", b"\x0a"):
        head = tag + _varint(len(head) + size) + head
    return head


def _wide_entries(name: str, sizes: np.ndarray) -> np.ndarray:
    """`_entry` for values of differing sizes, as rows of equal width."""
    blank = bytes(_WIDE)
    key = b"\x0a" + _varint(len(name)) + name.encode()
    template = b"\x0a" + blank + key + b"\x12" + blank + (b"\x0a" + blank) * 2
    heads = np.tile(np.frombuffer(template, np.uint8), (len(sizes), 1))
    width = len(template)
    for end in (1 + _WIDE, width - 2 * (1 + _WIDE), width - (1 + _WIDE), width):
        heads[:, end - _WIDE : end] = _wide_varints(sizes + (width - end))
    return heads


def _masked(checksums: np.ndarray) -> np.ndarray:
    """TFRecord's disguise of a CRC-32C."""
    return (((checksums >> 15) | (checksums << 17)) + np.uint32(0xA282EAD8)).astype("<u4")


def is_frame_header(head: bytes) -> bool:
    return _masked(np.array([crc32c(head[:8])], np.uint32)).tobytes() == head[8:_HEADER]


def _scatter(target: np.ndarray, at: np.ndarray, rows: np.ndarray) -> None:
    """Writes row `i` of an array to `target[at[i]:]`."""
    width = rows[:1].nbytes
    copy_runs(bytes_of(rows), np.arange(len(at)) * width, target, at, np.full(len(at), width))


def checksums_of(buffer: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The CRC-32C of each `buffer[start:stop]`."""
    view = buffer.data
    return np.array([crc32c(view[i:j]) for i, j in zip(starts.tolist(), stops.tolist())], np.uint32)


def first_mismatch(frames: np.ndarray, offsets: np.ndarray, checksums: np.ndarray) -> int | None:
    """The first of the frames between `offsets` whose CRC-32C is not as expected. Alters their first bytes.

    XOR-ing a frame's checksum into the four bytes after it puts the CRC's register back to its starting value,
    if the frame is sound. So one pass over all frames must end on the last one's checksum.
    """
    if not len(checksums):
        return None
    if len(frames) == offsets[-1]:
        seams = cells(frames, 4).view("<u4")
        seams[offsets[1:-1]] ^= checksums[:-1]
        if crc32c(frames.data) == checksums[-1]:
            return None
        seams[offsets[1:-1]] ^= checksums[:-1]
    return int(np.argmax(checksums_of(frames, offsets[:-1], offsets[1:]) != checksums))


class Framing:
    """Where the values of a schema lie in a frame.

    Throughout, `lengths` is `[records, variable-length fields]`, in positions.
    """

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._opening = bytes(_HEADER) + b"\x0a" + bytes(_WIDE) + _entry("record_id", _WIDE, b"\x1a")
        self._id_at = len(self._opening)
        self.id_in_example = self._id_at - _HEADER
        self._opening += bytes(_WIDE)
        at = len(self._opening)
        self.fixed_at: dict[str, int] = {}
        for field in schema:
            if not field.variable:
                self.fixed_at[field.name] = at + len(_entry(field.name, field.unit_bytes))
                at = self.fixed_at[field.name] + field.unit_bytes
        self._fixed_end = at
        self._units = np.array([field.unit_bytes for field in schema.variable_fields], np.int64)
        self._heads = [_wide_entries(f.name, np.zeros(1, np.int64)).size for f in schema.variable_fields]
        self.empty_size = at + sum(self._heads) + _TRAILER

    def lengths(self, columns: Mapping[str, Column]) -> np.ndarray:
        count = len(next(iter(columns.values())))
        ragged = [columns[field.name] for field in self.schema.variable_fields]
        rows = [column.lengths for column in ragged if isinstance(column, Ragged)]
        return np.array(rows, np.int64).reshape(len(rows), count).T

    def sizes(self, lengths: np.ndarray) -> np.ndarray:
        """The bytes of each frame."""
        return lengths.astype(np.int64, copy=False) @ self._units + self.empty_size

    def variable_at(self, starts: np.ndarray, lengths: np.ndarray) -> dict[str, np.ndarray]:
        """Where each variable-length value begins, in frames that begin at `starts`."""
        places = {}
        at = starts + self._fixed_end
        for column, (field, head) in enumerate(zip(self.schema.variable_fields, self._heads)):
            places[field.name] = at + head
            at = places[field.name] + lengths[:, column] * self._units[column]
        return places

    def write(self, columns: Mapping[str, Column], target: np.ndarray, starts: np.ndarray) -> None:
        """Writes frames into the bytes `target`. Their ids and last checksums are left to `seal`."""
        lengths = self.lengths(columns)
        example_sizes = self.sizes(lengths) - _HEADER - _TRAILER
        distinct, which = np.unique(example_sizes, return_inverse=True)
        openings = np.tile(np.frombuffer(self._opening, np.uint8), (len(distinct), 1))
        openings[:, :8] = bytes_of(distinct.astype("<u8")).reshape(-1, 8)
        checks = np.array(list(map(crc32c, distinct.astype("<u8").view("V8").tolist())), np.uint32)
        openings[:, 8:_HEADER] = bytes_of(_masked(checks)).reshape(-1, 4)
        openings[:, _HEADER + 1 : _HEADER + 1 + _WIDE] = _wide_varints(distinct - 1 - _WIDE)
        _scatter(target, starts, openings.take(which, axis=0))
        cells(target, _TRAILER)[starts + _HEADER + example_sizes] = np.void(bytes(_TRAILER))
        places = self.variable_at(starts, lengths)
        for field in self.schema:
            column = columns[field.name]
            if isinstance(column, Ragged):
                at, sizes = places[field.name], column.lengths * field.unit_bytes
                heads = _wide_entries(field.name, sizes)
                _scatter(target, at - heads.shape[1], heads)
                copy_runs(bytes_of(column.values), column.offsets[:-1] * field.unit_bytes, target, at, sizes)
            else:
                at, head = starts + self.fixed_at[field.name], _entry(field.name, field.unit_bytes)
                cells(target, len(head))[at - len(head)] = np.void(head)
                _scatter(target, at, column)

    def seal(self, frames: np.ndarray, offsets: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Completes the frames between `offsets`, and returns the checksum of each whole frame."""
        starts, stops = offsets[:-1], offsets[1:]
        _scatter(frames, starts + self._id_at, _wide_varints(ids))
        _scatter(frames, stops - _TRAILER, _masked(checksums_of(frames, starts + _HEADER, stops - _TRAILER)))
        return checksums_of(frames, starts, stops)

    def ids(self, frames: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """The record id that each frame holds."""
        groups = frames[starts[:, None] + (self._id_at + np.arange(_WIDE))] & 127
        return groups.astype(np.int64) @ (1 << 7 * np.arange(_WIDE))
