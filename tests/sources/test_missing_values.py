"""What HDF5 would fill in for values that no file holds is never stored unasked, and sound files are read."""

import os
import subprocess
import sys

import h5py
import numpy as np
import pytest

import datapipe
from datapipe import DataError
from datapipe.sources.file_reader import FileLimits
from datapipe.sources.files import opening
from datapipe.sources.hdf5.chunks import RowReader
from datapipe.sources.hdf5.readable import check_readable
from tests.sources.direct import read
from tests.support import column, write_h5

UNLIMITED = h5py.h5s.UNLIMITED


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_virtual(size, mappings, name="all.h5", **options):
    """Each mapping is `(rows, file, that file's stated size, its rows)`."""
    layout = h5py.VirtualLayout((size,), "f8", maxshape=(None,))
    for rows, file, stated, source_rows in mappings:
        source = h5py.VirtualSource(file, "x", (stated,), maxshape=(None,))
        layout[rows] = source if source_rows is None else source[source_rows]
    with h5py.File(name, "w") as file:
        file.create_virtual_dataset("x", layout, **options)
    return name


@pytest.mark.parametrize("seed", range(30))
def test_a_virtual_dataset_is_refused_exactly_if_hdf5_would_fill_it(seed):
    random = np.random.default_rng(seed)
    mappings = []
    for number, rows in enumerate([np.s_[0:12:2], np.s_[1:12:2], np.s_[0:6], [0, 1, 2, 5, 9, 11]]):
        if random.random() < 0.8:
            write_h5(f"{number}.h5", {"x": np.ones(random.choice([8, 8, 8, 8, 9, 5]))})
            mappings.append((rows, f"{number}.h5", 8, np.s_[2:8]))
    is_short = any(len(h5py.File(file)["x"]) < 8 for _, file, _, _ in mappings)
    source = write_virtual(12, mappings)
    if is_short:
        with pytest.raises(DataError, match=r"needs 6 values of x in \d\.h5, which has 3"):
            read(source, "x=x,fill")
        return
    with h5py.File(source) as file:
        values = file["x"][()].tolist()
    assert column(read(source, "x=x,fill"), "x") == values
    if 0 in values:
        with pytest.raises(DataError, match=r"have no source.*-f x=x,fill"):
            read(source, "x=x")
    else:
        assert column(read(source, "x=x"), "x") == values


def test_a_source_that_is_mapped_whole_must_have_its_stated_size():
    write_h5("a.h5", {"x": np.ones(3)})
    with pytest.raises(DataError, match="which has 3 of them"):
        read(write_virtual(4, [(np.s_[:], "a.h5", 4, None)]), "x=x")


@pytest.mark.parametrize("second", [3, 1])
def test_growing_sources_must_be_equally_far(second):
    for name, size in (("a.h5", 3), ("b.h5", second)):
        with h5py.File(name, "w") as file:
            file.create_dataset("x", data=np.ones(size), maxshape=(None,))
    mappings = [(np.s_[n:UNLIMITED:2], name, 1, np.s_[:UNLIMITED]) for n, name in enumerate(["a.h5", "b.h5"])]
    source = write_virtual(2, mappings)
    if second == 3:
        assert column(read(source, "x=x"), "x") == [1] * 6
    else:
        with pytest.raises(DataError, match="have no source"):
            read(source, "x=x")


def test_a_numbered_series_of_files_is_read_and_each_is_checked():
    for number in range(3):
        write_h5(f"part{number}.h5", {"x": [number + 1.0] * 2})
    space, properties = h5py.h5s.create_simple((2,), (UNLIMITED,)), h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    space.select_hyperslab((0,), (UNLIMITED,), (2,), (2,))
    properties.set_virtual(space, b"part%b.h5", b"x", h5py.h5s.create_simple((2,)))
    with h5py.File("all.h5", "w") as file:
        h5py.h5d.create(file.id, b"x", h5py.h5t.NATIVE_DOUBLE, space, properties)
    assert column(read("all.h5", "x=x"), "x") == [1, 1, 2, 2, 3, 3]
    with h5py.File("part1.h5", "w") as file:
        file.create_dataset("x", (2,), "f8")
    with pytest.raises(DataError, match="never written"):
        read("all.h5", "x=x")


def test_a_percent_sign_in_the_name_of_a_source_is_understood():
    write_h5("run%b1.h5", {"x": [1.0, 2.0]})
    assert column(read(write_virtual(2, [(np.s_[:], "run%%b1.h5", 2, None)]), "x=x"), "x") == [1, 2]


def test_virtual_datasets_that_lead_in_a_circle_are_refused():
    write_virtual(2, [(np.s_[:], "b.h5", 2, None)], "a.h5")
    write_virtual(2, [(np.s_[:], "a.h5", 2, None)], "b.h5")
    with pytest.raises(DataError, match="leads in a circle"):
        read("a.h5", "x=x")


def write_external(folder):
    os.makedirs(folder, exist_ok=True)
    np.arange(1, 7, dtype="i4").tofile(f"{folder}/values.raw")
    with h5py.File(f"{folder}/a.h5", "w") as file:
        file.create_dataset("x", (5,), "i4", external=[("values.raw", 4, UNLIMITED)])
    return f"{folder}/a.h5"


def test_external_storage_must_be_there_and_long_enough():
    source = write_external(".")
    assert column(read(source, "x=x"), "x") == [2, 3, 4, 5, 6]
    os.truncate("values.raw", 20)
    with pytest.raises(DataError, match=r"values\.raw, which is cut short: it has 20 of 24 bytes"):
        read(source, "x=x,fill")
    os.remove("values.raw")
    with pytest.raises(DataError, match=r"values\.raw, which is missing"):
        read(source, "x=x")


@pytest.mark.slow
def test_external_storage_is_not_taken_from_a_namesake_in_the_current_folder():
    source = write_external("run")
    np.zeros(6, "i4").tofile("values.raw")
    with pytest.raises(DataError, match=r"HDF5_EXTFILE_PREFIX='\$\{ORIGIN\}'"):
        read(source, "x=x")
    command = [sys.executable, "-m", "datapipe", "gen", source, "-o", "out", "-f", "x=x"]
    subprocess.run(command, env=os.environ | {"HDF5_EXTFILE_PREFIX": "${ORIGIN}"}, check=True)
    assert column(datapipe.open_records("out"), "x") == [2, 3, 4, 5, 6]


@pytest.mark.parametrize("field", ["x=g5/x", "x=g*/x", "x=g*/x,rows", "x=g5/x,whole", "x=g0/x,lengths=g5/x"])
@pytest.mark.parametrize("chunks", [None, (2,)])
def test_unwritten_parts_stop_the_job_in_every_layout(monkeypatch, field, chunks):
    monkeypatch.setattr(opening, "LIMITS", FileLimits(sampled_groups=1))
    with h5py.File(write_h5("a.h5", {f"g{n}/x": np.ones(4, "i2") for n in range(5)}), "a") as file:
        unwritten = file.create_dataset("g5/x", (4,), "i2", chunks=chunks, fillvalue=1)
        if chunks:
            unwritten[:2] = 1
    with pytest.raises(DataError, match=r"g5.* never written"):
        read("a.h5", field)
    assert all(np.all(value == 1) for value in column(read("a.h5", f"{field},fill"), "x"))


def test_parts_that_read_as_nan_need_no_option():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", (4,), "f4", chunks=(2,), fillvalue=np.nan)[:2] = 1
        file.create_dataset("empty", (0, 3), "f4")
        assert check_readable(file["empty"], os.path.abspath("a.h5")) == set()
    np.testing.assert_array_equal(column(read("a.h5", "x=x"), "x"), [1, 1, np.nan, np.nan])


def test_text_that_hdf5_cannot_fill_in_is_not_called_damaged():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", (6,), h5py.string_dtype(), fillvalue=b"none", chunks=(2,))[:2] = [b"a"] * 2
    for field in ("x=x", "x=x,fill"):
        with pytest.raises(DataError, match="never written"):
            read("a.h5", field)


def test_a_user_block_is_not_taken_for_the_rows_of_an_unwritten_dataset():
    with h5py.File("a.h5", "w", userblock_size=512) as file:
        file.create_dataset("note", (100,), h5py.string_dtype())
        file["x"] = range(1000)
    with h5py.File("a.h5") as file:
        assert RowReader(file["note"], "a.h5", 0, FileLimits()).run_lengths(0, 100) is None
    assert column(read("a.h5", "note=note,fill"), "note") == [b""] * 100
