import subprocess
import sys

from tests.support import ROOT


def test_the_benchmark_runs_and_its_contestants_give_the_same_windows():
    command = [sys.executable, "-m", "benchmarks.windows", "--quick"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "All gave the same windows" in done.stdout
