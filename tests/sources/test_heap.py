"""Variable-length rows from the heap must be what h5py reads, or else be left to it."""

import contextlib

import h5py
import numpy as np
import pytest

from datapipe.sources.file_reader import FileLimits
from datapipe.sources.hdf5.chunks import RowReader
from tests.support import assert_rows_equal, write_h5

COUNT = 200


def texts(seed=0):
    random = np.random.default_rng(seed)
    lengths = random.choice([0, 1, 7, 8, 9, 300, 5000, 70_000], COUNT, p=[0.1, *[0.17] * 5, 0.04, 0.01])
    return [random.integers(1, 256, length, np.uint8).tobytes() for length in lengths]


@contextlib.contextmanager
def reading(path):
    with h5py.File(path) as file:
        yield RowReader(file["x"], str(path), 0, FileLimits())


@pytest.mark.parametrize(
    ("file_options", "options"),
    [
        ({}, {}),
        ({"userblock_size": 512}, {}),
        ({"libver": "latest"}, {"chunks": (50,), "compression": "gzip"}),
    ],
)
@pytest.mark.parametrize("order", ["at once", "beside another", "shuffled", "rewritten"])
def test_text_is_found_however_it_was_written(tmp_path, file_options, options, order):
    values = texts()
    with h5py.File(tmp_path / "a.h5", "w", **file_options) as file:
        x, other = (
            file.create_dataset(name, (COUNT,), h5py.string_dtype("ascii"), **options) for name in "xy"
        )
        if order == "rewritten":
            x[:] = texts(seed=1)
        if order in ("at once", "rewritten"):
            x[:] = values
        else:
            for row in np.random.default_rng(1).permutation(COUNT) if order == "shuffled" else range(COUNT):
                x[row], other[row] = values[row], b"other"
    with reading(tmp_path / "a.h5") as reader:
        for start, stop in ((0, COUNT), (23, 121)):
            assert reader.read_runs(start, stop).byte_rows() == values[start:stop]


@pytest.mark.parametrize(("dtype", "is_direct"), [("<i2", True), ("<f8", True), (">i4", False), ("?", False)])
def test_numbers_are_read_only_if_they_are_stored_as_numpy_has_them(tmp_path, dtype, is_direct):
    values = [np.arange(length % 9).astype(dtype) for length in range(1, 200)]
    with reading(write_h5(tmp_path / "a.h5", {"x": values})) as reader:
        runs = reader.read_runs(0, len(values))
    assert (runs is not None) == is_direct
    if is_direct:
        assert runs.values.dtype == dtype
        assert_rows_equal(runs.rows(), values)


def test_no_damage_to_references_or_headers_gives_other_values(tmp_path):
    values = [b"row %d" % number * (number % 5 + 1) for number in range(80)]
    path = write_h5(tmp_path / "a.h5", {"x": values})
    with h5py.File(path) as file:
        references = file["x"].id.get_offset()
    sound = path.read_bytes()
    collection = sound.index(b"GCOL")
    refused = 0
    for at in (*range(references, references + 32), *range(collection, collection + 32)):
        for bit in (1, 128):
            path.write_bytes(sound[:at] + bytes([sound[at] ^ bit]) + sound[at + 1 :])
            with reading(path) as reader:
                runs = reader.read_runs(0, len(values))
            refused += runs is None
            assert runs is None or runs.byte_rows() == values
    assert refused > 90
