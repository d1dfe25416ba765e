"""python -m benchmarks [--quick] [reads] [windows] [long] [scale]"""

import argparse
import os
import platform
import tempfile
from importlib.metadata import version
from pathlib import Path

from benchmarks import scale, speed
from benchmarks.workloads import WORKLOADS

parser = argparse.ArgumentParser(
    description="Measures datapipe against its peers, and prints Markdown tables."
)
parser.add_argument("parts", nargs="*", help="of reads, windows, long and scale (default: all)")
parser.add_argument(
    "--quick", action="store_true", help="a twentieth of the data, once; start-up then dominates"
)
parser.add_argument("--repeats", type=int, help="default: 3")
parser.add_argument("--folder", type=Path, help="keeps the generated sources for the next run; needs 35 GB")
args = parser.parse_args()
parts = args.parts or [*WORKLOADS, "scale"]
if unknown := set(parts) - {*WORKLOADS, "scale"}:
    parser.error(f"there is no part {unknown.pop()}")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
speed.compile_imports()
share = 0.05 if args.quick else 1
libraries = ", ".join(f"{name} {version(name)}" for name in ("tensorflow", "apache-beam", "h5py", "numpy"))
print(f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}, {libraries}\n")
with tempfile.TemporaryDirectory() as temporary:
    folder = args.folder or Path(temporary)
    folder.mkdir(parents=True, exist_ok=True)
    if names := [part for part in parts if part != "scale"]:
        speed.measure(names, folder, share, args.repeats or (1 if args.quick else 3), 2 if args.quick else 8)
        print()
    if "scale" in parts:
        scale.measure(folder, share)
