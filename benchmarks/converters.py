"""The peers of `datapipe-gen`, each run as a process: `python -m benchmarks.converters PEER SOURCE OUT`.

They store the same values as datapipe. None shuffles or checks its input, except TFDS, which shuffles.
"""

import multiprocessing
import os
import sys

import h5py
import numpy as np

SHARDS = 8
_IDS = bytes.maketrans(b"ACGTNacgtn", bytes([1, 2, 3, 4, 5] * 2))


def _open(source):
    """With a chunk cache large enough that no chunk is decompressed twice."""
    return h5py.File(source, "r", rdcc_nbytes=64 << 20)


def _base_ids(one_hot):
    """Weighted channels, which are several times as fast as argmax."""
    ids = one_hot[..., 0] + 2 * one_hot[..., 1] + 3 * one_hot[..., 2] + 4 * one_hot[..., 3]
    ids[ids == 0] = 5
    return ids


def _slab_rows(x):
    return 8192 if x.ndim == 1 else max((4 << 20) // (x.shape[1] * 4) // x.chunks[0], 1) * x.chunks[0]


def _by_row(x, y):
    for row in range(len(x)):
        yield x[row].translate(_IDS) if x.ndim == 1 else _base_ids(x[row]).tobytes(), y[row]


def _by_slab(x, y, start=0, stop=None):
    step, stop = _slab_rows(x), len(x) if stop is None else stop
    for at in range(start, stop, step):
        rows = slice(at, min(at + step, stop))
        ids = (text.translate(_IDS) for text in x[rows]) if x.ndim == 1 else map(bytes, _base_ids(x[rows]))
        yield from zip(ids, y[rows])


def _write_examples(records, source, out):
    import tensorflow as tf

    writers = [tf.io.TFRecordWriter(f"{out}/train-{shard}.tfrecord") for shard in range(SHARDS)]
    with _open(source) as file:
        for number, (ids, y) in enumerate(records(file["x"], file["y"])):
            features = {
                "x": tf.train.Feature(bytes_list=tf.train.BytesList(value=[ids])),
                "y": tf.train.Feature(bytes_list=tf.train.BytesList(value=[y.tobytes()]))
                if y.ndim
                else tf.train.Feature(int64_list=tf.train.Int64List(value=[y])),
            }
            example = tf.train.Example(features=tf.train.Features(feature=features))
            writers[number % SHARDS].write(example.SerializeToString())
    for writer in writers:
        writer.close()


def rows(source, out):
    _write_examples(_by_row, source, out)


def slabs(source, out):
    _write_examples(_by_slab, source, out)


def _floor_share(source, out, share, shares, size):
    with _open(source) as file, open(f"{out}/{share}", "wb") as target:
        x, y = file["x"], file["y"]
        step = _slab_rows(x)
        filler = bytes(size * step // len(x))
        for at in range(share * step, len(x), shares * step):
            x[at : at + step], y[at : at + step]
            target.write(filler)


def floor(source, out, size):
    """All cores only read the HDF5 with h5py, and write as many bytes as the dataset has."""
    cores = os.cpu_count()
    with multiprocessing.get_context("fork").Pool(cores) as pool:
        pool.starmap(_floor_share, [(source, out, share, cores, int(size)) for share in range(cores)])


def _tfds_examples(span, source):
    with _open(source) as file:
        for number, (ids, y) in enumerate(_by_slab(file["x"], file["y"], *span), span[0]):
            yield number, {"x": np.frombuffer(ids, np.uint8), "y": y}


def tfds_beam(source, out):
    """TFDS's Beam builder on all cores, reading slabs and storing bytes."""
    import apache_beam as beam
    import tensorflow_datasets as tfds
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner

    from benchmarks.converters import _tfds_examples as examples  # by a name that workers can import

    tfds.core.utils.gcs_utils._is_gcs_disabled = True

    class Reads(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            x = tfds.features.Tensor(shape=(None,), dtype=np.uint8, encoding="bytes")
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict({"x": x, "y": np.int64})
            )

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            with _open(source) as file:
                count = len(file["x"])
            spans = [(at, min(at + 8192, count)) for at in range(0, count, 8192)]
            return beam.Create(spans) | beam.FlatMap(examples, source)

    flags = ["--direct_running_mode=multi_processing", f"--direct_num_workers={os.cpu_count()}"]
    options = beam.options.pipeline_options.PipelineOptions(flags)
    config = tfds.download.DownloadConfig(
        beam_runner=FnApiRunner(), beam_options=options, try_download_gcs=False
    )
    Reads(data_dir=out).download_and_prepare(download_config=config)


def array_record(source, out):
    """Not timed: it writes what Grain reads, uncompressed and one record to a group, as Grain advises."""
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(f"{out}/train.array_record", "group_size:1,uncompressed")
    with _open(source) as file:
        for ids, y in _by_slab(file["x"], file["y"]):
            writer.write(y.tobytes() + ids)
    writer.close()


if __name__ == "__main__":
    os.makedirs(sys.argv[3], exist_ok=True)
    globals()[sys.argv[1]](*sys.argv[2:])
