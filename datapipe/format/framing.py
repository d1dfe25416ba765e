"""TFRecord frames of `tf.train.Example`, assembled and taken apart for many records at once, and their compression.

A frame is `length (8 bytes) | its checksum (4) | Example | its checksum (4)`. Inside the Example come the
record id, the values of fixed size and then those whose size varies. Every varint that differs between records
is padded to five bytes, which protobuf allows. So where each value lies follows from the lengths alone.

A compressed field has a zlib stream for each value, so any record can be read without its neighbours.
"""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

import deflate
import numpy as np
from fastcrc.crc32 import iscsi as crc32c

from datapipe._core.arrays import aligned_bytes
from datapipe._core.ragged import Column, Ragged, bytes_of, cells, copy_runs, offsets_of
from datapipe._core.threads import parallel_map
from datapipe.format.schema import Field, Schema

_HEADER = 12
_TRAILER = 4
_WIDE = 5  # the bytes of a padded varint
_SHORT_BYTES = 4096  # below this, a call from Python for each value costs more than the work on its bytes
_FIRST_FIELD = b"\x0a"  # the tag of a message's first field, such as a Feature's bytes_list
_SECOND_FIELD = b"\x12"
_INT64_LIST = b"\x1a"
_LEVEL = 1  # on coverage tracks, higher levels take several times as long and save a few percent
_WORTHWHILE_SHARE = 0.9
_GREATEST_RATIO = 1032  # two bits for 258 bytes: no stream inflates by more
_OVERHEAD_BYTES = 32  # about what a stream adds to its Example and to the index
_SAMPLE_BYTES = 4 << 20
_THREAD_BYTES = 1 << 19  # a thread pays for itself from about this much work
_THREADED_VALUE_BYTES = 4096  # smaller values spend their time in Python, where threads only hinder
_MOST_THREADS = 8


@dataclass(frozen=True)
class Streams:
    """One compressed field of several records: the zlib stream of each value, and the rows that it holds."""

    data: Ragged
    lengths: np.ndarray

    def __len__(self) -> int:
        return len(self.data)


StoredColumn = Column | Streams


def _varint(value: int) -> bytes:
    if value < 128:
        return bytes([value])
    return bytes([value & 127 | 128]) + _varint(value >> 7)


def _wide_varints(values: np.ndarray) -> np.ndarray:
    """`[count, 5]` bytes."""
    values = values.astype("<u8")
    spread = np.full(len(values), 0x80808080, "<u8")
    for group in range(_WIDE):
        spread |= (values & np.uint64(127 << 7 * group)) << np.uint64(group)
    return spread.view(np.uint8).reshape(-1, 8)[:, :_WIDE]


def _key(name: str) -> bytes:
    return _FIRST_FIELD + _varint(len(name)) + name.encode()


def _entry(name: str, size: int, list_tag: bytes = _FIRST_FIELD) -> bytes:
    """A map entry of `Features`, up to its one value of `size` bytes."""
    head = b""
    for tag in (_FIRST_FIELD, list_tag, _key(name) + _SECOND_FIELD, _FIRST_FIELD):  # from the inside out
        head = tag + _varint(len(head) + size) + head
    return head


def _wide_entries(name: str, sizes: np.ndarray) -> np.ndarray:
    """`_entry` for values of differing sizes, as rows of equal width."""
    blank = bytes(_WIDE)
    template = _FIRST_FIELD + blank + _key(name) + _SECOND_FIELD + blank + (_FIRST_FIELD + blank) * 2
    heads = np.tile(np.frombuffer(template, np.uint8), (len(sizes), 1))
    width = len(template)
    for end in (1 + _WIDE, width - 2 * (1 + _WIDE), width - (1 + _WIDE), width):
        heads[:, end - _WIDE : end] = _wide_varints(sizes + (width - end))
    return heads


@functools.lru_cache(maxsize=64)
def _short_entries(name: str) -> np.ndarray:
    """`_wide_entries` for every short size, to look up."""
    return _wide_entries(name, np.arange(_SHORT_BYTES))


def _masked(checksums: np.ndarray) -> np.ndarray:
    """TFRecord's disguise of a CRC-32C."""
    return (((checksums >> 15) | (checksums << 17)) + np.uint32(0xA282EAD8)).astype("<u4")


def is_frame_header(head: bytes) -> bool:
    """Whether these first bytes of a file are a TFRecord's length with its checksum."""
    return _masked(np.array([crc32c(head[:8])], np.uint32)).tobytes() == head[8:_HEADER]


def _scatter(target: np.ndarray, at: np.ndarray, rows: np.ndarray) -> None:
    """Writes row `i` of an array to `target[at[i]:]`."""
    width = rows[:1].nbytes
    if 0 < width < _SHORT_BYTES:
        cells(target, width)[at] = bytes_of(rows).view(f"V{width}")
    else:
        copy_runs(bytes_of(rows), np.arange(len(at)) * width, target, at, np.full(len(at), width))


def _stamp(target: np.ndarray, at: np.ndarray, data: bytes) -> None:
    """Writes the same bytes to `target[at[i]:]`, for every `i`."""
    cells(target, len(data))[at] = np.void(data)


def checksums_of(buffer: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The CRC-32C of each `buffer[start:stop]`."""
    view = buffer.data
    return np.array([crc32c(view[i:j]) for i, j in zip(starts.tolist(), stops.tolist())], np.uint32)


@functools.cache
def _header_effects() -> np.ndarray:
    """For each short Example's size, what to XOR into its CRC to get that of its frame's header and itself.

    A CRC is linear, so this is the same for all Examples of a size.
    """
    sizes = np.arange(_SHORT_BYTES, dtype="<u8").view("V8").tolist()
    guards = _masked(np.array([crc32c(size) for size in sizes], np.uint32)).view("V4").tolist()
    headers = [size + guard for size, guard in zip(sizes, guards)]
    return np.array([crc32c(head + bytes(n)) ^ crc32c(bytes(n)) for n, head in enumerate(headers)], np.uint32)


@functools.cache
def _byte_effects() -> np.ndarray:
    """`[4, 256]`: what each value of each of four bytes XORs into their CRC."""
    words = [[(value << 8 * place).to_bytes(4, "little") for value in range(256)] for place in range(4)]
    return np.array([[crc32c(word) ^ crc32c(bytes(4)) for word in row] for row in words], np.uint32)


def _continued(checksums: np.ndarray, words: np.ndarray) -> np.ndarray:
    """Each CRC, carried on over the four bytes of its word. That is the CRC of the two XORed."""
    mixed = (checksums ^ words).astype("<u4").view(np.uint8).reshape(-1, 4)
    result = np.full(len(words), crc32c(bytes(4)), np.uint32)
    for place, effects in enumerate(_byte_effects()):
        result ^= effects.take(mixed[:, place])
    return result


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


def _rows_of(column: StoredColumn) -> np.ndarray:
    assert isinstance(column, Ragged | Streams), "a variable-length field needs a ragged column"
    return column.lengths


def _stream_sizes(field: Field, column: StoredColumn) -> np.ndarray:
    """A column that has yet to be compressed counts with its plain size."""
    if isinstance(column, Streams):
        return column.data.lengths
    if isinstance(column, Ragged):
        return column.lengths * field.unit_bytes
    return np.full(len(column), field.unit_bytes)


class Framing:
    """Where the values of a schema lie in a frame.

    Throughout, `lengths` is `[records, length_columns]`. It has the rows of each variable-length field, and
    then the bytes of each compressed field's stream.

    Attributes:
        compressed_fields: in schema order.
        fixed_at: where in a frame each value of fixed size begins.
        empty_size: the bytes of a frame whose lengths are all 0.
        id_in_example: where in an Example the five bytes of the record id begin.
    """

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.compressed_fields = [field for field in schema if field.compressed]
        variable = schema.variable_fields
        self.length_columns = len(variable) + len(self.compressed_fields)
        self._rows_column = {field.name: column for column, field in enumerate(variable)}
        self._stream_column = {
            field.name: column for column, field in enumerate(self.compressed_fields, len(variable))
        }
        self._units = np.ones(self.length_columns, np.int64)
        self._units[: len(variable)] = [0 if field.compressed else field.unit_bytes for field in variable]

        before_id = bytes(_HEADER) + _FIRST_FIELD + bytes(_WIDE) + _entry("record_id", _WIDE, _INT64_LIST)
        self._id_at = len(before_id)
        self.id_in_example = self._id_at - _HEADER
        self._opening = before_id + bytes(_WIDE)

        at = len(self._opening)
        self.fixed_at: dict[str, int] = {}
        self._length_at: dict[str, int] = {}
        for field in schema:
            if field.variable and field.compressed:
                self._length_at[field.name] = at + len(self._length_entry(field))
                at = self._length_at[field.name] + _WIDE
            elif not field.variable and not field.compressed:
                self.fixed_at[field.name] = at + len(_entry(field.name, field.unit_bytes))
                at = self.fixed_at[field.name] + field.unit_bytes
        self._fixed_end = at
        varying = [field for field in schema if field.name not in self.fixed_at]
        self._heads = {field: _wide_entries(field.name, np.zeros(1, np.int64)).size for field in varying}
        self.empty_size = at + sum(self._heads.values()) + _TRAILER

    @staticmethod
    def _length_entry(field: Field) -> bytes:
        """With it, a reader that has no index knows a value's length without inflating it."""
        return _entry(f"{field.name}_length", _WIDE, _INT64_LIST)

    def lengths(self, columns: Mapping[str, StoredColumn]) -> np.ndarray:
        count = len(next(iter(columns.values())))
        table = [_rows_of(columns[field.name]) for field in self.schema.variable_fields]
        table += [_stream_sizes(field, columns[field.name]) for field in self.compressed_fields]
        return np.array(table, np.int64).reshape(len(table), count).T

    def sizes(self, lengths: np.ndarray) -> np.ndarray:
        """The bytes of each frame."""
        return lengths.astype(np.int64, copy=False) @ self._units + self.empty_size

    def plain_sizes(self, lengths: np.ndarray) -> np.ndarray:
        """The bytes that each frame would have with its streams inflated."""
        sizes = self.sizes(lengths)
        for field in self.compressed_fields:
            sizes += self.rows(field, lengths) * field.unit_bytes - self.stored_sizes(field, lengths)
        return sizes

    def rows(self, field: Field, lengths: np.ndarray) -> np.ndarray:
        """The length of a field in each record, or 1 if it is fixed."""
        if field.variable:
            return lengths[:, self._rows_column[field.name]].astype(np.int64, copy=False)
        return np.ones(len(lengths), np.int64)

    def stored_sizes(self, field: Field, lengths: np.ndarray) -> np.ndarray:
        """The bytes that a field's value takes in each frame."""
        if field.compressed:
            return lengths[:, self._stream_column[field.name]].astype(np.int64, copy=False)
        return self.rows(field, lengths) * field.unit_bytes

    def variable_at(self, starts: np.ndarray, lengths: np.ndarray) -> dict[str, np.ndarray]:
        """Where each value that is not in `fixed_at` begins, in frames that begin at `starts`."""
        places = {}
        at = starts + self._fixed_end
        for field, head in self._heads.items():
            places[field.name] = at + head
            at = places[field.name] + self.stored_sizes(field, lengths)
        return places

    def write(self, columns: Mapping[str, StoredColumn], target: np.ndarray, starts: np.ndarray) -> None:
        """Writes frames into the bytes `target`. Their ids and last checksums are left to `seal`.

        The columns of compressed fields must come from `compression.compress_columns`.
        """
        lengths = self.lengths(columns)
        example_sizes = self.sizes(lengths) - _HEADER - _TRAILER
        _scatter(target, starts, self._openings(example_sizes))
        _stamp(target, starts + _HEADER + example_sizes, bytes(_TRAILER))
        places = self.variable_at(starts, lengths)
        for field in self.schema:
            column = columns[field.name]
            assert isinstance(column, Streams) == field.compressed, f"{field.name} is not in its stored form"
            if isinstance(column, Streams):
                _write_varying(field.name, column.data, 1, target, places[field.name])
                if field.variable:
                    at = starts + self._length_at[field.name]
                    _write_fixed(self._length_entry(field), _wide_varints(column.lengths), target, at)
            elif isinstance(column, Ragged):
                _write_varying(field.name, column, field.unit_bytes, target, places[field.name])
            else:
                at = starts + self.fixed_at[field.name]
                _write_fixed(_entry(field.name, field.unit_bytes), column, target, at)

    def _openings(self, example_sizes: np.ndarray) -> np.ndarray:
        """The bytes of each frame up to its first value. Sizes repeat, so each is worked out once."""
        sizes, which = np.unique(example_sizes, return_inverse=True)
        stored_sizes = sizes.astype("<u8")
        checksums = np.array([crc32c(size) for size in stored_sizes.view("V8").tolist()], np.uint32)
        openings = np.tile(np.frombuffer(self._opening, np.uint8), (len(sizes), 1))
        openings[:, :8] = bytes_of(stored_sizes).reshape(-1, 8)
        openings[:, 8:_HEADER] = bytes_of(_masked(checksums)).reshape(-1, 4)
        openings[:, _HEADER + 1 : _HEADER + 1 + _WIDE] = _wide_varints(sizes - 1 - _WIDE)
        return openings.take(which, axis=0)

    def seal(self, frames: np.ndarray, offsets: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Completes the frames between `offsets`, and returns the checksum of each whole frame."""
        starts, stops = offsets[:-1], offsets[1:]
        _scatter(frames, starts + self._id_at, _wide_varints(ids))
        of_examples = checksums_of(frames, starts + _HEADER, stops - _TRAILER)
        trailers = _masked(of_examples)
        _scatter(frames, stops - _TRAILER, trailers)
        # A short frame's checksum follows from its Example's, which saves a second call for each.
        sizes = stops - starts - _HEADER - _TRAILER
        of_frames = _continued(of_examples ^ _header_effects().take(sizes, mode="clip"), trailers)
        long = sizes >= _SHORT_BYTES
        of_frames[long] = checksums_of(frames, starts[long], stops[long])
        return of_frames

    def ids(self, frames: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """The record id that each frame holds."""
        groups = frames[starts[:, None] + (self._id_at + np.arange(_WIDE))] & 127
        return groups.astype(np.int64) @ (1 << 7 * np.arange(_WIDE))


def _write_fixed(head: bytes, values: np.ndarray, target: np.ndarray, at: np.ndarray) -> None:
    _stamp(target, at - len(head), head)
    _scatter(target, at, values)


def _write_varying(name: str, values: Ragged, unit_bytes: int, target: np.ndarray, at: np.ndarray) -> None:
    sizes = values.lengths * unit_bytes
    heads = _short_entries(name).take(sizes, axis=0, mode="clip")
    long = sizes >= _SHORT_BYTES
    heads[long] = _wide_entries(name, sizes[long])
    _scatter(target, at - heads.shape[1], heads)
    copy_runs(bytes_of(values.values), values.offsets[:-1] * unit_bytes, target, at, sizes)


class BadStreamError(Exception):
    """Value number `place` is no zlib stream of the size that its record states."""

    def __init__(self, place: int, plain_size: int) -> None:
        super().__init__(place, plain_size)
        self.place = place
        self.plain_size = plain_size

    def describe(self, field: str, ids: np.ndarray) -> str:
        """`ids` are those of the records whose values were inflated."""
        return f"{field} of record {ids[self.place]} does not inflate to its stated {self.plain_size:,} bytes"


def _plain_values(field: Field, column: Column) -> Ragged:
    """The bytes of each value."""
    if isinstance(column, Ragged):
        return Ragged(bytes_of(column.values), column.offsets * field.unit_bytes)
    return Ragged(bytes_of(column), np.arange(len(column) + 1) * field.unit_bytes)


def _compress(data: np.ndarray, offsets: np.ndarray) -> list[bytearray]:
    view = data.data
    return [deflate.zlib_compress(view[start:stop], _LEVEL) for start, stop in pairwise(offsets.tolist())]


def compress_columns(schema: Schema, columns: Mapping[str, Column]) -> dict[str, StoredColumn]:
    """The columns as `Framing` writes them: those of compressed fields as streams, the others unchanged."""
    stored: dict[str, StoredColumn] = dict(columns)
    for field in schema:
        if field.compressed:
            plain = _plain_values(field, columns[field.name])
            streams = _compress(plain.values, plain.offsets)
            sizes = np.array([len(stream) for stream in streams], np.int64)
            data = Ragged(np.frombuffer(b"".join(streams), np.uint8), offsets_of(sizes))
            stored[field.name] = Streams(data, plain.lengths // field.unit_bytes)
    return stored


def _share_when_compressed(field: Field, column: Column) -> float:
    """Estimated from the column's first few megabytes."""
    plain = _plain_values(field, column)
    count = min(int(plain.offsets.searchsorted(_SAMPLE_BYTES)), len(plain), 1000)
    offsets = np.minimum(plain.offsets[: count + 1], _SAMPLE_BYTES)
    if not offsets[-1]:
        return 1.0
    stored = sum(len(stream) + _OVERHEAD_BYTES for stream in _compress(plain.values, offsets))
    return stored / int(offsets[-1])


def choose_compressed(schema: Schema, sample: Mapping[str, Column]) -> Schema:
    """The schema with those fields compressed that shrink by a tenth or more in a sample of its records."""
    fields = [
        replace(field, compressed=_share_when_compressed(field, sample[field.name]) <= _WORTHWHILE_SHARE)
        for field in schema
    ]
    return Schema(tuple(fields), schema.length_field)


def compressed_share(schema: Schema, sample: Mapping[str, Column]) -> float:
    """The share of its size that a dataset like this sample would keep with `choose_compressed`."""
    framing = Framing(schema)
    size = int(framing.sizes(framing.lengths(sample)).sum())
    saved = 0.0
    for field in schema:
        share = _share_when_compressed(field, sample[field.name])
        if share <= _WORTHWHILE_SHARE:
            saved += (1 - share) * sample[field.name].nbytes
    return 1 - saved / max(size, 1)


def inflate(buffer: np.ndarray, starts: np.ndarray, sizes: np.ndarray, plain_sizes: np.ndarray) -> np.ndarray:
    """The values of the streams at `starts`, back to back. No stream is inflated past its plain size.

    Raises:
        BadStreamError: if a stream is damaged, or holds more or less than its plain size.
    """
    impossible = np.flatnonzero(plain_sizes > _GREATEST_RATIO * sizes)
    if len(impossible):  # refused before its memory is taken
        raise BadStreamError(int(impossible[0]), int(plain_sizes[impossible[0]]))
    view = buffer.data
    streams = list(zip(starts.tolist(), sizes.tolist(), plain_sizes.tolist()))

    def inflate_one(place: int) -> bytearray:
        start, size, plain_size = streams[place]
        try:
            # Asked for no bytes at all, the library would not look at the stream.
            value = deflate.zlib_decompress(view[start : start + size], max(plain_size, 1))
        except deflate.DeflateError as error:
            raise BadStreamError(place, plain_size) from error
        if len(value) != plain_size:
            raise BadStreamError(place, plain_size)
        return value

    if len(streams) == 1:
        return np.frombuffer(inflate_one(0), np.uint8)  # a huge value is not copied
    offsets = offsets_of(plain_sizes).tolist()
    values = aligned_bytes(offsets[-1])
    target = values.data

    def inflate_into_place(places: range) -> None:
        for place in places:
            target[offsets[place] : offsets[place + 1]] = inflate_one(place)

    threads = 1
    if len(values) >= _THREADED_VALUE_BYTES * len(streams):
        threads = min(len(values) // _THREAD_BYTES, os.cpu_count() or 1, _MOST_THREADS)
    # A task for each value would cost more than inflating a few KB.
    ends = [
        0,
        *np.searchsorted(offsets, range(_THREAD_BYTES, len(values), _THREAD_BYTES)).tolist(),
        len(streams),
    ]
    parallel_map(inflate_into_place, [range(*pair) for pair in pairwise(sorted(set(ends)))], threads)
    return values
