"""What fetching takes and gives: windows of fields, and their plain values."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from datapipe._core.ragged import Column, Ragged, bytes_of, copy_runs, offsets_of
from datapipe.format.schema import Field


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
        stride: the bytes from each start to the next if they are known to be evenly spaced, or else 0.
    """

    buffer: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    stride: int = 0

    def part(self, records: slice) -> "Values":
        return Values(self.buffer, self.starts[records], self.lengths[records], self.stride)

    def to_column(self, field: Field) -> Column:
        """A copy of the values: `[records, *shape]`, or ragged if the field is of variable length."""
        offsets = offsets_of(self.lengths)
        unit = field.unit_bytes
        rows = np.empty((offsets[-1], *field.unit_shape), field.dtype)
        copy_runs(self.buffer, self.starts, bytes_of(rows), offsets[:-1] * unit, self.lengths * unit)
        return Ragged(rows, offsets) if field.variable else rows
