"""Where a field's positions lie in a batch, whether that is padded or packed. For arrays and tensors."""

from functools import cached_property

import numpy as np

from datapipe._core.arrays import Array, backend_of
from datapipe.format.schema import Field
from datapipe.transforms.batch_fields import Batch, BatchFields


class Positions:
    """The positions of one field, which are the first axis of its stored values.

    `numbers`, `lengths` and `real` have a value for each position, or broadcast to one.
    """

    def __init__(self, batch: Batch, field: Field, fields: BatchFields) -> None:
        self._xp = backend_of(batch["record_id"])
        self._batch = batch
        self._field = field
        self._packed = fields.packed and fields.is_aligned(field)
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
        return self._batch["segment_ids"][:, :: self._field.bin]

    @cached_property
    def numbers(self) -> Array:
        """Counted from 0 within each record."""
        if self._packed:
            return self._batch["positions"][:, :: self._field.bin] // self._field.bin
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

    def runs(self) -> tuple[np.ndarray, np.ndarray]:
        """The column at which each record starts in its row, and its length: `[rows, slots]`. NumPy only."""
        lengths = self._record_lengths.reshape(len(self._record_lengths), -1)
        # A transform may have cut the field and left its lengths.
        lengths = np.minimum(lengths, self._width, dtype=np.int64)
        columns = np.zeros(lengths.shape, np.int64)
        if self._packed:
            segments = self._batch["segment_ids"]
            firsts = np.flatnonzero((self._batch["positions"] == 0) & (segments > 0))
            rows, first_columns = np.divmod(firsts, segments.shape[1])
            columns[rows, segments[rows, first_columns] - 1] = first_columns // self._field.bin
        return columns, lengths
