"""What the features of other people's Examples mean, and decoding them into datapipe's batch form."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from datapipe import dna
from datapipe._core.arrays import spread
from datapipe._core.checks import did_you_mean
from datapipe.errors import DataError, UsageError
from datapipe.format.schema import Field
from datapipe.reading.spec import BatchRules, BatchSpec
from datapipe.reading.tf_data.stream.decode import bookkeeping, from_bytes, of_bucket, window_starts
from datapipe.reading.tf_data.stream.items import Items
from datapipe.reading.tf_data.tensors import tf

_LISTS = {"int64_list": "int64", "float_list": "float32", "bytes_list": "string"}


@dataclass(frozen=True)
class Feature:
    """One feature of TFRecords that datapipe did not write, for `stream(..., schema=...)`.

    Whether it is stored as raw bytes or as a list of numbers is read off the first record.

    Attributes:
        dtype: NumPy's name for the values, or "string" for text.
        shape: of one record's value as stored; the first axis may be None.
        dna: gives base ids. True for text. An order such as "ACGT" for one-hots `[length, 4]`, or for a number
            per base, where 4 is N.
        follows: the feature that this one is aligned with, at one row for every `bin` positions.
        max_length: the static length of a variable-length feature that batches are not planned by.
    """

    dtype: str
    shape: Sequence[int | None] = ()
    _: KW_ONLY
    dna: bool | str = False
    follows: str | None = None
    bin: int = 1
    max_length: int | None = None

    def _field(self, name: str) -> Field:
        shape = (None,) if self.dtype == "string" else tuple(self.shape)
        if self.dna and (self.dna is True) != (self.dtype == "string"):
            raise UsageError(
                f'For {name}, give dna=True with dtype "string", or an order such as dna="ACGT".'
            )
        if self.dna:
            return Field(name, "dna", "uint8", shape[:1], follows=self.follows, bin=self.bin)
        kind, dtype = ("text", "uint8") if self.dtype == "string" else ("array", self.dtype)
        return Field(name, kind, dtype, shape, follows=self.follows, bin=self.bin)


def basenji_features(statistics: dict[str, Any], path: str) -> dict[str, Feature]:
    """Targets cover the middle of the sequence evenly, so they are reversed with it."""
    try:
        length, bins, tracks = (statistics[key] for key in ("seq_length", "target_length", "num_targets"))
    except (KeyError, TypeError) as error:
        raise DataError(
            f"{path} is not Basenji's statistics.json: it lacks {error}. Give a schema of Features."
        ) from None
    shape = (length,) if statistics.get("seq_1hot") else (length, 4)
    pool = statistics.get("pool_width", length // bins)
    return {
        "sequence": Feature("uint8", shape, dna="ACGT"),
        "target": Feature("float16", (bins, tracks), follows="sequence", bin=pool),
    }


def foreign_spec(rules: BatchRules, features: Mapping[str, Feature]) -> BatchSpec:
    """Without an index, a field with a length of its own is padded to the length that the user states."""
    widths = {}
    for field in rules.independent:
        longest = features[field.name].max_length
        if longest is None:
            raise UsageError(
                f"{field.name} varies in length on its own. Give its Feature a max_length, or follows."
            )
        widths[field.name] = [longest] * len(rules.rows)
    return BatchSpec(rules.schema, rules.options, rules.batching, widths)


class ForeignDecoder:
    """Takes the items of a global batch, and gives this host's rows."""

    def __init__(self, form: BatchSpec, features: Mapping[str, Feature], first: bytes, path: str) -> None:
        self._form, self._features = form, features
        stored = tf.train.Example.FromString(first).features.feature
        for name in features:
            if name not in stored:
                raise DataError(
                    f"{path} has no feature {name}.{did_you_mean(name, stored)} It has {', '.join(sorted(stored))}."
                )
        self._lists = {name: _LISTS[stored[name].WhichOneof("kind") or "bytes_list"] for name in features}

    def _parse(self, examples: Any, name: str) -> tuple[Any, Any]:
        """The feature's stored form, and how many values that holds in each record."""
        if (kind := self._lists[name]) != "string":
            values = tf.io.parse_example(
                examples, {name: tf.io.RaggedFeature(kind, row_splits_dtype=tf.int32)}
            )[name]
            return values, values.row_lengths()
        strings = tf.io.parse_example(examples, {name: tf.io.FixedLenFeature([], tf.string, "")})[name]
        dtype = self._features[name].dtype
        size = 1 if dtype == "string" else np.dtype(dtype).itemsize
        sizes = tf.strings.length(strings)
        return strings, _checked(
            sizes // size, sizes % size < 1, f"{name} has bytes that are no {dtype} values"
        )

    def lengths(self, examples: Any) -> Any:
        name = self._form.schema.length_field
        if name is None:
            return tf.ones_like(examples, tf.int32)
        return self._parse(examples, name)[1] // math.prod(self._features[name].shape[1:])  # type: ignore[arg-type]

    def decode(self, items: Items, bucket: Any, epoch: Any) -> dict[str, Any]:
        form = self._form
        rows = of_bucket(form.rows, bucket)
        items = items.take(tf.range(rows) + rows * form.options.host_index)
        ids = items.ids - 1
        starts = window_starts(items, ids, self.lengths(items.examples), form, epoch)
        batch = {}
        for field in form.fields:
            name = field.name
            values, counts = self._values(items.examples, field, ids >= 0)
            if form.is_aligned(field):
                wanted = (items.lengths + field.bin - 1) // field.bin
                counts = _checked(
                    wanted, starts // field.bin + wanted <= counts, f"{name} is shorter than what it follows"
                )
                values = _window(values, starts // field.bin, counts, of_bucket(form.widths[name], bucket))
            elif name in form.widths:
                counts = _checked(
                    counts, counts <= form.widths[name][0], f"{name} is longer than its max_length"
                )
                values = _window(values, tf.zeros_like(counts), counts, form.widths[name][0])
            batch[name] = values
            if field.variable:
                batch[f"{name}_length"] = counts
        return batch | bookkeeping(ids, starts, form)

    def _values(self, examples: Any, field: Field, real: Any) -> tuple[Any, Any]:
        """Padded to the longest in the batch, with each record's length."""
        feature = self._features[field.name]
        stored, sizes = self._parse(examples, field.name)
        if feature.dtype == "string":
            return dna.encode(stored) if feature.dna else stored, sizes
        unit_shape: Any = tuple(feature.shape[field.variable :])
        unit = math.prod(unit_shape)
        fits = sizes % unit < 1 if field.variable else tf.equal(sizes, unit) | ~real
        counts = _checked(sizes // unit, fits, f"{field.name} does not have the shape {list(feature.shape)}")
        longest = tf.maximum(tf.reduce_max(counts), 1)
        if isinstance(stored, tf.RaggedTensor):
            dense = tf.reshape(
                stored.to_tensor(shape=[tf.size(counts), longest * unit]), [-1, longest, *unit_shape]
            )
            values = tf.cast(dense, feature.dtype)
            exact = tf.equal(tf.cast(values, dense.dtype), dense)
            if np.dtype(feature.dtype).kind == "f":
                exact = tf.math.is_finite(values) | ~tf.math.is_finite(tf.cast(dense, tf.float32))
            values = _checked(values, exact, f"{field.name} has values that do not fit {feature.dtype}")
        else:
            values = from_bytes(stored, feature.dtype, unit_shape, longest)
        filled = tf.sequence_mask(counts, longest)
        if not field.variable:
            values, filled = values[:, 0], filled[:, 0]
        if isinstance(feature.dna, str):
            values = _base_ids(values, feature, field.name)
            values *= tf.cast(spread(filled, values), tf.uint8)
        return values, counts


def _checked(tensor: Any, condition: Any, message: str) -> Any:
    with tf.control_dependencies([tf.Assert(tf.reduce_all(condition), [f"{message}. Correct the schema."])]):
        return tf.identity(tensor)


def _base_ids(values: Any, feature: Feature, name: str) -> Any:
    channels = dna._channel_ids(str(feature.dna))
    if len(feature.shape) == 1:
        codes = tf.cast(values, tf.int32)
        codes = _checked(codes, (codes >= 0) & (codes <= 4), f"{name} has numbers that are not from 0 to 4")
        return tf.gather(np.array([*channels, dna._N], np.uint8), codes)
    values = tf.cast(values, tf.float32)
    hot = tf.cast(tf.equal(values, 1), tf.int32)
    single = tf.equal(tf.reduce_sum(hot, -1), 1) & tf.equal(tf.math.count_nonzero(values, -1), 1)
    unknown = tf.reduce_all(tf.equal(values, 0), -1) | tf.reduce_all(tf.equal(values, 0.25), -1)
    ids = tf.cast(tf.where(single, tf.reduce_sum(hot * channels, -1), dna._N), tf.uint8)
    return _checked(ids, single | unknown, f"{name} has a position that is neither one-hot nor N")


def _window(values: Any, starts: Any, counts: Any, width: Any) -> Any:
    columns = tf.range(width)
    padded = tf.concat(
        [values, tf.zeros(tf.concat([[tf.size(counts), 1], tf.shape(values)[2:]], 0), values.dtype)], 1
    )
    inside = columns < counts[:, None]
    return tf.gather(padded, tf.where(inside, starts[:, None] + columns, tf.shape(values)[1]), batch_dims=1)
