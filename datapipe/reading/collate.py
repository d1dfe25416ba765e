"""From the fetched values of some steps' records to their padded arrays."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from datapipe._core import kernel
from datapipe._core.arrays import aligned_bytes, aligned_copy, aligned_empty
from datapipe._core.hashing import REPEAT_KEY
from datapipe.dataset.frames import Values
from datapipe.format.schema import Field
from datapipe.reading.indexes import shifted_indexes
from datapipe.reading.spec import ArraySpec, BatchSpec


class PlacedPieces(NamedTuple):
    """Pieces of records, and where they go in a stack of batches. Each array has a value for each piece.

    Attributes:
        places: rising. They count through the rows of the whole stack, or when packing through its slots.
        starts: where each piece begins in its record.
        repeats: what tells equal ids apart in random draws.
        lengths: `[pieces, planned fields]`.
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
        rows, columns = self._rows(pieces)
        stack = {}
        for field in spec.read:
            name, found = field.name, values[field.name]
            if field.kind == "text":
                stack[name] = _per_record(arrays[name], places, _texts(found), filler=b"")
            elif not field.variable:
                stack[name] = _padded(arrays[name], field, found, places)
            elif spec.is_aligned(field):
                targets = (
                    rows * spec.widths[name][bucket] + columns[:, spec.planned_place(field)] // field.bin
                )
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
            for name, begins, lengths in zip(spec.planned, columns.T, pieces.lengths.T):
                keys = spec.segment_keys(name)
                array = arrays[keys[0]]
                targets = rows * array.shape[-1] + begins
                stack.update(zip(keys, _segments(array, targets, lengths.copy(), places % spec.slots)))
        if spec.indexes:
            stack |= self._indexes(stack, pieces, columns)
        if spec.has_dataset_id:
            stack["dataset_id"] = _per_record(arrays["dataset_id"], places, pieces.dataset_ids, filler=-1)
        if spec.has_repeats:
            stack[REPEAT_KEY] = _per_record(arrays[REPEAT_KEY], places, pieces.repeats)
        return stack

    def _rows(self, pieces: PlacedPieces) -> tuple[np.ndarray, np.ndarray]:
        """The row of each piece, and where in it the piece begins: `[pieces, planned fields]`."""
        spec = self._spec
        if spec.slots is None:
            return pieces.places, np.zeros_like(pieces.lengths)
        rows, slots = np.divmod(pieces.places, spec.slots)
        sizes = spec.shapes.packed_sizes(pieces.lengths, np.array(spec.shapes.alignments))
        before = sizes.cumsum(axis=0) - sizes
        return rows, before - before[np.arange(len(rows)) - slots]

    def _indexes(
        self, stack: dict[str, np.ndarray], pieces: PlacedPieces, columns: np.ndarray
    ) -> dict[str, np.ndarray]:
        batch = {key: values.reshape(-1, *values.shape[2:]) for key, values in stack.items()}
        by_slot = np.zeros((2, batch["record_id"].size, columns.shape[1]), np.int64)
        by_slot[:, pieces.places] = columns, pieces.lengths
        shifted = shifted_indexes(batch, self._spec, *by_slot.reshape(2, *batch["record_id"].shape, -1))
        return {name: aligned_copy(values).reshape(stack[name].shape) for name, values in shifted.items()}


def _segments(
    array: ArraySpec, targets: np.ndarray, lengths: np.ndarray, slots: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`segment_ids` and `positions`, of pieces that begin at `targets` in the flattened stack."""
    segment_ids, positions = aligned_empty(array.shape, np.int32), aligned_empty(array.shape, np.int32)
    kernel.number_segments(targets, lengths, slots, segment_ids.reshape(-1), positions.reshape(-1))
    return segment_ids, positions


def _padded(array: ArraySpec, field: Field, values: Values, targets: np.ndarray) -> np.ndarray:
    """Each value is copied to its target, which counts in the field's units. The rest is zero."""
    raw = aligned_bytes(array.nbytes)
    kernel.pad(values.buffer, values.starts, values.lengths, targets, field.unit_bytes, raw)
    return np.ndarray(array.shape, field.dtype, raw)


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
