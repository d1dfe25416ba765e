"""A careful script from a genome and bigWigs to shuffled, compressed shards, with Baskerville's values.

It runs a process on each core, opens each track once in each, reads the FASTA by its index, and compresses at
zlib's fastest level. It writes bare bytes, and so spends nothing on Examples, checksums or an index.

    python -m benchmarks.peers.pybigwig_script FASTA TABLE OUTPUT LENGTH BIN
"""

import csv
import functools
import multiprocessing
import random
import sys
import zlib
from pathlib import Path

import numpy as np
import pyBigWig

SHARD_WINDOWS = 16
ID_OF_LETTER = bytes({65: 1, 67: 2, 71: 3, 84: 4}.get(code & ~32, 5) for code in range(256))


def read_index(fasta):
    rows = (line.split() for line in Path(f"{fasta}.fai").read_text().splitlines())
    return {name: [int(number) for number in numbers] for name, *numbers in rows}


def shuffled_windows(fasta, length):
    index = read_index(fasta)
    windows = [(name, start) for name in index for start in range(0, index[name][0] - length + 1, length)]
    random.Random(0).shuffle(windows)
    return windows


@functools.cache
def open_tracks(table):
    with open(table) as file:
        return [(pyBigWig.open(row["file"]), row) for row in csv.DictReader(file, delimiter="\t")]


def sequence_of(fasta, layout, start, end):
    _, offset, line_bases, line_bytes = layout
    first, last = (offset + at // line_bases * line_bytes + at % line_bases for at in (start, end))
    fasta.seek(first)
    return fasta.read(last - first).translate(ID_OF_LETTER, b"\n")


def bins_of(bigwig, row, name, start, end, width):
    bases = bigwig.values(name, start, end, numpy=True).astype(np.float16).astype(np.float32)
    bases[np.isnan(bases)] = 0
    bases *= float(row["scale"])
    values = bases.reshape(-1, width).sum(axis=1)
    if row["sum_stat"] == "mean":
        values /= width
    elif row["sum_stat"] == "sum_sqrt":
        values = np.sqrt(1 + values) - 1
    soft, hard = float(row["clip_soft"]), float(row["clip"])
    high = values > soft
    values[high] = soft - 1 + np.sqrt(values[high] - soft + 1)
    return values.clip(-hard, hard).astype(np.float16)


def write_shard(fasta, table, length, width, path, windows):
    index, compressor = read_index(fasta), zlib.compressobj(1)
    with open(fasta, "rb") as genome, open(path, "wb") as shard:
        for name, start in windows:
            end = start + length
            tracks = [bins_of(bigwig, row, name, start, end, width) for bigwig, row in open_tracks(table)]
            shard.write(compressor.compress(sequence_of(genome, index[name], start, end)))
            shard.write(compressor.compress(np.stack(tracks, axis=1)))
        shard.write(compressor.flush())


def main(fasta, table, output, length, width):
    Path(output).mkdir(parents=True)
    windows = shuffled_windows(fasta, int(length))
    shards = [
        (f"{output}/{number}.z", windows[first : first + SHARD_WINDOWS])
        for number, first in enumerate(range(0, len(windows), SHARD_WINDOWS))
    ]
    with multiprocessing.Pool() as pool:
        pool.starmap(
            functools.partial(write_shard, fasta, table, int(length), int(width)), shards, chunksize=1
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
