"""`datapipe.genomics` on a synthetic genome: variants against string edits, negatives, and predicted tracks."""

import argparse
import gzip
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np

import datapipe
from benchmarks import processes
from benchmarks.genome import BIN, MEASURED, make_sources
from datapipe import dna, genomics

LENGTH = 2114
TRACKS = 4
COMPARED = 20_000
PREDICT = """
import sys, time
from datapipe import genomics
began = time.process_time()
genomics.predict_tracks(lambda batch: batch["targets"], *sys.argv[1:3], 16384, 2048, chroms=sys.argv[3:])
print(time.process_time() - began)
"""


def cpu_seconds(function):
    began = time.process_time()
    result = function()
    return time.process_time() - began, result


def read_fasta(path):
    blocks = (block.partition("\n") for block in path.read_text().split(">")[1:])
    return {name: bases.replace("\n", "") for name, _, bases in blocks}


def write_calls(path, chromosomes, count, random):
    """A fifth are insertions or deletions."""
    rows = []
    for name, bases in chromosomes.items():
        starts = np.sort(random.integers(LENGTH, len(bases) - LENGTH, count // len(chromosomes))).tolist()
        sizes = random.choice([1, 7], (len(starts), 2), p=[0.9, 0.1]).tolist()
        rows += [(name, at, bases[at : at + ref], "GATTACA"[:alt]) for at, (ref, alt) in zip(starts, sizes)]
    lines = (f"{name}\t{at + 1}\trs{at}\t{ref}\t{alt}\t50\tPASS\tAF=0.1\n" for name, at, ref, alt in rows)
    path.write_bytes(gzip.compress("".join(lines).encode(), 1))
    return rows


def edit_strings(chromosomes, rows):
    """The checksum of the alternative windows, as a script with the genome in memory makes them and the reference's."""
    ids, checksum = bytes.maketrans(b"ACGT", dna.encode("ACGT").tobytes()), 0
    for name, at, ref, alt in rows:
        bases, first, after = chromosomes[name], at - LENGTH // 2, at + len(ref)
        bases[first : first + LENGTH].encode().translate(ids)
        window = bases[first:at] + alt + bases[after : after + LENGTH // 2 - len(alt)]
        checksum = zlib.crc32(window.encode().translate(ids), checksum)
    return checksum


def read_windows(view):
    checksum = 0
    for batch in datapipe.numpy_batches(view, batching=250, fields=["ref", "alt"], shuffle=False):
        checksum = zlib.crc32(batch["alt"][batch["row_mask"]], checksum)
    return checksum


def measure_variants(folder, chromosomes, count, random):
    rows = write_calls(folder / "calls.vcf.gz", chromosomes, count, random)[:COMPARED]
    seconds, view = cpu_seconds(
        lambda: genomics.variants(folder / "dataset", folder / "calls.vcf.gz", LENGTH)
    )
    print(f"| open {len(view):,} variants | {seconds:.1f} | |")
    view = view.select(range(len(rows)))
    read_windows(view.select([0]))  # loads the compiled loops
    (ours, found), (theirs, expected) = map(
        cpu_seconds, (lambda: read_windows(view), lambda: edit_strings(chromosomes, rows))
    )
    if found != expected:
        raise SystemExit("genomics.variants and the string edits gave different windows.")
    print(f"| read {len(rows):,} of them | {ours:.2f} | {ours / theirs:.1f} times that of string edits |")


def measure_negatives(folder, chromosomes, random):
    """A peak in every 15,000 bases, as 200,000 are on the human genome."""
    with open(folder / "peaks.bed", "w") as file:
        for name, bases in chromosomes.items():
            starts = random.integers(len(bases) - 500, size=len(bases) // 15_000)
            file.writelines(f"{name}\t{start}\t{start + 500}\n" for start in starts)
    records = datapipe.open_records(folder / "dataset")
    peaks = records.windows(2048, crop=512, margin=128, intervals=folder / "peaks.bed")
    seconds, negatives = cpu_seconds(lambda: genomics.negatives(peaks))
    print(f"| match {len(negatives):,} negatives | {seconds:.1f} | |")


def measure_tracks(folder, chromosomes):
    for names in (list(chromosomes)[:1], list(chromosomes)):
        _, printed = processes.run("-c", MEASURED, "-c", PREDICT, folder / "dataset", folder / "out", *names)
        seconds, kilobytes = map(float, printed.split())
        bases = sum(len(chromosomes[name]) for name in names)
        print(f"| predict {TRACKS} tracks on {bases:,} bases | {seconds:.1f} | {kilobytes / 1e3:.0f} MB |")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.genomics", description=__doc__)
    parser.add_argument("--bases", type=int, default=100_000_000)
    parser.add_argument("--variants", type=int, default=1_000_000)
    args = parser.parse_args()
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        fasta, table = make_sources(folder, args.bases, TRACKS)
        processes.run(
            "-m", "datapipe", "genome", fasta, "-o", folder / "dataset", "--tracks", table, "--bin", BIN
        )
        chromosomes = read_fasta(fasta)
        print("| Job | CPU seconds | |\n|---|--:|---|")
        measure_variants(folder, chromosomes, args.variants, random)
        measure_negatives(folder, chromosomes, random)
        measure_tracks(folder, chromosomes)


if __name__ == "__main__":
    main()
