"""Where a field's positions lie in a batch, whether that is padded or packed. For arrays and tensors."""

from typing import Any

from datapipe._core.arrays import backend_of
from datapipe.format.schema import Field
from datapipe.reading.spec import BatchSpec


class Positions:
    """
    Attributes:
        positions: of each value within its record.
        lengths: of the record that each value belongs to; 0 for padding between packed records.
        real: false on padding. Like the others, it broadcasts to the field's outer axes.
    """

    def __init__(self, batch: dict[str, Any], field: Field, spec: BatchSpec) -> None:
        self._xp = xp = backend_of(batch["record_id"])
        self._segments = None
        if spec.slots is not None and spec.is_aligned(field):
            self._segments = batch["segment_ids"][:, :: field.bin]
            self.positions = batch["positions"][:, :: field.bin] // field.bin
            self.lengths = self.of_record(batch[f"{field.name}_length"]) * xp.cast(
                self._segments > 0, "int32"
            )
        else:
            width = xp.size(batch[field.name], len(batch["record_id"].shape))
            self.positions = xp.arange(width)
            whole = xp.cast(batch["record_id"] >= 0, "int32") * width
            self.lengths = batch.get(f"{field.name}_length", whole)[..., None]
        self.real = self.positions < self.lengths

    def of_record(self, values: Any) -> Any:
        """A value for each record, at each of its positions."""
        if self._segments is None:
            return values[..., None]
        return self._xp.take_in_rows(values, self._segments - self._xp.cast(self._segments > 0, "int32"))

    def moved(self, values: Any, sources: Any) -> Any:
        """At each position, what its record has at position `sources`."""
        xp = self._xp
        width = xp.size(values, 1)
        return xp.take_in_rows(values, xp.clip(xp.arange(width) - self.positions + sources, 0, width - 1))
