"""Cutting the asked window out of records that were stored with a margin: at random, or from the middle."""

import math
from dataclasses import dataclass

from datapipe._core.arrays import aligned_copy, backend_of, is_tensor
from datapipe.errors import UsageError
from datapipe.format.schema import Field, Schema
from datapipe.transforms.base import BuiltIn, Draw, Setting
from datapipe.transforms.batch_fields import Batch, BatchFields


@dataclass(frozen=True)
class Jitter(BuiltIn):
    """Cuts a random window of the asked length from records that were stored with `--margin`.

    The sequence and the targets move together, by whole bins, up to the margin to either side. What comes into
    the window is the real flank. Without this transform, readers give the middle window.

    The batch gains `record_offset`, the window's start within the stored sequence, from 0 to twice the margin.
    Fields such as `start` and `end` stay those of the middle window: add `record_offset - margin` to them.

    Example:
        batches = datapipe.numpy_batches("yeast", batching=8, transforms=[Jitter(), ReverseComplement()])
    """

    _moves = True

    def _prepare(self, setting: Setting) -> BuiltIn:
        if not any(field.margin for field in setting.fields.read):
            raise UsageError(
                "Jitter needs a field that was stored with a margin, and the batch has none. Make the dataset "
                "with datapipe genome --margin, or use Shift, which fills with N."
            )
        if setting.fields.packed:
            raise UsageError("Jitter cannot cut packed records. Pass a batch size or Buckets as batching.")
        if self in setting.earlier:
            raise UsageError("Jitter is listed twice, and the first leaves no margin. List it once.")
        return self

    def _apply(self, batch: Batch, fields: BatchFields, draw: Draw) -> Batch:
        xp = backend_of(batch["record_id"])
        draws = draw() * xp.cast(batch["record_id"] >= 0, "int64")
        changed = {}
        for field in fields.read:
            if field.margin and field.name in batch:
                step = _whole_bins(field, fields.schema)
                offsets = xp.cast(draws % (2 * field.margin // step + 1) * step, "int32")
                width = _cut_width(field, batch, axis=1)
                changed[field.name] = xp.slice_rows(batch[field.name], offsets // field.bin, width)
                if "record_offset" not in batch:
                    changed.setdefault("record_offset", offsets)
        return batch | changed


class CutMargins(BuiltIn):
    """The middle window. A reader without `Jitter` runs this first."""

    _moves = True

    def _apply(self, batch: Batch, fields: BatchFields, draw: Draw) -> Batch:
        changed = {}
        for field in fields.read:
            if field.margin:
                start = field.margin // field.bin
                rows = slice(start, start + _cut_width(field, batch, fields.record_axes))
                middle = batch[field.name][(*[slice(None)] * fields.record_axes, rows)]
                changed[field.name] = middle if is_tensor(middle) else aligned_copy(middle)
        return batch | changed


def _whole_bins(field: Field, schema: Schema) -> int:
    """The least move that keeps all bins whole. Fields that are not read count, so as not to change the draw."""
    leader = field.follows or field.name
    return math.lcm(*(other.bin for other in schema if other.follows == leader))


def _cut_width(field: Field, batch: Batch, axis: int) -> int:
    stored = field.unit_shape[0]
    if batch[field.name].shape[axis] != stored:
        raise UsageError(
            f"Jitter needs {field.name} with its margins, {stored:,} long, and it is "
            f"{batch[field.name].shape[axis]}. Put Jitter first among the reader's transforms."
        )
    return stored - 2 * field.margin // field.bin
