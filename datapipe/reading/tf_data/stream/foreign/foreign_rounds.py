"""The rounds of TFRecords that have no index.

Without one, hosts cannot know what the others will find. So each host reads all files, forms the same global
batches and keeps its own rows: more reading, but the same shapes and step count everywhere.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from datapipe.batching import Buckets, Packing
from datapipe.errors import UsageError
from datapipe.format.genomes import STATISTICS, read_layout
from datapipe.format.schema import Schema
from datapipe.reading.options import ReadOptions
from datapipe.reading.spec import BatchRules, BatchSpec
from datapipe.reading.tf_data.stream.credentials import warn_of_unusable_credentials
from datapipe.reading.tf_data.stream.deal import Round
from datapipe.reading.tf_data.stream.foreign.feature import Feature, basenji_features, field_of
from datapipe.reading.tf_data.stream.foreign.foreign_decoder import ForeignDecoder
from datapipe.reading.tf_data.stream.foreign.tfrecord_files import find_files, first_example
from datapipe.reading.tf_data.stream.items import EXAMPLE, Items, cut_items, seed_for, shuffled_range
from datapipe.reading.tf_data.stream.padded_values import of_bucket
from datapipe.reading.tf_data.tensors import Nest, no_autograph, tf
from datapipe.storage import join, locate

_ROUND_BYTES = 64 << 20
_MOST_ROUND_RECORDS = 1 << 16
_IDS_PER_FILE = 2**32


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
        last = Round(
            Items.filler(self.value_dtypes, [0]), _Due(full=True, partial=not options.drop_remainder)
        )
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
        limit, mode = self.spec.limit, self.spec.shapes.too_long
        count = tf.math.count_nonzero(lengths > limit)
        finding = [path, "has", count, f"records longer than {limit:,};"]
        if mode == "error":
            return tf.Assert(count < 1, [*finding, "allow a greater length, or set too_long."])
        return tf.cond(count > 0, lambda: tf.print(*finding, f"too_long={mode}."), tf.no_op)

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
    if not isinstance(batching, Buckets):
        batching = Buckets([1], [batching])
    rules = BatchRules(schema, options, batching)
    rules.check_labels_are_cut()
    widths = {}
    for field in rules.independent:
        longest = features[field.name].max_length
        if longest is None:
            raise UsageError(
                f"{field.name} varies in length on its own. Give its Feature a max_length, or follows."
            )
        widths[field.name] = [longest] * len(rules.rows)
    return BatchSpec(schema, options, batching, widths)
