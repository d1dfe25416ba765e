"""Running a contestant as a process, and showing a ratio."""

import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[1]


def run(*arguments, checkout=ROOT):
    """The seconds that a Python process takes, and what it prints. It imports datapipe from `checkout`."""
    search_path = [str(checkout), str(ROOT), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, search_path))}
    command = [sys.executable, *map(str, arguments)]
    began = time.perf_counter()
    done = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    return time.perf_counter() - began, done.stdout


def check_out(commit, folder):
    """Another commit's package, to measure against."""
    checkout = folder / f"datapipe-{commit}"
    checkout.mkdir(exist_ok=True)
    archive = subprocess.run(
        ["git", "archive", commit, "datapipe"], cwd=ROOT, capture_output=True, check=True
    )
    subprocess.run(["tar", "x"], cwd=checkout, input=archive.stdout, check=True)
    return checkout


def warm_up(checkout):
    """Otherwise whole-process times may include compiling the libraries, which pip does once when it installs."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    run("-m", "datapipe", "demo", checkout=checkout)


def ratio(ours, theirs):
    """The median of the turns' ratios, with their range."""
    ratios = [mine / other for mine, other in zip(ours, theirs)]
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    return f"{median(ratios):.2f}{spread}"
