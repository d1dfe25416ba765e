"""The peers of `datapipe-gen`, each run as a process: `python -m benchmarks.peers.converters PEER SOURCE OUT`.

They store the same values as datapipe. None shuffles or checks its input, except TFDS, which shuffles.
"""

import multiprocessing
import os
import sys

import h5py
import numpy as np

SHARDS = 8
_IDS = bytes.maketrans(b"ACGTNacgtn", bytes([1, 2, 3, 4, 5] * 2))


def open_source(source):
    """With a chunk cache large enough that no chunk is decompressed twice."""
    return h5py.File(source, "r", rdcc_nbytes=64 << 20)


def _base_ids(one_hot):
    """Weighted channels, which are several times as fast as argmax."""
    ids = one_hot[..., 0] + 2 * one_hot[..., 1] + 3 * one_hot[..., 2] + 4 * one_hot[..., 3]
    ids[ids == 0] = 5
    return ids


def _slab_rows(x):
    return 8192 if x.ndim == 1 else max((4 << 20) // (x.shape[1] * 4) // x.chunks[0], 1) * x.chunks[0]


def source_records(x, y, start=0, stop=None):
    step, stop = _slab_rows(x), len(x) if stop is None else stop
    for at in range(start, stop, step):
        rows = slice(at, min(at + step, stop))
        ids = (text.translate(_IDS) for text in x[rows]) if x.ndim == 1 else map(bytes, _base_ids(x[rows]))
        yield from zip(ids, y[rows])


def slabs(source, out):
    """The usual script, with h5py and `tf.train.Example`, but reading many rows at a time."""
    import tensorflow as tf

    writers = [tf.io.TFRecordWriter(f"{out}/train-{shard}.tfrecord") for shard in range(SHARDS)]
    with open_source(source) as file:
        for number, (ids, y) in enumerate(source_records(file["x"], file["y"])):
            features = {"x": tf.train.Feature(bytes_list=tf.train.BytesList(value=[ids]))}
            if y.ndim:
                features["y"] = tf.train.Feature(bytes_list=tf.train.BytesList(value=[y.tobytes()]))
            else:
                features["y"] = tf.train.Feature(int64_list=tf.train.Int64List(value=[y]))
            example = tf.train.Example(features=tf.train.Features(feature=features))
            writers[number % SHARDS].write(example.SerializeToString())
    for writer in writers:
        writer.close()


def _floor_share(source, out, share, shares, size):
    with open_source(source) as file, open(f"{out}/{share}", "wb") as target:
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
    with open_source(source) as file:
        for number, (ids, y) in enumerate(source_records(file["x"], file["y"], *span), span[0]):
            yield number, {"x": np.frombuffer(ids, np.uint8), "y": y}


def tfds_beam(source, out):
    """TFDS's Beam builder on all cores, reading slabs and storing bytes."""
    import apache_beam as beam
    import tensorflow_datasets as tfds
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner

    from benchmarks.peers.converters import _tfds_examples as examples  # by a name that workers can import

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
            with open_source(source) as file:
                count = len(file["x"])
            spans = [(at, min(at + 8192, count)) for at in range(0, count, 8192)]
            return beam.Create(spans) | beam.FlatMap(examples, source)

    flags = ["--direct_running_mode=multi_processing", f"--direct_num_workers={os.cpu_count()}"]
    options = beam.options.pipeline_options.PipelineOptions(flags)
    config = tfds.download.DownloadConfig(
        beam_runner=FnApiRunner(), beam_options=options, try_download_gcs=False
    )
    Reads(data_dir=out).download_and_prepare(download_config=config)


if __name__ == "__main__":
    os.makedirs(sys.argv[3], exist_ok=True)
    globals()[sys.argv[1]](*sys.argv[2:])
