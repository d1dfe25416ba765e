"""Compressed fields against Baskerville's ZLIB TFRecords: their size, and the speed of reading them."""

import itertools
import json
import os
import tempfile
from pathlib import Path

import numpy as np

import datapipe
from benchmarks.fetching.epochs import in_turns, print_rates

_BATCH_SIZE = 2
_LENGTH, _BINS, _TRACKS = 131_072, 2048, 64


def write_basenji_folder(folder, records=10):
    """Random bases, and coverage that is mostly zero."""
    import tensorflow as tf

    random = np.random.default_rng(0)
    (folder / "tfrecords").mkdir(parents=True)
    with tf.io.TFRecordWriter(str(folder / "tfrecords/test-0.tfr"), "ZLIB") as writer:
        for _ in range(records):
            sequence = random.integers(0, 4, _LENGTH, np.uint8)
            target = np.sqrt(random.poisson(0.2, (_BINS, _TRACKS))).astype(np.float16)
            example = tf.train.Example()
            example.features.feature["sequence"].bytes_list.value.append(sequence.tobytes())
            example.features.feature["target"].bytes_list.value.append(target.tobytes())
            writer.write(example.SerializeToString())
    statistics = {"num_targets": _TRACKS, "seq_length": _LENGTH, "seq_1hot": True, "test_seqs": records}
    statistics |= {"pool_width": _LENGTH // _BINS, "crop_bp": 0, "target_length": _BINS}
    (folder / "statistics.json").write_text(json.dumps(statistics))
    return folder


def tf_record_dataset(shards):
    """Batches of the same arrays, from as many shards at a time as there are cores."""
    import tensorflow as tf

    def parse(examples):
        features = {name: tf.io.FixedLenFeature([], tf.string) for name in ("sequence", "target")}
        parsed = tf.io.parse_example(examples, features)
        return tf.io.decode_raw(parsed["sequence"], tf.uint8), tf.io.decode_raw(parsed["target"], tf.float16)

    paths = tf.data.Dataset.from_tensor_slices(list(map(str, shards))).repeat()
    examples = tf.data.TFRecordDataset(paths, "ZLIB", num_parallel_reads=os.cpu_count())
    return examples.batch(_BATCH_SIZE).map(parse, tf.data.AUTOTUNE).prefetch(2)


def _taking(batches, records):
    iterator = iter(batches)
    next(iterator)

    def take():
        for _ in itertools.islice(iterator, records // _BATCH_SIZE):
            pass

    return take


def measure(basenji, turns, records):
    with tempfile.TemporaryDirectory() as temporary:
        basenji = basenji or write_basenji_folder(Path(temporary, "basenji"))
        dataset = Path(temporary, "dataset")
        datapipe.convert(basenji, dataset, compress=True, quiet=True)
        their_shards = sorted(basenji.glob("tfrecords/*.tfr"))
        theirs = sum(shard.stat().st_size for shard in their_shards)
        ours = sum(shard.stat().st_size for shard in dataset.glob("*.tfrecord"))
        print(f"\nCompressed shards: {ours:,} bytes, {ours / theirs:.2f} times the ZLIB shards' {theirs:,}.")

        test = datapipe.open_records(dataset, "test")
        names = ["sequence", "targets"]
        options = {"batching": _BATCH_SIZE, "fields": names, "epochs": None, "drop_remainder": True}
        contestants = {
            "TFRecordDataset of ZLIB shards": _taking(tf_record_dataset(their_shards), records),
            "numpy_batches": _taking(datapipe.numpy_batches(test, **options), records),
            "load": _taking(datapipe.load(test, **options), records),
        }
        plain_size = records * sum(test[0][name].nbytes for name in names)
        print_rates("compressed, in plain bytes", plain_size, in_turns(contestants, turns))
