import subprocess
import sys

from tests.support import ROOT


def test_the_benchmark_runs_and_its_script_writes_the_same_values():
    command = [sys.executable, "-m", "benchmarks.genome", "--quick", "--parts", "speed", "tracks"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Both wrote the same values" in done.stdout
