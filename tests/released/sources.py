"""The inputs of the pinned conversions. `RandomState` gives the same values in every version of NumPy."""

import gzip

import h5py
import numpy as np

from tests.support import write_h5


def _letters(random, length, alphabet=b"ACGTN"):
    return np.frombuffer(alphabet, np.uint8)[random.randint(0, len(alphabet), length)].tobytes()


def _reads(random, count):
    lengths = (4 * random.randint(1, 8, count) * random.randint(1, 8, count)).tolist()
    return {
        "x": [_letters(random, length) for length in lengths],
        "y": random.randint(0, 3, count),
        "per_base": [random.randint(1, 100, length).astype(np.int16) for length in lengths],
        "binned": [random.rand(length // 4).astype(np.float32) for length in lengths],
        "own": [random.randint(1, 9, length // 4 + 2).astype(np.int32) for length in lengths[::-1]],
        "name": [f"read {row} é".encode() for row in range(count)],
    }


def _write_windows(path, random):
    datasets = {}
    for split, count in (("train", 150), ("test", 40)):
        targets = random.rand(count, 8, 3).astype(np.float32)
        targets[3, 2, 1] = np.nan
        datasets[f"{split}/x"] = np.eye(5, 4, dtype=np.uint8)[random.randint(0, 5, (count, 64))]
        datasets[f"{split}/targets"] = targets
        datasets[f"{split}/label"] = random.randint(0, 4, count).astype(">i2")
    write_h5(path, datasets, compression="gzip")


def _write_groups(path, random):
    with h5py.File(path, "w") as file:
        for number in range(30):
            group = file.create_group(f"read_{number}")
            group["signal"] = random.randint(-500, 500, random.randint(5, 200)).astype(np.int16)
            group.attrs["id"] = f"id-{number}"


def _write_sequence_files(folder, random):
    fasta, fastq = b"", b""
    for number in range(80):
        bases = _letters(random, random.randint(1, 150), b"ACGTacgtACGTACGTNR")
        scores = _letters(random, len(bases), b"#+5?I")
        fasta += b">contig %d\n%s\n%s\n" % (number, bases[:60], bases[60:])
        fastq += b"@read %d\n%s\n+\n%s\n" % (number, bases, scores)
    (folder / "contigs.fa").write_bytes(fasta)
    (folder / "reads.fq.gz").write_bytes(gzip.compress(fastq))


def write_sources(folder):
    random = np.random.RandomState(0)
    write_h5(folder / "reads-1.h5", _reads(random, 400))
    write_h5(folder / "reads-2.h5", _reads(random, 200))
    _write_windows(folder / "windows.h5", random)
    _write_groups(folder / "groups.h5", random)
    _write_sequence_files(folder, random)
    offsets = np.concatenate([[0], np.cumsum(random.randint(0, 9, 50))])
    write_h5(folder / "sparse.h5", {"data": random.rand(offsets[-1]), "indptr": offsets})
    write_h5(folder / "bad.h5", {"x": [b"ACGT", b"AC!T", b"GGN", b"T"], "y": np.arange(4)})
    # Large enough for a lane of `shuffle_window` to hold several blocks.
    signals = [random.randint(0, 999, random.randint(2000, 9000)).astype(np.int32) for _ in range(900)]
    write_h5(folder / "signals.h5", {"signal": signals})
