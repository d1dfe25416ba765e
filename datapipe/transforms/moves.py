"""Reversing and shifting each record of a batch within its own positions.

TensorFlow gathers through an index of every position. In NumPy that is some twenty times as slow as copying each
record as one run of bytes, so NumPy does the latter. Both leave the padding as it is.
"""

import itertools

import numpy as np

from datapipe._core.arrays import Array, aligned_copy, backend_of, is_tensor, spread
from datapipe._core.base_ids import complement
from datapipe._core.ragged import bytes_of, copy_runs, ranks_in_runs
from datapipe.transforms.batch_fields import BatchFields
from datapipe.transforms.positions import Positions

# Rows are mirrored this many bytes at a time, so that they stay in the processor's cache.
_MIRRORED_BYTES = 1 << 18


def changeable(values: Array, fields: BatchFields) -> Array:
    """The array itself if nobody else has it, or else a copy. The functions below change NumPy arrays in place."""
    return values if fields.in_place or is_tensor(values) else aligned_copy(values)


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
    """Mirrors some rows that hold a chosen record as one long row, and copies those records out of the mirror."""
    width, unit = values.shape[1], values[:1, :1].nbytes
    columns, lengths = at.runs()
    chosen = chosen.reshape(lengths.shape) & (lengths > 0)
    rows = np.flatnonzero(chosen.any(axis=1))
    if not len(rows):
        return values
    places = np.nonzero(chosen[rows])[0]  # of each chosen record's row among `rows`
    columns, lengths = columns[chosen], lengths[chosen]
    ends = (places * width + columns + lengths) * unit
    targets, sizes = (rows[places] * width + columns) * unit, lengths * unit
    data, step = bytes_of(values), max(_MIRRORED_BYTES // (width * unit), 1)
    edges = places.searchsorted(np.arange(0, len(rows) + step, step)).tolist()
    for block, (first, stop) in enumerate(itertools.pairwise(edges)):
        block_rows = rows[block * step : (block + 1) * step]
        mirror = _mirrored(bytes_of(values.take(block_rows, axis=0)), unit)
        if is_dna:
            mirror = complement(mirror)
        block_end = block * step * width * unit + len(mirror)
        copy_runs(mirror, block_end - ends[first:stop], data, targets[first:stop], sizes[first:stop])
    return values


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
    moving = np.flatnonzero(shifts * lengths)
    starts = moving // lengths.shape[1] * width + columns.take(moving)
    lengths, shifts = lengths.take(moving), shifts.take(moving)
    gaps = np.minimum(np.abs(shifts), lengths)
    kept = lengths - gaps
    data = bytes_of(values)
    to_left = shifts < 0
    sources = starts + gaps * to_left
    targets = starts + gaps * ~to_left
    copy_runs(data, sources * unit, data, targets * unit, kept * unit)
    gap_positions = np.repeat(starts + kept * to_left, gaps) + ranks_in_runs(gaps)
    values.reshape(-1, *values.shape[2:])[gap_positions] = filler
    return values
