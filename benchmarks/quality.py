"""Trains the built-in models at their defaults, and measures what they learnt.

    python -m benchmarks.quality [CHECK]... [--data DIR] [--steps N] [--keep DIR]

Each check prints one line of JSON. Nothing is chosen by a test split: the last step's average is scored.
"""

import argparse
import functools
import json
import os
import tempfile
import time
from pathlib import Path

from benchmarks import quality_data
from benchmarks import quality_flows as flows
from benchmarks import quality_gans as gans
from benchmarks import quality_table as table

CHECKS = {
    "flow-table": functools.partial(table.table_model, "flow"),
    "wgan-table": functools.partial(table.table_model, "wgan"),
    "first-step": table.first_step,
    "flow-showers": flows.showers,
    "flow-counted-showers": functools.partial(flows.showers, simulate=quality_data.counted_showers),
    "flow-density": flows.known_density,
    "flow-one-digit": flows.one_digit,
    "flow-signal": flows.signal,
    "flow-digits": flows.flow_digits,
    "flow-noise": flows.flow_noise,
    "flow-dna": flows.flow_dna,
    "wgan-digits": gans.wgan_digits,
    "wgan-digits-28": functools.partial(gans.wgan_digits, side=28),
    "wgan-showers": functools.partial(gans.showers, "wgan"),
    "wgan-shower-images": functools.partial(gans.showers, "wgan", shape=(5, 8)),
    "wgan-signal": gans.wgan_signal,
    "wgan": gans.wgan,
    "wgan-no-landmarks": functools.partial(gans.wgan, landmarks=0),
    "acgan": gans.acgan,
    "acgan-bfloat16": functools.partial(gans.acgan, precision="mixed_bfloat16"),
    "acgan-float16": functools.partial(gans.acgan, precision="mixed_float16"),
    "acgan-floats": functools.partial(gans.acgan, floats=True),
    "acgan-condition": gans.acgan_condition,
    "acgan-shower-images": functools.partial(gans.showers, "acgan", shape=(5, 8)),
    "buckets": gans.buckets,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"default: all of {', '.join(CHECKS)}")
    parser.add_argument(
        "--data", type=Path, default="../shared/data", help="holds the public digits, muon and nanopore files"
    )
    parser.add_argument("--steps", type=int, help="in place of each model's default")
    parser.add_argument("--keep", type=Path, help="leave the datasets, runs and plots in this folder")
    args = parser.parse_args()
    if unknown := set(args.checks) - set(CHECKS):
        parser.error(f"there is no check {', '.join(sorted(unknown))}")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    for name in args.checks or CHECKS:
        with tempfile.TemporaryDirectory() as scratch:
            start, cpu_start = time.perf_counter(), time.process_time()
            result = CHECKS[name](Path(args.keep or scratch) / name, args.data, args.steps)
        result = {
            key: round(value, 4) if isinstance(value, float) else value for key, value in result.items()
        }
        times = {
            "seconds": round(time.perf_counter() - start),
            "cpu_seconds": round(time.process_time() - cpu_start),
        }
        print(json.dumps({"check": name, **result, **times}), flush=True)


if __name__ == "__main__":
    main()
