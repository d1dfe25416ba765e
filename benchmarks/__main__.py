"""Measures datapipe against its peers, and prints Markdown tables. docs/performance.md has the method."""

import argparse
import os
import platform
import tempfile
from importlib.metadata import version
from pathlib import Path

from benchmarks import converting, processes, reading, scale
from benchmarks.peers.stores import WRITERS
from benchmarks.workloads import WORKLOADS

PARTS = ("converting", "reading", "scale")
PEERS = (*converting.PEERS, *WRITERS)


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    add("--peers", nargs="*", choices=PEERS, default=PEERS)
    add("--against", metavar="COMMIT", help="also measure datapipe as it was at this commit")
    add("--turns", type=int, default=3, help="how often each contestant runs (default: 3)")
    add("--seconds", type=float, default=2, help="how long each reader is timed (default: 2)")
    add("--quick", action="store_true", help="a twentieth of the data, once; start-up then dominates")
    add("--folder", type=Path, help="keeps the generated files for the next run; needs 45 GB")
    return parser.parse_args()


def measure(args, folder):
    workloads = [WORKLOADS[name] for name in args.workloads]
    share, turns = (0.05, 1) if args.quick else (1, args.turns)
    processes.warm_up(processes.ROOT)
    other_checkout = None
    if args.against:
        other_checkout = processes.check_out(args.against, folder)
        processes.warm_up(other_checkout)
    if "converting" in args.parts:
        peers = [peer for peer in converting.PEERS if peer in args.peers]
        converting.measure(workloads, folder, share, turns, peers, other_checkout)
    if "reading" in args.parts:
        reading.measure(workloads, folder, share, turns, args.seconds, args.peers, other_checkout)
    if "scale" in args.parts:
        print()
        scale.measure(folder, share)


def main():
    args = parse_arguments()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    libraries = ", ".join(
        f"{name} {version(name)}" for name in ("tensorflow", "apache-beam", "h5py", "numpy")
    )
    print(f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}, {libraries}\n")
    with tempfile.TemporaryDirectory() as temporary:
        folder = (args.folder or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        measure(args, folder)


main()
