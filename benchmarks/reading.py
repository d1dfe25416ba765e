"""Reading from the page cache, plain and augmented, as ratios to peers that run in the same invocation.

One process takes one turn of all contestants: `python -m benchmarks.reading WORKLOAD FOLDER SECONDS NAME...`.
"""

import functools
import json
import os
import shutil
import sys
import time
import warnings
from collections import defaultdict
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from benchmarks import converting, readers
from benchmarks.peers import stores, tf_data
from benchmarks.peers.converters import open_source, source_records
from benchmarks.processes import ROOT, ratio, run
from benchmarks.workloads import WORKLOADS, source_file, warmed

# Of a workload's records. No reader's rate depends on their number, and every peer needs a copy.
_SHARE = 0.2
_CORES = os.cpu_count()

PEERS = {
    "h5py_loader": functools.partial(stores.h5py_loader, workers=0),
    "h5py_loader with workers": functools.partial(stores.h5py_loader, workers=_CORES),
    "litdata": functools.partial(stores.litdata, workers=0),
    "litdata with workers": functools.partial(stores.litdata, workers=_CORES),
    "memory_map": stores.memory_map,
    "hugging_face": stores.hugging_face,
    "grain": stores.grain,
}
OURS = {
    "numpy_batches": readers.numpy_batches,
    "numpy_batches on one core": readers.on_one_core,
    "packing": readers.packing,
    "load": readers.load,
    "stream": readers.stream,
}
TF_PEERS = {
    "bucket_by_sequence_length": tf_data.bucket_by_sequence_length,
    "batched_then_parsed": tf_data.batched_then_parsed,
}
CONTESTANTS = PEERS | OURS | TF_PEERS | {"floor": readers.floor}
FIRST_BATCH = "import sys, datapipe; next(datapipe.numpy_batches(sys.argv[1], batching=8))"


def write_copies(workload, source, folder, names):
    """Gives each of these peers the records of the source, unless the folder has them from an earlier run."""
    missing = [name for name in stores.WRITERS if name in names and not (folder / name).exists()]
    if not missing:
        return
    with open_source(source) as file:
        rows = [row for row, _ in source_records(file["x"], file["y"])]
        y = file["y"][:]
    for name in missing:
        partial = folder / "partial"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        stores.WRITERS[name](rows, y, partial)
        partial.rename(folder / name)


def _cpu_seconds():
    workers = [child.cpu_times() for child in psutil.Process().children(recursive=True)]
    return time.process_time() + sum(times.user + times.system for times in workers)


def _rates(batches, seconds, least_records):
    """Records per second, and per second of CPU, from the first batch on."""
    next(batches)
    cpu_before, began, records = _cpu_seconds(), time.perf_counter(), 0
    while time.perf_counter() - began < seconds or records < least_records:
        records += next(batches)[2]
    elapsed = time.perf_counter() - began
    rates = records / elapsed, records / (_cpu_seconds() - cpu_before)
    time.sleep(0.1)  # what it reads ahead must not hinder the next contestant
    return rates


def _one_turn(workload, folder, seconds, names):
    jobs = [readers.Job(workload, folder, augmented) for augmented in (False, True)]
    epoch = sum(len(ids) for ids, _ in jobs[0].plan)
    results = []
    for name in names:
        for job in jobs:
            if job.augmented and name in (*TF_PEERS, "stream"):
                continue
            store = folder / name.split()[0] if name in PEERS else job.dataset
            for path in filter(Path.is_file, store.iterdir()):
                warmed(path)
            # stream does its work a shard at a time, so only a whole epoch is fair.
            rates = _rates(CONTESTANTS[name](job), seconds, epoch if name == "stream" else 0)
            results.append([name, job.augmented, *rates])
    return results


def _our_counterparts(name, rates):
    """The readers of ours that a contestant is compared with."""
    if name in TF_PEERS:
        return [ours for ours in ("load", "stream") if (ours, False) in rates]
    if name == "memory_map":
        return ["numpy_batches", "load", "floor"]
    if name == "numpy_batches":
        return [ours for ours in ("floor", "packing") if (ours, False) in rates]
    if name in CONTESTANTS:
        return ["numpy_batches"]
    return [name.split()[0]]  # the same reader, of another commit


def _print_table(workload, rates):
    print(
        f"\n| {workload.name} | augmented | records/s | per CPU second | ours | times as fast | per CPU second |"
    )
    print("|---|---|--:|--:|---|---|---|")
    for name, augmented in sorted(rates, key=lambda key: key[1]):
        wall, cpu = np.transpose(rates[name, augmented])
        for ours in _our_counterparts(name, rates):
            our_wall, our_cpu = np.transpose(rates[ours, augmented])
            cells = [name, "yes" if augmented else "no", f"{median(wall):,.0f}", f"{median(cpu):,.0f}"]
            cells += [ours, ratio(our_wall, wall), ratio(our_cpu, cpu)]
            print(f"| {' | '.join(cells)} |", flush=True)


def measure(workloads, folder, share, turns, seconds, peers, other_checkout):
    for workload in workloads:
        records = int(workload.records * share * _SHARE)
        source, copies = source_file(workload, records, folder), folder / f"{workload.name}-{records}"
        folders = {ROOT: copies}
        if other_checkout:  # which may not read the newest format
            folders[other_checkout] = copies / other_checkout.name
        for checkout, own in folders.items():
            if not (own / "datapipe").exists():
                converting.convert(workload, source, own / "datapipe", checkout)
        write_copies(workload, source, copies, peers)
        bucketed = workload.name == "reads"
        ours = [name for name in OURS if bucketed or name not in ("packing", "stream")]
        names = [name for name in PEERS if name.split()[0] in peers] + ["floor", *ours]
        names.append("bucket_by_sequence_length" if bucketed else "batched_then_parsed")
        # Those that fork have a process of their own, without TensorFlow's threads.
        forking = [name for name in names if name.endswith("with workers")]
        processes = [(forking, ROOT), ([name for name in names if name not in forking], ROOT)]
        if other_checkout:
            processes.append(([name for name in ours if " " not in name], other_checkout))
        rates, first_batches = defaultdict(list), defaultdict(list)
        for number in range(turns):
            order = -1 if number % 2 else 1
            for contestants, checkout in processes[::order]:
                of = "" if checkout == ROOT else f" of {checkout.name}"
                turn = ["-m", "benchmarks.reading", workload.name, folders[checkout], seconds]
                printed = run(*turn, *contestants[::order], checkout=checkout)[1] if contestants else "[]"
                for name, augmented, *figures in json.loads(printed.splitlines()[-1]):
                    rates[name + of, augmented].append(figures)
                if "numpy_batches" in contestants:
                    first_batches[of].append(
                        run("-c", FIRST_BATCH, folders[checkout] / "datapipe", checkout=checkout)[0]
                    )
        _print_table(workload, rates)
        for of, times in first_batches.items():
            print(f"\nA new process{of} has its first batch and ends after {median(times):.2f} s.")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    workload_name, copies_folder, turn_seconds, *contestants = sys.argv[1:]
    print(
        json.dumps(_one_turn(WORKLOADS[workload_name], Path(copies_folder), float(turn_seconds), contestants))
    )
