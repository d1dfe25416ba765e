"""datapipe's readers and their peers, each run as a process that prints its records per second.

    python -m benchmarks.readers READER WORKLOAD DATASET PEER_DATA SECONDS

Each is timed from its first batch on, for at least SECONDS, with the files in the page cache.
"""

import glob
import sys
import time

import numpy as np

import datapipe
from benchmarks.workloads import WORKLOADS, warmed


def _batching(workload, dataset):
    return workload.batch_size or datapipe.Buckets.fit(datapipe.open_records(dataset).lengths)


def _ours(reader, workload, dataset):
    batches = reader(dataset, batching=_batching(workload, dataset), epochs=None)
    return (np.count_nonzero(np.asarray(batch["row_mask"])) for batch in batches)


def load(workload, dataset, _):
    return _ours(datapipe.load, workload, dataset)


def stream(workload, dataset, _):
    return _ours(datapipe.stream, workload, dataset)


def numpy_batches(workload, dataset, _):
    return _ours(datapipe.numpy_batches, workload, dataset)


def _shuffled_examples(folder, buffer):
    import tensorflow as tf

    files = (
        tf.data.Dataset.from_tensor_slices(sorted(glob.glob(f"{folder}/*.tfrecord"))).shuffle(1024).repeat()
    )
    return files.flat_map(lambda file: tf.data.TFRecordDataset(file, buffer_size=1 << 20)).shuffle(buffer)


def bucket_by_sequence_length(workload, dataset, peer_data):
    """At datapipe's shapes. It parses in batches, which is faster than the usual parse of each record."""
    import tensorflow as tf

    buckets = _batching(workload, dataset)
    features = {"x": tf.io.FixedLenFeature([], tf.string), "y": tf.io.FixedLenFeature([], tf.int64)}
    parsed = _shuffled_examples(peer_data, 10_000).batch(1024).map(lambda e: tf.io.parse_example(e, features))
    records = parsed.unbatch().map(lambda record: {**record, "x": tf.io.decode_raw(record["x"], tf.uint8)})
    batches = records.bucket_by_sequence_length(
        lambda record: tf.shape(record["x"])[0],
        [length + 1 for length in buckets.lengths],
        [*buckets.batch_sizes, 1],
        pad_to_bucket_boundary=True,
    )
    return (len(batch["y"]) for batch in batches.prefetch(tf.data.AUTOTUNE))


def batched_then_parsed(workload, _, peer_data):
    import tensorflow as tf

    def parse(examples):
        raw = tf.io.parse_example(examples, dict.fromkeys("xy", tf.io.FixedLenFeature([], tf.string)))
        y = tf.reshape(tf.io.decode_raw(raw["y"], workload.target_dtype), [-1, *workload.target_shape])
        return {"x": tf.io.decode_raw(raw["x"], tf.uint8), "y": y}

    batches = _shuffled_examples(peer_data, 16 * workload.batch_size).batch(workload.batch_size)
    batches = batches.map(parse, num_parallel_calls=tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)
    return (len(batch["y"]) for batch in batches)


def _pad(records):
    x = np.zeros((len(records), max(map(len, records)) - 8), np.uint8)
    for row, record in zip(x, records):
        row[: len(record) - 8] = np.frombuffer(record, np.uint8, offset=8)
    return {"x": x, "y": np.frombuffer(b"".join(record[:8] for record in records), np.int64)}


def grain(workload, _, peer_data, threads=0):
    """Raw bytes with nothing to parse, padded to the longest of each batch. Threads only slow it on cached files."""
    import grain

    source = grain.sources.ArrayRecordDataSource(
        glob.glob(f"{peer_data}/*.array_record"), reader_options={"index_storage_option": "in_memory"}
    )
    batches = grain.MapDataset.source(source).shuffle(seed=0).repeat().batch(128, batch_fn=_pad)
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=4 * threads)
    return (len(batch["y"]) for batch in batches.to_iter_dataset(options))


def rate(counts, seconds):
    next(counts)
    began, records = time.perf_counter(), 0
    for count in counts:
        records += count
        if (elapsed := time.perf_counter() - began) >= seconds:
            return records / elapsed


if __name__ == "__main__":
    reader, name, dataset, peer_data, seconds = sys.argv[1:]
    for path in glob.glob(f"{dataset if reader in datapipe.__all__ else peer_data}/*"):
        warmed(path)
    print(rate(globals()[reader](WORKLOADS[name], dataset, peer_data), float(seconds)))
