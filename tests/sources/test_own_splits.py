"""Records that the inputs hold out never reach training unasked."""

import numpy as np
import pytest

import datapipe
from datapipe import DataError
from tests.sources.direct import read
from tests.support import column

FIELD = "x=data/demo_*/x"


def demos(**lists):
    groups = {f"data/demo_{n}/x": n for n in range(5)}
    return groups | {f"mask/{split}": [f"demo_{n}" for n in own] for split, own in lists.items()}


def values(records):
    return {split: column(own, "x") for split, own in records.splits.items()}


def test_listed_splits_are_kept_when_fields_are_named(write):
    table = np.array(
        [("train", "x", 2, 5), ("test", "x", 0, 2)],
        [("split", "S5"), ("source", "S1"), ("start", int), ("stop", int)],
    )
    expected = {"train": [2, 3, 4], "test": [0, 1]}
    assert values(read(write({"x": np.arange(5), "/@split": table}), "x=x")) == expected
    source = write(demos(train=[2, 3, 4], test=[0, 1], best=[1, 2]))
    assert values(read(source, FIELD)) == values(read(source)) == expected
    assert values(read(source, FIELD, splits=["all"])) == {"all": [0, 1, 2, 3, 4]}


def test_subsets_that_are_no_splits_divide_nothing(write):
    assert values(read(write(demos(best=[1, 2])), FIELD)) == {"train": [0, 1, 2, 3, 4]}


@pytest.mark.parametrize("splits", [None, ["train"]])
@pytest.mark.parametrize("lists", [[{"valid": [0]}], [{}, {"train": [1], "valid": [0]}]])
def test_held_out_records_that_would_go_to_train_stop_the_job(write, lists, splits):
    sources = [write(demos(**own), f"{n}.h5") for n, own in enumerate(lists)]
    with pytest.raises(DataError, match="lists records for valid, which would go to train"):
        read(sources, FIELD, splits=splits)
    with pytest.raises(DataError, match="lists records for valid, which would go to train"):
        read(sources, splits=splits)


def test_lists_that_share_records_stop_the_job(write):
    with pytest.raises(DataError, match="lists 1 of its records for both train and valid"):
        read(write(demos(train=[0, 1, 2], valid=[2, 3])), FIELD)


def test_an_append_keeps_the_listed_splits(write, tmp_path):
    for n, valid in enumerate((0, 4)):
        source = write(demos(train=sorted({*range(5)} - {valid}), valid=[valid]), f"{n}.h5")
        datapipe.convert(source, tmp_path / "out", FIELD, append=True, quiet=True)
    assert column(datapipe.open_records(tmp_path / "out", "valid"), "x") == [0, 4]


@pytest.mark.parametrize(
    ("names", "stops"),
    [
        (["x_train.h5", "x_test.h5"], True),
        (["train/0.h5", "val/0.h5"], True),
        (["strain.h5", "latest.h5"], False),
        (["test1.h5", "test2.h5"], False),
    ],
)
def test_files_that_are_named_for_splits_are_joined_only_on_request(write, tmp_path, names, stops):
    for folder in ("train", "val"):
        (tmp_path / folder).mkdir()
    sources = [write({"x": [n]}, name) for n, name in enumerate(names)]
    if stops:
        with pytest.raises(DataError, match=r"seem to be of different splits.*--split train"):
            read(sources, "x=x")
    assert values(read(sources, "x=x", splits=["train"] if stops else None)) == {"train": [0, 1]}


def test_groups_that_are_named_for_splits_are_joined_only_on_request(write):
    source = write({"test/x": [0], "train/x": [1, 2]})
    with pytest.raises(DataError, match="/train and /test seem to be of different splits"):
        read(source, "x=*/x,rows")
    assert values(read(source, "x=*/x,rows", splits=["train"])) == {"train": [0, 1, 2]}
