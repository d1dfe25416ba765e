"""Converting and reading, as ratios to peers that run in the same invocation."""

import os
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from statistics import median

from benchmarks.workloads import WORKLOADS, source_file

# TFDS's shuffle is held in memory and takes minutes, so it gets part of the reads and is compared by rate.
_TFDS_RECORDS = 200_000

_TARGETS = {
    ("datapipe-gen", "rows"): {"reads": 12, "windows": 3, "long": 2.5},
    ("datapipe-gen", "slabs"): {"reads": 2, "windows": 2, "long": 2},
    ("datapipe-gen", "tfds_beam"): {"reads": 15},
    ("datapipe-gen", "floor"): {"reads": None, "windows": None, "long": None},
    ("load", "bucket_by_sequence_length"): {"reads": 10},
    ("stream", "bucket_by_sequence_length"): {"reads": 8},
    ("load", "batched_then_parsed"): {"windows": 1, "long": 1},
    ("numpy_batches", "grain"): {"reads": 5},
}


def run(*arguments):
    """The seconds that a Python process takes, and what it prints."""
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(map(str, arguments))} failed:\n{done.stderr[-3000:]}")
    return time.perf_counter() - began, done.stdout


def compile_imports():
    """Otherwise whole-process times may include compiling the libraries, which pip does once when it installs."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    run("-c", "import tensorflow, tensorflow_datasets.public_api, datapipe.beam_jobs.transforms")
    run("-m", "datapipe", "demo")


def gen_arguments(workload, source, out):
    return ["-m", "datapipe", "gen", source, "-o", out, *(f"--field={field}" for field in workload.fields)]


def _rates(workload, records, folder, seconds):
    """One turn of every contestant, in records per second."""
    source, out = source_file(workload, records, folder), folder / "out"
    shutil.rmtree(out, ignore_errors=True)
    pairs = [pair for pair, targets in _TARGETS.items() if workload.name in targets]
    rates = {"datapipe-gen": records / run(*gen_arguments(workload, source, out / "ours"))[0]}
    size = sum(shard.stat().st_size for shard in (out / "ours").glob("*.tfrecord"))
    for peer in (peer for ours, peer in pairs if ours == "datapipe-gen"):
        count = min(records, _TFDS_RECORDS) if peer == "tfds_beam" else records
        arguments = [source_file(workload, count, folder), out / peer, *[size] * (peer == "floor")]
        rates[peer] = count / run("-m", "benchmarks.converters", peer, *arguments)[0]
        if peer != "slabs":
            shutil.rmtree(out / peer)
    if workload.name == "reads":
        run("-m", "benchmarks.converters", "array_record", source, out / "slabs")
    for reader in dict.fromkeys(name for pair in pairs if pair[0] != "datapipe-gen" for name in pair):
        rates[reader] = float(
            run("-m", "benchmarks.readers", reader, workload.name, out / "ours", out / "slabs", seconds)[1]
        )
    shutil.rmtree(out)
    return rates


def measure(names, folder, share, repeats, seconds):
    print("| workload | datapipe | records/s | peer | records/s | ratio | target |")
    print("|---|---|--:|---|--:|---|--:|")
    for workload in (WORKLOADS[name] for name in names):
        rates = defaultdict(list)
        for _ in range(repeats):
            for name, rate in _rates(workload, int(workload.records * share), folder, seconds).items():
                rates[name].append(rate)
        for (ours, peer), targets in _TARGETS.items():
            if workload.name in targets:
                ratios = [mine / theirs for mine, theirs in zip(rates[ours], rates[peer])]
                spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if repeats > 1 else ""
                print(
                    f"| {workload.name} | {ours} | {median(rates[ours]):,.0f} | {peer} | {median(rates[peer]):,.0f} "
                    f"| {median(ratios):.2f}{spread} | {targets[workload.name] or ''} |",
                    flush=True,
                )
