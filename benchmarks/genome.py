"""`datapipe genome` on a synthetic genome: speed against a pyBigWig script, memory, and thousands of tracks."""

import argparse
import os
import resource
import shutil
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pyBigWig

import datapipe
from benchmarks import processes
from benchmarks.peers.pybigwig_script import shuffled_windows

PARTS = ("speed", "memory", "tracks")
LENGTH, BIN = 131_072, 32  # Baskerville's defaults
CHROMOSOMES = 4
LINE = 60
# For each kind of track: the mean bases of a step, the share of the genome with data, and Borzoi's settings.
ASSAYS = {
    "chip": (25, 1.0, "mean\t2\t32\t128"),
    "atac": (50, 1.0, "sum\t0.01\t96\t384"),
    "dnase": (10, 0.2, "mean\t2\t32\t128"),
    "rna": (5, 0.05, "sum_sqrt\t0.3\t384\t768"),
}
# Runs a command with the usual limit on open files, and prints the peak memory of its largest process.
MEASURED = """
import resource, subprocess, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
subprocess.run([sys.executable, *sys.argv[1:]], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def write_genome(path, lengths, random):
    with open(path, "wb") as fasta, open(f"{path}.fai", "w") as index:
        for name, length in lengths.items():
            fasta.write(f">{name}\n".encode())
            index.write(f"{name}\t{length}\t{fasta.tell()}\t{LINE}\t{LINE + 1}\n")
            lines = np.frombuffer(b"ACGT", np.uint8)[
                random.integers(0, 4, (length // LINE, LINE + 1), np.uint8)
            ]
            lines[:, LINE] = ord("\n")
            fasta.write(lines)


def write_track(path, lengths, step, covered, random):
    """Steps of random length, in islands of 2,000 bases. The values are normalised counts of reads."""
    with pyBigWig.open(str(path), "w") as file:
        file.addHeader(list(lengths.items()), maxZooms=1)
        for name, length in lengths.items():
            edges = np.cumsum(random.geometric(1 / step, length // step * 11 // 10))
            edges = edges[edges <= length]
            kept = (random.random(length // 2000 + 1) < covered)[edges[:-1] // 2000]
            starts, ends = edges[:-1][kept], edges[1:][kept]
            values = 0.37 * random.poisson(random.gamma(1, 4, length // 2000 + 1)[starts // 2000])
            file.addEntries([name] * len(starts), starts.tolist(), ends=ends.tolist(), values=values.tolist())


def make_sources(folder, bases, track_count):
    """A FASTA file and a table. Tracks of one assay are links to one file, which saves minutes of writing."""
    folder = folder / f"genome-{bases}"
    fasta, table = folder / "genome.fa", folder / f"targets-{track_count}.txt"
    lengths = {f"chr{number + 1}": bases // CHROMOSOMES // LINE * LINE for number in range(CHROMOSOMES)}
    if not fasta.exists():
        folder.mkdir(exist_ok=True)
        random = np.random.default_rng(0)
        for assay, (step, covered, _) in ASSAYS.items():
            write_track(folder / f"{assay}.bw", lengths, step, covered, random)
        write_genome(fasta, lengths, random)
    rows = ["\tidentifier\tfile\tsum_stat\tscale\tclip_soft\tclip"]
    for number in range(track_count):
        assay = list(ASSAYS)[number % len(ASSAYS)]
        path = folder / f"{assay}-{number}.bw"
        if not path.exists():
            os.link(folder / f"{assay}.bw", path)
        rows.append(f"{number}\t{path.stem}\t{path}\t{ASSAYS[assay][2]}")
    table.write_text("\n".join(rows) + "\n")
    return fasta, table


def command(fasta, table, output, length=LENGTH):
    shutil.rmtree(output, ignore_errors=True)
    sizes = ["--length", length, "--bin", BIN, "--scaling", "baskerville"]
    return ["-m", "datapipe", "genome", fasta, "-o", output, "--tracks", table, *sizes, "--quiet"]


def timed(arguments):
    """Wall and CPU seconds of a process and its workers."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds, _ = processes.run(*arguments)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def check_equal(fasta, ours, theirs):
    """Every byte of the script's shards, against the same windows of the dataset."""
    records = datapipe.open_records(ours)
    ids = {window: i for i, window in enumerate(zip(records.column("chrom"), records.column("start")))}
    windows = shuffled_windows(fasta, LENGTH)
    expected = found = 0
    for shard in sorted(theirs.iterdir(), key=lambda path: int(path.stem)):
        expected = zlib.crc32(zlib.decompress(shard.read_bytes()), expected)
    for window in windows:
        record = records[ids[window]]
        found = zlib.crc32(record["targets"].tobytes(), zlib.crc32(record["sequence"].tobytes(), found))
    if found != expected or len(windows) != len(records):
        raise SystemExit("datapipe genome and the script wrote different values.")


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir()) / 1e6


def measure_speed(folder, bases, track_count, turns):
    fasta, table = make_sources(folder, bases, track_count)
    ours, theirs = folder / "genome-ours", folder / "genome-script"
    our_times, their_times = [], []
    for _ in range(turns):
        our_times.append(timed(command(fasta, table, ours)))
        shutil.rmtree(theirs, ignore_errors=True)
        their_times.append(
            timed(["-m", "benchmarks.peers.pybigwig_script", fasta, table, theirs, LENGTH, BIN])
        )
    check_equal(fasta, ours, theirs)
    print(f"| {bases:,} bases, {track_count} tracks | Seconds | CPU seconds | MB |\n|---|--:|--:|--:|")
    for name, times, output in (
        ("datapipe genome", our_times, ours),
        ("pyBigWig script", their_times, theirs),
    ):
        wall, cpu = np.median(times, axis=0)
        print(f"| {name} | {wall:.1f} | {cpu:.1f} | {size_of(output):.0f} |")
    ratios = [processes.ratio(*pair) for pair in zip(zip(*their_times), zip(*our_times))]
    print(f"| ratio (target: 3) | {ratios[0]} | {ratios[1]} | |\n\nBoth wrote the same values.\n")


def peak_megabytes(arguments):
    peak = int(processes.run("-c", MEASURED, *arguments)[1])
    return peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6


def measure_memory(folder, bases):
    print("| Bases, with 4 tracks | Peak MB of a process |\n|--:|--:|")
    for size in (bases // 4, bases):
        fasta, table = make_sources(folder, size, len(ASSAYS))
        print(f"| {size:,} | {peak_megabytes(command(fasta, table, folder / 'genome-ours')):,.0f} |")
    print()


def measure_tracks(folder, track_count):
    """Windows of 1,024 bins, in enough of a genome to fill several tasks of the greatest size."""
    length = 1024 * BIN
    fasta, table = make_sources(folder, 25 * length, track_count)
    peak = peak_megabytes(command(fasta, table, folder / "genome-ours", length))
    print(
        f"{track_count:,} tracks, with at most 1,024 open files: {peak:,.0f} MB in a process (target: 2,000)."
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.genome", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--bases", type=int, default=100_000_000, help="of the genome (default: 100 million)")
    add("--tracks", type=int, default=32, help="in the part on speed (default: 32)")
    add("--many-tracks", type=int, default=5000, help="in the part on tracks (default: 5,000)")
    add("--turns", type=int, default=3, help="how often each contestant runs (default: 3)")
    add("--folder", type=Path, help="keeps the generated files for the next run; needs 1 GB")
    add("--quick", action="store_true", help="sizes that take seconds, and only show that it works")
    args = parser.parse_args()
    if args.quick:
        args.bases, args.tracks, args.many_tracks, args.turns = 2_400_000, 4, 8, 1
    else:
        processes.warm_up(processes.ROOT)
    with tempfile.TemporaryDirectory() as temporary:
        folder = (args.folder or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        if "speed" in args.parts:
            measure_speed(folder, args.bases, args.tracks, args.turns)
        if "memory" in args.parts:
            measure_memory(folder, args.bases)
        if "tracks" in args.parts:
            measure_tracks(folder, args.many_tracks)


if __name__ == "__main__":
    main()
