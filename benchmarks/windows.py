"""Windows that are cut from a series, against stored windows and against a loop over the FASTA and the bigWigs."""

import argparse
import itertools
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

import datapipe
from benchmarks import processes
from benchmarks.genome import make_sources
from benchmarks.peers import pybigwig_script
from datapipe.dataset import steps

PARTS = ("speed", "many")
# Prints the peak memory of a process that takes one batch of a late step.
FIRST_BATCH = """
import resource, sys, datapipe
windows = datapipe.open_records(sys.argv[1]).windows(96, stride=1)
batches = datapipe.numpy_batches(windows, batching=64, epochs=None, shuffle_window=int(sys.argv[2]) or None)
batch = batches[123_456_789]
assert (batch["x"][:, 0] == batch["start"]).all()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


class Workload(NamedTuple):
    name: str
    batch_size: int
    length: int
    stride: int
    crop: int = 0
    bin: int = 1
    tracks: int = 0


WORKLOADS = (
    Workload("192 steps of 7 numbers", 64, 192, 8),
    Workload("2,114 bases, 4 tracks", 64, 2114, 1000, crop=557, tracks=4),
    Workload("131,072 bases, 32 tracks in bins of 32", 4, 131_072, 131_072, bin=32, tracks=32),
)


def convert(folder, work, bases):
    """The folders of the series and of its stored windows, and of a genome also its files."""
    series, stored = (folder / f"{kind}-{work.length}-{bases}" for kind in ("series", "stored"))
    if not work.tracks:
        if not stored.exists():
            values = np.random.default_rng(0).random((bases // 100, 7), np.float32)
            datapipe.write({"x": values}, series, series=True, quiet=True)
            datapipe.write(
                datapipe.open_records(series).windows(work.length, work.stride), stored, quiet=True
            )
        return series, stored, None
    fasta, table = make_sources(folder, bases, work.tracks)
    flags = [
        "-m",
        "datapipe",
        "genome",
        fasta,
        "--tracks",
        table,
        "--bin",
        work.bin,
        "--scaling",
        "baskerville",
    ]
    if not stored.exists():
        processes.run(*flags, "-o", series)
        processes.run(
            *flags, "-o", stored, "--length", work.length, "--crop", work.crop, "--stride", work.stride
        )
    return series, stored, (fasta, table)


def loop_over_files(files, work, batches):
    """The same windows from an indexed FASTA file and open bigWigs, with the same values."""
    fasta, table = files
    index, tracks = pybigwig_script.read_index(fasta), pybigwig_script.open_tracks(table)
    with open(fasta, "rb") as genome:
        for places in batches:
            sequences = np.full((len(places), work.length), 5, np.uint8)
            targets = np.empty(
                (len(places), (work.length - 2 * work.crop) // work.bin, len(tracks)), np.float16
            )
            for row, (name, start, end) in enumerate(places):
                low, high = max(start - work.crop, 0), min(end + work.crop, index[name][0])
                bases = pybigwig_script.sequence_of(genome, index[name], low, high)
                sequences[row, low - start + work.crop :][: high - low] = np.frombuffer(bases, np.uint8)
                for channel, track in enumerate(tracks):
                    targets[row, :, channel] = pybigwig_script.bins_of(*track, name, start, end, work.bin)
            yield {"sequence": sequences, "targets": targets}


def places_of(batch):
    return list(zip(map(bytes.decode, batch["chrom"]), batch["start"].tolist(), batch["end"].tolist()))


def check_equal(view, stored, files, work):
    first, second = (
        datapipe.numpy_batches(r, batching=work.batch_size, shuffle=False)[0] for r in (view, stored)
    )
    others = [second, *loop_over_files(files, work, [places_of(first)])] if files else [second]
    if not all(np.array_equal(first[key], values) for other in others for key, values in other.items()):
        raise SystemExit(f"The contestants give different windows of {work.name}.")


def rate(batches, batch_size, seconds):
    """Windows in a CPU second of all threads."""
    began, count = time.process_time(), 0
    for count, _ in enumerate(batches, 1):  # noqa: B007
        if time.process_time() - began > seconds:
            break
    return count * batch_size / (time.process_time() - began)


def warm_reader(records, work):
    """Without end, after one epoch."""
    batches = iter(datapipe.numpy_batches(records, batching=work.batch_size, epochs=None))
    for _ in itertools.islice(batches, len(records) // work.batch_size):
        pass
    return batches


def windows_of(series, work, kept_bytes):
    usual, steps.KEPT_BYTES = steps.KEPT_BYTES, kept_bytes
    view = datapipe.open_records(series).windows(work.length, work.stride, work.crop)
    steps.KEPT_BYTES = usual
    return view


def measure_speed(folder, bases, turns, seconds):
    print(
        "| Windows | In memory | A CPU second | Times stored windows | Times the loop |\n|---|---|--:|--:|--:|"
    )
    for work in WORKLOADS:
        series, stored, files = convert(folder, work, bases)
        views = {"all": windows_of(series, work, steps.KEPT_BYTES), "nothing": windows_of(series, work, 0)}
        records = datapipe.open_records(stored)
        check_equal(views["all"], records, files, work)
        readers = {name: warm_reader(view, work) for name, view in (views | {"stored": records}).items()}
        if files:
            shuffled = datapipe.numpy_batches(
                views["all"], batching=work.batch_size, fields=["chrom", "start", "end"], drop_remainder=True
            )
            readers["loop"] = loop_over_files(files, work, itertools.cycle(list(map(places_of, shuffled))))
        rates = {name: [] for name in readers}
        for _, name in itertools.product(range(turns), readers):
            rates[name].append(rate(readers[name], work.batch_size, seconds))
            time.sleep(0.2)  # its threads finish reading ahead
        for name in views:
            ratios = [
                processes.ratio(rates[name], rates[peer]) if peer in rates else ""
                for peer in ("stored", "loop")
            ]
            print(f"| {work.name} | {name} | {median(rates[name]):,.0f} | {ratios[0]} | {ratios[1]} |")
    print("\nAll gave the same windows. The targets are 0.6 and 5.\n")


def measure_many(folder, count):
    series = folder / f"steps-{count}"
    if not series.exists():
        datapipe.write({"x": np.arange(count + 95, dtype=np.int32)}, series, series=True, quiet=True)
    size = sum(path.stat().st_size for path in series.iterdir()) / (4 * count)
    print(f"| {count:,} windows | Seconds to a batch (target: 15) | Peak GB (target: 3) |\n|---|--:|--:|")
    for name, window in (("by default", 0), ("`shuffle_window=4`", 4)):
        seconds, peak = processes.run("-c", FIRST_BATCH, series, window)
        print(
            f"| {name} | {seconds:.1f} | {int(peak) / (1e9 if sys.platform == 'darwin' else 1e9 / 1024):.2f} |"
        )
    print(f"\nThe series takes {size:.2f} times its raw size.")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.windows", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--bases", type=int, default=10_000_000, help="of the genome (default: 10 million)")
    add("--windows", type=int, default=100_000_000, help="in the part on many (default: 100 million)")
    add("--turns", type=int, default=3, help="how often each contestant runs (default: 3)")
    add("--seconds", type=float, default=1, help="of each turn (default: 1)")
    add("--folder", type=Path, help="keeps the generated files for the next run; needs 1 GB")
    add("--quick", action="store_true", help="sizes that take seconds, and only show that it works")
    args = parser.parse_args()
    if args.quick:
        args.bases, args.windows, args.turns, args.seconds = 1_200_000, 100_000, 1, 0.05
    with tempfile.TemporaryDirectory() as temporary:
        folder = (args.folder or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        if "speed" in args.parts:
            measure_speed(folder, args.bases, args.turns, args.seconds)
        if "many" in args.parts:
            measure_many(folder, args.windows)


if __name__ == "__main__":
    main()
