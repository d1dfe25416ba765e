"""Where a field's positions lie in a padded or packed batch, which of them are real, and how they are moved.

TensorFlow moves them by gathering through an index of each. Otherwise they are moved as `Runs`, by the kernel.
Both leave the padding as it is.
"""

import itertools
from collections.abc import Callable
from functools import cached_property

import numpy as np

from datapipe._core.arrays import Array, aligned_copy, backend_of, is_tensor, spread
from datapipe._core.base_ids import N, complement
from datapipe._core.ragged import bytes_of
from datapipe._core.runs import Runs
from datapipe.errors import UsageError
from datapipe.format.schema import Field
from datapipe.transforms.base import LABEL_MASK, LABELS, Batch, BatchFields, is_real_key


class Positions:
    """The positions of one field, which are the first axis of its stored values.

    `numbers`, `lengths` and `real` have a value for each position, or broadcast to one.
    """

    def __init__(self, batch: Batch, field: Field, fields: BatchFields) -> None:
        self._xp = backend_of(batch["record_id"])
        self._batch = batch
        self._field = field
        self._packed = fields.packed and fields.is_aligned(field)
        self._segment_keys = fields.segment_keys(field.follows or field.name) if self._packed else ("", "")
        self._width = self._xp.size(batch[field.name], 1 if self._packed else fields.record_axes)

    @cached_property
    def _record_lengths(self) -> Array:
        """A fixed-size field fills its width, whatever other fields are called."""
        record_ids = self._batch["record_id"]
        lengths = self._batch.get(f"{self._field.name}_length") if self._field.variable else None
        if lengths is not None and len(lengths.shape) == len(record_ids.shape):
            return self._xp.cast(lengths, "int32")
        return self._xp.cast(record_ids >= 0, "int32") * self._width

    @cached_property
    def _segments(self) -> Array:
        return self._batch[self._segment_keys[0]][:, :: self._field.bin]

    @cached_property
    def numbers(self) -> Array:
        """Counted from 0 within each record."""
        if self._packed:
            return self._batch[self._segment_keys[1]][:, :: self._field.bin] // self._field.bin
        return self._xp.arange(self._width)

    @cached_property
    def lengths(self) -> Array:
        """Of the record that each position belongs to. The padding between packed records has 0."""
        lengths = self.of_record(self._record_lengths)
        if self._packed:
            return lengths * self._xp.cast(self._segments > 0, "int32")
        return lengths

    @cached_property
    def real(self) -> Array:
        """False on padding."""
        return self.numbers < self.lengths

    def of_record(self, values: Array) -> Array:
        """A value for each record, at each of its positions."""
        if not self._packed:
            return values[..., None]
        slots = self._segments - self._xp.cast(self._segments > 0, "int32")
        return self._xp.take_in_rows(values, slots)

    def gather(self, values: Array, sources: Array) -> Array:
        """At each position, what its record has at position `sources`. Beyond the record, any value."""
        xp = self._xp
        columns = xp.arange(self._width) - self.numbers + sources
        return xp.take_in_rows(values, xp.clip(columns, 0, self._width - 1))

    def changed(self, values: np.ndarray | Runs, change: Callable[[Runs], Runs]) -> np.ndarray | Runs:
        """The field's `values`, or others along it, with each record changed within its length."""
        if isinstance(values, Runs):
            return change(values)
        width = values.shape[1]
        # A transform may have cut the field, and left its lengths or its mask.
        lengths = np.minimum(self._record_lengths, min(width, self._width)).reshape(-1)
        starts = np.arange(len(values)) * width
        if self._packed:
            rows, columns = np.nonzero((self.numbers == 0) & (self._segments > 0))
            starts = np.zeros(self._record_lengths.shape, np.int64)
            starts[rows, self._segments[rows, columns] - 1] = rows * width + columns
        starts, result = starts.reshape(-1), aligned_copy(values)
        is_dna = self._field.kind == "dna" and values.dtype == np.uint8
        runs = Runs.of(
            bytes_of(values), starts * values[:1, :1].nbytes, lengths, values.shape[1:], values.dtype, is_dna
        )
        change(runs).write_over(result, starts)
        return result


def real_values(batch: Batch, key: str, fields: BatchFields) -> Array:
    """A mask with as many of the leading axes of `batch[key]` as it takes to tell padding from values."""
    field = fields.by_name.get(key)
    if field is None:
        return _real_in_made(batch, key, fields)
    real = batch["record_id"] >= 0
    if field.kind == "text":
        return real
    outer_axes = 1 if fields.is_aligned(field) else fields.record_axes
    if field.variable and len(batch[key].shape) > outer_axes:
        real = Positions(batch, field, fields).real
    shifted = is_real_key(key)
    if (
        shifted in batch
        and shifted not in fields.by_name
        and len(batch[key].shape) >= len(batch[shifted].shape)
    ):
        real = batch[shifted]
    sizes = fields.schema.sizes_of(field)
    if sizes is not None and sizes.name not in fields.by_name:
        raise UsageError(f"The padding of {key} cannot be found without {sizes.name}. List it in fields.")
    if sizes is not None and sizes.name in batch:
        true_sizes = batch[sizes.name]
        if fields.packed and fields.is_aligned(field):
            true_sizes = Positions(batch, field, fields).of_record(true_sizes)
        real = _within_true_sizes(real, batch[key], outer_axes + len(field.shape), true_sizes)
    return real


def _within_true_sizes(real: Array, values: Array, axes: int, sizes: Array) -> Array:
    """`values` were collated with so many axes. `sizes` has their leading ones, and a size for each of the last."""
    xp = backend_of(values)
    leading, padded_axes = len(sizes.shape) - 1, sizes.shape[-1]
    if len(values.shape) < axes:
        return real  # a transform has summed the padded axes away
    real = real[(..., *[None] * (axes - len(real.shape)))]
    for column, axis in enumerate(range(axes - padded_axes, axes)):
        inside = xp.arange(xp.size(values, axis)) < xp.cast(sizes[..., column, None], "int32")
        before, after = [None] * (axis - leading), [None] * (axes - axis - 1)
        real = real & inside[(..., *before, slice(None), *after)]
    return real


def _real_in_made(batch: Batch, key: str, fields: BatchFields) -> Array:
    """An array that a transform made has a mask or lengths beside it, or else the positions of a stored field."""
    values = batch[key]
    xp = backend_of(values)
    mask_key = LABEL_MASK if key == LABELS and LABEL_MASK in batch else f"{key}_mask"
    if mask_key in batch:
        return xp.cast(batch[mask_key], "bool")
    records = batch["record_id"] >= 0
    if len(values.shape) < 2:
        return records[:, 0] if fields.packed else records
    if not fields.packed and f"{key}_length" in batch:
        return xp.arange(xp.size(values, 1)) < xp.cast(batch[f"{key}_length"], "int32")[:, None]
    # In a TensorFlow graph with several buckets, a width that differs among them is None.
    width = values.shape[1]
    alike = [
        field
        for field in fields.read
        if field.variable and field.kind != "text" and field.name in batch
        if batch[field.name].shape[1:2] == (width,) and (fields.is_aligned(field) or not fields.packed)
    ]
    alike.sort(key=lambda field: not fields.is_aligned(field))
    _check_one_length(batch, key, fields, alike)
    if alike and width is None:
        return _real_of_equal_width(batch, key, alike)
    # One size that matches shows nothing. But a packed row has only slots and positions, and buckets differ.
    is_telling = width != records.shape[1] if fields.packed else any(map(fields.width_varies, alike))
    if (alike and not is_telling) or fields.made_by_position.setdefault(key, bool(alike)) != bool(alike):
        raise UsageError(
            f"A transform has made {key}, and its second axis is as long as a padded field in some batch, which may "
            f'be chance. Have the transform add "{key}_mask" too: true on the real positions if it has positions, '
            'and otherwise batch["record_id"] >= 0.'
        )
    if alike:
        return Positions(batch, alike[0], fields).real
    if not fields.packed:
        return records
    if width == records.shape[1]:
        return records
    name = packed_field_along(batch, key, fields)
    return records[:, 0] if name is None else batch[fields.segment_keys(name)[0]] > 0


def _check_one_length(batch: Batch, key: str, fields: BatchFields, alike: list[Field]) -> None:
    """Two lengths may be padded to one width. That of a field that a transform has removed counts too."""
    removed = [f for f in fields.read if f.variable and f.kind != "text" and f.name not in batch]
    for one, other in itertools.product(alike, [*alike, *removed]):
        if fields.differ_in_length(one, other) and fields.widths_meet(one, other):
            raise _as_long_as_both(key, one.name, other.name)


def packed_field_along(batch: Batch, key: str, fields: BatchFields) -> str | None:
    """The packed field that is as wide as an array that a transform has made, if any."""
    widths = {name: batch[fields.segment_keys(name)[0]].shape[1:2] for name in fields.planned}
    names = [name for name, width in widths.items() if width == batch[key].shape[1:2]]
    if len(names) > 1:
        raise _as_long_as_both(key, *names[:2])
    return names[0] if names else None


def _as_long_as_both(key: str, one: str, other: str) -> UsageError:
    return UsageError(
        f"A transform has made {key}, which is as long as both {one} and {other} in some batch, so it is not clear "
        f'which of its positions are real. Have the transform add "{key}_mask" too, or replace the field that '
        f"{key} runs along."
    )


def _real_of_equal_width(batch: Batch, key: str, candidates: list[Field]) -> Array:
    """The mask of the first candidate that turns out to be as wide as `batch[key]` when the graph runs."""
    xp = backend_of(batch[key])
    width = xp.size(batch[key], 1)
    lengths = xp.cast(batch["record_id"] >= 0, "int32") * width
    for field in reversed(candidates):
        is_as_wide = xp.equal(xp.size(batch[field.name], 1), width)
        lengths = xp.where(is_as_wide, batch.get(f"{field.name}_length", lengths), lengths)
    return xp.arange(width) < lengths[:, None]


def fill_padding(batch: Batch, key: str, fields: BatchFields, values: Array, filler: float) -> Array:
    """`values`, which have the shape of `batch[key]`, with `filler` on its padding and filler rows."""
    xp = backend_of(values)
    return xp.where(spread(real_values(batch, key, fields), values), values, xp.scalar(filler, values))


def reverse_records(values: Array, at: Positions, chosen: Array, *, is_dna: bool) -> Array:
    """Reverses the `chosen` records of `values` `[rows, positions, ...]`. DNA is also complemented."""
    if not is_tensor(values):
        return at.changed(values, lambda runs: runs.reversed(chosen.reshape(-1)))
    xp = backend_of(values)
    moves = at.of_record(chosen) & at.real
    result = at.gather(values, xp.where(moves, at.lengths - 1 - at.numbers, at.numbers))
    return xp.where(moves, complement(result), result) if is_dna else result


def shift_records(values: Array, at: Positions, shifts: Array, *, is_dna: bool) -> Array:
    """Moves each record to the right by its shift, or to the left if that is negative. The gap gets N, or 0."""
    if not is_tensor(values):
        return at.changed(values, lambda runs: runs.shifted(shifts.reshape(-1)))
    xp = backend_of(values)
    sources = at.numbers - at.of_record(xp.cast(shifts, "int32"))
    inside = (sources >= 0) & (sources < at.lengths)
    filler = xp.scalar(N if is_dna else 0, values)
    shifted = xp.where(spread(inside, values), at.gather(values, sources), filler)
    return xp.where(spread(at.real, values), shifted, values)


def cut_records(values: Array, starts: Array, width: int) -> Array:
    """`values[i, starts[i] : starts[i] + width]`, for rows of fixed length."""
    if isinstance(values, Runs):
        return values.cut(starts, width)
    xp = backend_of(values)
    if is_tensor(values):
        return xp.take_in_rows(values, starts[:, None] + xp.arange(width))
    return Runs.of_rows(values).cut(starts, width).made()
