import subprocess
import sys

from tests.support import ROOT


def test_the_benchmark_runs():
    command = [sys.executable, "-m", "benchmarks.lengths", "--records", "1000"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Fitting 30 shapes to 1,000 pairs" in done.stdout
