import contextlib
import subprocess
import sys

import pytest

from tests.support import (
    DATAPIPE,
    contents,
    finished_tasks,
    free_port,
    listens,
    running,
    wait_until,
    write_h5,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster():
    """A real scheduler and two worker processes."""
    from dask.distributed import Client

    port = free_port()
    address, dask = f"tcp://127.0.0.1:{port}", [sys.executable, "-m", "dask"]
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with contextlib.ExitStack() as stack:

        def start(*arguments):
            return stack.enter_context(running([*dask, *arguments, *local], stderr=subprocess.DEVNULL))

        start("scheduler", "--port", port)
        workers = [start("worker", address, "--no-nanny", "--nthreads", 1) for _ in range(2)]
        wait_until(lambda: listens(port))
        with Client(address, set_as_default=False) as client:
            client.wait_for_workers(2)
        yield ["--runner", "dask", "--dask_client_address", address], workers


def test_dask_writes_the_local_bytes(cluster, slow_job, tmp_path, cli):
    assert cli(*slow_job[0], "-o", tmp_path, *cluster[0])[0] == 0
    assert contents(tmp_path) == slow_job[1]


def test_a_bad_record_on_a_worker_comes_back_as_its_message(cluster, tmp_path, cli):
    source = write_h5(tmp_path / "a.h5", {"s": [b"AC", b"A'C"]})
    status, text = cli("gen", source, "-o", tmp_path / "out", "-f", "s=s,dna", "--quiet", *cluster[0])
    assert (status, len(text.splitlines())) == (1, 1)
    assert '/s row 1: "\'" at position 1 is not a base' in text


def test_a_worker_that_is_killed_midway_changes_nothing(cluster, slow_job, tmp_path):
    with running([*DATAPIPE, *slow_job[0], "-o", tmp_path, *cluster[0]]) as job:
        wait_until(lambda: len(finished_tasks(tmp_path)) > 5)
        cluster[1][0].kill()
        assert not (tmp_path / "manifest.json").exists()
        assert job.wait(240) == 0
    assert contents(tmp_path) == slow_job[1]
