"""Variable-length rows, whose lengths are taken from the file before h5py reads them."""

import h5py
import numpy as np
import pytest

from datapipe.sources.file_reader import FileLimits
from datapipe.sources.hdf5.chunks import RowReader
from tests.sources.direct import read
from tests.support import assert_rows_equal

COUNT = 200


def texts(seed):
    random = np.random.default_rng(seed)
    lengths = random.choice([0, 1, 7, 8, 9, 300, 5000, 70_000], COUNT, p=[0.1, *[0.17] * 5, 0.04, 0.01])
    return [random.integers(1, 256, length, np.uint8).tobytes() for length in lengths]


@pytest.mark.parametrize(
    ("file_options", "options"),
    [
        ({}, {}),
        ({"userblock_size": 512}, {}),
        ({"libver": "latest"}, {"chunks": (50,), "compression": "gzip"}),
    ],
)
def test_text_and_its_lengths_are_found_however_it_is_stored(tmp_path, file_options, options):
    path, values = str(tmp_path / "a.h5"), texts(seed=0)
    with h5py.File(path, "w", **file_options) as file:
        file.create_dataset("x", data=texts(seed=1), dtype=h5py.string_dtype("ascii"), **options)[:] = values
    with h5py.File(path) as file:
        lengths = RowReader(file["x"], path, 0, FileLimits()).run_lengths(23, 121)
    assert lengths.tolist() == [len(value) for value in values[23:121]]
    assert [record["x"] for record in read(path, "x=x")] == values


@pytest.mark.parametrize("dtype", ["<i2", "<f8", ">i4", "?"])
def test_numbers_of_any_type_keep_their_values(write, dtype):
    values = [np.arange(length % 9).astype(dtype) for length in range(1, 200)]
    assert_rows_equal([record["x"] for record in read(write({"x": values}), "x=x")], values)
