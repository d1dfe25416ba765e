"""Writes a small synthetic HDF5 file of DNA, converts it, fits buckets and reads an epoch."""

import argparse
import os
import tempfile
from collections import Counter

_RECORDS = 5000

_NEXT_STEPS = """
The same with your own file:

  datapipe inspect yours.h5        # what it holds, and the command that converts it
  datapipe-gen yours.h5 -o dataset -f sequence=PATH,dna -f label=PATH
  datapipe plan dataset            # shapes, steps and padding

  buckets = datapipe.Buckets.fit(datapipe.open_records("dataset").lengths)
  model.fit(datapipe.load("dataset", batching=buckets, label="label"))"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none, and leaves no file behind."""


def run(args: argparse.Namespace) -> None:
    import datapipe

    with tempfile.TemporaryDirectory() as folder:
        source, dataset = os.path.join(folder, "synthetic.h5"), os.path.join(folder, "dataset")
        _write_synthetic(source)
        print(f"1. Wrote {_RECORDS:,} synthetic reads (random bases, log-normal lengths) to {source}.\n")
        print("2. Converting them with Beam.", flush=True)
        datapipe.convert(source, dataset, ["sequence=sequence,dna", "label=label"])
        lengths = datapipe.open_records(dataset).lengths
        batches = datapipe.numpy_batches(dataset, batching=datapipe.Buckets.fit(lengths))
        shapes: Counter[tuple[int, int]] = Counter()
        records = positions = 0
        for batch in batches:
            shapes[batch["sequence"].shape] += 1
            records += batch["row_mask"].sum()
            positions += batch["sequence"][batch["row_mask"]].size
    print(f"\n3. Fitted buckets and read one epoch: {records:,} records in {len(batches)} batches.")
    for shape, count in sorted(shapes.items(), key=lambda item: item[0][1]):
        print(f"  {count:3} of shape {list(shape)}")
    padded = len(lengths) * int(lengths.max())
    print(
        f"Padding is {1 - lengths.sum() / positions:.0%} of the positions. In one shape it would be "
        f"{1 - lengths.sum() / padded:.0%}, and {padded / positions:.1f} times the work."
    )
    print(_NEXT_STEPS)


def _write_synthetic(path: str) -> None:
    import h5py
    import numpy as np

    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(300), 0.8, _RECORDS).clip(20, 4096).astype(int)
    letters = np.frombuffer(b"ACGT", np.uint8)
    with h5py.File(path, "w") as file:
        file.attrs["description"] = "Synthetic data from `datapipe demo`: random bases and labels."
        reads = [random.choice(letters, length).tobytes() for length in lengths]
        file.create_dataset("sequence", data=reads, dtype=h5py.string_dtype("ascii"))
        file["label"] = random.integers(0, 2, _RECORDS)
