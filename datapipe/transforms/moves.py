"""Reversing and shifting each record of a batch within its own positions.

TensorFlow gathers through an index of every position. In NumPy that is some twenty times as slow as copying each
record as one run of bytes, so NumPy does the latter. Both leave the padding as it is.
"""

import numpy as np

from datapipe._core.arrays import Array, aligned_copy, backend_of, is_tensor, spread
from datapipe._core.base_ids import complement
from datapipe._core.ragged import bytes_of, copy_runs
from datapipe.transforms.positions import Positions


def reverse_records(values: Array, at: Positions, chosen: Array, *, is_dna: bool) -> Array:
    """Reverses the `chosen` records of `values` `[rows, positions, ...]`. DNA is also complemented."""
    if is_tensor(values):
        return _reverse_by_gather(values, at, chosen, is_dna)
    return _reverse_by_runs(values, at, chosen, is_dna)


def shift_records(values: Array, at: Positions, shifts: Array, filler: int) -> Array:
    """Moves each record to the right by its shift, or to the left if that is negative."""
    if is_tensor(values):
        return _shift_by_gather(values, at, shifts, filler)
    return _shift_by_runs(values, at, shifts, filler)


def _reverse_by_gather(values: Array, at: Positions, chosen: Array, is_dna: bool) -> Array:
    xp = backend_of(values)
    moves = at.of_record(chosen) & at.real
    result = at.gather(values, xp.where(moves, at.lengths - 1 - at.numbers, at.numbers))
    return xp.where(moves, complement(result), result) if is_dna else result


def _shift_by_gather(values: Array, at: Positions, shifts: Array, filler: int) -> Array:
    xp = backend_of(values)
    sources = at.numbers - at.of_record(xp.cast(shifts, "int32"))
    inside = (sources >= 0) & (sources < at.lengths)
    shifted = xp.where(spread(inside, values), at.gather(values, sources), xp.scalar(filler, values))
    return xp.where(spread(at.real, values), shifted, values)


def _reverse_by_runs(values: np.ndarray, at: Positions, chosen: np.ndarray, is_dna: bool) -> np.ndarray:
    """Mirrors the rows that hold a chosen record as one long row, and copies those records out of the mirror."""
    width, unit = values.shape[1], values[:1, :1].nbytes
    columns, lengths = at.runs()
    chosen = chosen.reshape(lengths.shape) & (lengths > 0)
    result = aligned_copy(values)
    rows = np.flatnonzero(chosen.any(axis=1))
    if not len(rows):
        return result
    mirror = _mirrored(bytes_of(values[rows]), unit)
    if is_dna:
        mirror = complement(mirror)
    row_in_mirror = np.nonzero(chosen[rows])[0]
    columns, lengths = columns[chosen], lengths[chosen]
    sources = (len(rows) - row_in_mirror) * width - columns - lengths
    targets = rows[row_in_mirror] * width + columns
    copy_runs(mirror, sources * unit, bytes_of(result), targets * unit, lengths * unit)
    return result


def _mirrored(data: np.ndarray, unit: int) -> np.ndarray:
    """Bytes with their units of `unit` bytes in reverse order."""
    if unit > 1:
        return bytes_of(data.view(f"V{unit}")[::-1])
    # NumPy reverses words and swaps their bytes five times as fast as it reverses bytes.
    rest = len(data) % 8
    mirror = np.empty_like(data)
    mirror[: len(data) - rest].view("<u8")[:] = data[rest:].view(">u8")[::-1]
    mirror[len(data) - rest :] = data[:rest][::-1]
    return mirror


def _shift_by_runs(values: np.ndarray, at: Positions, shifts: np.ndarray, filler: int) -> np.ndarray:
    width, unit = values.shape[1], values[:1, :1].nbytes
    columns, lengths = at.runs()
    shifts = shifts.reshape(lengths.shape)
    moves = (shifts != 0) & (lengths > 0)
    starts = (np.arange(len(values))[:, None] * width + columns)[moves]
    lengths, to_right = lengths[moves], shifts[moves] > 0
    gaps = np.minimum(np.abs(shifts[moves]), lengths)
    kept = lengths - gaps
    result = aligned_copy(values)
    sources = np.where(to_right, starts, starts + gaps)
    targets = np.where(to_right, starts + gaps, starts)
    copy_runs(bytes_of(values), sources * unit, bytes_of(result), targets * unit, kept * unit)
    filling = bytes_of(np.full((gaps.max(initial=0), *values.shape[2:]), filler, values.dtype))
    gap_starts = np.where(to_right, starts, starts + kept)
    copy_runs(filling, np.zeros_like(gaps), bytes_of(result), gap_starts * unit, gaps * unit)
    return result
