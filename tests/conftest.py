import os
from pathlib import Path

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"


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
