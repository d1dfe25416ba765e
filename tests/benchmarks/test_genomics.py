import subprocess
import sys

from tests.support import ROOT


def test_the_benchmark_runs_and_its_variants_equal_string_edits():
    command = [sys.executable, "-m", "benchmarks.genomics", "--bases", "1000000", "--variants", "1000"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "times that of string edits" in done.stdout
