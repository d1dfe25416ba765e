"""From one batch's items to its padded tensors."""

from __future__ import annotations

from datapipe._core.ragged import round_up
from datapipe.format.schema import Field
from datapipe.reading.spec import BatchSpec
from datapipe.reading.tf_data.stream.items import EXAMPLE, Items
from datapipe.reading.tf_data.stream.padded_values import from_bytes, of_bucket, record_keys
from datapipe.reading.tf_data.stream.stored.example_layout import ExampleLayout
from datapipe.reading.tf_data.tensors import tf


class StoredDecoder:
    """The counterpart of `reading.collate`. Items have whole Examples, or each field's bytes already cut."""

    def __init__(self, spec: BatchSpec, layout: ExampleLayout) -> None:
        self._spec = spec
        self._layout = layout

    def decode(self, items: Items, bucket: tf.Tensor) -> dict[str, tf.Tensor]:
        values = self._parse(items.values[EXAMPLE]) if EXAMPLE in items.values else items.values
        batch = record_keys(items, self._spec)
        for field in self._spec.fields:
            strings = values[field.name]
            strings.set_shape(items.ids.shape)
            if field.variable:
                batch |= self._padded(field, strings, items, bucket)
            else:
                batch[field.name] = from_bytes(strings, field.dtype, field.unit_shape)
        if self._spec.slots is not None:
            batch |= self._segments(items)
        return {key: batch[key] for key in self._spec.arrays(0)}

    def _parse(self, examples: tf.Tensor) -> dict[str, tf.Tensor]:
        """Each field's plain bytes, in the shape of `examples`."""
        fields = self._spec.fields
        if not fields:
            return {}
        is_packed = self._spec.slots is not None
        flat = tf.reshape(examples, [-1]) if is_packed else examples
        values = tf.io.parse_example(flat, {f.name: tf.io.FixedLenFeature([], tf.string, "") for f in fields})
        for field in fields:
            if field.compressed:
                values[field.name] = self._layout.inflated(values[field.name], flat, field)
        if is_packed:
            return {name: tf.reshape(strings, tf.shape(examples)) for name, strings in values.items()}
        return values

    def _padded(
        self, field: Field, strings: tf.Tensor, items: Items, bucket: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        """A variable-length field and its lengths."""
        spec = self._spec
        lengths = tf.strings.length(strings)
        if field.unit_bytes > 1:
            lengths //= field.unit_bytes
        if spec.slots is not None and spec.is_aligned(field):
            strings = _joined(strings, self._packed_sizes(items) // field.bin * field.unit_bytes)
        if field.kind != "text":
            width = of_bucket(spec.widths[field.name], bucket)
            strings = from_bytes(strings, field.dtype, field.unit_shape, width)
        return {field.name: strings, f"{field.name}_length": lengths}

    def _packed_sizes(self, items: Items) -> tf.Tensor:
        """As in `Shapes.packed_sizes`, and 0 for an empty slot."""
        alignment = self._spec.alignment
        gap = round_up(self._spec.shapes.gap, alignment)
        sizes = round_up(tf.maximum(items.lengths, 1), alignment) + gap
        return tf.where(items.ids >= 0, sizes, 0)

    def _segments(self, items: Items) -> dict[str, tf.Tensor]:
        begins = tf.cumsum(self._packed_sizes(items), axis=1, exclusive=True)
        columns = tf.tile(tf.range(self._spec.limit)[None], [tf.shape(items.ids)[0], 1])
        slots = tf.searchsorted(begins, columns, side="right") - 1
        positions = columns - tf.gather(begins, slots, batch_dims=1)
        is_real = positions < tf.gather(items.lengths, slots, batch_dims=1)
        return {"segment_ids": tf.where(is_real, slots + 1, 0), "positions": tf.where(is_real, positions, 0)}


def _joined(strings: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
    """Joins the strings of each row, each filled with zeros to its size."""
    missing = sizes - tf.strings.length(strings)
    zeros = tf.strings.reduce_join(tf.fill([tf.reduce_max(missing)], "\0"))
    padding = tf.strings.substr(zeros, tf.zeros_like(missing), missing)
    return tf.strings.reduce_join(strings + padding, axis=1)
