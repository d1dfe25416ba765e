"""`<split>.extract.bin`: a copy of each small field and the moments of the numeric ones, so that neither needs a pass
over the shards.

It is the sections that the manifest lists, back to back. A copy has a field's values in stored order.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import IO

import numpy as np

from datapipe._core.arrays import aligned_bytes
from datapipe._core.moments import MOMENTS, Sums, joined, no_moments, real_values
from datapipe._core.ragged import bytes_of, copy_runs, offsets_of
from datapipe.format.framing import Framing, crc32c, inflate
from datapipe.format.manifest import Extract, Section, StoredFile
from datapipe.format.schema import Field, Schema

_TINY_BYTES = 16  # a frame spends more than this on a field's name and tags
_SMALL_BYTES = 256
_COPIED_SHARE = 1 / 8
_MOST_CHANNELS = 1 << 16
_FEW_CELLS, _MOST_CELLS = 1 << 10, 1 << 20  # from an axis on. Each takes 56 bytes while it is measured
_GROUP_ROWS, _GROUP_BYTES = 128, (2 << 20, 16 << 20)
_ZEROS_BYTES = 1 << 20


def _is_tiny(field: Field) -> bool:
    return not field.variable and field.unit_bytes <= _TINY_BYTES


def fields_to_copy(schema: Schema, records: int, rows: Mapping[str, int], shard_bytes: int) -> list[str]:
    """The tiny ones, and then the smallest for as long as they are cheap. `rows` are those of all the records."""
    sizes = {field.name: rows[field.name] * field.unit_bytes for field in schema}
    chosen = {field.name for field in schema if _is_tiny(field)}
    room = _COPIED_SHARE * shard_bytes
    for name in sorted(sizes, key=sizes.__getitem__):
        if name not in chosen and sizes[name] <= min(room, _SMALL_BYTES * records):
            chosen.add(name)
            room -= sizes[name]
    return [name for name in schema.names if name in chosen]


def _axes_to_measure(field: Field) -> list[int]:
    """The last axis, and any other that is cheap or short enough to hold channels. A tiny field's copy serves."""
    if field.kind != "array" or field.alphabet or field.dtype.startswith("complex") or _is_tiny(field):
        return []
    shape = field.unit_shape or (1,)
    axes = []
    for axis in range(-len(shape), 0):
        may_be_channels = axis == -1 or (shape[axis] < shape[-1] and not field.tracks)
        most_cells = _MOST_CELLS if may_be_channels else _FEW_CELLS
        if shape[axis] <= _MOST_CHANNELS and math.prod(shape[axis:]) <= most_cells:
            axes.append(axis)
    return axes


def channels_of(field: Field, axis: int) -> int:
    return field.unit_shape[axis] if field.unit_shape else 1


def section_keys(schema: Schema, copied: Sequence[str]) -> list[tuple[str, int | None]]:
    """The field and the axis of each section. A copy has no axis."""
    measured = [(field.name, axis) for field in schema for axis in _axes_to_measure(field)]
    return [*((name, None) for name in copied), *measured]


class ShardExtract:
    """Makes one shard's share of each section from its frames.

    Sums of floats depend on how they are grouped. So records are measured in groups that follow from their sizes
    alone, in whatever blocks they arrive, and all runners write the same bytes.
    """

    def __init__(self, framing: Framing, copied: Sequence[str]) -> None:
        self._framing = framing
        schema = framing.schema
        self._copies: dict[Field, list[bytes]] = {schema[name]: [] for name in copied}
        measured = {
            field: field.unit_shape[axes[0] :] for field in schema if (axes := _axes_to_measure(field))
        }
        self._sums = {field: Sums(shape) for field, shape in measured.items()}
        row_bytes = [math.prod(shape) * np.dtype(field.dtype).itemsize for field, shape in measured.items()]
        self._group_bytes = int(np.clip(_GROUP_ROWS * max(row_bytes, default=0), *_GROUP_BYTES))
        # For each field, the values of the present group so far, and which of them are not padding.
        self._waiting: dict[Field, list[tuple[np.ndarray, np.ndarray | None]]] = {}
        self._group = self._plain_bytes = 0

    def add(self, frames: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> None:
        """Takes the shard's next records."""
        lengths = lengths.astype(np.int64)
        for field, values in self._values(list(self._copies), frames, starts, lengths).items():
            self._copies[field].append(values.tobytes())
        if not self._sums:
            return
        offsets = self._plain_bytes + offsets_of(self._framing.plain_sizes(lengths))
        self._plain_bytes = int(offsets[-1])
        groups, firsts = np.unique(offsets[:-1] // self._group_bytes, return_index=True)
        for group, first, end in zip(groups.tolist(), firsts.tolist(), [*firsts[1:].tolist(), len(starts)]):
            if group != self._group:
                self._measure_group()
                self._group = group
            self._keep_for_measuring(frames, starts[first:end], lengths[first:end])

    def sections(self) -> Iterator[bytes]:
        """In the order of `section_keys`."""
        self._measure_group()
        yield from (b"".join(pieces) for pieces in self._copies.values())
        for field, sums in self._sums.items():
            yield from (sums.moments(axis).tobytes() for axis in _axes_to_measure(field))

    def _keep_for_measuring(self, frames: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> None:
        for field, values in self._values(list(self._sums), frames, starts, lengths).items():
            real = None
            if sizes := self._framing.schema.sizes_of(field):
                by_record = self._values([sizes], frames, starts, lengths)[sizes]
                real = real_values(values.shape, by_record.repeat(self._framing.rows(field, lengths), axis=0))
            self._waiting.setdefault(field, []).append((values, real))

    def _measure_group(self) -> None:
        while self._waiting:
            field, pieces = self._waiting.popitem()
            values, real = (
                parts[0] if len(parts) == 1 or parts[0] is None else np.concatenate(parts)
                for parts in zip(*pieces)
            )
            self._sums[field].add(values, real)

    def _values(
        self, fields: Sequence[Field], frames: np.ndarray, starts: np.ndarray, lengths: np.ndarray
    ) -> dict[Field, np.ndarray]:
        """Each field's rows, end to end."""
        framing = self._framing
        places = framing.variable_at(starts, lengths)
        found = {}
        for field in fields:
            at = places[field.name] if field.name in places else starts + framing.fixed_at[field.name]
            sizes = framing.rows(field, lengths) * field.unit_bytes
            if field.compressed:
                data = inflate(frames, at, framing.stored_sizes(field, lengths), sizes)
            else:
                offsets = offsets_of(sizes)
                data = aligned_bytes(int(offsets[-1]))
                copy_runs(frames, at, data, offsets[:-1], sizes)
            found[field] = data.view(field.dtype).reshape(-1, *field.unit_shape)
        return found


class ExtractWriter:
    """Joins the shards' shares of each section. It holds none but the moments, so each is written to its place.

    Args:
        keys: from `section_keys`.
        share_sizes: for each shard, those of its shares.
    """

    def __init__(
        self, file: IO[bytes], keys: Sequence[tuple[str, int | None]], share_sizes: Sequence[Sequence[int]]
    ) -> None:
        self._file = file
        self._keys = keys
        self._sizes = [
            sum(sizes) if axis is None else sizes[0] for (_, axis), sizes in zip(keys, zip(*share_sizes))
        ]
        *self._places, size = offsets_of(np.array(self._sizes)).tolist()
        self._checksums = [0] * len(keys)
        self._moments: dict[int, np.ndarray] = {}
        file.truncate(size)

    def add(self, shares: Sequence[np.ndarray]) -> None:
        """Takes the bytes that the next shard has of each section."""
        for number, ((_, axis), share) in enumerate(zip(self._keys, shares)):
            if axis is None:
                self._write(number, share)
            else:
                moments = share.view(MOMENTS)
                earlier = self._moments.get(number, no_moments(len(moments)))
                self._moments[number] = joined(np.stack([earlier, moments]))

    def finish(self, name: str, index: int, records: int) -> Extract:
        for number, moments in self._moments.items():
            self._write(number, bytes_of(moments))
        sections = [Section(*key, *entry) for key, *entry in zip(self._keys, self._sizes, self._checksums)]
        checksum = 0
        for section in sections:
            checksum = _continued(checksum, section)
        return Extract(index, StoredFile(name, sum(self._sizes), checksum, records), tuple(sections))

    def _write(self, number: int, data: np.ndarray) -> None:
        self._file.seek(self._places[number])
        self._file.write(data.data)
        self._places[number] += len(data)
        self._checksums[number] = crc32c(data.data, self._checksums[number])


def _continued(checksum: int, section: Section) -> int:
    """Carries a CRC on over a section without its bytes. A CRC is linear, so zeros can stand in for them."""
    zeros, of_zeros = np.zeros(min(section.size, _ZEROS_BYTES), np.uint8).data, 0
    for start in range(0, section.size, _ZEROS_BYTES):
        piece = zeros[: section.size - start]
        checksum, of_zeros = crc32c(piece, checksum), crc32c(piece, of_zeros)
    return checksum ^ of_zeros ^ section.crc32c
