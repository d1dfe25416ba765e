"""From the fetched values of some steps' records to their padded arrays, in NumPy."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from datapipe._core.arrays import aligned_bytes
from datapipe._core.hashing import REPEAT_KEY
from datapipe._core.ragged import copy_runs, offsets_of
from datapipe.dataset.frames import Values
from datapipe.format.schema import Field
from datapipe.reading.spec import ArraySpec, BatchSpec


class PlacedPieces(NamedTuple):
    """Pieces of records, and where they go in a stack of batches. Each array has a value for each piece.

    Attributes:
        places: rising. They count through the rows of the whole stack, or when packing through its slots.
        starts: where each piece begins in its record.
        repeats: what tells equal ids apart in random draws.
    """

    places: np.ndarray
    record_ids: np.ndarray
    dataset_ids: np.ndarray
    repeats: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    def part(self, pieces: slice) -> "PlacedPieces":
        return PlacedPieces(*(array[pieces] for array in self))


class Collator:
    """Makes the arrays that a spec describes, for several batches of one bucket at a time."""

    def __init__(self, spec: BatchSpec) -> None:
        self._spec = spec
        self._arrays = [spec.arrays(bucket) for bucket in range(len(spec.rows))]

    def collate(
        self, bucket: int, batches: int, pieces: PlacedPieces, values: Mapping[str, Values]
    ) -> dict[str, np.ndarray]:
        """Each key's `[batches, ...]`. The `values` of a field that is cut are those of the pieces alone."""
        spec = self._spec
        arrays = {
            key: ArraySpec((batches, *shape), dtype) for key, (shape, dtype) in self._arrays[bucket].items()
        }
        places = pieces.places
        rows, row_starts = self._rows(pieces)
        stack = {}
        for field in spec.read:
            name, found = field.name, values[field.name]
            if field.kind == "text":
                stack[name] = _per_record(arrays[name], places, _texts(found), filler=b"")
            elif not field.variable:
                stack[name] = _padded(arrays[name], field, found, places)
            elif spec.is_aligned(field):
                targets = rows * spec.widths[name][bucket] + row_starts // field.bin
                stack[name] = _padded(arrays[name], field, found, targets)
            else:
                stack[name] = _padded(arrays[name], field, found, places * spec.widths[name][bucket])
            if field.variable:
                stack[f"{name}_length"] = _per_record(arrays[f"{name}_length"], places, found.lengths)
        stack["record_id"] = _per_record(arrays["record_id"], places, pieces.record_ids, filler=-1)
        stack["row_mask"] = np.zeros(arrays["row_mask"].shape, bool)
        stack["row_mask"].reshape(-1)[rows] = True
        if spec.has_offsets:
            stack["record_offset"] = _per_record(arrays["record_offset"], places, pieces.starts)
        if spec.slots is not None:
            targets = rows * spec.lengths[0] + row_starts
            stack |= _segments(arrays["segment_ids"], targets, pieces.lengths, places % spec.slots)
        if spec.has_dataset_id:
            stack["dataset_id"] = _per_record(arrays["dataset_id"], places, pieces.dataset_ids, filler=-1)
        if spec.has_repeats:
            stack[REPEAT_KEY] = _per_record(arrays[REPEAT_KEY], places, pieces.repeats)
        return stack

    def _rows(self, pieces: PlacedPieces) -> tuple[np.ndarray, np.ndarray | int]:
        """The row of each piece, and where in it the piece begins."""
        spec = self._spec
        if spec.slots is None:
            return pieces.places, 0
        rows, slots = np.divmod(pieces.places, spec.slots)
        before = offsets_of(spec.shapes.packed_sizes(pieces.lengths, spec.alignment))[:-1]
        return rows, before - before[np.arange(len(rows)) - slots]


def _segments(
    array: ArraySpec, targets: np.ndarray, lengths: np.ndarray, slots: np.ndarray
) -> dict[str, np.ndarray]:
    """`segment_ids` and `positions`, of pieces that begin at `targets` in the flattened stack."""
    width = array.shape[-1]
    # Runs of padding and of pieces take turns, with padding first and last.
    edges = np.empty(2 * len(targets) + 2, np.int64)
    edges[0], edges[-1] = 0, math.prod(array.shape)
    edges[1:-1:2] = targets
    edges[2:-1:2] = targets + lengths
    runs = np.diff(edges)

    def spread(of_pieces: np.ndarray, of_padding: int) -> np.ndarray:
        by_run = np.full(len(runs), of_padding, np.int32)
        by_run[1::2] = of_pieces
        return np.repeat(by_run, runs).reshape(array.shape)

    # A position is its column less that at which its piece starts. Padding starts beyond the row, and gets 0.
    positions = spread(targets % width, width)
    np.subtract(np.arange(width, dtype=np.int32), positions, out=positions)
    np.maximum(positions, np.zeros(width, np.int32), out=positions)
    return {"segment_ids": spread(slots + 1, 0), "positions": positions}


def _padded(array: ArraySpec, field: Field, values: Values, targets: np.ndarray) -> np.ndarray:
    """Each value is copied to its target, which counts in the field's units. The rest is zero."""
    unit = field.unit_bytes
    sizes = values.lengths * unit
    full = sizes.sum() == array.nbytes
    raw = aligned_bytes(array.nbytes)
    if not full:
        raw.fill(0)
    if full and values.stride and not field.variable:
        source = np.ndarray(
            (len(sizes), unit), np.uint8, values.buffer.data, values.starts[0], (values.stride, 1)
        )
        raw.reshape(-1, unit)[:] = source
    else:
        copy_runs(values.buffer, values.starts, raw, targets * unit, sizes)
    return raw.view(array.dtype).reshape(array.shape)


def _per_record(array: ArraySpec, places: np.ndarray, values: np.ndarray, filler: object = 0) -> np.ndarray:
    result = np.full(array.shape, filler, object if array.dtype == "string" else array.dtype)
    result.reshape(-1)[places] = values
    return result


def _texts(values: Values) -> np.ndarray:
    buffer = values.buffer.data
    spans = zip(values.starts.tolist(), values.lengths.tolist())
    return np.fromiter(
        (bytes(buffer[start : start + size]) for start, size in spans), object, len(values.starts)
    )
