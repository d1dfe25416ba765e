"""Three synthetic workloads: many short reads, many one-hot windows, and a few long ones."""

from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

LETTERS = np.frombuffer(b"ACGT", np.uint8)


@dataclass(frozen=True)
class Workload:
    name: str
    records: int
    fields: tuple[str, str]
    batch_size: int = 0  # reads are bucketed
    length: int = 0
    target_shape: tuple[int, ...] = ()
    target_dtype: str = "int64"
    chunk_rows: int = 0


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("reads", 2_000_000, ("x=x,dna", "y=y")),
        Workload("windows", 640_000, ("x=x,dna=ACGT", "y=y"), 256, 1000, (919,), "uint8", 64),
        Workload("long", 6_000, ("x=x,dna=ACGT", "y=y"), 8, 131_072, (1024, 64), "float16", 1),
    )
}


def read_lengths(count, random):
    return random.lognormal(np.log(300), 0.8, count).clip(20, 4096).astype(np.int64)


def warmed(path):
    """Brings a file into the page cache, so that no contestant pays for the disk on another's behalf."""
    with open(path, "rb") as file:
        while file.read(1 << 22):
            pass
    return path


def source_file(workload, records, folder):
    """Writes the workload, unless the folder has it from an earlier run."""
    path = Path(folder, f"{workload.name}-{records}.h5")
    if not path.exists():
        with h5py.File(partial := path.with_suffix(".partial"), "w") as file:
            write = _write_reads if workload.name == "reads" else _write_one_hots
            write(file, workload, records, np.random.default_rng(0))
        partial.rename(path)
    return warmed(path)


def _write_reads(file, workload, records, random):
    reads = file.create_dataset("x", (records,), h5py.string_dtype("ascii"))
    file["y"] = random.integers(0, 10, records)
    for start in range(0, records, 50_000):
        ends = np.cumsum(read_lengths(min(50_000, records - start), random)).tolist()
        text = LETTERS[random.integers(0, 4, ends[-1], np.uint8)].tobytes()
        reads[start : start + len(ends)] = np.array([text[i:j] for i, j in zip([0, *ends], ends)], object)


def _write_one_hots(file, workload, records, random):
    def create(name, shape, dtype):
        chunks = (min(workload.chunk_rows, records), *shape)
        return file.create_dataset(name, (records, *shape), dtype, chunks=chunks, compression="gzip")

    x, y = (
        create("x", (workload.length, 4), "uint8"),
        create("y", workload.target_shape, workload.target_dtype),
    )
    step = workload.chunk_rows * 32
    for start in range(0, records, step):
        count = min(step, records - start)
        hot = np.uint32(1) << (random.integers(0, 4, (count, workload.length, 1), np.uint8) << 3)
        x[start : start + count] = hot.astype("<u4").view(np.uint8)
        noise = random.random((count, *workload.target_shape), np.float32)
        # Sparse binary labels as in DeepSEA, or coverage-like values as in Basenji.
        y[start : start + count] = noise < 0.02 if workload.target_dtype == "uint8" else -np.log1p(-noise)
