"""One chromosome in windows: how often its bytes are read, and the memory that it takes."""

import json
import re
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np

import datapipe
from benchmarks.processes import run
from datapipe.dataset.ranges import LocalReader

_CROP_EPOCHS = 200


def _memory(key):
    # Not getrusage, whose peak is inherited from the parent process.
    return int(re.search(key + r":\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def _read_windows(dataset, too_long):
    """Seconds, bytes read, and the rise in peak memory, which includes the pages of mapped shards."""
    sizes = []
    read = LocalReader.read

    def counted(reader, ranges):  # the system does not count what is read from a map
        sizes.append(int(ranges.offsets[-1]))
        return read(reader, ranges)

    buckets = datapipe.Buckets([1024], [64], too_long=too_long)
    epochs = _CROP_EPOCHS if too_long == "crop" else 1
    numpy_batches = datapipe.numpy_batches  # its modules are not to count as memory
    before, began = _memory("VmRSS"), time.perf_counter()
    with mock.patch.object(LocalReader, "read", counted):
        for _ in numpy_batches(dataset, batching=buckets, epochs=epochs):
            pass
    return time.perf_counter() - began, sum(sizes), _memory("VmHWM") - before


def measure(folder, bases):
    print(
        f"\n| one record of {bases:,} bases | seconds | times read | memory, in records |\n|---|--:|--:|--:|"
    )
    for compress in (False, True):
        dataset = folder / f"chromosome-{bases}{'-compressed' if compress else ''}"
        if not (dataset / "manifest.json").exists():
            sequence = np.random.default_rng(0).integers(1, 5, bases, np.uint8)
            records = [{"sequence": sequence}, {"sequence": sequence[:1]}]  # so that the length varies
            datapipe.write(records, dataset, dna="sequence", compress=compress, num_shards=1, quiet=True)
        size = next(dataset.glob("*.tfrecord")).stat().st_size
        for too_long, work in (("split", "an epoch"), ("crop", f"{_CROP_EPOCHS} epochs")):
            seconds, read, memory = json.loads(run("-m", __name__, dataset, too_long)[1])
            label = f"{too_long}, {work}{', compressed' if compress else ''}"
            print(f"| {label} | {seconds:.1f} | {read / size:.2f} | {memory / bases:.2f} |", flush=True)


if __name__ == "__main__":
    print(json.dumps(_read_windows(*sys.argv[1:])))
