"""How `stream` reads TFRecords that others wrote, which have no index.

Without one, hosts cannot know what the others will find. So each host reads all files, forms the same global
batches and keeps its own rows: more reading, but the same shapes and step count everywhere.
"""

import json
import os
import zlib
from collections.abc import Mapping
from typing import Any

from datapipe._core.hashing import derive
from datapipe.batching import Buckets, Packing
from datapipe.errors import DataError, UsageError
from datapipe.format.framing import is_frame_header
from datapipe.format.manifest import MANIFEST
from datapipe.format.schema import Schema
from datapipe.reading.options import ReadOptions
from datapipe.reading.spec import BatchRules
from datapipe.reading.tf_data.stream.features import Feature, ForeignDecoder, basenji_features, foreign_spec
from datapipe.reading.tf_data.stream.items import Items, cut_items, seed_for
from datapipe.reading.tf_data.tensors import no_autograph, tf
from datapipe.storage import join, locate, store_for

_ROUND_BYTES = 64 << 20
_STATISTICS = "statistics.json"


def is_foreign(path: str | os.PathLike[str], schema: object) -> bool:
    folder = locate(path)
    store = store_for(folder)
    if schema is None and (os.path.isfile(folder) or "*" in folder):
        raise UsageError(
            f"{folder} is not a dataset's folder. To read other people's TFRecords, pass a schema."
        )
    return schema is not None or (
        not store.stat(join(folder, MANIFEST)) and bool(store.stat(join(folder, _STATISTICS)))
    )


def _find_files(path: str, split: str) -> list[str]:
    patterns = [path]
    if tf.io.gfile.isdir(path):
        patterns = [join(path, *inner, f"{split}[-_.]*") for inner in (["tfrecords"], [])]
    elif tf.io.gfile.exists(path):
        return [path]
    for pattern in patterns:
        if files := [file for file in tf.io.gfile.glob(pattern) if not file.endswith((".json", ".npy"))]:
            return sorted(files, key=lambda file: (len(file), file))
    raise DataError(f"No file matches {' or '.join(patterns)}. Name a TFRecord file, a glob or their folder.")


def _compression(path: str) -> str:
    with tf.io.gfile.GFile(path, "rb") as file:
        head = file.read(12)
    if not head or is_frame_header(head):
        return ""
    if head.startswith(b"\x1f\x8b"):
        return "GZIP"
    if head[0] & 15 == 8 and int.from_bytes(head[:2], "big") % 31 == 0:
        return "ZLIB"
    raise DataError(f"{path} is not a TFRecord file, plain or compressed. Narrow the pattern.")


def _first_example(files: list[str], compressions: list[str]) -> bytes:
    """Read in Python, since this may run while a graph is being built."""
    for path, compression in zip(files, compressions):
        inflate = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress if compression else bytes
        data, end = bytearray(), 12
        with tf.io.gfile.GFile(path, "rb") as file:
            while len(data) < end and (block := file.read(1 << 16)):
                data += inflate(block)
                end = 12 + (int.from_bytes(data[:8], "little") if is_frame_header(bytes(data[:12])) else 0)
        if data and (len(data) < end or not is_frame_header(bytes(data[:12]))):
            raise DataError(
                f"{path} is cut short, or is not a TFRecord file. Copy it again, or narrow the pattern."
            )
        if data:
            return bytes(data[12:end])
    raise DataError(f"{files[0]} and the files with it hold no records. Check the pattern.")


class ForeignRounds:
    """A record's id is its file's number times 2**32, plus its place in that file."""

    steps_per_epoch = None

    def __init__(
        self,
        path: str | os.PathLike[str],
        split: str,
        request: ReadOptions,
        schema: Mapping[str, Feature] | str | os.PathLike[str] | None,
    ) -> None:
        self._files = _find_files(locate(path), split)
        self._compressions = [_compression(file) for file in self._files]
        if not isinstance(schema, Mapping):
            statistics = locate(schema) if schema else join(locate(path), _STATISTICS)
            schema = basenji_features(json.loads(store_for(statistics).read(statistics)), statistics)
        fields = Schema.of([feature._field(name) for name, feature in schema.items()])
        batching = request.batching
        if isinstance(batching, Packing) or (fields.length_field and not isinstance(batching, Buckets)):
            raise UsageError(
                "Without an index the lengths are unknown. Use Buckets, such as Buckets.geometric."
            )
        if not isinstance(batching, Buckets):
            batching = Buckets([1], [batching])
        self.host_form = foreign_spec(BatchRules(fields, request, batching), schema)
        self.form = self.host_form.for_all_hosts()
        first = _first_example(self._files, self._compressions)
        self.decoder = ForeignDecoder(self.host_form, schema, first, self._files[0])
        self._round_records = min(max(_ROUND_BYTES // max(len(first), 1), 1), 1 << 16)

    def rounds(self, epoch: Any) -> Any:
        request = self.form.options
        order = tf.range(len(self._files), dtype=tf.int64)
        if request.shuffle:
            order = tf.random.experimental.stateless_shuffle(
                order, seed_for(derive(request.seed, "files"), epoch)
            )

        def read(number: Any) -> Any:
            path = tf.gather(self._files, number)
            file = tf.data.TFRecordDataset(path, tf.gather(self._compressions, number), buffer_size=1 << 20)
            size = self._round_records
            rounds = file.batch(size).enumerate()
            return rounds.map(
                no_autograph(lambda turn, examples: self._items(examples, number * 2**32 + turn * size, path))
            )

        def with_quota(turn: Any, items: Items) -> tuple[Items, Any]:
            due = tf.equal((turn + 1) % (request.shuffle_window or 1), 0)
            return items, tf.fill([len(self.form.rows)], -tf.cast(due, tf.int32))

        rounds = (
            tf.data.Dataset.from_tensor_slices(order)
            .flat_map(no_autograph(read))
            .enumerate()
            .map(no_autograph(with_quota))
        )
        last = tf.fill([len(self.form.rows)], -1 if request.drop_remainder else -2)
        return rounds.concatenate(tf.data.Dataset.from_tensors((Items.none(), last)))

    def _items(self, examples: Any, first_id: Any, path: Any) -> Items:
        form, lengths = self.form, self.decoder.lengths(examples)
        long = tf.math.count_nonzero(lengths > form.limit)
        said = [path, "has", long, f"records longer than {form.limit:,};"]
        if form.batching.too_long == "error":
            report = tf.Assert(long < 1, [*said, "allow a greater length, or set too_long."])
        else:
            report = tf.cond(
                long > 0, lambda: tf.print(*said, f"too_long={form.batching.too_long}."), tf.no_op
            )
        with tf.control_dependencies([report]):
            # 0 is left to mean filler.
            ids = first_id + 1 + tf.range(tf.size(examples, tf.int64))
        return cut_items(examples, ids, lengths, form)
