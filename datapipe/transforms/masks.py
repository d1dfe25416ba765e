"""Which values of a batch's array are real, and which are padding or filler."""

from datapipe._core.arrays import Array, backend_of, spread
from datapipe.errors import UsageError
from datapipe.format.schema import Field
from datapipe.transforms.batch_fields import LABEL_MASK, LABELS, Batch, BatchFields, is_real_key
from datapipe.transforms.positions import Positions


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
    if sizes is not None and sizes.name in batch and not fields.packed:
        real = _within_true_sizes(real, batch[key], field, batch[sizes.name])
    return real


def _within_true_sizes(real: Array, values: Array, field: Field, sizes: Array) -> Array:
    xp = backend_of(values)
    axes, padded_axes = 1 + len(field.shape), sizes.shape[1]
    if len(values.shape) < axes:
        return real  # a transform has summed the padded axes away
    real = real[(..., *[None] * (axes - len(real.shape)))]
    for column, axis in enumerate(range(axes - padded_axes, axes)):
        inside = xp.arange(xp.size(values, axis)) < xp.cast(sizes[:, column, None], "int32")
        before, after = [None] * (axis - 1), [None] * (axes - axis - 1)
        real = real & inside[(slice(None), *before, slice(None), *after)]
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
    if alike and width is None:
        return _real_of_equal_width(batch, key, alike)
    # One size that matches shows nothing. But a packed row has only slots and positions, and buckets differ.
    is_telling = (
        width != records.shape[1] if fields.packed else any(f.name in fields.widths_vary for f in alike)
    )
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
    if width == batch["segment_ids"].shape[1]:
        return batch["segment_ids"] > 0
    return records[:, 0]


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
