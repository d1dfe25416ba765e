"""Other people's TFRecords, which have no index: their features, their files, their decoding and their rounds.

Without an index, hosts cannot know what the others will find. So each host reads all files, forms the same global
batches and keeps its own rows: more reading, but the same shapes and step count everywhere.
"""

from __future__ import annotations

import math
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import NamedTuple

import numpy as np

from datapipe import dna
from datapipe._core.arrays import spread
from datapipe._core.base_ids import N, channel_ids
from datapipe._core.checks import did_you_mean
from datapipe.batching import Buckets, Packing
from datapipe.errors import DataError, UsageError
from datapipe.format.framing import is_frame_header
from datapipe.format.genomes import STATISTICS, BasenjiLayout, read_layout
from datapipe.format.manifest import MANIFEST
from datapipe.format.schema import Field, Schema
from datapipe.reading.options import ReadOptions
from datapipe.reading.spec import BatchSpec
from datapipe.reading.stream.rounds import (
    EXAMPLE,
    Items,
    Round,
    cut_items,
    from_bytes,
    is_too_long,
    of_bucket,
    record_keys,
    seed_for,
    shuffled_range,
    warn_of_unusable_credentials,
)
from datapipe.reading.tf.tensors import Nest, checked, no_autograph, pad_ends, tf
from datapipe.storage import join, locate, store_for

_BESIDE_SHARDS = re.compile(r"\.(json|npy|extract(\.\d+)?\.bin)$")
_HEADER_BYTES = 12
_BLOCK_BYTES = 1 << 16
_DTYPE_OF_LIST = {"int64_list": "int64", "float_list": "float32", "bytes_list": "string"}
_ROUND_BYTES = 64 << 20
_MOST_ROUND_RECORDS = 1 << 16
_IDS_PER_FILE = 2**32


@dataclass(frozen=True)
class Feature:
    """One feature of TFRecords that datapipe did not write, for `stream(..., schema=...)`.

    Whether it is stored as raw bytes or as a list of numbers is read off the first record.

    Args:
        dtype: NumPy's name for the values, or "string" for text.
        shape: of one record's value as stored; the first axis may be None.
        dna: gives base ids. True for text. An order such as "ACGT" for one-hots `[length, 4]`, or for a number
            per base, where 4 is N.
        follows: the feature that this one is aligned with. It is cut and reversed with that one.
        bin: how many of that feature's positions each row of this one covers.
        max_length: the static length of a variable-length feature whose lengths `Buckets` does not name.
        strand_pairs: for each channel of the last axis, the channel that holds the other strand. A reverse
            complement swaps them.

    Example:
        schema = {
            "sequence": datapipe.Feature("uint8", [1024], dna="ACGT"),
            "target": datapipe.Feature("float16", [32, 2], follows="sequence", bin=32, strand_pairs=[1, 0]),
        }
    """

    dtype: str
    shape: Sequence[int | None] = ()
    _: KW_ONLY
    dna: bool | str = False
    follows: str | None = None
    bin: int = 1
    max_length: int | None = None
    strand_pairs: Sequence[int] | None = None


def field_of(name: str, feature: Feature) -> Field:
    """What the feature is once it is decoded."""
    if not isinstance(feature, Feature):
        raise UsageError(f"The schema has {feature!r} for {name}. Give a datapipe.Feature.")
    is_text = feature.dtype == "string"
    if feature.dna and (feature.dna is True) != is_text:
        raise UsageError(f'For {name}, give dna=True with dtype "string", or an order such as dna="ACGT".')
    kind, dtype, shape = "array", feature.dtype, tuple(feature.shape)
    if is_text:
        kind, dtype, shape = "text", "uint8", (None,)
    if feature.dna:
        kind, dtype, shape = "dna", "uint8", shape[:1]
    pairs = None if feature.strand_pairs is None else tuple(map(int, feature.strand_pairs))
    return Field(name, kind, dtype, shape, follows=feature.follows, bin=feature.bin, strand_pairs=pairs)


def basenji_features(layout: BasenjiLayout) -> dict[str, Feature]:
    """Targets cover the middle of the sequence evenly, so they are reversed with it."""
    sequence_shape = (layout.length, 4) if layout.one_hot else (layout.length,)
    target = Feature(
        "float16",
        (layout.bins, layout.track_count),
        follows="sequence",
        bin=layout.bin,
        strand_pairs=layout.strand_pairs,
    )
    return {"sequence": Feature("uint8", sequence_shape, dna="ACGT"), "target": target}


class TFRecordFile(NamedTuple):
    """`compression` is TensorFlow's name for it: "", "GZIP" or "ZLIB"."""

    path: str
    compression: str


def is_foreign(path: str | os.PathLike[str], schema: object) -> bool:
    """Whether there is a schema, or a Basenji folder, which needs none."""
    if schema is not None:
        return True
    folder = locate(path)
    store = store_for(folder)
    if store.stat(join(folder, MANIFEST)):
        return False
    if os.path.isfile(folder) or "*" in folder:
        raise UsageError(
            f"{folder} is not a dataset's folder. To read other people's TFRecords, pass a schema."
        )
    return bool(store.stat(join(folder, STATISTICS)))


def find_files(path: str, split: str) -> list[TFRecordFile]:
    """`path` is a file, a glob, or a folder with files that are named for their split."""
    return [TFRecordFile(file, _compression_of(file)) for file in _matches(path, split)]


def _matches(path: str, split: str) -> list[str]:
    patterns = [path]
    if tf.io.gfile.isdir(path):
        patterns = [join(path, "tfrecords", f"{split}[-_.]*"), join(path, f"{split}[-_.]*")]
    elif tf.io.gfile.exists(path):
        return [path]
    for pattern in patterns:
        files = [file for file in tf.io.gfile.glob(pattern) if not _BESIDE_SHARDS.search(file)]
        if files:
            return sorted(files, key=lambda file: (len(file), file))  # 2 comes before 10
    raise DataError(f"No file matches {' or '.join(patterns)}. Name a TFRecord file, a glob or their folder.")


def _compression_of(path: str) -> str:
    with tf.io.gfile.GFile(path, "rb") as file:
        head = file.read(_HEADER_BYTES)
    if not head or is_frame_header(head):
        return ""
    if head.startswith(b"\x1f\x8b"):
        return "GZIP"
    is_deflate = head[0] & 15 == 8
    if is_deflate and int.from_bytes(head[:2], "big") % 31 == 0:
        return "ZLIB"
    raise DataError(f"{path} is not a TFRecord file, plain or compressed. Narrow the pattern.")


def first_example(files: list[TFRecordFile]) -> bytes:
    """Read in Python, since this may run while a graph is being built."""
    for file in files:
        example = _first_example_of(file)
        if example is not None:
            return example
    raise DataError(f"{files[0].path} and the files with it hold no records. Check the pattern.")


def _first_example_of(file: TFRecordFile) -> bytes | None:
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # which takes both headers
    data = bytearray()
    with tf.io.gfile.GFile(file.path, "rb") as opened:

        def read_to(size: int) -> bool:
            while len(data) < size and (block := opened.read(_BLOCK_BYTES)):
                data.extend(inflater.decompress(block) if file.compression else block)
            return len(data) >= size

        try:
            if read_to(_HEADER_BYTES) and is_frame_header(bytes(data[:_HEADER_BYTES])):
                end = _HEADER_BYTES + int.from_bytes(data[:8], "little")
                if read_to(end):
                    return bytes(data[_HEADER_BYTES:end])
        except zlib.error as error:
            raise DataError(f"{file.path} cannot be inflated ({error}). Copy it again.") from None
    if data:
        raise DataError(
            f"{file.path} is cut short, or is not a TFRecord file. Copy it again, or narrow the pattern."
        )
    return None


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
        """`[examples, fields]`, of the planned ones."""
        lengths = [
            self._parse(examples, name)[1] // math.prod(self._unit_shape(self._spec.schema[name]))
            for name in self._spec.planned
        ]
        return tf.stack(lengths or [tf.ones_like(examples, tf.int32)], axis=1)

    def decode(self, items: Items, bucket: tf.Tensor) -> dict[str, tf.Tensor]:
        batch = {}
        for field in self._spec.read:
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
            wanted = (items.lengths[:, self._spec.planned_place(field)] + field.bin - 1) // field.bin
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


class _Due(NamedTuple):
    """Whether each bucket gives its full batches after a round, and whether also its last, partial one."""

    full: tf.Tensor | bool
    partial: tf.Tensor | bool


class ForeignRounds:
    """A `RoundSource`. A record's id is its file's number times 2**32, plus its place in that file."""

    reads_ahead = True

    def __init__(
        self,
        path: str | os.PathLike[str],
        split: str,
        options: ReadOptions,
        schema: Mapping[str, Feature] | str | os.PathLike[str] | None,
    ) -> None:
        path = locate(path)
        warn_of_unusable_credentials(path)
        self._files = find_files(path, split)
        if not isinstance(schema, Mapping):
            schema = basenji_features(read_layout(locate(schema) if schema else join(path, STATISTICS)))
        self.spec = _spec_of(schema, options)
        self.dealt_rows = list(self.spec.shapes.batch_sizes)
        self.value_dtypes = {EXAMPLE: tf.string}
        first = first_example(self._files)
        self._decoder = ForeignDecoder(self.spec, schema, first, self._files[0].path)
        self._round_records = min(max(_ROUND_BYTES // max(len(first), 1), 1), _MOST_ROUND_RECORDS)

    def rounds(self, epoch: tf.Tensor) -> tf.data.Dataset:
        options = self.spec.options
        order = shuffled_range(len(self._files), seed_for(self.spec, "files", epoch), "int64")

        def as_round(turn: tf.Tensor, items: Items) -> Round:
            ends_window = tf.equal((turn + 1) % (options.window or 1), 0)
            return Round(items, _Due(full=ends_window, partial=False))

        files = tf.data.Dataset.from_tensor_slices(order)
        items = files.flat_map(no_autograph(lambda number: self._read_file(number, epoch)))
        rounds = items.enumerate().map(no_autograph(as_round))
        nothing = Items.filler(self.value_dtypes, [0], len(self.spec.shapes.lengths))
        last = Round(nothing, _Due(full=True, partial=not options.drop_remainder))
        return rounds.concatenate(tf.data.Dataset.from_tensors(last))

    def _read_file(self, number: tf.Tensor, epoch: tf.Tensor) -> tf.data.Dataset:
        path = tf.gather([file.path for file in self._files], number)
        compression = tf.gather([file.compression for file in self._files], number)

        def as_items(turn: tf.Tensor, examples: tf.Tensor) -> Items:
            first_id = number * _IDS_PER_FILE + turn * self._round_records
            lengths = self._decoder.lengths(examples)
            with tf.control_dependencies([self._report_long(lengths, path)]):
                ids = first_id + tf.range(tf.size(examples, tf.int64))
            return cut_items(Items.whole({EXAMPLE: examples}, ids, lengths), self.spec, epoch)

        examples = tf.data.TFRecordDataset(path, compression, buffer_size=1 << 20)
        return examples.batch(self._round_records).enumerate().map(no_autograph(as_items))

    def _report_long(self, lengths: tf.Tensor, path: tf.Tensor) -> tf.Operation:
        """Records above the limit are only found as they are read."""
        limits, mode = self.spec.shapes.limits, self.spec.shapes.too_long
        count = tf.math.count_nonzero(is_too_long(lengths, self.spec))
        too_long = f"longer than {limits[0]:,}" if len(limits) == 1 else "too long for every bucket"
        finding = [path, "has", count, f"records {too_long};"]
        if mode == "error":
            return tf.Assert(count < 1, [*finding, "allow a greater length, or set too_long."])
        report = tf.cond(count > 0, lambda: tf.print(*finding, f"too_long={mode}."), tf.no_op)
        if mode == "drop":
            return report
        is_held = ~is_too_long(tf.minimum(lengths, limits), self.spec)
        problem = "has records that no bucket holds even when they are truncated. Add a bucket, or drop them."
        return tf.group(report, tf.Assert(tf.reduce_all(is_held), [path, problem]))

    def quota(self, due: _Due, counts: tf.Tensor) -> tf.Tensor:
        rows = np.array(self.dealt_rows, np.int32)
        full = counts // rows
        begun = (counts + rows - 1) // rows
        return tf.where(due.partial, begun, tf.where(due.full, full, 0))

    def with_values(self, items: Items, records: Nest) -> Items:
        return items

    def decode(self, items: Items, bucket: tf.Tensor) -> dict[str, tf.Tensor]:
        rows = of_bucket(self.spec.rows, bucket)
        own_items = items.take(tf.range(rows) + rows * self.spec.options.host_index)
        return self._decoder.decode(own_items, bucket)


def _spec_of(features: Mapping[str, Feature], options: ReadOptions) -> BatchSpec:
    """Without an index, a field with a length of its own is padded to the length that the user states."""
    schema = Schema.of([field_of(name, feature) for name, feature in features.items()])
    batching = options.batching
    if isinstance(batching, Packing) or (schema.length_field and not isinstance(batching, Buckets)):
        raise UsageError("Without an index the lengths are unknown. Use Buckets, such as Buckets.geometric.")
    spec = BatchSpec.of(schema, options)
    spec.check_labels_are_cut(spec.planned)
    widths = {}
    for field in spec.independent:
        longest = features[field.name].max_length
        if longest is None:
            raise UsageError(
                f"{field.name} varies in length on its own. Give its Feature a max_length or follows, or give "
                "Buckets a dict with its lengths."
            )
        widths[field.name] = [longest] * len(spec.rows)
    return replace(spec, independent_widths=widths)
