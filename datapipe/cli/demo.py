"""Writes a small synthetic HDF5 file of DNA, converts it, fits buckets and reads an epoch."""

import argparse
import os
import tempfile
from collections import Counter

import datapipe
from datapipe._core.notices import printable
from datapipe.errors import UsageError

_RECORDS = 5000

_NEXT_STEPS = """
The same with your own file:

  datapipe inspect yours.h5        # what it holds, and the command that converts it
  datapipe-gen yours.h5 -o dataset -f sequence=PATH,dna -f label=PATH
  datapipe plan dataset            # shapes, steps and padding

  buckets = datapipe.Buckets.fit(datapipe.open_records("dataset"))
  batches = datapipe.numpy_batches("dataset", batching=buckets)"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--keep",
        metavar="FILE",
        help="leave the synthetic HDF5 file here; the manual's examples use reads.h5",
    )


def run(args: argparse.Namespace) -> None:
    if args.keep and os.path.lexists(args.keep):
        raise UsageError(f"{args.keep} already exists. Give --keep another name, or delete the file.")
    with tempfile.TemporaryDirectory() as folder:
        source = args.keep or os.path.join(folder, "reads.h5")
        dataset = os.path.join(folder, "dataset")
        write_synthetic_reads(source)
        print(
            f"1. Wrote {_RECORDS:,} synthetic reads (random bases, log-normal lengths) to {printable(source)}.\n"
        )
        print("2. Converting them with Beam.", flush=True)
        datapipe.convert(source, dataset, ["sequence=sequence,dna", "label=label"])
        _read_an_epoch(dataset)
    print(_NEXT_STEPS)


def _read_an_epoch(dataset: str) -> None:
    lengths = datapipe.open_records(dataset).lengths
    batches = datapipe.numpy_batches(dataset, batching=datapipe.Buckets.fit(lengths))
    shapes: Counter[tuple[int, int]] = Counter()
    records = 0
    positions = 0
    for batch in batches:
        shapes[batch["sequence"].shape] += 1
        records += batch["row_mask"].sum()
        positions += batch["sequence"].size
    print(f"\n3. Fitted buckets and read one epoch: {records:,} records in {len(batches)} batches.")
    for shape in sorted(shapes, key=lambda shape: shape[1]):
        print(f"  {shapes[shape]:3} of shape {list(shape)}")
    bases = int(lengths.sum())
    in_one_shape = len(lengths) * int(lengths.max())
    print(
        f"{bases / positions:.0%} of the positions are real bases, and the rest is padding and filler rows. "
        f"In one shape {bases / in_one_shape:.0%} would be, at {in_one_shape / positions:.1f} times the work."
    )


def write_synthetic_reads(path: str | os.PathLike[str]) -> None:
    """Writes the datasets `sequence`, `mean_quality` and `label`, with a row for each read."""
    import h5py
    import numpy as np

    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(300), 0.8, _RECORDS).clip(20, 4096).astype(int)
    letters = np.frombuffer(b"ACGT", np.uint8)
    reads = [random.choice(letters, length).tobytes() for length in lengths]
    with h5py.File(path, "x") as file:
        file.attrs["description"] = "Synthetic data from `datapipe demo`: random bases, qualities and labels."
        file.create_dataset("sequence", data=reads, dtype=h5py.string_dtype("ascii"))
        file["label"] = random.integers(0, 2, _RECORDS)
        file["mean_quality"] = random.uniform(5, 20, _RECORDS).astype(np.float32)
