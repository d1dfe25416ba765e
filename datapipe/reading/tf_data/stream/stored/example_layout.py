"""Finding the values in the Examples that datapipe writes, without copying them. See `format.framing`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from datapipe.format.framing import Framing
from datapipe.format.schema import Field
from datapipe.reading.tf_data.tensors import checked, tf

FRAME_BYTES = 16
"""What a frame has beyond its Example."""

_HEADER_BYTES = 12
_VARINT_BYTES = 5


class ByteRanges(NamedTuple):
    """Where one field's value lies in each of several strings."""

    offsets: tf.Tensor
    sizes: tf.Tensor


class ExampleLayout:
    """Its methods take a vector of serialized Examples."""

    def __init__(self, framing: Framing) -> None:
        self._framing = framing
        self._schema = framing.schema

    def ids(self, examples: tf.Tensor) -> tf.Tensor:
        return _varints(examples, self._framing.id_in_example)

    def lengths(self, examples: tf.Tensor) -> tf.Tensor:
        """By which batches are planned, as `Index.lengths` has them."""
        if self._schema.length_field is None:
            dna_lengths = [field.unit_bytes for field in self._schema if field.kind == "dna"]
            return tf.fill(tf.shape(examples), dna_lengths[0] if dna_lengths else 1)
        field = self._schema[self._schema.length_field]
        if field.compressed:
            return self._stated_lengths(examples, field)
        return self.ranges(examples)[field.name].sizes // field.unit_bytes

    def ranges(self, examples: tf.Tensor) -> dict[str, ByteRanges]:
        """Of each field's stored bytes. TensorFlow leaves out the ops of those that are not used."""
        framing = self._framing
        example_sizes = tf.strings.length(examples)
        zeros = tf.zeros_like(example_sizes)
        found = {
            name: ByteRanges(zeros + (at - _HEADER_BYTES), zeros + self._schema[name].unit_bytes)
            for name, at in framing.fixed_at.items()
        }
        # The other values follow each other, and each has its size just before it. The last ends the Example.
        if_empty = framing.variable_at(np.array([-_HEADER_BYTES]), np.zeros((1, framing.length_columns), int))
        earlier_bytes = zeros
        for number, (name, at) in enumerate(if_empty.items(), 1):
            offsets = earlier_bytes + int(at[0])
            if number == len(if_empty):
                sizes = example_sizes - offsets
            else:
                sizes = tf.cast(_varints(examples, offsets - _VARINT_BYTES), tf.int32)
            found[name] = ByteRanges(offsets, sizes)
            earlier_bytes += sizes
        return found

    def inflated(self, streams: tf.Tensor, examples: tf.Tensor, field: Field) -> tf.Tensor:
        """The plain values of a compressed field. An empty Example stands for filler."""
        values = tf.io.decode_compressed(streams, "ZLIB")
        is_real = tf.minimum(tf.strings.length(examples), 1)
        rows = self._stated_lengths(examples, field) if field.variable else is_real
        message = f"A value of {field.name} does not inflate to its stated size. Run `datapipe verify`."
        return checked(values, tf.equal(tf.strings.length(values), rows * field.unit_bytes), [message])

    @staticmethod
    def _stated_lengths(examples: tf.Tensor, field: Field) -> tf.Tensor:
        key = f"{field.name}_length"
        lengths = tf.io.parse_example(examples, {key: tf.io.FixedLenFeature([], tf.int64, 0)})[key]
        return tf.cast(lengths, tf.int32)


def _varints(examples: tf.Tensor, offsets: tf.Tensor | int) -> tf.Tensor:
    """The five-byte varints at these offsets, as int64."""
    sizes = _VARINT_BYTES if isinstance(offsets, int) else tf.fill(tf.shape(offsets), _VARINT_BYTES)
    texts = tf.strings.substr(examples, offsets, sizes)
    words = tf.bitcast(tf.io.decode_raw(texts, tf.uint8, fixed_length=8), tf.int64)
    # Byte k holds 7 bits of the number, which belong k places further down.
    parts = [
        tf.bitwise.right_shift(tf.bitwise.bitwise_and(words, 127 << 8 * byte), byte)
        for byte in range(_VARINT_BYTES)
    ]
    return tf.add_n(parts)
