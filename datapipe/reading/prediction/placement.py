"""Where each part of a batch's result belongs among the results of all records."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from datapipe._core.ragged import offsets_of
from datapipe.dna import KmerEncoder
from datapipe.errors import UsageError
from datapipe.format.schema import Field
from datapipe.reading.batches import Batches
from datapipe.transforms import Kmers
from datapipe.transforms.batch_fields import Batch, entry


@dataclass(frozen=True)
class StepResults:
    """What the function gave for one batch.

    Attributes:
        indices: shaped like the batch's `record_id`: each record's place among the records, and -1 on filler.
        bucket: its place in `Batches.buckets`.
    """

    arrays: dict[str, np.ndarray]
    is_dict: bool
    batch: Batch
    indices: np.ndarray
    bucket: int


class Placement:
    """One result of all records, as one array.

    Attributes:
        offsets: record `i` has the rows from `offsets[i]` to `offsets[i + 1]`. None if it has just row `i`.
    """

    def __init__(
        self, name: str, sample: np.ndarray, outer_axes: int, batches: Batches, sizes: np.ndarray | None
    ) -> None:
        self._name = name
        self._batches = batches
        self._outer_axes = outer_axes
        self.offsets = None if sizes is None else offsets_of(sizes)
        rows = len(batches.records) if self.offsets is None else int(self.offsets[-1])
        self.shape = (rows, *sample.shape[outer_axes:])
        self.dtype = np.dtype(object) if sample.dtype.kind in "SU" else sample.dtype

    def write(self, step: StepResults, target: Any) -> None:
        """`target` is an array or an HDF5 dataset of `shape`."""
        raise NotImplementedError

    def _checked(self, step: StepResults, outer_shape: tuple[int, ...]) -> np.ndarray:
        values = step.arrays[self._name]
        expected = (*outer_shape, *self.shape[1:])
        if values.shape != expected or not np.can_cast(values.dtype, self.dtype):
            raise UsageError(
                f"The function gave {self._name} as {values.dtype} {list(values.shape)} for one batch, where "
                f"{self.dtype} {list(expected)} was due. A result needs a value of one shape for each record, or "
                "for each position along its second axis. Predict parts of different shapes one by one."
            )
        return values

    def _window_starts(self, step: StepResults) -> np.ndarray:
        if self._batches.spec.batching.too_long != "split":
            return np.zeros(step.indices.shape, np.int64)
        return entry(step.batch, "record_offset", "predict")


class ByRecord(Placement):
    """A value for each record, or for each window of the records that are split."""

    def __init__(self, name: str, sample: StepResults, batches: Batches) -> None:
        spec, windows = batches.spec, None
        if spec.batching.too_long == "split":
            windows = np.maximum(-(-batches.records.lengths // spec.limit), 1)
        super().__init__(name, sample.arrays[name], sample.indices.ndim, batches, windows)

    def write(self, step: StepResults, target: Any) -> None:
        real = step.indices >= 0
        values, rows = self._checked(step, step.indices.shape)[real], step.indices[real]
        if self.offsets is not None:
            rows = self.offsets[rows] + self._window_starts(step)[real] // self._batches.spec.limit
        order = np.argsort(rows)  # HDF5 takes only rising rows
        rows, values = rows[order], values[order]
        if len(rows):
            is_one_run = rows[-1] - rows[0] == len(rows) - 1
            target[slice(rows[0], rows[-1] + 1) if is_one_run else rows] = values


class ByPosition(Placement):
    """A value for every `stride` positions of a variable-length field."""

    def __init__(self, name: str, sample: StepResults, batches: Batches, field: Field, stride: int) -> None:
        spec = batches.spec
        self._field, self._stride = field, stride
        self._is_split = spec.is_aligned(field) and spec.batching.too_long == "split"
        self._is_packed = spec.slots is not None
        self._step = field.bin * stride
        lengths = batches.records.lengths_of(field.name).astype(np.int64)
        if any(other.schema[field.name].bin != field.bin for other in batches.specs):
            raise UsageError(
                f"{name} runs along {field.name}, whose bins differ between the parts. Predict each part by itself."
            )
        if spec.is_aligned(field) and spec.batching.too_long == "truncate":
            lengths = np.minimum(lengths, spec.limit // field.bin)
        if self._is_split and spec.limit % self._step:
            raise UsageError(
                f"{name} has a value for every {self._step} positions, so windows of {spec.limit:,} cannot be "
                f"joined. Make their length a multiple of {self._step}."
            )
        super().__init__(name, sample.arrays[name], 2, batches, -(-lengths // stride))

    def write(self, step: StepResults, target: Any) -> None:
        assert self.offsets is not None
        width = _width(self._field, step, self._batches)
        values = self._checked(step, (len(step.indices), -(-width // self._stride)))
        real = step.indices >= 0
        records = step.indices[real]
        starts = self.offsets[records]
        counts = self.offsets[records + 1] - starts
        if self._is_split:
            before = self._window_starts(step)[real] // self._step
            starts = starts + before
            # Not the bucket's length: its padding would overwrite the next window.
            counts = np.minimum(counts - before, self._batches.spec.limit // self._step)
        columns = _first_columns(step)[real] // self._step if self._is_packed else np.zeros_like(starts)
        for row, column, start, count in np.stack([np.nonzero(real)[0], columns, starts, counts], 1).tolist():
            if count:
                target[start : start + count] = values[row, column : column + count]


def _first_columns(step: StepResults) -> np.ndarray:
    """Where in its row each packed record begins: `[rows, slots]`."""
    segments = entry(step.batch, "segment_ids", "predict")
    rows, columns = np.nonzero((entry(step.batch, "positions", "predict") == 0) & (segments > 0))
    firsts = np.zeros(step.indices.shape, np.int64)
    firsts[rows, segments[rows, columns] - 1] = columns
    return firsts


def _width(field: Field, step: StepResults, batches: Batches) -> int:
    spec, bucket = batches.buckets[step.bucket]
    return spec.widths[field.name][bucket]


def choose_placement(name: str, samples: Sequence[StepResults], batches: Batches) -> Placement:
    """By position if the result's second axis follows a variable-length field in all samples; else by record."""
    spec = batches.spec
    if all(sample.arrays[name].ndim > 1 for sample in samples):
        found = [sample.arrays[name].shape[1] for sample in samples]
        padded = [field for field in spec.fields if field.variable and field.kind != "text"]
        fields = [field for field in padded if spec.is_aligned(field)]
        widths = {field.name: [_width(field, sample, batches) for sample in samples] for field in padded}
        if spec.slots is None:
            # A field that is 16 wide in every bucket cannot be told from 16 classes, and padding is the lesser harm.
            fields += [f for f in spec.independent if len(samples) == 1 or len(set(widths[f.name])) > 1]
        candidates = [(field, stride) for stride in _known_strides(batches) for field in fields]
        if len(set(found)) > 1 and max(found):  # it follows some length, perhaps through pooling
            candidates += [(field, max(round(max(widths[field.name]) / max(found)), 1)) for field in fields]
        for field, stride in candidates:
            if found == [-(-width // stride) for width in widths[field.name]]:
                return ByPosition(name, samples[0], batches, field, stride)
    return ByRecord(name, samples[0], batches)


def _known_strides(batches: Batches) -> list[int]:
    sizes = [transform.k for transform in batches.spec.options.transforms if isinstance(transform, Kmers)]
    return [size.k if isinstance(size, KmerEncoder) else size for size in sizes] + [1]
