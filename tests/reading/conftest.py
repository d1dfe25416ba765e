import numpy as np
import pytest

import datapipe
from datapipe import Field
from tests.reading.small_datasets import stored


def _slow(name):
    return pytest.param(name, marks=pytest.mark.slow)


def _reader(request):
    if request.param != "numpy_batches":
        request.getfixturevalue("tf")
    return getattr(datapipe, request.param)


@pytest.fixture(params=["numpy_batches", _slow("load"), _slow("stream")])
def reader(request):
    return _reader(request)


@pytest.fixture(params=["numpy_batches", _slow("stream")])
def either_reader(request):
    """One that plans and transforms in NumPy, as `load` does too, and one that does both in TensorFlow."""
    return _reader(request)


@pytest.fixture(scope="session")
def jets(tmp_path_factory):
    """90 jets of 1 to 30 particles in `train` and 25 in `test`, whose values are shifted; and their columns."""
    random = np.random.default_rng(1)
    fields = [
        Field("particles", "array", "float32", (None, 3)),
        Field("charge", "array", "int8", (None,), follows="particles"),
        Field("trust", "array", "float32", (None,), follows="particles"),
        Field("label", "array", "int64", ()),
        Field("w", "array", "float32", ()),
        Field("name", "text", "uint8", (None,)),
    ]
    folder, columns = tmp_path_factory.mktemp("jets"), {}
    for split, count, centre in (("train", 90, 10), ("test", 25, 50)):
        lengths = random.integers(1, 31, count)
        columns[split] = {
            "particles": [random.normal(centre, [1, 5, 20], (n, 3)).astype(np.float32) for n in lengths],
            "charge": [random.integers(1, 4, n, np.int8) for n in lengths],
            "trust": [random.random(n, np.float32) + 1 for n in lengths],
            "label": random.integers(0, 3, count),
            "w": random.random(count, np.float32) + 1,
            "name": [b"jet %d" % row for row in range(count)],
        }
        stored(folder, fields, columns[split], split, shards=3)
    return folder, columns


@pytest.fixture(scope="session")
def windows(tmp_path_factory):
    """60 windows of 32 bases with a margin of 8, and stranded targets on the middle 16 in bins of 4."""
    random = np.random.default_rng(2)
    along = {"follows": "x", "bin": 4, "crop": 8, "margin": 8}
    fields = [
        Field("x", "dna", "uint8", (48,), margin=8),
        Field("targets", "array", "float32", (8, 3), strand_pairs=(1, 0, 2), **along),
    ]
    columns = {
        "x": random.integers(1, 6, (60, 48), np.uint8),
        "targets": random.random((60, 8, 3), np.float32),
    }
    return stored(tmp_path_factory.mktemp("windows"), fields, columns), columns
