"""Memory and time as the data grows tenfold, and the first batch of ten million records."""

import shutil
import subprocess
import sys
import time

import h5py
import numpy as np
import psutil

from benchmarks.processes import run
from benchmarks.workloads import LETTERS

_FIRST_BATCH = """
import re, sys, time
import datapipe
if sys.argv[2] == 'load':
    import tensorflow
reader = getattr(datapipe, sys.argv[2])
# Not getrusage, whose peak is inherited from the parent process.
kilobytes = lambda key: int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
before, began = kilobytes("VmRSS"), time.perf_counter()
records = datapipe.open_records(sys.argv[1])
buckets = datapipe.Buckets.fit(records.lengths)
next(iter(reader(sys.argv[1], batching=buckets, epochs=None, start_step=123_456_789)))
print(time.perf_counter() - began, (kilobytes("VmHWM") - before) * 1024)
"""


def _write_large(path, size):
    rows = np.random.default_rng(0).random((4096, 1024), np.float32)
    with h5py.File(path, "w") as file:
        x = file.create_dataset("x", (max(size // rows.nbytes, 1) * len(rows), 1024), "float32")
        for start in range(0, len(x), len(rows)):
            x[start : start + len(rows)] = rows + start
    return "x=x"


def _write_small(path, records):
    random = np.random.default_rng(0)
    offsets = np.concatenate([[0], np.cumsum(random.integers(20, 150, records))])
    with h5py.File(path, "w") as file:
        file["offsets"], file["x"] = offsets, LETTERS[random.integers(0, 4, offsets[-1], np.uint8)]
    return "x=x,offsets=offsets,dna"


def _convert(source, field, out):
    """Seconds, and the peak of the resident memory summed over all processes, shared pages counted in each."""
    began, peak = time.perf_counter(), 0
    command = [sys.executable, "-m", "datapipe", "gen", source, "-o", out, "-f", field, "--quiet"]
    job = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while job.poll() is None:
        try:
            peak = max(peak, sum(p.memory_info().rss for p in [job, *job.children(recursive=True)]))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.05)
    if job.returncode:
        raise SystemExit("The conversion failed.")
    return time.perf_counter() - began, peak


def _copy(source):
    """The seconds of a plain copy. It shows what the disk does to a size that the page cache cannot absorb."""
    copy, began = source.with_suffix(".copy"), time.perf_counter()
    with open(source, "rb") as old, open(copy, "wb") as new:
        shutil.copyfileobj(old, new, 4 << 20)
    seconds = time.perf_counter() - began
    copy.unlink()
    return seconds


def measure(folder, share):
    source, out = folder / "scale.h5", folder / "scale"
    print(
        "| source | seconds | peak memory | seconds to copy it | against a tenth: time | memory | copying |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    for write, unit, label in (
        (_write_large, 10**9, "bytes in 4 KB records"),
        (_write_small, 10**6, "short reads"),
    ):
        results = []
        for amount in (int(unit * share), int(10 * unit * share)):
            shutil.rmtree(out, ignore_errors=True)
            seconds, peak = _convert(source, write(source, amount), out)
            copying = _copy(source)
            results.append((seconds, peak, copying))
            ratios = [
                f"{now / before:.2f}" if len(results) > 1 else ""
                for now, before in zip(results[-1], results[0])
            ]
            print(
                f"| {amount:,} {label} | {seconds:.1f} | {peak / 1e9:.2f} GB | {copying:.1f} | {' | '.join(ratios)} |",
                flush=True,
            )
    print(
        f"\n| first batch of {amount:,} records, after fitting buckets | seconds | bytes per record |\n|---|--:|--:|"
    )
    for reader in ("numpy_batches", "load"):
        seconds, memory = map(float, run("-c", _FIRST_BATCH, out, reader)[1].split())
        print(f"| {reader} | {seconds:.1f} | {memory / amount:.0f} |")
    source.unlink()
    shutil.rmtree(out)
