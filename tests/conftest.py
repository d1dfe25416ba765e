import os
import signal
import socket
from pathlib import Path

import pytest

from tests.support import random_reads, write_h5

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Each core runs a test, so the threads of PyTorch and scikit-learn would spend their time spinning for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# No library may look for a cloud's metadata server, in this process or in any that it starts.
os.environ.update(
    NO_GCE_CHECK="true", AWS_EC2_METADATA_DISABLED="true", TFDS_DISABLE_GCS="1", TPU_SKIP_MDS_QUERY="1"
)
# A shell starts background jobs with Ctrl-C ignored, which the tests of Ctrl-C and their processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    resolve = socket.getaddrinfo

    def checked(host, *arguments, **keywords):
        assert host in (None, "localhost", "127.0.0.1", "::1", socket.gethostname()), (
            f"a test reached for {host}"
        )
        return resolve(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", checked)


@pytest.fixture(scope="session")
def tf():
    """TensorFlow with two logical CPUs, which must be set before its first op."""
    import tensorflow

    cpu = tensorflow.config.list_physical_devices("CPU")[0]
    tensorflow.config.set_logical_device_configuration(
        cpu, [tensorflow.config.LogicalDeviceConfiguration()] * 2
    )
    return tensorflow


@pytest.fixture(scope="session")
def shared():
    """Gives the path of a public test file, or skips."""

    def find(name):
        if not (SHARED / name).exists():
            pytest.skip(f"the public test file {name} is not in ../shared/data")
        return SHARED / name

    return find


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and gives its status and all that it printed."""
    from datapipe.cli import main

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return run


@pytest.fixture(scope="session")
def reads(tmp_path_factory):
    """A dataset of 600 reads in 5 shards, and the values that went into it. Tests must not change it."""
    import datapipe

    folder = tmp_path_factory.mktemp("reads")
    values = random_reads(600)
    fields = [
        "x=x,dna",
        "y=y",
        "per_base=per_base,follows=x",
        "binned=binned,follows=x,bin=4",
        "own=own",
        "name=name",
    ]
    datapipe.convert(
        write_h5(folder / "reads.h5", values), folder / "dataset", fields, num_shards=5, quiet=True
    )
    return folder / "dataset", values


@pytest.fixture
def without_beam(monkeypatch):
    """For tests of hundreds of tiny jobs. Their steps run in a plain loop, since Beam's graph takes the longest."""
    from datapipe.beam_jobs.runners.local import LocalRunner

    def run_steps(_runner, steps, _workers):
        for stage in range(len(steps.stages)):
            for step in range(steps.count_steps(stage)):
                steps.start(stage, step)
        steps.wait()

    monkeypatch.setattr(LocalRunner, "_run_pipeline", run_steps)
