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
from benchmarks.processes import ratio, run
from benchmarks.workloads import WORKLOADS, source_file, warmed

# Of a workload's records. No reader's rate depends on their number, and every peer needs a copy.
_SHARE = 0.2
_CORES = os.cpu_count()

# Those that fork come first, before TensorFlow has started its threads.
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
    "packing": readers.packing,
    "load": readers.load,
    "stream": readers.stream,
}
TF_PEERS = {
    "bucket_by_sequence_length": tf_data.bucket_by_sequence_length,
    "batched_then_parsed": tf_data.batched_then_parsed,
}
CONTESTANTS = PEERS | OURS | TF_PEERS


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
    return records / elapsed, records / (_cpu_seconds() - cpu_before)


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
        if not (copies / "datapipe").exists():
            converting.convert(workload, source, copies / "datapipe")
        write_copies(workload, source, copies, peers)
        bucketed = workload.name == "reads"
        ours = list(OURS) if bucketed else ["numpy_batches", "load"]
        names = [name for name in PEERS if name.split()[0] in peers] + ours
        names.append("bucket_by_sequence_length" if bucketed else "batched_then_parsed")
        turn = ["-m", "benchmarks.reading", workload.name, copies, seconds]
        rates = defaultdict(list)
        for _ in range(turns):
            for name, augmented, *figures in json.loads(run(*turn, *names)[1].splitlines()[-1]):
                rates[name, augmented].append(figures)
            if other_checkout:
                for name, augmented, *figures in json.loads(run(*turn, *ours, checkout=other_checkout)[1]):
                    rates[f"{name} of {other_checkout.name}", augmented].append(figures)
        _print_table(workload, rates)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    workload_name, copies_folder, turn_seconds, *contestants = sys.argv[1:]
    print(
        json.dumps(_one_turn(WORKLOADS[workload_name], Path(copies_folder), float(turn_seconds), contestants))
    )
