"""Hand-written `tf.data` pipelines over datapipe's own shards, which are plain TFRecords. They do not augment."""


def _shuffled_examples(job, buffer):
    import tensorflow as tf

    paths = sorted(map(str, job.dataset.glob("*.tfrecord")))
    files = tf.data.Dataset.from_tensor_slices(paths).shuffle(1024).repeat()
    return files.flat_map(lambda file: tf.data.TFRecordDataset(file, buffer_size=1 << 20)).shuffle(buffer)


def _parse(job, examples):
    import tensorflow as tf

    raw = tf.io.parse_example(examples, dict.fromkeys("xy", tf.io.FixedLenFeature([], tf.string)))
    y = tf.io.decode_raw(raw["y"], job.workload.target_dtype)
    return raw["x"], tf.reshape(y, [-1, *job.workload.target_shape])


def bucket_by_sequence_length(job):
    """At datapipe's shapes. It parses in batches, which is faster than the usual parse of each record."""
    import tensorflow as tf

    parsed = _shuffled_examples(job, 10_000).batch(1024).map(lambda examples: _parse(job, examples))
    records = parsed.unbatch().map(lambda x, y: (tf.io.decode_raw(x, tf.uint8), y))
    batches = records.bucket_by_sequence_length(
        lambda x, _: tf.shape(x)[0],
        [length + 1 for length in job.batching.lengths],
        [*job.batching.batch_sizes, 1],
        pad_to_bucket_boundary=True,
    )
    return ((x, y, len(y)) for x, y in batches.prefetch(tf.data.AUTOTUNE))


def batched_then_parsed(job):
    import tensorflow as tf

    def decode(examples):
        x, y = _parse(job, examples)
        return tf.io.decode_raw(x, tf.uint8), y

    size = job.workload.batch_size
    batches = _shuffled_examples(job, 16 * size).batch(size).map(decode, num_parallel_calls=tf.data.AUTOTUNE)
    return ((x, y, len(y)) for x, y in batches.prefetch(tf.data.AUTOTUNE))
