"""Where each part of a batch's result belongs among the results of all records."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from datapipe._core.ragged import offsets_of, ranks_in_runs
from datapipe.dna import KmerEncoder
from datapipe.errors import UsageError
from datapipe.format.schema import Field
from datapipe.reading.batches import Batches
from datapipe.transforms import Kmers
from datapipe.transforms.base import Batch, entry

PerPosition = bool | Collection[str] | Mapping[str, str] | None
# Writing to a file costs about as much for each call as for this many bytes.
_BYTES_OF_A_WRITE = 32 << 10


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
        if self._batches.spec.shapes.too_long != "split":
            return np.zeros(step.indices.shape, np.int64)
        return entry(step.batch, "record_offset", "predict")


class ByRecord(Placement):
    """A value for each record, or for each window of the records that are split."""

    def __init__(self, name: str, sample: StepResults, batches: Batches) -> None:
        spec, windows = batches.spec, None
        if spec.shapes.too_long == "split":
            windows = np.maximum(-(-batches.records.lengths_of(spec.planned[0]) // spec.shapes.limits[0]), 1)
        super().__init__(name, sample.arrays[name], sample.indices.ndim, batches, windows)

    def write(self, step: StepResults, target: Any) -> None:
        real = step.indices >= 0
        values, rows = self._checked(step, step.indices.shape)[real], step.indices[real]
        if self.offsets is not None:
            rows = self.offsets[rows] + self._window_starts(step)[real] // self._batches.spec.shapes.limits[0]
        _scatter(target, rows, values)


class ByPosition(Placement):
    """A value for every `stride` positions of a variable-length field."""

    def __init__(self, name: str, sample: StepResults, batches: Batches, field: Field, stride: int) -> None:
        spec = batches.spec
        self._field, self._stride = field, stride
        self._is_split = spec.is_aligned(field) and spec.shapes.too_long == "split"
        self._is_packed = spec.slots is not None
        self._step = field.bin * stride
        lengths = batches.records.lengths_of(field.name).astype(np.int64)
        if any(other.schema[field.name].bin != field.bin for other in batches.specs):
            raise UsageError(
                f"{name} runs along {field.name}, whose bins differ between the parts. Predict each part by itself."
            )
        if spec.is_aligned(field) and spec.shapes.too_long == "truncate":
            lengths = np.minimum(lengths, spec.limit_of(field) // field.bin)
        if self._is_split and spec.limit_of(field) % self._step:
            raise UsageError(
                f"{name} has a value for every {self._step} positions, so windows of {spec.limit_of(field):,} "
                f"cannot be joined. Make their length a multiple of {self._step}."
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
            counts = np.minimum(counts - before, self._batches.spec.limit_of(self._field) // self._step)
        columns = np.zeros_like(starts)
        if self._is_packed:
            keys = self._batches.spec.segment_keys(self._field.follows or self._field.name)
            columns = _first_columns(step, keys)[real] // self._step
        within = ranks_in_runs(counts)
        taken = values[np.repeat(np.nonzero(real)[0], counts), np.repeat(columns, counts) + within]
        _scatter(target, np.repeat(starts, counts) + within, taken)


def _scatter(target: Any, rows: np.ndarray, values: np.ndarray) -> None:
    """`target[rows] = values`. HDF5 is slow to pick rows, so those near each other are written as one stretch."""
    if isinstance(target, np.ndarray):
        target[rows] = values
        return
    if not len(rows):
        return
    order = np.argsort(rows, kind="stable")
    rows, values = rows[order], values[order]
    near = max(_BYTES_OF_A_WRITE // max(values[:1].nbytes, 1), 1)
    edges = np.flatnonzero(np.diff(rows) > near) + 1
    for some_rows, some_values in zip(np.split(rows, edges), np.split(values, edges)):
        span = slice(some_rows[0], some_rows[-1] + 1)
        if len(some_rows) == span.stop - span.start:
            target[span] = some_values
        else:
            stretch = target[span]
            stretch[some_rows - span.start] = some_values
            target[span] = stretch


def _first_columns(step: StepResults, keys: tuple[str, str]) -> np.ndarray:
    """Where in its row each packed record begins: `[rows, slots]`."""
    segments, positions = (entry(step.batch, key, "predict") for key in keys)
    rows, columns = np.nonzero((positions == 0) & (segments > 0))
    firsts = np.zeros(step.indices.shape, np.int64)
    firsts[rows, segments[rows, columns] - 1] = columns
    return firsts


def _width(field: Field, step: StepResults, batches: Batches) -> int:
    spec, bucket = batches.buckets[step.bucket]
    return spec.widths[field.name][bucket]


def choose_placements(
    samples: Sequence[StepResults], batches: Batches, per_position: PerPosition
) -> dict[str, Placement]:
    """For each result, given those of the batches in which each padded field is at its shortest and its longest."""
    names = list(samples[0].arrays)
    if per_position is None or isinstance(per_position, bool):
        return {name: _choose(name, samples, batches, per_position) for name in names}
    if not isinstance(per_position, Mapping):
        per_position = dict.fromkeys([per_position] if isinstance(per_position, str) else per_position, True)
    if unknown := [key for key in per_position if key not in names]:
        raise UsageError(f"per_position names {unknown[0]!r}, and the function's results are {names}.")
    return {name: _choose(name, samples, batches, per_position.get(name, False)) for name in names}


def _choose(
    name: str, samples: Sequence[StepResults], batches: Batches, along: bool | str | None
) -> Placement:
    """`along` is whether the result has positions, or of which field, or None if the shapes are to tell."""
    first = samples[0]
    found = [sample.arrays[name].shape[1] for sample in samples if sample.arrays[name].ndim > 1]
    is_packed = batches.spec.slots is not None
    # A length that changes with the bucket is no chance. Nor is one that is not the slots of a packed row.
    has_positions = found != [s.indices.shape[1] for s in samples] if is_packed else len(set(found)) > 1
    matches = _fields_along(found, samples, batches, may_pool=bool(along) or has_positions)
    if isinstance(along, str):
        matches = [(field, stride) for field, stride in matches if field.name == along]
    if along is False or (along is None and not matches):
        return ByRecord(name, first, batches)
    if not matches:
        raise UsageError(
            f"per_position says that {name} has positions, and its shape {list(first.arrays[name].shape)} follows no "
            "variable-length field that is read. Return a value for each padded position, or for each bin of them."
        )
    if along is None and not has_positions:
        raise UsageError(
            f"The second axis of {name} is {found[0]:,} long, which fits the padded {matches[0][0].name} but may be "
            "chance. If it has positions, which are cut to each record's length, pass per_position=True, or for "
            "several results the keys of those that do. If not, pass per_position=False."
        )
    field, stride = matches[0]
    for other, other_stride in matches[1:]:
        is_another_length = (other.follows or other.name) != (field.follows or field.name)
        if is_another_length and (other_stride == stride or _keeps_bins_apart(other, other_stride, batches)):
            bins = "" if other_stride == stride else f" in bins of {other_stride}"
            raise UsageError(
                f"{name} is as long as both {field.name} and {other.name}{bins}. Say which it runs along, as in "
                f"per_position={{{name!r}: {field.name!r}}}."
            )
    return ByPosition(name, first, batches, field, stride)


def _keeps_bins_apart(field: Field, stride: int, batches: Batches) -> bool:
    """Whether no bin of so many positions can hold two records, as it may in a packed row."""
    spec = batches.spec
    return not spec.packed or spec.shapes.alignments[spec.planned_place(field)] % (field.bin * stride) == 0


def _fields_along(
    found: list[int], samples: Sequence[StepResults], batches: Batches, may_pool: bool
) -> list[tuple[Field, int]]:
    """The padded fields that give these lengths, each with how many of its positions make one. The likeliest first."""
    if not any(found):
        return []
    spec = batches.spec
    fields = [field for field in spec.read if spec.is_aligned(field) and field.kind != "text"]
    if spec.slots is None:
        fields += spec.independent
    widths = {field.name: [_width(field, sample, batches) for sample in samples] for field in fields}
    candidates = [(field, stride) for stride in _known_strides(batches) for field in fields]
    if may_pool:
        candidates += [(field, max(round(max(widths[field.name]) / max(found)), 1)) for field in fields]
    return [
        (field, stride)
        for field, stride in candidates
        if found == [-(-w // stride) for w in widths[field.name]]
    ]


def _known_strides(batches: Batches) -> list[int]:
    sizes = [transform.k for transform in batches.spec.options.transforms if isinstance(transform, Kmers)]
    return [size.k if isinstance(size, KmerEncoder) else size for size in sizes] + [1]
