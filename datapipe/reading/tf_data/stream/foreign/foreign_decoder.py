"""From other people's Examples to a batch's padded tensors. A schema that does not fit gives an error."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from datapipe import dna
from datapipe._core.arrays import spread
from datapipe._core.base_ids import N, channel_ids
from datapipe._core.checks import did_you_mean
from datapipe.errors import DataError
from datapipe.format.schema import Field
from datapipe.reading.spec import BatchSpec
from datapipe.reading.tf_data.stream.foreign.feature import Feature
from datapipe.reading.tf_data.stream.items import EXAMPLE, Items
from datapipe.reading.tf_data.stream.padded_values import from_bytes, of_bucket, record_keys
from datapipe.reading.tf_data.tensors import checked, pad_ends, tf

_DTYPE_OF_LIST = {"int64_list": "int64", "float_list": "float32", "bytes_list": "string"}


class ForeignDecoder:
    """Learns from `first`, the first Example of the file at `path`, how each feature is stored."""

    def __init__(self, spec: BatchSpec, features: Mapping[str, Feature], first: bytes, path: str) -> None:
        self._spec = spec
        self._features = features
        stored = tf.train.Example.FromString(first).features.feature
        self._stored_dtypes = {}
        for name in features:
            if name not in stored:
                raise DataError(
                    f"{path} has no feature {name}.{did_you_mean(name, stored)} "
                    f"It has {', '.join(sorted(stored))}."
                )
            self._stored_dtypes[name] = _DTYPE_OF_LIST[stored[name].WhichOneof("kind") or "bytes_list"]

    def lengths(self, examples: tf.Tensor) -> tf.Tensor:
        """By which batches are planned."""
        name = self._spec.schema.length_field
        if name is None:
            return tf.ones_like(examples, tf.int32)
        _, sizes = self._parse(examples, name)
        return sizes // math.prod(self._unit_shape(self._spec.schema[name]))

    def decode(self, items: Items, bucket: tf.Tensor) -> dict[str, tf.Tensor]:
        batch = {}
        for field in self._spec.fields:
            values, lengths = self._values(items, field)
            if field.name in self._spec.widths:
                values, lengths = self._to_width(values, lengths, field, items, bucket)
            batch[field.name] = values
            if field.variable:
                batch[f"{field.name}_length"] = lengths
        return batch | record_keys(items, self._spec)

    def _unit_shape(self, field: Field) -> tuple[int, ...]:
        """As stored: of one position of a variable-length feature, or the whole of a fixed one."""
        return tuple(size for size in self._features[field.name].shape if size is not None)

    def _parse(self, examples: tf.Tensor, name: str) -> tuple[tf.Tensor | tf.RaggedTensor, tf.Tensor]:
        """The feature's stored form, and how many values that holds in each record."""
        stored_dtype = self._stored_dtypes[name]
        if stored_dtype != "string":
            feature = tf.io.RaggedFeature(stored_dtype, row_splits_dtype=tf.int32)
            lists = tf.io.parse_example(examples, {name: feature})[name]
            return lists, lists.row_lengths()
        strings = tf.io.parse_example(examples, {name: tf.io.FixedLenFeature([], tf.string, "")})[name]
        dtype = self._features[name].dtype
        item_bytes = 1 if dtype == "string" else np.dtype(dtype).itemsize
        sizes = tf.strings.length(strings)
        is_whole = tf.equal(sizes % item_bytes, 0)
        return strings, _as_stated(
            sizes // item_bytes, is_whole, f"{name} has bytes that are no {dtype} values"
        )

    def _values(self, items: Items, field: Field) -> tuple[tf.Tensor, tf.Tensor]:
        """Padded to the longest in the batch, with each record's length."""
        feature = self._features[field.name]
        stored, sizes = self._parse(items.values[EXAMPLE], field.name)
        if feature.dtype == "string":
            return (dna.encode(stored) if feature.dna else stored), sizes
        unit_shape = self._unit_shape(field)
        unit = math.prod(unit_shape)
        fits = tf.equal(sizes % unit, 0) if field.variable else tf.equal(sizes, unit) | (items.ids < 0)
        lengths = _as_stated(
            sizes // unit, fits, f"{field.name} does not have the shape {list(feature.shape)}"
        )
        longest = tf.maximum(tf.reduce_max(lengths), 1)
        if isinstance(stored, tf.RaggedTensor):
            dense = stored.to_tensor(shape=[tf.size(lengths), longest * unit])
            values = _cast_exactly(tf.reshape(dense, [-1, longest, *unit_shape]), feature.dtype, field.name)
        else:
            values = from_bytes(stored, feature.dtype, unit_shape, longest)
        is_real = tf.sequence_mask(lengths, longest)
        if not field.variable:
            values, is_real = values[:, 0], is_real[:, 0]
        if isinstance(feature.dna, str):
            values = _base_ids(values, feature, field.name)
            values *= tf.cast(spread(is_real, values), tf.uint8)
        return values, lengths

    def _to_width(
        self, values: tf.Tensor, lengths: tf.Tensor, field: Field, items: Items, bucket: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Cuts out each item's window, and pads to the bucket's width."""
        width = of_bucket(self._spec.widths[field.name], bucket)
        if self._spec.is_aligned(field):
            starts = items.starts // field.bin
            wanted = (items.lengths + field.bin - 1) // field.bin
            problem = f"{field.name} is shorter than what it follows"
            lengths = _as_stated(wanted, starts + wanted <= lengths, problem)
        else:
            starts = tf.zeros_like(lengths)
            lengths = _as_stated(lengths, lengths <= width, f"{field.name} is longer than its max_length")
        zero_column = tf.shape(values)[1]
        values = pad_ends(values, [0, 1, *[0] * len(field.unit_shape)])
        columns = tf.range(width)
        columns = tf.where(columns < lengths[:, None], starts[:, None] + columns, zero_column)
        return tf.gather(values, columns, batch_dims=1), lengths


def _as_stated(tensor: tf.Tensor, condition: tf.Tensor, problem: str) -> tf.Tensor:
    return checked(tensor, condition, [f"{problem}. Correct the schema."])


def _cast_exactly(stored: tf.Tensor, dtype: str, name: str) -> tf.Tensor:
    """Floats may be rounded, but must not overflow."""
    values = tf.cast(stored, dtype)
    if np.dtype(dtype).kind == "f":
        fits = tf.math.is_finite(values) | ~tf.math.is_finite(tf.cast(stored, tf.float32))
    else:
        fits = tf.equal(tf.cast(values, stored.dtype), stored)
    return _as_stated(values, fits, f"{name} has values that do not fit {dtype}")


def _base_ids(values: tf.Tensor, feature: Feature, name: str) -> tf.Tensor:
    channels = channel_ids(str(feature.dna))
    if len(feature.shape) == 1:
        codes = tf.cast(values, tf.int32)
        codes = _as_stated(codes, (codes >= 0) & (codes <= 4), f"{name} has numbers that are not from 0 to 4")
        return tf.gather(np.array([*channels, N], np.uint8), codes)
    values = tf.cast(values, tf.float32)
    hot = tf.cast(tf.equal(values, 1), tf.int32)
    is_base = tf.equal(tf.reduce_sum(hot, -1), 1) & tf.equal(tf.math.count_nonzero(values, -1), 1)
    is_unknown = tf.reduce_all(tf.equal(values, 0), -1) | tf.reduce_all(tf.equal(values, 0.25), -1)
    ids = tf.cast(tf.where(is_base, tf.reduce_sum(hot * channels, -1), N), tf.uint8)
    return _as_stated(ids, is_base | is_unknown, f"{name} has a position that is neither one-hot nor N")
