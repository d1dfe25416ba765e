"""Datasets with the records of the three workloads, an epoch of them, and timing contestants in turns."""

import gc
import time
from statistics import median

import h5py
import numpy as np

import datapipe
from benchmarks.processes import ratio
from benchmarks.workloads import LETTERS, WORKLOADS, read_lengths

# Roughly, as stored.
RECORD_BYTES = {"reads": 520, "windows": 2000, "long": 262_000}
WINDOW = 4


def write_dataset(name, megabytes, folder):
    """It has 64 shards, so that a window is a small part of it, as of a real dataset."""
    dataset = folder / f"{name}-{megabytes}MB"
    if (dataset / "manifest.json").exists():
        return dataset
    workload, random = WORKLOADS[name], np.random.default_rng(0)
    count = max(megabytes * 10**6 // RECORD_BYTES[name], 64)
    lengths = np.full(count, workload.length) if workload.length else read_lengths(count, random)
    letters = LETTERS[random.integers(0, 4, lengths.sum(), np.uint8)]
    source = dataset.with_suffix(".h5")
    with h5py.File(source, "w") as file:
        file["y"] = random.integers(0, 2, (count, *workload.target_shape), bool).astype(workload.target_dtype)
        if workload.length:
            file["x"] = letters.reshape(count, workload.length)
            x = "x=x"
        else:
            file["x"], file["offsets"] = letters, np.concatenate([[0], np.cumsum(lengths)])
            x = "x=x,offsets=offsets,dna"
    datapipe.convert(source, dataset, [x, "y=y"], num_shards=64, quiet=True)
    source.unlink()
    return dataset


def shards_of(dataset):
    return sorted(dataset.glob("*.tfrecord"))


def batching_for(name, dataset):
    return WORKLOADS[name].batch_size or datapipe.Buckets.fit(datapipe.open_records(dataset).lengths)


def read_epoch(path, batching, **options):
    """From opening the dataset to its last batch."""
    records = datapipe.open_records(path)
    batches = datapipe.numpy_batches(records, batching=batching, **options)
    assert sum(np.count_nonzero(batch["row_mask"]) for batch in batches) == len(records)


def in_turns(contestants, turns, prepare=lambda: None):
    """The seconds and CPU seconds of each call, by contestant. Every other turn goes through them backwards."""
    times = {name: [] for name in contestants}
    for turn in range(turns):
        for name, call in list(contestants.items())[:: -1 if turn % 2 else 1]:
            gc.collect()
            prepare()
            began, cpu_before = time.perf_counter(), time.process_time()
            call()
            times[name].append((time.perf_counter() - began, time.process_time() - cpu_before))
    return times


def print_rates(title, size, times):
    """Each contestant went through `size` bytes. The first is the peer."""
    print(f"\n| {title} | MB/s | MB per CPU second | times the first |\n|---|--:|--:|---|")
    peer_seconds = [seconds for seconds, _ in next(iter(times.values()))]
    for name, turns in times.items():
        seconds, cpu_seconds = zip(*turns)
        rates = f"{size / 1e6 / median(seconds):,.0f} | {size / 1e6 / median(cpu_seconds):,.0f}"
        print(f"| {name} | {rates} | {ratio(peer_seconds, seconds)} |", flush=True)
