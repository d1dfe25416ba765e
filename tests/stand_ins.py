"""Small synthetic files with the names and layouts of the public files that the manual's examples mention."""

import gzip
import json
import zlib

import h5py
import numpy as np

from datapipe.cli.demo import write_synthetic_reads
from tests.converting.stand_ins import write_stand_ins as write_recipe_stand_ins
from tests.genome.basenji_files import tfrecord_of
from tests.genome.stand_ins import write_stand_ins as write_genome_stand_ins
from tests.support import write_h5
from tests.training.stand_ins import write_muons, write_showers
from tests.views.stand_ins import write_stand_ins as write_view_stand_ins


def write_stand_ins(folder):
    random = np.random.default_rng(0)
    write_synthetic_reads(folder / "reads.h5")
    write_genome_stand_ins(folder)
    write_recipe_stand_ins(folder)
    write_muons(folder)
    write_showers(folder)
    write_view_stand_ins(folder)
    for write in (_reads, _one_hots, _signals, _digits, _tables, _baskerville):
        write(folder, random)


def _bases(random, length, letters=b"ACGT"):
    return random.choice(np.frombuffer(letters, np.uint8), length).tobytes()


def _one_hot(random, *shape):
    return np.eye(4, dtype=np.uint8)[random.integers(0, 4, shape)]


def _reads(folder, random):
    lengths = random.lognormal(np.log(200), 0.6, 4000).clip(50, 3000).astype(int)
    reads = [_bases(random, length) for length in lengths]
    qualities = random.uniform(5, 20, len(reads)).astype(np.float32)
    write_h5(folder / "nanopore_reads.h5", {"sequence": reads, "mean_quality": qualities})
    fastq = [
        b"@%d\n%s\n+\n%s\n" % (n, s, _bases(random, len(s), b"#+5?I")) for n, s in enumerate(reads[:200])
    ]
    (folder / "nanopore_short_reads.fq.gz").write_bytes(gzip.compress(b"".join(fastq)))
    hairpins = [b">mir-%d\n%s\n" % (n, _bases(random, random.integers(40, 200), b"ACGU")) for n in range(400)]
    (folder / "mirbase_hairpin.fa.gz").write_bytes(gzip.compress(b"".join(hairpins)))


def _one_hots(folder, random):
    write_h5(folder / "basenji_rfx6.h5", {"seqs_1hot": _one_hot(random, 1, 1024).astype(bool)})
    eugene = {
        "ohe_seqs": _one_hot(random, 50, 100).swapaxes(1, 2),
        "seqs_annot/activity_0": random.random(50),
    }
    write_h5(folder / "eugene_random1000.h5sd", eugene)
    real = (np.arange(2000) < random.integers(200, 2001, (30, 1)))[..., None]
    helixer = {
        "data/X": (_one_hot(random, 30, 2000) * real).astype(np.float16),
        "data/y": (_one_hot(random, 30, 2000) * real).astype(np.int8),
    }
    write_h5(folder / "helixer_mini.h5", helixer)
    kipoi = {
        "inputs": _one_hot(random, 20, 500).astype(np.float32),
        "metadata/ranges/chr": [f"chr{row % 5 + 1}" for row in range(20)],
    }
    write_h5(folder / "kipoi_tal1_grads.hdf5", kipoi)


def _signals(folder, random):
    with h5py.File(folder / "nanopore_multi_gzip.fast5", "w") as file:
        for number in range(10):
            raw = file.create_group(f"read_{number}/Raw")
            raw["Signal"] = random.normal(400, 50, random.integers(1000, 4000)).astype(np.int16)
            raw.attrs["read_id"] = f"read-{number}"


def _digits(folder, random):
    patterns = random.integers(0, 13, (10, 8, 8, 1))
    datasets = {}
    for split, count in (("train", 1437), ("test", 360)):
        labels = random.integers(0, 10, count)
        datasets[f"{split}/image"] = (patterns[labels] + random.integers(0, 5, (count, 8, 8, 1))).astype("u1")
        datasets[f"{split}/label"] = labels
    write_h5(folder / "digits.h5", datasets)


def _tables(folder, random):
    offsets = np.arange(0, 505, 5)
    matrix = {
        "matrix/data": random.integers(1, 9, 500, np.int32),
        "matrix/indices": np.arange(500) % 50,
        "matrix/indptr": offsets,
        "matrix/barcodes": np.array([_bases(random, 16) + b"-1" for _ in offsets[1:]]),
    }
    write_h5(folder / "tenx_v3_matrix.h5", matrix)
    write_h5(folder / "pytables_vlarray.h5", {"vlarray1": [np.arange(n, dtype=np.int32) for n in (2, 3, 4)]})
    table = np.ones(6, [("a_name", ">i4"), ("d_name", ">i2", (5, 10))])
    write_h5(folder / "bigendian_compound.h5", {"CompoundChunked": table})


def _baskerville(folder, random):
    statistics = {"num_targets": 74, "seq_length": 131072, "seq_1hot": True, "pool_width": 32}
    statistics |= {"crop_bp": 32768, "target_length": 2048, "test_seqs": 2}
    (folder / "baskerville_statistics.json").write_text(json.dumps(statistics))
    features = {
        "sequence": random.integers(0, 4, 131072, np.uint8).tobytes(),
        "target": np.ones((2048, 74), np.float16).tobytes(),
    }
    (folder / "baskerville_test-2.tfr").write_bytes(zlib.compress(2 * tfrecord_of(features)))
