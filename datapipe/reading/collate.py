"""From the fetched values of some steps' records to their padded arrays.

The steps lie one after another in a flat array for each key, whatever their buckets. So one call of the kernel writes
a field of several batches, and Python does nothing for each batch but take its views.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from datapipe._core import kernel
from datapipe._core.arrays import aligned_copy, aligned_empty
from datapipe._core.hashing import REPEAT_KEY
from datapipe._core.ragged import offsets_of
from datapipe._core.runs import Runs
from datapipe.dataset.frames import UNREAD, Fetch, Values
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
    """Like a batch with a row for each piece, `Runs` for its arrays and `Values` for its text."""
    records: Batch = {}
    for field in spec.read:
        found = values[field.name]
        if field.kind == "text":
            records[field.name] = found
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


class _Layout(NamedTuple):
    """Where one key's values go, counted in positions through all the steps.

    Attributes:
        edges: where each step begins, and the last one ends.
        targets: where each piece begins.
        shapes: of a batch's array, by bucket, up to the axis of its positions.
    """

    edges: list[int]
    targets: np.ndarray
    shapes: Sequence[tuple[int, ...]]

    def positions(self, first: int, stop: int) -> range:
        return range(self.edges[first], self.edges[stop])


class Collated:
    """The batches of some steps. Their large arrays are made when they are asked for.

    Args:
        buckets: of each step.
        records: from `unpadded`, and perhaps transformed since.
        fetch: reads the pieces' bytes, if that has not been done.
    """

    def __init__(
        self, spec: BatchSpec, buckets: list[int], pieces: PlacedPieces, records: Batch, fetch: Fetch | None
    ) -> None:
        self._spec, self._buckets, self._pieces = spec, buckets, pieces
        self._records, self._fetch = records, fetch
        per_row = [(rows,) for rows in spec.rows]
        per_record = [(rows, spec.slots) for rows in spec.rows] if spec.slots else per_row
        cells = self._layout(per_record, pieces.places)
        rows = self._layout(per_row, pieces.places // spec.slots) if spec.slots else cells
        self._cells, self._rows = cells, rows
        self._piece_edges = pieces.places.searchsorted(cells.edges).tolist()
        if spec.slots:
            self._slots = pieces.places - rows.targets * spec.slots
            sizes = spec.shapes.packed_sizes(pieces.lengths, np.array(spec.shapes.alignments))
            before = sizes.cumsum(axis=0) - sizes
            self._columns = before - before[np.arange(len(before)) - self._slots]

        fields = {is_real_key(field.name): field for field in spec.read} | spec.by_name
        self._layouts = {"row_mask": rows}
        self._numbers = {"row_mask": _spread(rows.edges[-1], rows.targets, np.True_, False)}
        for key, values in records.items():
            self._layouts[key] = self._layout_of(fields[key], values) if isinstance(values, Runs) else cells
            if isinstance(values, np.ndarray):
                self._numbers[key] = _spread(cells.edges[-1], cells.targets, values, _FILLERS.get(key, 0))
        self._segments = [
            self._in_rows(place, lengths[0], 1)
            for place, lengths in enumerate(spec.shapes.lengths)
            if spec.slots
        ]

    def _layout(self, shapes: Sequence[tuple[int, ...]], targets: np.ndarray) -> _Layout:
        sizes = [math.prod(shape) for shape in shapes]
        return _Layout([0, *itertools.accumulate(sizes[bucket] for bucket in self._buckets)], targets, shapes)

    def _layout_of(self, field: Field, values: Runs) -> _Layout:
        spec, cells = self._spec, self._cells
        if not field.variable:
            width = values.shape[1:2]
            shapes = [(*shape, *width) for shape in cells.shapes]
            return self._layout(shapes, cells.targets * math.prod(width))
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

    def joined(self, first: int, stop: int) -> list[tuple[int, int, Batch]]:
        """For each run of these steps in one bucket: the bucket, their count, and their rows as one batch."""
        spans: list[tuple[int, int, int, Batch]] = []
        end = first
        for bucket, steps in itertools.groupby(self._buckets[first:stop]):
            begin, end = end, end + len(list(steps))
            spans.append((bucket, begin, end, {}))
        for key, ((edges, _, shapes), values) in self._flat(first, stop).items():
            origin, inner = edges[first], values.shape[1:]
            for bucket, begin, end, batch in spans:
                rows, *others = shapes[bucket]
                part = values[edges[begin] - origin : edges[end] - origin]
                batch[key] = part.reshape((end - begin) * rows, *others, *inner) if others else part
        if self._spec.indexes:
            for _, begin, end, batch in spans:
                batch |= self._indexes(batch, begin, end)
        return [(bucket, end - begin, batch) for bucket, begin, end, batch in spans]

    def _flat(self, first: int, stop: int) -> dict[str, tuple[_Layout, np.ndarray]]:
        """Each key's `[positions, ...]` for these steps."""
        pieces = slice(self._piece_edges[first], self._piece_edges[stop])
        fetched = self._fetch(pieces.start, pieces.stop) if self._fetch else None
        flat = {}
        for key in (*self._records, "row_mask"):
            layout, values = self._layouts[key], self._records.get(key)
            positions = layout.positions(first, stop)
            if isinstance(values, Runs):
                own = fetched if values.source is UNREAD else None
                flat[key] = layout, values.padded(pieces, layout.targets, positions, own)
            elif isinstance(values, Values):
                buffer, skipped = fetched or (values.buffer, 0)
                texts = _texts(buffer, values.starts[pieces] - skipped, values.lengths[pieces])
                targets = layout.targets[pieces] - positions.start
                flat[key] = layout, _spread(len(positions), targets, texts, b"")
            else:
                flat[key] = layout, self._numbers[key][positions.start : positions.stop]
        for place, layout in enumerate(self._segments):
            positions = layout.positions(first, stop)
            arrays = [aligned_empty([len(positions)], np.int32) for _ in range(2)]
            lengths, slots = self._pieces.lengths[pieces, place], self._slots[pieces]
            kernel.number_segments(lengths, slots, layout.targets[pieces], positions.start, *arrays)
            for key, values in zip(self._spec.segment_keys(self._spec.planned[place]), arrays):
                flat[key] = layout, values
        return flat

    def _indexes(self, batch: Batch, first: int, stop: int) -> Batch:
        pieces = slice(self._piece_edges[first], self._piece_edges[stop])
        by_slot = np.zeros((2, batch["record_id"].size, len(self._spec.planned)), np.int64)
        slots = self._cells.targets[pieces] - self._cells.edges[first]
        by_slot[:, slots] = self._columns[pieces], self._pieces.lengths[pieces]
        shifted = shifted_indexes(batch, self._spec, *by_slot.reshape(2, *batch["record_id"].shape, -1))
        return {name: aligned_copy(values) for name, values in shifted.items()}


def _spread(size: int, targets: np.ndarray, values: np.ndarray | np.generic, filler: object) -> np.ndarray:
    result = np.full(size, filler, values.dtype)
    result[targets] = values
    return result


def _texts(buffer: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    data, spans = buffer.data, zip(starts.tolist(), lengths.tolist())
    return np.fromiter((bytes(data[start : start + size]) for start, size in spans), object, len(starts))
