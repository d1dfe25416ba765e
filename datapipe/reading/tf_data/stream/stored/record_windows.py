"""Cutting windows out of long records, with one copy of each record in memory.

Gathering a string copies it. So an item does not carry its record, but only the record's place in the round.
Its values are cut out when its batch is made, or when it is held over for a later round.
"""

from __future__ import annotations

from typing import NamedTuple

from datapipe.reading.spec import BatchSpec
from datapipe.reading.tf_data.stream.items import Items
from datapipe.reading.tf_data.stream.stored.example_layout import ByteRanges, ExampleLayout
from datapipe.reading.tf_data.tensors import tf

_PLACE = "record/place"  # in `Items.values`; -1 once the values are there
_EMPTY_STRING_BYTES = 64  # an empty substring costs about as much as copying this many bytes
_MOST_WORK_BYTES = 16 << 20


class ValueSource(NamedTuple):
    """A string for each record of a round, their sizes, and where some fields lie in them."""

    strings: tf.Tensor
    sizes: tf.Tensor
    ranges: dict[str, ByteRanges]


class RecordWindows:
    """Items whose `values` have each field's plain bytes. Those that run along the length field are cut."""

    def __init__(self, spec: BatchSpec, layout: ExampleLayout) -> None:
        self._spec = spec
        self._layout = layout
        self.value_dtypes = {_PLACE: tf.int32} | {field.name: tf.string for field in spec.fields}

    def pending_values(self, examples: tf.Tensor) -> dict[str, tf.Tensor]:
        """Values that point to these records."""
        empty = tf.zeros_like(examples)
        return {_PLACE: tf.range(tf.size(examples))} | {field.name: empty for field in self._spec.fields}

    def sources(self, examples: tf.Tensor) -> tuple[ValueSource, ...]:
        """The Examples themselves for the plain fields, and the inflated values of each compressed one."""
        stored = self._layout.ranges(examples)
        plain = {field.name: stored[field.name] for field in self._spec.fields if not field.compressed}
        sources = [ValueSource(examples, tf.strings.length(examples), plain)] if plain else []
        for field in self._spec.fields:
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
        wanted = (lengths + field.bin - 1) // field.bin * field.unit_bytes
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
