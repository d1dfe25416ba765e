"""Dividing records among splits: by share, by group, by a field, or as the file lists them."""

import h5py
import numpy as np
import pytest

import datapipe
from datapipe import DataError, UsageError
from tests.sources.direct import read
from tests.support import column

CHROMS = ["chr1"] * 50 + ["chr2"] * 30 + ["chr8"] * 15 + ["chr10"] * 5


def rows_of(records, name="row"):
    return {split: [int(value) for value in column(own, name)] for split, own in records.splits.items()}


@pytest.fixture
def windows(write):
    return write({"row": np.arange(100), "chrom": CHROMS, "fold": np.arange(100.0) % 3})


@pytest.fixture
def marked(write):
    return write(
        {"row": np.arange(100), "chrom": CHROMS, "split": ["train"] * 90 + ["test"] * 10}, "marked.h5"
    )


def test_assigned_groups_form_their_split_and_are_named(windows):
    records = read(windows, group_by="chrom", assign="test=chr8,chr10")
    assert rows_of(records) == {"train": list(range(80)), "test": list(range(80, 100))}
    assert "test has the chrom chr8, chr10." in records.said
    assert "train has the chrom chr1, chr2." in records.said


def test_a_holdout_divides_what_is_not_assigned(windows):
    records = read(windows, group_by="chrom", assign={"test": ["chr8"]}, holdout={"valid": 0.3})
    chroms = {split: set(column(own, "chrom")) for split, own in records.splits.items()}
    assert chroms["test"] == {b"chr8"}
    assert sorted([*chroms["train"], *chroms["valid"]]) == [b"chr1", b"chr10", b"chr2"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"group_by": "chrom", "assign": "test=chr88"}, DataError, "Did you mean chr8"),
        ({"group_by": "chrom", "assign": "test=chr1,chr2,chr8,chr10"}, DataError, "train would be empty"),
        ({"group_by": "chrom", "assign": ["a=chr1", "b=chr1"]}, UsageError, "both a and b"),
        ({"assign": "test=chr8"}, UsageError, "--group-by"),
        ({"split_by": "chrome"}, UsageError, "Did you mean chrom"),
    ],
)
def test_a_wrong_division_is_explained(windows, options, error, message):
    with pytest.raises(error, match=message):
        read(windows, **options)


def test_the_value_of_a_field_names_the_split(windows, marked):
    assert rows_of(read(marked, split_by="split")) == {
        "train": list(range(90)),
        "test": list(range(90, 100)),
    }
    assert rows_of(read(windows, split_by="fold")) == {str(n): list(range(n, 100, 3)) for n in range(3)}


@pytest.mark.parametrize("name", ["split", "subset"])
@pytest.mark.parametrize("as_enum", [False, True])
def test_records_that_a_field_marks_as_held_out_never_go_to_training_unasked(
    write, tiny_steps, name, as_enum
):
    codes = np.array([0] * 90 + [1] * 10, h5py.enum_dtype({"Training": 0, "Testing": 1}, "u1"))
    source = write({"row": np.arange(100), name: codes if as_enum else ["Training"] * 90 + ["Testing"] * 10})
    with pytest.raises(DataError, match=f"marks some records as Testing.* --split-by {name}.* --split all"):
        read(source, holdout="valid=0.1")
    sizes = {
        split: len(rows) for split, rows in rows_of(read(source, split_by=name, holdout="valid=0.1")).items()
    }
    assert sizes == {"Testing": 10, "Training": 81, "valid": 9}
    assert len(read(source, splits=["all"], split="all")) == 100


def test_a_class_that_is_called_like_a_split_is_no_split(write):
    assert len(read(write({"vehicle": ["train", "car"], "arm": ["test", "control"]}))) == 2


def test_a_holdout_is_exact_within_the_split_that_a_field_names(marked):
    sizes = {
        split: len(rows)
        for split, rows in rows_of(read(marked, split_by="split", holdout="valid=0.1")).items()
    }
    assert sizes == {"train": 81, "test": 10, "valid": 9}


def test_a_share_that_is_missed_widely_gets_a_warning(write):
    source = write({"chrom": ["I"] * 40 + ["II"] * 35 + ["III"] * 25})
    said = read(source, group_by="chrom", holdout={"valid": 0.1, "test": 0.1}).said
    assert "instead of 80.0%" in said
    assert all(f"{split} has the chrom I" in said for split in ("train", "valid", "test"))
    assert "--append" in said


def test_a_single_value_of_each_file_can_be_the_group(write):
    sources = [write({"row": [n, n], "/@patient": f"p{n // 2}"}, f"{n}.h5") for n in range(4)]
    records = read(sources, "row=row", "patient=@patient", group_by="patient", assign="test=p1")
    assert rows_of(records) == {"train": [0, 0, 1, 1], "test": [2, 2, 3, 3]}


def test_a_group_that_the_inputs_own_splits_part_is_refused(marked):
    with pytest.raises(DataError, match="The chrom chr8 is in both train and test"):
        read(marked, split_by="split", group_by="chrom", holdout="valid=0.3")


@pytest.fixture
def fuel(write):
    path = write({"x": np.arange(300), "y": np.arange(300), "listed": [299, 250, 251]})
    columns = [("split", "S5"), ("source", "S1"), ("start", int), ("stop", int)]
    columns += [("indices", h5py.ref_dtype), ("available", bool)]
    with h5py.File(path, "a") as file:
        spans = [("train", 20, 250, h5py.Reference()), ("test", 0, 20, h5py.Reference())]
        spans.append(("valid", -1, -1, file["listed"].ref))
        table = [(split, name, *rows, True) for split, *rows in spans for name in "xy"]
        file.attrs["split"] = np.array([*table, ("extra", "x", 252, 260, h5py.Reference(), True)], columns)
    return path


def test_the_rows_that_a_file_lists_form_its_splits(fuel, tiny_steps):
    records = read(fuel, "x=x", splits=["train", "test", "valid"])
    assert rows_of(records, "x") == {
        "train": list(range(20, 250)),
        "test": list(range(20)),
        "valid": [250, 251, 299],
    }
    assert "47 are in none of these" in records.said
    assert len(read(fuel, "x=x", splits=["train"], holdout="dev=0.1")) == 207


def test_a_table_with_one_split_of_all_rows_divides_nothing(write):
    columns = [("split", "S5"), ("source", "S1"), ("start", int), ("stop", int)]
    records = read(write({"x": np.arange(9), "/@split": np.array([("all", "x", 0, 9)], columns)}))
    assert rows_of(records, "x") == {"train": list(range(9))}
    assert "Warning" not in records.said


def test_a_listed_split_that_lacks_a_field_is_refused(fuel):
    with pytest.raises(DataError, match="lists no split extra that has these fields"):
        read(fuel, "x=x", "y=y", splits=["train", "extra"])


def test_the_groups_that_a_file_lists_form_its_splits(write, tmp_path, cli):
    demos = {f"data/demo_{n}/row": np.full(n + 1, n) for n in range(12)}
    lists = {"train": range(2, 12), "valid": range(2), "20_percent": range(1, 4)}
    source = write(demos | {f"mask/{split}": [f"demo_{n}" for n in own] for split, own in lists.items()})
    assert rows_of(read(source, "row=data/demo_*/row,rows", splits=["valid"])) == {"valid": [0, 1, 1]}
    summary = datapipe.convert(source, tmp_path / "out", quiet=True)
    assert {split: found["records"] for split, found in summary["splits"].items()} == {
        "train": 10,
        "valid": 2,
    }
    assert datapipe.open_records(tmp_path / "out", "train").source(0)["group"] == "data/demo_2"
    assert cli("verify", tmp_path / "out", "--source")[0] == 0
