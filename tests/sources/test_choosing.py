"""`datapipe inspect`, and converting without naming fields."""

import itertools
import json
import shlex

import h5py
import numpy as np
import pytest

import datapipe
from datapipe import dna
from tests.support import column, write_h5


@pytest.fixture
def auto(tmp_path, cli):
    def run(datasets, *flags):
        source = write_h5(tmp_path / "source.h5", datasets) if isinstance(datasets, dict) else datasets
        status, text = cli("gen", source, "-o", tmp_path / "out", *flags)
        fields = (
            json.loads((tmp_path / "out/manifest.json").read_text())["made"]["fields"]
            if status == 0
            else None
        )
        return fields, text

    return run


def test_what_describes_the_targets_is_left_out_and_said_so(auto):
    hot = dna.one_hot(np.ones((50, 9), int))
    fields, text = auto({"x": hot, "y": np.zeros((50, 30)), "target_names": [b"t"] * 30, "version": 3})
    assert fields == ["x=x", "y=y"]
    assert "Leaving out version, target_names" in text
    assert "x looks like one-hot DNA" in text


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("{split}_{name}", ["x={split}_x", "y={split}_y"]),
        ("{name}_{split}", ["x=x_{split}", "y=y_{split}"]),
        ("{split}/{name}", ["x={split}/x", "y={split}/y"]),
        ("{name}{split}", ["x=x{split}", "y=y{split}"]),
        ("{split}{name}data", ["xdata={split}xdata", "ydata={split}ydata"]),
    ],
)
def test_splits_are_found_in_paths(auto, tmp_path, pattern, expected):
    counts = {"train": 9, "valid": 2, "test": 3}
    datasets = {pattern.format(split=s, name=name): np.arange(n) for s, n in counts.items() for name in "xy"}
    assert auto(datasets)[0] == expected
    assert {split: len(datapipe.open_records(tmp_path / "out", split)) for split in counts} == counts


@pytest.mark.parametrize(
    ("datasets", "reason"),
    [
        ({"x": np.zeros((100, 50)), "y": np.zeros(99)}, "x has 100 records, but y has 99"),
        ({"a/x": np.zeros(100), "b/x": np.zeros(70)}, "100 records, but b/x has 70"),
        ({"x": np.zeros((100, 50)), "y": np.zeros((1, 100))}, "another axis"),
        ({"train_x": [1], "train_y": [1], "test_x": [1]}, "train_y of train has no counterpart in test"),
        ({"only": 1}, "nothing in it"),
        (
            {f"P{name}": np.zeros(16) for name in map("".join, itertools.product("ABCDEFG", repeat=2))},
            "fields, or records",
        ),
        ({f"{name}/x": np.zeros(9) for name in ("alice", "bob", "carol")}, "may be records (*/x)"),
        (
            {f"{kind}/{n}.jpg": np.zeros((2, 2)) for kind in ("cat", "dog") for n in range(9)},
            "or different records",
        ),
        ({f"cat_{n}/x": [1] for n in range(99)} | {"dog_0/x": [1], "dog_1/x": [1]}, "but dog_*/x has 2"),
        ({"run0/x": [1], "run1/x": [1], "run_latest/x": [1]}, "run* also matches run_latest"),
        (
            {f"g{n}/{k}": np.ones((n + 1,) * d) for n in range(3) for k, d in (("image", 2), ("y", 0))},
            "most of the data",
        ),
        ({"train/x": np.zeros(99), "test/x": np.zeros(9), "extra/x": np.zeros(9)}, "further split"),
    ],
)
def test_an_ambiguous_choice_stops_and_says_why(auto, datasets, reason):
    fields, text = auto(datasets)
    assert fields is None
    assert reason in text
    assert "-f" in text


def test_a_split_that_the_file_lacks_is_not_made_of_another(auto):
    assert (
        "no split valid. It has train, val" in auto({"train/x": [1, 2], "val/x": [3]}, "--split", "valid")[1]
    )


def test_a_field_that_only_a_later_file_has_is_not_dropped(auto, tmp_path):
    write_h5(tmp_path / "1.h5", {"x": [1]})
    write_h5(tmp_path / "2.h5", {"x": [1], "y": [1]})
    assert "2.h5 has /y" in auto(tmp_path / "?.h5")[1]


@pytest.mark.parametrize(
    ("datasets", "expected", "count"),
    [
        (
            {"matrix": np.ones((6, 30)), "col_attrs/cell": np.arange(30), "row_attrs/gene": np.arange(6)},
            ["cell=col_attrs/cell", "matrix=matrix,axis=-1"],
            30,
        ),
        ({"t": np.arange(9.0), "t_index": [2, 2, 9]}, ["t=t,offsets=t_index"], 3),
        ({"kind/codes": np.arange(30) % 20, "kind/categories": np.arange(20)}, ["codes=kind/codes"], 30),
        (
            {
                f"img_{n}{end}": np.ones((2, 2), dtype)
                for n in range(9)
                for end, dtype in (("", "f4"), ("_mask", "u1"))
            },
            ["img=img_*", "img_mask=img_*_mask"],
            9,
        ),
        ({"g0/x": np.zeros(0), "g1/x": np.ones((3, 2), "i2"), "g2/x": np.ones((3, 2), "i2")}, ["x=g*/x"], 3),
        ({b"temp\xe9rature": [1, 2]}, ["temp_rature=temp\udce9rature"], 2),
    ],
    ids=["loom", "nwb", "categorical", "masks", "empty record", "latin-1"],
)
def test_layouts_of_other_producers_are_recognised(auto, tmp_path, datasets, expected, count):
    assert auto(datasets, "--quiet")[0] == expected
    assert len(datapipe.open_records(tmp_path / "out")) == count


def test_a_dimension_scale_of_another_axis_is_no_field(auto, tmp_path):
    with h5py.File(
        write_h5(tmp_path / "a.nc", {"t": np.ones((3, 3)), "time": [1, 2, 3], "lat": [4, 5, 6]}), "a"
    ) as file:
        for axis, name in enumerate(("time", "lat")):
            file[name].make_scale(name)
            file["t"].dims[axis].attach_scale(file[name])
    assert auto(tmp_path / "a.nc")[0] == ["t=t", "time=time"]


def test_names_that_collide_are_changed_with_a_notice(auto):
    fields, text = auto({"a/x": [1], "b/x": [2], "row_mask": [3], "s": [b"ACGTACGTACGT"], "s_length": [4]})
    assert fields == ["a_x=a/x", "b_x=b/x", "row_mask_=row_mask", "s=s,dna", "s_length_=s_length"]
    assert "since row_mask is taken" in text


def test_matlab_arrays_have_their_records_last(auto, tmp_path):
    x = np.arange(60.0).reshape(3, 4, 5)
    with h5py.File(tmp_path / "data.mat", "w", userblock_size=512) as file:
        for name, data in (("x", x), ("y", np.ones((1, 5))), ("rate", np.ones((1, 1)))):
            file.create_dataset(name, data=data).attrs["MATLAB_class"] = np.bytes_("double")
    assert auto(tmp_path / "data.mat")[0] == ["x=x,axis=-1", "y=y,axis=-1"]
    np.testing.assert_array_equal(column(datapipe.open_records(tmp_path / "out"), "x"), np.moveaxis(x, 2, 0))


def test_inspect_folds_groups_survives_loops_and_ends_with_a_command_that_works(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with h5py.File("my reads.h5", "w") as file:
        for number in range(300):
            file[f"read_{number}/signal"] = np.arange(number + 1)
            file[f"read_{number}"].attrs["label"] = number
        file["loop/hard"], file["loop/soft"], file["loop/self"] = (
            file,
            h5py.SoftLink("/loop"),
            h5py.SoftLink("/loop/self"),
        )
    status, text = cli("inspect", "my reads.h5")
    assert status == 0
    assert "read_*/signal" in text
    assert "read_7" not in text
    program, *arguments = shlex.split(text.splitlines()[-1])
    assert (program, cli("gen", *arguments)[0]) == ("datapipe-gen", 0)
    assert [(len(r["signal"]), r["label"]) for r in datapipe.open_records("dataset")] == [
        (n + 1, n) for n in range(300)
    ]


def test_inspect_reads_no_data_of_a_huge_file(tmp_path, cli):
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("x", (10**10, 1000, 4), "u1", chunks=(64, 1000, 4))
    report = json.loads(cli("inspect", tmp_path / "huge.h5", "--json")[1])
    assert [(entry["path"], entry["shape"]) for entry in report["entries"]] == [("x", [10**10, 1000, 4])]


def test_inspect_shows_a_dataset(reads, cli):
    path, values = reads
    report = json.loads(cli("inspect", path, "--json")[1])
    assert report["splits"]["train"]["lengths"]["x"]["max"] == max(map(len, values["x"]))
    assert values["x"][0].decode()[:60] in cli("inspect", path)[1]
