"""Measures reading from a cold disk, from an S3 server, of compressed records and of one very long record,
and converting many tiny files that are on S3.
"""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks.fetching import cold_disk, compressed, long_record, object_store, tiny_files
from benchmarks.fetching.epochs import RECORD_BYTES, write_dataset

PARTS = ("cold", "s3", "files", "compressed", "long")


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fetching", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--workloads", nargs="+", choices=RECORD_BYTES, default=RECORD_BYTES, help="for cold and s3")
    add("--megabytes", type=int, default=1000, help="the size of each of their datasets (default: 1000)")
    add("--turns", type=int, default=3, help="how often each contestant runs (default: 3)")
    add("--basenji", type=Path, metavar="FOLDER", help="compress this folder's records, not synthetic ones")
    add("--quick", action="store_true", help="a few megabytes, once: it shows only that the benchmark runs")
    add("--folder", type=Path, help="keeps the generated datasets for the next run; must be on a disk")
    return parser.parse_args(arguments)


def measure(args, folder):
    megabytes, turns = (4, 1) if args.quick else (args.megabytes, args.turns)
    datasets = {}
    if "cold" in args.parts or "s3" in args.parts:
        datasets = {name: write_dataset(name, megabytes, folder) for name in args.workloads}
    if "cold" in args.parts:
        cold_disk.measure(datasets, turns)
    if not object_store.is_available() and {"s3", "files"} & set(args.parts):
        print("\nS3 is skipped: it needs Linux, and `minio` on the PATH (minio-server of conda-forge).")
    if object_store.is_available() and "s3" in args.parts:
        object_store.measure(datasets, turns)
    if object_store.is_available() and "files" in args.parts:
        tiny_files.measure(files=20 if args.quick else 1000, turns=turns)
    if "compressed" in args.parts:
        compressed.measure(args.basenji, turns, records=20 if args.quick else 1000)
    if "long" in args.parts:
        long_record.measure(folder, bases=1_000_000 if args.quick else 250_000_000)


def main(arguments=None):
    args = parse_arguments(arguments)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with tempfile.TemporaryDirectory() as temporary:
        folder = (args.folder or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        measure(args, folder)


if __name__ == "__main__":
    main()
