"""Decoding the Examples of our own datasets, whole or in windows, at the places that their layout gives.

Gathering a string copies it. So an item does not carry its record, but only the record's place in the round.
Its values are cut out when its batch is made, or when it is held over for a later round.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from datapipe._core.ragged import round_up
from datapipe.format.framing import Framing
from datapipe.format.schema import Field
from datapipe.reading.indexes import shifted_indexes
from datapipe.reading.spec import BatchSpec
from datapipe.reading.stream.rounds import EXAMPLE, Items, from_bytes, of_bucket, record_keys
from datapipe.reading.tf.tensors import checked, tf

FRAME_BYTES = 16
"""What a frame has beyond its Example."""
_HEADER_BYTES = 12
_VARINT_BYTES = 5
_PLACE = "record/place"  # in `Items.values`; -1 once the values are there
_EMPTY_STRING_BYTES = 64  # an empty substring costs about as much as copying this many bytes
_MOST_WORK_BYTES = 16 << 20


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

    def lengths(self, examples: tf.Tensor, planned: Sequence[str]) -> tf.Tensor:
        """`[examples, fields]`, as `batching.planned_lengths` has them."""
        if not planned:
            dna_lengths = [field.unit_bytes for field in self._schema if field.kind == "dna"]
            return tf.fill([tf.size(examples), 1], dna_lengths[0] if dna_lengths else 1)
        ranges = self.ranges(examples)
        lengths = [
            self._stated_lengths(examples, f) if f.compressed else ranges[f.name].sizes // f.unit_bytes
            for f in map(self._schema.__getitem__, planned)
        ]
        return tf.stack(lengths, axis=1)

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


class StoredDecoder:
    """The counterpart of `reading.collate`. Items have whole Examples, or each field's bytes already cut."""

    def __init__(self, spec: BatchSpec, layout: ExampleLayout) -> None:
        self._spec = spec
        self._layout = layout

    def decode(self, items: Items, bucket: tf.Tensor) -> dict[str, tf.Tensor]:
        values = self._parse(items.values[EXAMPLE]) if EXAMPLE in items.values else items.values
        spec = self._spec
        batch = record_keys(items, spec)
        for field in spec.read:
            strings = values[field.name]
            strings.set_shape(items.ids.shape)
            if field.variable:
                batch |= self._padded(field, strings, items, bucket)
            else:
                batch[field.name] = from_bytes(strings, field.dtype, field.unit_shape)
        if spec.slots is not None:
            begins = tf.cumsum(self._packed_sizes(items), axis=1, exclusive=True)
            for place, (name, (width,)) in enumerate(zip(spec.planned, spec.shapes.lengths)):
                segments = self._segments(begins[..., place], items.lengths[..., place], width)
                batch.update(zip(spec.segment_keys(name), segments))
            batch |= shifted_indexes(batch, spec, begins, items.lengths)
        return {key: batch[key] for key in spec.arrays(0)}

    def _parse(self, examples: tf.Tensor) -> dict[str, tf.Tensor]:
        """Each field's plain bytes, in the shape of `examples`."""
        fields = self._spec.read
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
            sizes = self._packed_sizes(items)[..., spec.planned_place(field)]
            strings = _joined(strings, sizes // field.bin * field.unit_bytes)
        if field.kind != "text":
            width = of_bucket(spec.widths[field.name], bucket)
            strings = from_bytes(strings, field.dtype, field.unit_shape, width)
        return {field.name: strings, f"{field.name}_length": lengths}

    def _packed_sizes(self, items: Items) -> tf.Tensor:
        """As in `Shapes.packed_sizes`, and 0 for an empty slot: `[rows, slots, planned fields]`."""
        alignments = np.array(self._spec.shapes.alignments, np.int32)
        gaps = round_up(np.int32(self._spec.shapes.gap), alignments)
        sizes = round_up(tf.maximum(items.lengths, 1), alignments) + gaps
        return tf.where(items.ids[..., None] >= 0, sizes, 0)

    def _segments(self, begins: tf.Tensor, lengths: tf.Tensor, width: int) -> tuple[tf.Tensor, tf.Tensor]:
        """The segment ids and the positions of one packed field."""
        columns = tf.tile(tf.range(width)[None], [tf.shape(begins)[0], 1])
        slots = tf.searchsorted(begins, columns, side="right") - 1
        positions = columns - tf.gather(begins, slots, batch_dims=1)
        is_real = positions < tf.gather(lengths, slots, batch_dims=1)
        return tf.where(is_real, slots + 1, 0), tf.where(is_real, positions, 0)


def _joined(strings: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
    """Joins the strings of each row, each filled with zeros to its size."""
    missing = sizes - tf.strings.length(strings)
    zeros = tf.strings.reduce_join(tf.fill([tf.reduce_max(missing)], "\0"))
    padding = tf.strings.substr(zeros, tf.zeros_like(missing), missing)
    return tf.strings.reduce_join(strings + padding, axis=1)


class ValueSource(NamedTuple):
    """A string for each record of a round, their sizes, and where some fields lie in them."""

    strings: tf.Tensor
    sizes: tf.Tensor
    ranges: dict[str, ByteRanges]


class RecordWindows:
    """Items whose `values` have each field's plain bytes. Those that run along a planned field are cut."""

    def __init__(self, spec: BatchSpec, layout: ExampleLayout) -> None:
        self._spec = spec
        self._layout = layout
        self.value_dtypes = {_PLACE: tf.int32} | {field.name: tf.string for field in spec.read}

    def pending_values(self, examples: tf.Tensor) -> dict[str, tf.Tensor]:
        """Values that point to these records."""
        empty = tf.zeros_like(examples)
        return {_PLACE: tf.range(tf.size(examples))} | {field.name: empty for field in self._spec.read}

    def sources(self, examples: tf.Tensor) -> tuple[ValueSource, ...]:
        """The Examples themselves for the plain fields, and the inflated values of each compressed one."""
        stored = self._layout.ranges(examples)
        plain = {field.name: stored[field.name] for field in self._spec.read if not field.compressed}
        sources = [ValueSource(examples, tf.strings.length(examples), plain)] if plain else []
        for field in self._spec.read:
            if field.compressed:
                streams = tf.strings.substr(examples, *stored[field.name])
                values = self._layout.inflated(streams, examples, field)
                sizes = tf.strings.length(values)
                sources.append(ValueSource(values, sizes, {field.name: ByteRanges(sizes * 0, sizes)}))
        return tuple(sources)

    def with_values(self, items: Items, sources: tuple[ValueSource, ...]) -> Items:
        pending = tf.where(items.values[_PLACE] >= 0)
        places = tf.gather_nd(items.values[_PLACE], pending)
        starts = tf.gather_nd(items.starts, pending)
        lengths = tf.gather_nd(items.lengths, pending)
        values = {_PLACE: tf.fill(tf.shape(items.ids), -1)}
        for source in sources:
            ranges = [self._window(name, source, places, starts, lengths) for name in source.ranges]
            offsets = tf.stack([part.offsets for part in ranges], axis=1)
            sizes = tf.stack([part.sizes for part in ranges], axis=1)
            cut = _substrings(source, places, offsets, sizes)
            for column, name in enumerate(source.ranges):
                values[name] = tf.tensor_scatter_nd_update(items.values[name], pending, cut[:, column])
        return items._replace(values=values)

    def _window(
        self, name: str, source: ValueSource, places: tf.Tensor, starts: tf.Tensor, lengths: tf.Tensor
    ) -> ByteRanges:
        field = self._spec.schema[name]
        offsets = tf.gather(source.ranges[name].offsets, places)
        sizes = tf.gather(source.ranges[name].sizes, places)
        if not self._spec.is_aligned(field):
            return ByteRanges(offsets, sizes)
        skipped = tf.minimum(starts // field.bin * field.unit_bytes, sizes)
        positions = lengths[:, self._spec.planned_place(field)]
        wanted = (positions + field.bin - 1) // field.bin * field.unit_bytes
        return ByteRanges(offsets + skipped, tf.minimum(wanted, sizes - skipped))


def _substrings(source: ValueSource, places: tf.Tensor, offsets: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
    """`result[i, j]` is `sizes[i, j]` bytes from `offsets[i, j]` of the string `places[i]`.

    Short strings are gathered first. Long ones are cut where they lie, which takes an empty cut of every other
    string too. Either is done for a few items at a time, to bound the memory.
    """
    count, columns = tf.size(places), offsets.shape[1]
    gathering_cost = tf.maximum(tf.reduce_max(tf.gather(source.sizes, places)), 1)
    in_place_cost = tf.maximum(tf.size(source.strings), 1) * columns * _EMPTY_STRING_BYTES
    step = tf.maximum(_MOST_WORK_BYTES // tf.minimum(gathering_cost, in_place_cost), 1)

    def cut_some(first: tf.Tensor, results: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
        part = [tensor[first : first + step] for tensor in (places, offsets, sizes)]
        cut = tf.cond(
            gathering_cost <= in_place_cost,
            lambda: _cut_gathered(source.strings, *part),
            lambda: _cut_in_place(source.strings, *part),
        )
        return first + step, results.write(first // step, tf.reshape(cut, [-1, columns]))

    results = tf.TensorArray(
        tf.string, (count + step - 1) // step, infer_shape=False, element_shape=[None, columns]
    )
    _, results = tf.while_loop(lambda first, _: first < count, cut_some, (0, results), parallel_iterations=1)
    return results.concat()


def _cut_gathered(strings: tf.Tensor, places: tf.Tensor, offsets: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
    return tf.strings.substr(tf.gather(strings, places[:, None]), offsets, sizes)


def _cut_in_place(strings: tf.Tensor, places: tf.Tensor, offsets: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
    """Broadcasting in `substr` copies no string. The result is flat."""
    places = tf.repeat(places, offsets.shape[1])
    is_own = tf.one_hot(places, tf.size(strings), axis=0, dtype=tf.int32)
    table = tf.strings.substr(
        tf.reshape(strings, [-1, 1]), is_own * tf.reshape(offsets, [-1]), is_own * tf.reshape(sizes, [-1])
    )
    return tf.gather_nd(table, tf.stack([places, tf.range(tf.size(places))], axis=1))
