"""Several files as one source: which are named, and whether they mean the same."""

import os

import h5py
import numpy as np
import pytest

import datapipe
from datapipe import DataError, UsageError
from datapipe.sources.files import joining
from datapipe.sources.files.opening import open_files
from tests.sources.direct import read
from tests.support import column


def anndata(genes, sparse=False):
    matrix = (
        {"X/data": [1.0], "X/indices": [0], "X/indptr": [0, 1, 1]}
        if sparse
        else {"X": np.ones((2, len(genes)))}
    )
    return matrix | {"obs/_index": ["a", "b"], "var/_index": genes, "var@_index": "_index"}


def tenx(genes):
    matrix = {"m/data": [1.0], "m/indices": [0], "m/indptr": [0, 1, 1]}
    return matrix | {"m/barcodes": ["a", "b"], "m/features/id": genes, "m/shape": [len(genes), 2]}


def loom(genes):
    return {"matrix": np.ones((len(genes), 2)), "col_attrs/cell": ["a", "b"], "row_attrs/Gene": genes}


def plain(genes):
    return {"counts": np.ones((50, len(genes))), "symbols": genes}


@pytest.mark.parametrize("layout", [anndata, lambda genes: anndata(genes, sparse=True), tenx, loom, plain])
def test_different_gene_lists_stop_the_job_at_the_first_difference(write, layout):
    first, same = (write(layout(["g1", "g2", "g3"]), name) for name in ("a.h5", "b.h5"))
    assert len(read([first, same])) == 2 * len(read(first))
    with pytest.raises(DataError, match=r"a\.h5.*c\.h5.*position 1, the first has g2 and the second g3"):
        read([first, same, write(layout(["g1", "g3", "g2"]), "c.h5")])


def test_raw_numbers_of_different_packing_stop_the_job_and_name_the_remedy(write):
    sources = [write({"t": [100], "t@scale_factor": scale}, f"{scale}.nc") for scale in (0.5, 0.25)]
    with pytest.raises(
        DataError, match=r"scale_factor=0\.5 and the second scale_factor=0\.25.*-f t=t,physical"
    ):
        read(sources, "t=t,raw")


def test_a_matrix_by_row_is_not_joined_with_one_by_column(write):
    matrix = {"X/data": [1.0], "X/indices": [1], "X/indptr": [0, 1, 1], "X@shape": [2, 2]}
    sources = [write(matrix | {"X@encoding-type": f"{kind}_matrix"}, f"{kind}.h5") for kind in ("csr", "csc")]
    with pytest.raises(DataError, match="is stored by column"):
        read(sources)
    with pytest.raises(DataError, match="first has CSR and the second CSC"):
        read(sources, "x=X/data,offsets=X/indptr,raw")


def test_a_quiet_conversion_returns_the_notices(write, tmp_path):
    summary = datapipe.convert(write({"t": [1], "t@scale_factor": 2}), tmp_path / "out", "t=t", quiet=True)
    assert "scale_factor" in summary["notices"][0]


def test_different_units_stop_the_job_unless_the_user_vouches_for_them(write):
    sources = [
        write({"x": np.ones((1, 2)), "time": [0], "time@units": f"days since {year}"}, f"{year}.nc")
        for year in (2000, 2001)
    ]
    with pytest.raises(DataError, match=r"has days since 2000 and the second days since 2001.*-f t=time,raw"):
        read(sources, "t=time")
    assert len(read(sources, "t=time,raw")) == 2
    with pytest.raises(DataError, match=r"\(without time\):\n.* -f x=x$"):
        read(sources)


@pytest.mark.parametrize(
    ("count", "difference"), [(3, "has g0 and the second g2"), (30, "30 with the checksum")]
)
def test_an_appended_file_must_mean_the_same_as_the_dataset_whose_inputs_are_gone(
    write, tmp_path, count, difference
):
    genes = [f"g{n}" for n in range(count)]
    datapipe.convert(write(anndata(genes), "a.h5"), tmp_path / "out", quiet=True)
    os.remove(tmp_path / "a.h5")
    with pytest.raises(DataError, match=f"their genes differ.*{difference}"):
        datapipe.convert(write(anndata(genes[::-1]), "b.h5"), tmp_path / "out", append=True, quiet=True)
    same = write(anndata(genes) | {"X": np.zeros((2, count))}, "c.h5")
    assert datapipe.convert(same, tmp_path / "out", append=True, quiet=True)["written"] == 2


def test_a_dataset_of_an_earlier_format_is_compared_by_its_first_input(write):
    first, other = write(anndata(["g1", "g2", "g3"]), "a.h5"), write(anndata(["g3", "g2", "g1"]), "b.h5")
    earlier = [{"inputs": [[first, "train"]], "fields": ["X=X"]}]
    with pytest.raises(DataError, match="the first has g1 and the second g3"):
        read(other, "X=X", earlier=earlier)
    os.remove(first)
    with pytest.raises(DataError, match="nothing shows whether the new files have the same genes"):
        read(other, "X=X", earlier=earlier)
    assert len(read(write({"X": np.ones((2, 3))}), "X=X", earlier=earlier)) == 2


@pytest.mark.parametrize("empty", [0, 1])
def test_a_file_without_rows_is_noted_and_has_no_say_in_the_types(write, empty):
    contents = [{"x": np.ones((3, 4), "f4"), "y": [1, 2, 3]}] * 2
    contents[empty] = {"x": np.zeros(0), "y": np.zeros(0)}
    records = read([write(items, f"{n}.h5") for n, items in enumerate(contents)])
    assert (column(records, "y"), records.schema["x"].describe()) == ([1, 2, 3], "float32 [4]")
    assert f"{empty}.h5 has no records" in records.said


@pytest.mark.parametrize("field", ["x=x,dna=ACGT", "x=x,shape=2x4", "x=x,trim"])
def test_options_need_not_suit_a_file_without_rows(write, field):
    sources = [write({"x": np.eye(4)[None, :2]}, "0.h5"), write({"x": np.zeros(0)}, "1.h5")]
    assert len(read(sources, field)) == 1


def test_a_file_without_groups_has_no_records(write):
    sources = [write({}, "0.h5"), write({"read_1/x": [1], "read_2/x": [2]}, "1.h5")]
    assert len(read(sources)) == len(read(sources, "x=read_*/x")) == 2


def test_a_huge_declared_shape_is_refused_or_planned_without_listing_its_tasks(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("absurd", (4 * 10**9, 10**9), "u1", chunks=(1, 1024))
        file.create_dataset("huge", (10**9, 10**6), "u1", chunks=(1, 1024))
    with pytest.raises(DataError, match="above the limit"):
        open_files(tmp_path / "a.h5", "x=absurd,fill", None)
    assert open_files(tmp_path / "a.h5", "x=huge,fill", None).task_count > 7_000_000


@pytest.mark.parametrize("records", [np.ones((3, 2)), {"x": [1]}, ({"x": n} for n in range(3)), 7])
def test_records_given_as_inputs_are_pointed_to_write(tmp_path, records):
    with pytest.raises(UsageError, match=r"datapipe\.write"):
        datapipe.convert(records, tmp_path / "out")


def test_paths_may_come_from_a_generator(write, tmp_path):
    write({"x": [1, 2]})
    assert datapipe.convert(tmp_path.glob("*.h5"), tmp_path / "out", quiet=True)["written"] == 2


@pytest.mark.slow
def test_many_files_are_checked_in_processes_in_order_and_with_progress(write, monkeypatch):
    monkeypatch.setattr(joining, "_LOCAL_FILES_PER_PROCESS", 10)
    monkeypatch.setattr(joining, "_PROGRESS_SECONDS", 0)
    monkeypatch.setattr(joining, "core_count", lambda: 2)
    sources = [write({"x": [n]}, f"{n}.h5") for n in range(40)]
    records = read(sources, "x=x")
    assert (column(records, "x"), records.said.splitlines()[0]) == (
        list(range(40)),
        "Checked 16 of 40 files.",
    )
    write({"y": [1]}, "33.h5")
    with pytest.raises(DataError, match=r"33\.h5 has no /x"):
        read(sources, "x=x")
