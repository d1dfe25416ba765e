"""Setting labels apart from the features, each with a weight that is 0 on padding and filler."""

from typing import Any

import numpy as np

from datapipe._core.arrays import Array, backend_of, spread
from datapipe.errors import UsageError
from datapipe.format.schema import BATCH_KEYS, Field, Schema
from datapipe.reading.options import ReadOptions
from datapipe.transforms.base import LABEL_MASK, LABELS, Batch, BatchFields, entry
from datapipe.transforms.chain import calls_user_code, keys_added_by
from datapipe.transforms.dna import is_n
from datapipe.transforms.positions import Positions, packed_field_along, real_values
from datapipe.transforms.tokens import labelled_field


def fields_to_read(schema: Schema, options: ReadOptions) -> list[Field]:
    """Those that are asked for, and the labels and weights that are stored rather than made by a transform."""
    names = list(schema.names if options.fields is None else options.fields)
    added = keys_added_by(options.transforms)
    for name in options.set_apart:
        may_be_made = name not in schema and calls_user_code(options.transforms)
        if name not in added and not may_be_made:
            names.append(name)
            if name in schema and (sizes := schema.sizes_of(schema[name])):
                names.append(sizes.name)  # the weight is 0 beyond them
    segments = [f"{field}_{key}" for field in schema.names for key in ("segment_ids", "positions")]
    keys = {*BATCH_KEYS, *segments}
    return [schema[name] for name in dict.fromkeys(names) if name in schema or name not in keys]


def fields_without_text(schema: Schema) -> list[str]:
    """The default where batches go straight to a model: devices cannot hold text."""
    return [field.name for field in schema if field.kind != "text"]


def split_labels(batch: Batch, fields: BatchFields, options: ReadOptions) -> tuple[Batch, Any, Any]:
    """`(features, label, weight)` as Keras takes them. For a list of labels, the last two are dicts."""
    labels = {name: entry(batch, name, "label=") for name in options.labels}
    entry(batch, "record_id", "The weight of a label")
    if "dataset_id" in labels:  # a cross entropy refuses the class -1 of filler, whatever its weight
        ids = labels["dataset_id"]
        xp = backend_of(ids)
        labels["dataset_id"] = xp.where(xp.equal(ids, -1), xp.scalar(0, ids), ids)
    weights = {name: _weight(batch, name, fields, options) for name in labels}
    features = {key: values for key, values in batch.items() if key not in options.set_apart}
    if options.gives_weights:
        features = _harmless_filler(features, fields, options)
    if isinstance(options.label, str):
        return features, labels[options.label], weights[options.label]
    return features, labels, weights


def _harmless_filler(features: Batch, fields: BatchFields, options: ReadOptions) -> Batch:
    """Filler rows repeat the first real row. Of an empty row a layer may make NaN, which no weight removes.

    Where no row is real, they are all ones, at their full length.
    """
    ids = features["record_id"]
    xp = backend_of(ids)
    is_real = _leading_axes(ids, 1) >= 0
    count, rows = xp.count_nonzero(is_real), xp.size(ids, 0)
    keys = _keys_to_repeat(features, options)

    def repeated() -> Batch:
        first = xp.cast(xp.argmax(xp.cast(is_real, "int32")), "int32")
        sources = xp.where(is_real, xp.arange(rows), first)
        return features | {key: xp.take(features[key], sources) for key in keys}

    def ones() -> Batch:
        texts = [field.name for field in fields.read if field.kind == "text"]
        changed = {key: xp.ones_like(features[key]) for key in keys if key not in ("dataset_id", *texts)}
        for field in fields.read:
            length_key = f"{field.name}_length"
            if {field.name, length_key} <= changed.keys() and len(changed[field.name].shape) > 1:
                changed[length_key] *= xp.size(changed[field.name], 1)
        return features | changed

    has_filler = xp.cast(count, "int32") < rows
    return xp.cond(has_filler, lambda: xp.cond(count > 0, repeated, ones), lambda: features)


def features_of_first_row(filler: Batch, real: Batch, options: ReadOptions) -> Batch:
    """NumPy features whose rows are all filler, with those of another batch's first row in each."""
    rows = len(filler["record_id"])
    return filler | {key: real[key][:1].repeat(rows, axis=0) for key in _keys_to_repeat(filler, options)}


def _keys_to_repeat(features: Batch, options: ReadOptions) -> list[str]:
    """Those with a value for each row, but for the keys that mark filler or belong to a label."""
    kept = {"record_id", "row_mask"} | ({LABEL_MASK} if LABELS in options.labels else set())
    kept |= {f"{name}_{suffix}" for name in options.labels for suffix in ("length", "mask", "is_real")}
    rows = features["record_id"].shape[0]
    with_rows = [
        key
        for key, values in features.items()
        if tuple(getattr(values, "shape", ()))[:1] in [(rows,), (None,)]
    ]
    return [key for key in with_rows if key not in kept]


def _weight(batch: Batch, name: str, fields: BatchFields, options: ReadOptions) -> Array:
    """float32, with the shape of the label's loss before that is averaged."""
    label = batch[name]
    xp = backend_of(batch["record_id"])
    real = real_values(batch, name, fields)
    axes = _loss_axes(name, label, real, fields)
    real = _leading_axes(real, axes)
    if name in fields.by_name and fields.by_name[name].kind == "dna":
        unknown = is_n(label, axes, fields.by_name[name], fields, options.transforms)
        if unknown is not None:
            real = spread(real, unknown) & ~unknown  # a gap, or what Shift has filled in
    if "row_mask" in batch:
        real = real & spread(xp.cast(batch["row_mask"], "bool"), real)
    if len(real.shape) < axes or real.shape != label.shape[:axes]:
        template = _leading_axes(label, axes)
        real = spread(real, template) & xp.ones_like(template, "bool")
    if options.weight is None:
        return xp.cast(real, "float32")
    stored = _stored_weight(batch, name, real, fields, options)
    # Not a product: a transform may have left anything on the padding, and NaN times 0 is NaN.
    return xp.where(spread(real, stored), spread(stored, real), xp.scalar(0, stored))


def _loss_axes(name: str, label: Array, real: Array, fields: BatchFields) -> int:
    """A loss averages over a label's last axis, unless that counts records, or positions as in a map of classes."""
    rank = len(label.shape)
    field = fields.by_name.get(name)
    if field is None:
        return max(rank - 1, len(real.shape))
    outer_axes = 1 if fields.is_aligned(field) else fields.record_axes
    if field.sizes and len(field.shape) <= 2 and np.dtype(field.dtype).kind in "biu":
        return min(rank, outer_axes + len(field.shape))
    has_positions = field.kind != "text" and (field.variable or field.kind == "dna" or bool(field.alphabet))
    return min(rank, max(rank - 1, outer_axes + has_positions))


def _leading_axes(values: Array, count: int) -> Array:
    dropped = len(values.shape) - count
    return values[(..., *[0] * dropped)] if dropped > 0 else values


def _stored_weight(
    batch: Batch, label_name: str, real: Array, fields: BatchFields, options: ReadOptions
) -> Array:
    """The field of weights as float32, with leading axes that are the label's."""
    key = str(options.weight)
    weight, label = entry(batch, key, "weight="), batch[label_name]
    weight = backend_of(weight).cast(weight, "float32")
    along = labelled_field(options.transforms, fields) if label_name == LABELS else None
    along = along or fields.by_name.get(label_name)
    stored = fields.by_name.get(key)
    if along and stored and fields.differ_in_length(stored, along):
        raise UsageError(
            f"The weight {key} has other lengths than the label {label_name}. Use one weight for each record, or "
            "for each of the label's positions."
        )
    if fields.packed and _is_by_record(key, batch, fields) and not _is_by_record(label_name, batch, fields):
        name = along.name if along else packed_field_along(batch, label_name, fields)
        if name is not None and len(real.shape) > 1:
            field = fields.schema[name]
            weight = Positions(batch | {name: label}, field, fields).of_record(weight)
    while len(weight.shape) > len(real.shape) and weight.shape[-1] == 1:
        weight = weight[..., 0]  # a loss of [rows] times a weight of [rows, 1] would be [rows, rows]
    sizes = zip(weight.shape, label.shape)
    is_like_label = all(None in (size, wanted) or size in (1, wanted) for size, wanted in sizes)
    if len(weight.shape) > len(label.shape) or not is_like_label:
        raise UsageError(
            f"The weight {key} has the shape {list(weight.shape)}, which does not fit the label {label_name} of "
            f"shape {list(label.shape)}. Use one weight for each record, or for each of the label's positions."
        )
    return weight


def _is_by_record(key: str, batch: Batch, fields: BatchFields) -> bool:
    """Whether the second axis of a packed batch's array counts slots, and not positions."""
    field = fields.by_name.get(key)
    if field is not None:
        return not fields.is_aligned(field)
    if key == LABELS and LABEL_MASK in batch:
        return False
    width = batch[key].shape[1:2]
    if width == batch["record_id"].shape[1:2] and packed_field_along(batch, key, fields):
        raise UsageError(
            f"A packed row has as many slots as positions, so it is not clear which of them {key} has, nor how to "
            "weigh it. Give Packing another number of slots."
        )
    return width == batch["record_id"].shape[1:2]
