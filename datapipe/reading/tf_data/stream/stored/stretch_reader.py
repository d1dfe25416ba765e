"""Reading a stretch of a shard inside the pipeline, and making sure that it is the one that was planned.

TensorFlow checks each record against its own checksum. That cannot tell a sound shard from the wrong one, or
from one that ends early, and TensorFlow's errors do not name the file.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from datapipe.dataset.stored_split import StoredSplit
from datapipe.format.manifest import MANIFEST, REMEDY
from datapipe.reading.tf_data.stream.credentials import out_of_reach_advice
from datapipe.reading.tf_data.stream.stored.example_layout import FRAME_BYTES, ExampleLayout
from datapipe.reading.tf_data.stream.stored.stream_plan import Stretch
from datapipe.reading.tf_data.tensors import Nest, checked, no_autograph, tf
from datapipe.storage import join

_BUFFER_BYTES = 4 << 20
_MANIFEST_TRIES = 3  # an append may replace it during one


class StretchReader:
    """Reads one host's stretches by their number."""

    def __init__(self, split: StoredSplit, stretches: Sequence[Stretch]) -> None:
        self._folder = split.folder
        self._layout = ExampleLayout(split.framing)
        self._paths = [split.fetcher.path(stretch.shard) for stretch in stretches]
        self._checksums = [str(split.files.shards[stretch.shard].crc32c) for stretch in stretches]
        self._offsets, self._counts, self._sizes, self._digests = np.zeros((4, len(stretches)), np.int64)
        first_ids = []
        for number, stretch in enumerate(stretches):
            rows = split.index.rows[stretch.start : stretch.stop]
            if len(rows):
                sizes = split.framing.sizes(rows["lengths"])
                self._offsets[number] = rows["offset"][0]
                self._counts[number] = len(rows)
                self._sizes[number] = sizes.sum()
                self._digests[number] = rows["id"].astype(np.int64) @ sizes
                if sizes[0] <= _BUFFER_BYTES:
                    first_ids.append(rows["id"][0])
        # A fault that is there from the start is better found now than hours into an epoch.
        for shard in sorted({stretch.shard for stretch in stretches}):
            split.files.shards[shard].check_size(split.folder)
        split.fetcher.check(np.array(first_ids, np.int64))

    def read(self, number: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The stretch's serialized Examples, and their ids."""
        path = tf.gather(self._paths, number)
        count = tf.gather(self._counts, number)
        nothing = (tf.zeros([0], tf.string), tf.zeros([0], tf.int64))
        examples, ids = _attempt(lambda: self._read_unchecked(path, count, number), nothing)
        # The sum of id times size changes if a record is missing, repeated or another's.
        digest = tf.reduce_sum(ids * tf.cast(tf.strings.length(examples) + FRAME_BYTES, tf.int64))
        is_sound = tf.equal(tf.size(ids, tf.int64), count) & tf.equal(
            digest, tf.gather(self._digests, number)
        )

        # Whatever replaces a dataset removes its manifest first. So if the manifest still has the shard's
        # checksum after the shard was read, that was the planned one. Appending keeps the checksum there.
        with tf.control_dependencies([ids]):
            manifest_path = tf.identity(join(self._folder, MANIFEST))
        manifest = _attempt(lambda: tf.io.read_file(manifest_path), tf.constant(""), _MANIFEST_TRIES)
        pattern = tf.strings.join([r"(?s).*\b", tf.gather(self._checksums, number), r"\b.*"])
        is_listed = tf.strings.regex_full_match(manifest, pattern)
        is_replaced = ~is_listed & (is_sound | tf.not_equal(manifest, ""))

        replaced = (
            "is no longer the shard that this stream was planned on: the dataset has been overwritten or "
            "removed since. Make a new stream."
        )
        unsound = f"is damaged, truncated or out of reach. {out_of_reach_advice(self._folder)} {REMEDY}"
        problem = tf.where(is_replaced, replaced, unsound)
        return checked((examples, ids), is_sound & is_listed, [tf.strings.join([path, problem], " ")])

    def _read_unchecked(self, path: tf.Tensor, count: tf.Tensor, number: tf.Tensor) -> Nest:
        buffer_bytes = tf.minimum(tf.gather(self._sizes, number), _BUFFER_BYTES)
        # Only the raw op can start in the middle of a file. `skip` would read all that comes before.
        variant = tf.raw_ops.TFRecordDatasetV2(
            filenames=path,
            compression_type="",
            buffer_size=buffer_bytes,
            byte_offsets=tf.gather(self._offsets, number),
        )
        shard = tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))
        # One batch, and no `take` before it: every dataset that single records pass through costs time.
        batches = shard.batch(tf.maximum(count, 1)).take(tf.minimum(count, 1))
        examples = _first(batches, tf.zeros([0], tf.string))
        return examples, self._layout.ids(examples)


def _attempt(read: Callable[[], Nest], fallback: Nest, tries: int = 1) -> Nest:
    """What `read` gives, or else the fallback. TensorFlow logs its error.

    `ignore_errors` on a file's own dataset would try for ever to open a missing file.
    """
    results = tf.data.Dataset.range(tries).map(no_autograph(lambda _: read()))
    return _first(results.ignore_errors(log_warning=True), fallback)


def _first(dataset: tf.data.Dataset, fallback: Nest) -> Nest:
    return dataset.concatenate(tf.data.Dataset.from_tensors(fallback)).take(1).get_single_element()
