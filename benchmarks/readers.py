"""datapipe's readers. Like the peers, each takes a `Job` and gives `(x, y, records)` for every batch, without end."""

import itertools
import math
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

import datapipe
from benchmarks.workloads import Workload
from datapipe.transforms import OneHot, ReverseComplement, Shift

MAX_SHIFT = 3


@dataclass(frozen=True)
class Job:
    """`folder` holds the dataset as `datapipe`, and each peer's copy of the records under the peer's name."""

    workload: Workload
    folder: Path
    augmented: bool

    @property
    def dataset(self):
        return self.folder / "datapipe"

    @cached_property
    def batching(self):
        """The shapes of all contestants. The options are spelt out, since an earlier datapipe has other defaults."""
        if self.workload.batch_size:
            return self.workload.batch_size
        lengths = datapipe.open_records(self.dataset).lengths
        return datapipe.Buckets.fit(lengths, tokens_per_batch=65536, top_up=True)

    @cached_property
    def plan(self):
        """For peers that can fetch by id: the ids and the padded length of each of datapipe's batches."""
        batches = datapipe.numpy_batches(self.dataset, batching=self.batching, fields=["x"])
        return [(batch["record_id"][batch["row_mask"]], batch["x"].shape[1]) for batch in batches]


def _read(reader, job, batching):
    # No contestant turns the targets. An earlier datapipe leaves them without being told.
    keep = {"keep": ["y"]} if hasattr(ReverseComplement, "keep") else {}
    transforms = [ReverseComplement(**keep), Shift(MAX_SHIFT), OneHot()] if job.augmented else []
    for batch in reader(job.dataset, batching=batching, transforms=transforms, epochs=None):
        yield batch["x"], batch["y"], np.count_nonzero(np.asarray(batch["record_id"]) >= 0)


def numpy_batches(job):
    return _read(datapipe.numpy_batches, job, job.batching)


def on_one_core(job):
    """Threads inherit the cores of the one that starts them."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        yield from numpy_batches(job)
    finally:
        os.sched_setaffinity(0, cores)


def floor(job):
    """Reads nothing, and only fills as many bytes as each batch has, always in the same memory."""
    target_bytes = math.prod(job.workload.target_shape) * np.dtype(job.workload.target_dtype).itemsize
    sizes = [len(ids) * (width * (16 if job.augmented else 1) + target_bytes) for ids, width in job.plan]
    memory = np.empty(max(sizes), np.uint8)
    for size, (ids, _) in itertools.cycle(zip(sizes, job.plan)):
        memory[:size].fill(1)
        yield memory, None, len(ids)


def packing(job):
    return _read(datapipe.numpy_batches, job, datapipe.Packing(4096, 16))


def load(job):
    return _read(datapipe.load, job, job.batching)


def stream(job):
    return _read(datapipe.stream, job, job.batching)
