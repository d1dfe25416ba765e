"""From one batch's serialized Examples to its padded tensors, in TensorFlow ops alone."""

from typing import Any

import numpy as np

from datapipe.batching import Packing
from datapipe.format.framing import Framing
from datapipe.format.schema import Field
from datapipe.planning.long_records import crop_starts, round_up
from datapipe.reading.spec import BatchSpec
from datapipe.reading.tf_data.stream.items import Items
from datapipe.reading.tf_data.tensors import tf

_FRAME_BYTES = 16  # what a frame has beyond its Example


def from_bytes(strings: Any, dtype: str, unit_shape: tuple[int, ...], count: Any = None) -> Any:
    """`[...]` strings to `[..., count, *unit_shape]`, or without `count` to `[..., *unit_shape]`, zero-padded."""
    item = np.dtype(dtype).itemsize
    size = int(np.prod(unit_shape)) * item * (1 if count is None else count)
    data = tf.io.decode_raw(strings, tf.uint8, fixed_length=size)
    shape = [*([] if count is None else [count]), *unit_shape, *([item] if item > 1 else [])]
    data = tf.reshape(data, tf.concat([tf.shape(strings), tf.cast(tf.stack(shape), tf.int32)], 0))
    return tf.cast(data, tf.bool) if dtype == "bool" else tf.bitcast(data, dtype)


def of_bucket(values: list[int], bucket: Any) -> Any:
    return values[0] if len(set(values)) == 1 else tf.gather(values, bucket)


def window_starts(items: Items, ids: Any, lengths: Any, form: BatchSpec, epoch: Any) -> Any:
    """Where each piece starts in its record, which has `lengths` positions."""
    if form.batching.too_long != "crop":
        return items.starts
    excess = tf.cast(lengths - items.lengths, tf.int64)
    return tf.cast(crop_starts(ids, excess, epoch, form.options.seed, form.alignment), tf.int32)


def bookkeeping(ids: Any, starts: Any, form: BatchSpec) -> dict[str, Any]:
    keys = {"record_id": ids, "row_mask": (ids if form.slots is None else ids[:, 0]) >= 0}
    return keys | ({"record_offset": starts} if form.has_offsets else {})


class StoredDecoder:
    """For the Examples that datapipe writes."""

    def __init__(self, form: BatchSpec, framing: Framing) -> None:
        self._form, self._framing = form, framing
        self._length_field = form.schema[form.schema.length_field] if form.schema.length_field else None

    def lengths(self, examples: Any) -> Any:
        """Of the length field; without one, any length that fits the first bucket."""
        field = self._length_field
        if field is None:
            fixed = next((f.unit_bytes for f in self._form.schema if f.kind == "dna"), 1)
            return tf.fill(tf.shape(examples), fixed)
        if len(self._form.schema.variable_fields) == 1:
            return (tf.strings.length(examples) + _FRAME_BYTES - self._framing.empty_size) // field.unit_bytes
        return tf.strings.length(self._parse(examples, [field])[field.name]) // field.unit_bytes

    def digest(self, examples: Any) -> Any:
        """The sum of id times frame size, which changes if a record is missing or repeated."""
        groups = from_bytes(tf.strings.substr(examples, self._framing.id_in_example, 5), "uint8", (5,))
        ids = tf.reduce_sum(tf.cast(groups, tf.int64) % 128 * (128 ** np.arange(5)), axis=1)
        return tf.reduce_sum(ids * tf.cast(tf.strings.length(examples) + _FRAME_BYTES, tf.int64))

    def _parse(self, examples: Any, fields: list[Field]) -> dict[str, Any]:
        features = {field.name: tf.io.FixedLenFeature([], tf.string, "") for field in fields}
        features["record_id"] = tf.io.FixedLenFeature([], tf.int64, -1)
        parsed = tf.io.parse_example(tf.reshape(examples, [-1]), features)
        return {name: tf.reshape(values, tf.shape(examples)) for name, values in parsed.items()}

    def decode(self, items: Items, bucket: Any, epoch: Any) -> dict[str, Any]:
        form, leader = self._form, self._length_field
        parsed = self._parse(items.examples, [*form.fields, *filter(None, [leader])])
        ids, starts = parsed["record_id"], items.starts
        if leader:
            starts = window_starts(
                items, ids, tf.strings.length(parsed[leader.name]) // leader.unit_bytes, form, epoch
            )
        batch = {}
        for field in form.fields:
            name, strings, unit = field.name, parsed[field.name], field.unit_bytes
            if not field.variable:
                batch[name] = from_bytes(strings, field.dtype, field.unit_shape)
                continue
            if form.is_aligned(field) and form.batching.too_long not in ("error", "drop"):
                rows = (items.lengths + field.bin - 1) // field.bin
                strings = tf.strings.substr(strings, starts // field.bin * unit, rows * unit)
            batch[f"{name}_length"] = tf.strings.length(strings) // unit
            if form.slots is not None and form.is_aligned(field):
                strings = self._packed(strings, self._sizes(items) // field.bin * unit)
            if field.kind != "text":
                strings = from_bytes(
                    strings, field.dtype, field.unit_shape, of_bucket(form.widths[name], bucket)
                )
            batch[name] = strings
        if form.slots is not None:
            batch |= self._segments(items, ids)
        return batch | bookkeeping(ids, starts, form)

    def _sizes(self, items: Items) -> Any:
        """The counterpart of `planning.plan.packed_sizes`."""
        form = self._form
        assert isinstance(form.batching, Packing)
        sizes = round_up(tf.maximum(items.lengths, 1), form.alignment) + round_up(
            form.batching.gap, form.alignment
        )
        return sizes * tf.cast(tf.not_equal(items.examples, ""), tf.int32)

    @staticmethod
    def _packed(strings: Any, sizes: Any) -> Any:
        """Joins the strings of each row, each filled with zeros to its size."""
        missing = sizes - tf.strings.length(strings)
        zeros = tf.strings.reduce_join(tf.fill([tf.reduce_max(missing)], "\0"))
        return tf.strings.reduce_join(
            strings + tf.strings.substr(zeros, tf.zeros_like(missing), missing), axis=1
        )

    def _segments(self, items: Items, ids: Any) -> dict[str, Any]:
        sizes = self._sizes(items)
        columns = tf.tile(tf.range(self._form.limit)[None], [tf.shape(ids)[0], 1])
        begins = tf.cumsum(sizes, axis=1, exclusive=True)
        slots = tf.searchsorted(begins, columns, side="right") - 1
        positions = columns - tf.gather(begins, slots, batch_dims=1)
        real = tf.cast(positions < tf.gather(items.lengths, slots, batch_dims=1), tf.int32)
        return {"segment_ids": (slots + 1) * real, "positions": positions * real}
