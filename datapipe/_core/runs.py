"""`Runs`: one field of some records before it is padded, and all that is to be done to it on the way.

Cutting, flipping and shifting a record only change a few numbers, and a one-hot encoding only names a table. The kernel
then writes each record once, in its final form.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from datapipe._core.arrays import aligned_bytes, load_kernel
from datapipe._core.ragged import bytes_of

_START, _LENGTH, _LOW, _HIGH, _SHIFT, _FLIPPED = range(6)
Fetched = tuple[np.ndarray, int]


@dataclass(frozen=True)
class Runs:
    """It stands for an array `[records, positions, ...]`. A record without axes counts as one position.

    Attributes:
        source: bytes.
        table: int64 `[6, records]`. Each record's first byte in `source`; its length; the positions from `low` up to
            `high` that no shift has filled in; how far it is shifted to the right; and whether it is flipped first.
        shape: with None for the positions if they vary.
        unit: the bytes of a position in `source`.
        rows: the bytes that replace each value of a byte, or none.
        swaps: for each swap of tracks, the records that it is for, and the partner of each track.
    """

    source: np.ndarray
    table: np.ndarray
    shape: tuple[Any, ...]
    dtype: np.dtype
    unit: int
    is_dna: bool = False
    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint8))
    swaps: tuple[tuple[np.ndarray, np.ndarray], ...] = ()

    @staticmethod
    def of(
        source: np.ndarray,
        starts: np.ndarray,
        lengths: np.ndarray | int,
        shape: tuple[int | None, ...],
        dtype: np.dtype,
        is_dna: bool = False,
    ) -> "Runs":
        """`shape` is that of one record."""
        table = np.zeros((6, len(starts)), np.int64)
        table[_START], table[_LENGTH], table[_HIGH] = starts, lengths, lengths
        unit = math.prod(size or 0 for size in shape[1:]) * dtype.itemsize
        return Runs(source, table, (len(starts), *shape), dtype, unit, is_dna)

    @staticmethod
    def of_rows(values: np.ndarray) -> "Runs":
        """Each row of an array, whole."""
        starts = np.arange(len(values)) * values[:1].nbytes
        return Runs.of(bytes_of(values), starts, values.shape[1], values.shape[1:], values.dtype)

    def made(self) -> np.ndarray:
        """The array itself, if the records are of one length."""
        rows, width = len(self.table[_START]), self.shape[1] or 0
        flat = self.padded(slice(None), np.arange(rows) * width, range(rows * width))
        return flat.reshape(rows, width, *flat.shape[1:])

    def real(self) -> "Runs":
        """True at each position of each record."""
        lengths = self.table[_LENGTH]
        ones = np.ones(lengths.max(initial=0), np.uint8)
        return Runs.of(ones, np.zeros_like(lengths), lengths, self.shape[1:2], np.dtype(bool))

    def cut(self, firsts: np.ndarray | int, width: int) -> "Runs":
        """`width` positions of each record, from its first on. It must come before any flip or shift."""
        table = self.table.copy()
        table[_START] += firsts * np.int64(self.unit)
        table[_LENGTH] = table[_HIGH] = width
        return replace(self, table=table, shape=(self.shape[0], width, *self.shape[2:]))

    def reversed(self, chosen: np.ndarray) -> "Runs":
        start, length, low, high, shift, flipped = self.table
        low, high = np.where(chosen, length - high, low), np.where(chosen, length - low, high)
        table = np.array([start, length, low, high, np.where(chosen, -shift, shift), flipped ^ chosen])
        return replace(self, table=table)

    def shifted(self, shifts: np.ndarray) -> "Runs":
        table = self.table.copy()
        table[_LOW : _SHIFT + 1] += shifts
        ends = table[_LOW : _HIGH + 1]
        np.minimum(np.maximum(ends, 0, out=ends), table[_LENGTH], out=ends)
        return replace(self, table=table)

    def swapped(self, chosen: np.ndarray, partners: list[int]) -> "Runs":
        return replace(self, swaps=(*self.swaps, (chosen, np.array(partners, np.int64))))

    def looked_up(self, rows: np.ndarray) -> "Runs":
        """With a row of `[256, channels]` in place of each byte."""
        return replace(self, rows=bytes_of(rows), shape=(*self.shape, rows.shape[1]), dtype=rows.dtype)

    def padded(
        self, records: slice, targets: np.ndarray, positions: range, fetched: Fetched | None = None
    ) -> np.ndarray:
        """These `[positions, ...]` of an array in which each record begins at its target. The rest is zero.

        Args:
            fetched: in place of `source`, only the bytes of these records, and how many come before them.
        """
        out = aligned_bytes(len(positions) * (len(self.rows) // 256 or self.unit))
        self._write(fetched or (self.source, 0), records, targets[records], positions.start, out, True)
        return np.ndarray((len(positions), *self.shape[2:]), self.dtype, out)

    def write_over(self, values: np.ndarray, targets: np.ndarray) -> None:
        """Puts each record at its target, which counts positions through a contiguous array."""
        self._write((self.source, 0), slice(None), targets, 0, bytes_of(values), False)

    def _write(
        self, source: Fetched, records: slice, targets: np.ndarray, origin: int, out: np.ndarray, pads: bool
    ) -> None:
        kernel, table = load_kernel(), self.table[:, records]
        kernel.place(*source, table, self.unit, self.is_dna, self.rows, targets, origin, pads, out)
        for chosen, partners in self.swaps:
            starts, sizes = (targets - origin) * self.unit, table[_LENGTH] * chosen[records] * self.unit
            kernel.swap_tracks(out, starts, sizes, partners, self.dtype.itemsize)
