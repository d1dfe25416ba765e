"""`benchmarks.feeding`."""

import pytest

from benchmarks import feeding

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def test_the_benchmark_trains_in_both_frameworks(capsys):
    pytest.importorskip("torch")
    pytest.importorskip("jax")
    feeding.main(["--quick", "--workloads", "windows"])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[0] for row in rows] == list(feeding.LOOPS)
    assert all(float(row[3].replace(",", "")) > 0 and 0 <= float(row[4].rstrip("%")) <= 100 for row in rows)
