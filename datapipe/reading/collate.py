"""From the fetched values of some steps' records to their padded arrays.

The steps lie one after another in a flat array for each key, whatever their buckets. So one call of the kernel writes
a field of several batches, and Python does nothing for each batch but take its views.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from datapipe._core import kernel
from datapipe._core.arrays import aligned_copy, aligned_empty
from datapipe._core.hashing import REPEAT_KEY
from datapipe._core.ragged import offsets_of
from datapipe._core.runs import Runs
from datapipe.dataset.frames import Values
from datapipe.format.schema import Field
from datapipe.reading.indexes import shifted_indexes
from datapipe.reading.spec import BatchSpec
from datapipe.transforms.base import Batch, is_real_key

_FILLERS = {"record_id": -1, "dataset_id": -1}


class PlacedPieces(NamedTuple):
    """Pieces of records, and where they go. Each array has a value for each piece.

    Attributes:
        places: rising. They count through the rows of all the steps, or when packing through their slots.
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


def unpadded(spec: BatchSpec, pieces: PlacedPieces, values: Mapping[str, Values]) -> Batch:
    """Like a batch with a row for each piece, and `Runs` for its fields. Those that are cut hold the pieces alone."""
    records: Batch = {}
    for field in spec.read:
        found = values[field.name]
        if field.kind == "text":
            records[field.name] = _texts(found)
        else:
            lengths = found.lengths if field.variable else math.prod(field.unit_shape[:1])
            dtype, is_dna = np.dtype(field.dtype), field.kind == "dna"
            records[field.name] = Runs.of(found.buffer, found.starts, lengths, field.shape, dtype, is_dna)
        if field.variable:
            records[f"{field.name}_length"] = found.lengths.astype(np.int32)
    records["record_id"] = pieces.record_ids.astype(np.int64, copy=False)
    if spec.has_offsets:
        records["record_offset"] = pieces.starts.astype(np.int32)
    if spec.has_dataset_id:
        records["dataset_id"] = pieces.dataset_ids.astype(np.int32)
    if spec.has_repeats:
        records[REPEAT_KEY] = pieces.repeats.astype(np.int32)
    return records


def _texts(values: Values) -> np.ndarray:
    buffer = values.buffer.data
    spans = zip(values.starts.tolist(), values.lengths.tolist())
    return np.fromiter(
        (bytes(buffer[start : start + size]) for start, size in spans), object, len(values.starts)
    )


class _Layout(NamedTuple):
    """Where one key's values go, counted in positions through all the steps.

    Attributes:
        edges: where each step begins, and the last one ends.
        targets: where each piece begins.
        shapes: of a batch's array, by bucket, up to the axis of its positions.
    """

    edges: list[int]
    targets: np.ndarray
    shapes: list[tuple[int, ...]]

    def positions(self, first: int, stop: int) -> range:
        return range(self.edges[first], self.edges[stop])


class Collated:
    """The batches of some steps. Their large arrays are made when they are asked for.

    Args:
        buckets: of each step.
        records: from `unpadded`, and perhaps transformed since.
    """

    def __init__(self, spec: BatchSpec, buckets: list[int], pieces: PlacedPieces, records: Batch) -> None:
        self._spec, self._buckets, self._pieces = spec, buckets, pieces
        per_row = [(rows,) for rows in spec.rows]
        cells = self._layout(
            [(rows, spec.slots) for rows in spec.rows] if spec.slots else per_row, pieces.places
        )
        rows = self._layout(per_row, pieces.places // spec.slots) if spec.slots else cells
        self._cells, self._rows = cells, rows
        self._piece_edges = pieces.places.searchsorted(cells.edges).tolist()
        if spec.slots:
            self._slots = pieces.places - rows.targets * spec.slots
            sizes = spec.shapes.packed_sizes(pieces.lengths, np.array(spec.shapes.alignments))
            before = sizes.cumsum(axis=0) - sizes
            self._columns = before - before[np.arange(len(before)) - self._slots]

        fields = {is_real_key(field.name): field for field in spec.read} | spec.by_name
        self._small = {"row_mask": (rows, _spread(rows, np.True_, False))}
        self._large: dict[str, tuple[_Layout, Runs]] = {}
        for key, values in records.items():
            if isinstance(values, Runs):
                self._large[key] = self._layout_of(fields[key], values), values
            else:
                filler = b"" if values.dtype == object else 0 if key in spec.by_name else _FILLERS.get(key, 0)
                self._small[key] = cells, _spread(cells, values, filler)
        self._segments = [
            self._in_rows(place, lengths[0], 1)
            for place, lengths in enumerate(spec.shapes.lengths)
            if spec.slots
        ]
        self._keys = [*records, "row_mask"]

    def _layout(self, shapes: list[tuple[int, ...]], targets: np.ndarray) -> _Layout:
        sizes = [math.prod(shape) for shape in shapes]
        return _Layout([0, *itertools.accumulate(sizes[bucket] for bucket in self._buckets)], targets, shapes)

    def _layout_of(self, field: Field, values: Runs) -> _Layout:
        spec, cells = self._spec, self._cells
        if not field.variable:
            width = values.shape[1:2]
            return self._layout(
                [(*shape, *width) for shape in cells.shapes], cells.targets * math.prod(width)
            )
        widths = spec.widths[field.name]
        if spec.slots and spec.is_aligned(field):
            return self._in_rows(spec.planned_place(field), widths[0], field.bin)
        of_cells = np.take(widths, self._buckets).repeat(np.diff(cells.edges))
        shapes = [(*shape, width) for shape, width in zip(cells.shapes, widths)]
        return self._layout(shapes, offsets_of(of_cells).take(cells.targets))

    def _in_rows(self, place: int, width: int, bin_size: int) -> _Layout:
        """For what shares packed rows along a planned field."""
        targets = self._rows.targets * width + self._columns[:, place] // bin_size
        return self._layout([(*self._rows.shapes[0], width)], targets)

    def stacks(self, first: int, stop: int) -> Iterator[tuple[int, Batch]]:
        """For each run of these steps that have one bucket: that bucket, and each key's `[batches, ...]`."""
        flat = self._flat(first, stop)
        begin = first
        for bucket, steps in itertools.groupby(self._buckets[first:stop]):
            count = len(list(steps))
            stack = {}
            for key, ((edges, _, shapes), values) in flat.items():
                part = values[edges[begin] - edges[first] : edges[begin + count] - edges[first]]
                stack[key] = part.reshape(count, *shapes[bucket], *values.shape[1:])
            if self._spec.indexes:
                stack |= self._indexes(stack, begin, begin + count)
            yield bucket, stack
            begin += count

    def _flat(self, first: int, stop: int) -> dict[str, tuple[_Layout, np.ndarray]]:
        """Each key's `[positions, ...]` for these steps."""
        pieces = slice(self._piece_edges[first], self._piece_edges[stop])
        flat = {}
        for key in self._keys:
            if key in self._small:
                layout, values = self._small[key]
                flat[key] = layout, values[layout.edges[first] : layout.edges[stop]]
            else:
                layout, runs = self._large[key]
                flat[key] = layout, runs.padded(pieces, layout.targets, layout.positions(first, stop))
        for place, layout in enumerate(self._segments):
            positions = layout.positions(first, stop)
            arrays = [aligned_empty([len(positions)], np.int32) for _ in range(2)]
            lengths, slots = self._pieces.lengths[pieces, place], self._slots[pieces]
            kernel.number_segments(lengths, slots, layout.targets[pieces], positions.start, *arrays)
            for key, values in zip(self._spec.segment_keys(self._spec.planned[place]), arrays):
                flat[key] = layout, values
        return flat

    def _indexes(self, stack: Batch, first: int, stop: int) -> Batch:
        pieces = slice(self._piece_edges[first], self._piece_edges[stop])
        batch = {key: values.reshape(-1, *values.shape[2:]) for key, values in stack.items()}
        by_slot = np.zeros((2, batch["record_id"].size, len(self._spec.planned)), np.int64)
        slots = self._cells.targets[pieces] - self._cells.edges[first]
        by_slot[:, slots] = self._columns[pieces], self._pieces.lengths[pieces]
        shifted = shifted_indexes(batch, self._spec, *by_slot.reshape(2, *batch["record_id"].shape, -1))
        return {name: aligned_copy(values).reshape(stack[name].shape) for name, values in shifted.items()}


def _spread(layout: _Layout, values: np.ndarray | np.generic, filler: object) -> np.ndarray:
    result = np.full(layout.edges[-1], filler, values.dtype)
    result[layout.targets] = values
    return result
