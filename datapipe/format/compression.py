"""Values as zlib streams: which fields gain by it, compressing them, and inflating them again.

Each value is a stream of its own, so any record can be read without its neighbours.
"""

import os
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise

import deflate
import numpy as np

from datapipe._core.ragged import Column, Ragged, bytes_of, offsets_of
from datapipe._core.recycling import aligned_bytes
from datapipe._core.threads import parallel_map
from datapipe.format.framing import Framing, StoredColumn, Streams
from datapipe.format.schema import Field, Schema

_LEVEL = 1  # on coverage tracks, higher levels take several times as long and save a few percent
_WORTHWHILE_SHARE = 0.9
_GREATEST_RATIO = 1032  # two bits for 258 bytes: no stream inflates by more
_OVERHEAD_BYTES = 32  # about what a stream adds to its Example and to the index
_SAMPLE_BYTES = 4 << 20
_THREAD_BYTES = 1 << 19  # a thread pays for itself from about this much work
_THREADED_VALUE_BYTES = 4096  # smaller values spend their time in Python, where threads only hinder
_MOST_THREADS = 8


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

    def inflate_into_place(place: int) -> None:
        target[offsets[place] : offsets[place + 1]] = inflate_one(place)

    threads = 1
    if len(values) >= _THREADED_VALUE_BYTES * len(streams):
        threads = min(len(values) // _THREAD_BYTES, os.cpu_count() or 1, _MOST_THREADS)
    parallel_map(inflate_into_place, range(len(streams)), threads)
    return values
