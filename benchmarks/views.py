"""Views of ten million records: the seconds from opening the dataset to the batch of a far step.

Each view is timed in a process of its own. The first row is the whole split, which the others are compared with.
"""

import argparse
import json
import re
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

import datapipe
from benchmarks.processes import run

_RECORDS = 10_000_000
_QUICK_RECORDS = 5000
_FAR_STEP = 123_456_789


def _random(records):
    return np.random.default_rng(0).random(len(records))


def _mixed(records):
    rare = _random(records) < 0.1
    return datapipe.mix([records.select(~rare), records.select(rare)], shares=[0.7, 0.3])


VIEWS = {
    "whole": lambda records: records,
    "selected": lambda records: records.select(_random(records) < 0.5),
    "three weights": lambda records: records.weighted(np.resize([0.1, 1, 2.5], len(records))),
    "all weights differ": lambda records: records.weighted(2 * _random(records)),
    "balanced": lambda records: records.balanced("label"),
    "mixed": _mixed,
}
READINGS = ("buckets", "buckets with shuffle_window", "packing", "packing with shuffle_window")


def _write(folder, count):
    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(20), 0.7, count).clip(1, 256).astype(np.int64)
    with h5py.File(folder / "views.h5", "w") as file:
        file["offsets"] = np.concatenate([[0], np.cumsum(lengths)])
        file["x"] = random.integers(1, 256, lengths.sum(), np.uint8)
        file["label"] = random.geometric(0.5, count).clip(1, 10).astype(np.int8)
    datapipe.convert(
        folder / "views.h5", folder / "views", ["x=x,offsets=offsets", "label=label"], quiet=True
    )


def _first_batch(dataset, view_name, reading):
    """Seconds, CPU seconds, and the peak of the resident memory in bytes."""
    began, cpu_began = time.perf_counter(), time.process_time()
    view = VIEWS[view_name](datapipe.open_records(dataset))
    batching = datapipe.Packing(512, 64)
    if reading.startswith("buckets"):
        batching = datapipe.Buckets.fit(view.lengths, batch_multiple=8)
    window = 4 if reading.endswith("shuffle_window") else None
    datapipe.numpy_batches(view, batching=batching, shuffle_window=window, epochs=None)[_FAR_STEP]
    # Not getrusage, whose peak is inherited from the parent process.
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    return time.perf_counter() - began, time.process_time() - cpu_began, peak


def _measure(folder, args):
    if not (folder / "views").exists():
        _write(folder, _QUICK_RECORDS if args.quick else _RECORDS)
    print(
        f"| {len(datapipe.open_records(folder / 'views')):,} records | read as | seconds | CPU seconds | peak memory |"
    )
    print("|---|---|--:|--:|--:|")
    for reading in args.readings:
        for view in args.views:
            case = folder / "views", view, reading
            if args.quick:
                seconds, cpu, peak = _first_batch(*case)
            else:
                seconds, cpu, peak = json.loads(run("-m", "benchmarks.views", "--one", *case)[1])
            print(f"| {view} | {reading} | {seconds:.1f} | {cpu:.1f} | {peak / 1e9:.2f} GB |", flush=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.views", description=__doc__)
    add = parser.add_argument
    add("--views", nargs="+", choices=VIEWS, default=list(VIEWS))
    add("--readings", nargs="+", choices=READINGS, default=READINGS)
    add("--quick", action="store_true", help=f"{_QUICK_RECORDS:,} records, all in this process")
    add("--folder", type=Path, help="keeps the generated dataset for the next run; needs 2 GB")
    add("--one", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args(arguments)
    if args.one:
        print(json.dumps(_first_batch(*args.one)))
        return
    with tempfile.TemporaryDirectory() as temporary:
        folder = (args.folder or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        _measure(folder, args)


if __name__ == "__main__":
    main()
