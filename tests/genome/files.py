"""Writing small genomes, BED files and tracks, and the plain formulas that results are compared with."""

import gzip
import struct
import sys
import zlib

import numpy as np
import pyBigWig
import pytest

BGZF_END = bytes.fromhex("1f8b08040000000000ff0600424302001b0003000000000000000000")


def random_bases(random, length):
    return random.choice(np.frombuffer(b"ACGT", np.uint8), length).tobytes().decode()


def fasta_text(chromosomes, width=60):
    lines = []
    for name, bases in chromosomes.items():
        lines.append(f">{name} a description")
        lines += [bases[start : start + width] for start in range(0, len(bases), width)]
    return "\n".join(lines) + "\n"


def write_fasta(path, chromosomes):
    data = fasta_text(chromosomes).encode()
    path.write_bytes(gzip.compress(data, 1) if path.suffix == ".gz" else data)
    return path


def bgzip(data, block_size=1000):
    blocks = []
    for start in range(0, len(data), block_size):
        plain = data[start : start + block_size]
        packed = zlib.compress(plain, wbits=-15)
        head = BGZF_END[:16] + struct.pack("<H", len(packed) + 25)
        blocks.append(head + packed + struct.pack("<II", zlib.crc32(plain), len(plain)))
    return b"".join(blocks) + BGZF_END


def write_bed(path, rows):
    path.write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
    return path


def write_bigwig(path, values):
    """From a value for each base of each chromosome. NaN is a base without data."""
    if sys.version_info >= (3, 14):
        pytest.importorskip("pybigtools", reason="reading bigWigs needs the extra bigwig")
    with pyBigWig.open(str(path), "w") as file:
        file.addHeader([(name, len(bases)) for name, bases in values.items()], maxZooms=1)
        for name, bases in values.items():
            starts = np.flatnonzero(np.append(True, bases[1:] != bases[:-1]))
            ends = np.append(starts[1:], len(bases))
            known = ~np.isnan(bases[starts])
            starts, ends = starts[known], ends[known]
            if len(starts):
                numbers = bases[starts].astype(float).tolist()
                file.addEntries([name] * len(starts), starts.tolist(), ends=ends.tolist(), values=numbers)
    return path


def random_coverage(random, length, missing=0.2):
    """float32 steps of a few bases, some of them without data."""
    steps = random.gamma(0.7, 9, length).astype(np.float32)
    steps[random.random(length) < missing] = np.nan
    return np.repeat(steps, random.integers(1, 12, length))[:length]


def write_table(path, rows):
    """From a dict of cells for each track, as pandas saves it."""
    lines = ["\t" + "\t".join(rows[0])]
    lines += ["\t".join(map(str, [label, *row.values()])) for label, row in enumerate(rows)]
    path.write_text("\n".join(lines) + "\n")
    return path


def cut(values, start, end, outside):
    """`values[start:end]` of a list or an array, with `outside` beyond its ends."""
    return [values[position] if 0 <= position < len(values) else outside for position in range(start, end)]


def bases_at(chromosome, start, end):
    return "".join(cut(chromosome, start, end, "N"))


def coverage_at(values, start, end):
    """What a bigWig gives for each base, by Baskerville's steps: rounded to float16, NaN where there is none."""
    return np.array(cut(values, start, end, np.nan), np.float32).astype(np.float16).astype(np.float32)
