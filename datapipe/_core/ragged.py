"""Rows of different lengths in one flat array, and copying them with no Python per row."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

# From this many bytes on, one Python slice per run is cheaper than NumPy's copy through a temporary.
_LONG_RUN = 4096
_TEMPORARY_BYTES = 1 << 18


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """`[0, l0, l0 + l1, ...]` as int64."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def ranks_in_runs(lengths: np.ndarray) -> np.ndarray:
    """`[0, 1, ..., l0 - 1, 0, 1, ..., l1 - 1, ...]` as int64."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)


def round_up(value: Any, multiple: Any) -> Any:
    """The least multiple of `multiple` that is at least `value`. Takes numbers, arrays and tensors."""
    return -(-value // multiple) * multiple


def stable_order(labels: np.ndarray) -> np.ndarray:
    """The indices that sort whole numbers from 0 to 2**32 - 1, with equal ones left in their order."""
    # NumPy sorts 16-bit numbers by radix, which is fastest while they stay in the processor's cache.
    if len(labels) < 1 << 20 and labels.max(initial=0) < 1 << 16:
        return np.argsort(labels.astype(np.uint16, copy=False), kind="stable")
    # Each index rides in the low bits of its label, since a plain sort is several times faster.
    packed = labels.astype(np.uint64)
    packed <<= np.uint64(32)
    packed |= np.arange(len(labels), dtype=np.uint64)
    packed.sort()
    packed &= np.uint64(0xFFFFFFFF)
    return packed.view(np.int64)


def group_by(labels: np.ndarray, count: int) -> list[np.ndarray]:
    """For each label from 0 to `count - 1`, the rising indices at which it stands."""
    dtype = np.int32 if len(labels) < 2**31 else np.int64
    if count <= 16:  # as fast as sorting, without its 16 bytes for each label
        return [np.flatnonzero(labels == label).astype(dtype) for label in range(count)]
    ends = np.cumsum(np.bincount(labels, minlength=count))
    return np.split(stable_order(labels).astype(dtype), ends[:-1])


def bytes_of(array: np.ndarray) -> np.ndarray:
    """The array's bytes as a flat uint8 array; a view if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def cells(buffer: np.ndarray, width: int) -> np.ndarray:
    """A view of a byte array whose element `i` is the `width` bytes from byte `i` on."""
    return np.ndarray((max(len(buffer) - width + 1, 0),), f"V{width}", buffer, strides=(1,))


def copy_runs(
    source: np.ndarray, source_at: np.ndarray, target: np.ndarray, target_at: np.ndarray, sizes: np.ndarray
) -> None:
    """Copies `sizes[i]` bytes from `source[source_at[i]:]` to `target[target_at[i]:]`, for every `i`.

    Source and target may be one array, if no run is written over another's source.
    """
    if not len(sizes):
        return
    smallest, largest = int(sizes.min()), int(sizes.max())
    if largest < _LONG_RUN and largest <= 2 * smallest:
        _copy_similar(source, source_at, target, target_at, sizes, smallest, largest - smallest)
        return
    classes = np.frexp(np.minimum(sizes, _LONG_RUN))[1]
    for bits in np.flatnonzero(np.bincount(classes)).tolist():
        rows = np.flatnonzero(classes == bits)
        least = (1 << bits) >> 1
        if least < _LONG_RUN:
            spread = min(least - 1, largest - least)
            _copy_similar(source, source_at[rows], target, target_at[rows], sizes[rows], least, spread)
            continue
        reading, writing = source.data, target.data
        for i, j, size in zip(source_at[rows].tolist(), target_at[rows].tolist(), sizes[rows].tolist()):
            writing[j : j + size] = reading[i : i + size]


def _copy_similar(
    source: np.ndarray,
    source_at: np.ndarray,
    target: np.ndarray,
    target_at: np.ndarray,
    sizes: np.ndarray,
    head: int,
    tail: int,
) -> None:
    """A run of `head` to `head + tail` bytes is covered by its first `head` and its last `tail` bytes."""
    if not head:
        return
    source_heads, target_heads = cells(source, head), cells(target, head)
    if tail:
        source_tails, target_tails = cells(source, tail), cells(target, tail)
    step = _TEMPORARY_BYTES // head
    for start in range(0, len(sizes), step):
        i, j = source_at[start : start + step], target_at[start : start + step]
        heads = source_heads[i]
        if tail:
            before_tails = sizes[start : start + step] - tail
            target_tails[j + before_tails] = source_tails[i + before_tails]
        target_heads[j] = heads


@dataclass(frozen=True)
class Ragged:
    """Row `i` is `values[offsets[i]:offsets[i + 1]]`. The offsets run from 0 to `len(values)`."""

    values: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of_bytes(cls, rows: Sequence[bytes]) -> "Ragged":
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        return cls(np.frombuffer(b"".join(rows), np.uint8), offsets_of(lengths))

    @classmethod
    def of_arrays(cls, rows: Sequence[np.ndarray]) -> "Ragged":
        return cls(np.concatenate(rows), offsets_of(np.fromiter(map(len, rows), np.int64, len(rows))))

    @classmethod
    def of_matrix(cls, matrix: np.ndarray) -> "Ragged":
        rows, length, *inner = matrix.shape
        return cls(matrix.reshape(rows * length, *inner), np.arange(rows + 1, dtype=np.int64) * length)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def nonzero_positions(self) -> np.ndarray:
        """A flat mask: whether each position holds anything but zeros."""
        return np.asarray(self.values.any(axis=tuple(range(1, self.values.ndim))))

    def rows(self) -> list[np.ndarray]:
        edges = self.offsets.tolist()
        return [self.values[start:stop] for start, stop in itertools.pairwise(edges)]

    def byte_rows(self) -> list[bytes]:
        data, edges = self.values.tobytes(), self.offsets * self.values[:1].nbytes
        return [data[start:stop] for start, stop in itertools.pairwise(edges.tolist())]

    def __getitem__(self, rows: np.ndarray) -> "Ragged":
        """The rows chosen by an index or mask array."""
        return self._gather(self.offsets[:-1][rows], self.lengths[rows])

    def cut(self, lengths: np.ndarray) -> "Ragged":
        """The first `lengths[i]` positions of each row."""
        return self._gather(self.offsets[:-1], lengths)

    def _gather(self, starts: np.ndarray, lengths: np.ndarray) -> "Ragged":
        offsets = offsets_of(lengths)
        values = np.empty((offsets[-1], *self.values.shape[1:]), self.values.dtype)
        unit = values[:1].nbytes
        copy_runs(bytes_of(self.values), starts * unit, bytes_of(values), offsets[:-1] * unit, lengths * unit)
        return Ragged(values, offsets)


Column = np.ndarray | Ragged
"""One field of several records: `[records, ...]`, or ragged if it is text or of variable length."""
