"""Converting without naming fields: what is chosen, and the readings that are offered when in doubt."""

import itertools
import json
import shlex

import h5py
import numpy as np
import pytest

from datapipe import DataError, dna
from tests.sources.direct import read
from tests.support import column, write_h5


@pytest.fixture
def auto(tmp_path):
    """Gives the chosen fields and the notices, or None and the error."""

    def run(datasets, splits=None):
        source = write_h5(tmp_path / "source.h5", datasets) if isinstance(datasets, dict) else datasets
        try:
            run.records = read(source, splits=splits)
        except DataError as error:
            return None, str(error)
        return run.records.fields, run.records.said

    return run


@pytest.mark.parametrize(
    ("shapes", "first"),
    [
        ({f"X{n}": (40 + n, 3) for n in range(4)}, "X*,rows"),
        ({"cat/images": (40, 4, 4, 3), "dog/images": (50, 4, 4, 3)}, "*/images,rows"),
        ({"cat/images": (40, 4, 4, 3), "dog/images": (40, 4, 4, 3)}, "*/images,rows"),
    ],
)
def test_a_few_long_tables_stop_the_job_and_are_first_offered_as_blocks(auto, shapes, first):
    fields, text = auto({name: np.ones(shape) for name, shape in shapes.items()})
    assert fields is None
    assert first in next(line for line in text.splitlines() if " -f " in line)


def test_the_labels_in_a_file_of_one_split_are_no_list_of_a_split(auto):
    datasets = {"train_set_x": np.zeros((20, 5)), "train_set_y": np.arange(20)}
    assert auto(datasets)[0] == ["train_set_x=train_set_x", "train_set_y=train_set_y"]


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
def test_splits_are_found_in_paths(auto, pattern, expected):
    counts = {"trn" if "/" in pattern else "train": 9, "valid": 2, "test": 3}
    datasets = {pattern.format(split=s, name=name): np.arange(n) for s, n in counts.items() for name in "xy"}
    assert auto(datasets)[0] == expected
    assert {split: len(records) for split, records in auto.records.splits.items()} == counts


@pytest.mark.parametrize(
    ("datasets", "reason"),
    [
        ({"x": np.zeros((100, 50)), "y": np.zeros(99)}, "x has 100 records, but y has 99"),
        ({"a/x": np.zeros(100), "b/x": np.zeros(70)}, "100 records, but b/x has 70"),
        ({"x": np.zeros((100, 50)), "y": np.zeros((1, 100))}, "another axis"),
        ({"train_x": [1], "train_y": [1], "test_x": [1]}, "train_y of train has no counterpart in test"),
        ({"x1": np.ones((90, 5)), "x2": np.ones((2, 5))}, "90 records, but x2 has 2"),
        ({"only": 1}, "nothing in it"),
        (
            {f"P{name}": np.zeros(16) for name in map("".join, itertools.product("ABCDEFG", repeat=2))},
            "fields, or records",
        ),
        (
            {f"{name}/x": np.zeros(9) for name in ("alice", "bob", "carol")},
            "like groups, which may be records",
        ),
        (
            {f"{kind}/{n}.jpg": np.zeros((2, 2)) for kind in ("cat", "dog") for n in range(9)},
            "or different records",
        ),
        ({f"cat_{n}/x": [1] for n in range(99)} | {"dog_0/x": [1], "dog_1/x": [1]}, "but dog_*/x has 2"),
        ({"run0/x": [1], "run1/x": [1, 2], "run_latest/x": [1]}, "run* also matches run_latest"),
        (
            {f"g{n}/y": 1 for n in range(3)} | {"g0/image": np.ones((9, 9))},
            "most of the data",
        ),
        (
            {"x": np.ones((99, 9)), "train_rows": np.arange(9), "test_rows": np.arange(9)},
            "seems to list a split",
        ),
        ({"x": np.ones((9, 2)), "y": np.arange(9), "xTest": np.ones((9, 2))}, "xTest seems to be of a split"),
        (
            {f"{a}{b}/x": np.ones(3) for a in "abcdef" for b in "abcdef"} | {"y": np.arange(36)},
            "ambiguous",
        ),
        (
            {f"g/{a}{b}/x": np.ones(3) for a in "abcdef" for b in "abcdef"} | {"y": np.arange(36)},
            "nothing says which row of y goes with which of g/*/x",
        ),
        ({"train/x": np.zeros(99), "test/x": np.zeros(9), "extra/x": np.zeros(9)}, "further split"),
    ],
)
def test_an_ambiguous_choice_stops_and_says_why(auto, datasets, reason):
    fields, text = auto(datasets)
    assert fields is None
    assert reason in text
    assert "-f" in text


IDS = ["A0A0B4", "P01234", "Q9XYZ1", "O75ABC"]
ONE_HOT = np.eye(4, dtype="i1")[np.arange(60) % 4]
DOUBTFUL = {
    "vectors by id": ({name: np.ones(64) for name in IDS}, {"train": 4}, {"data": (64,)}),
    "matrices by id": (
        {name: np.ones((9 + n, 8)) for n, name in enumerate(IDS)},
        {"train": 4},
        {"data": (None, 8)},
    ),
    "two blocks": (
        {f"d/bucket{n}": np.ones((10, 3, 5)) for n in range(2)},
        {"train": 20},
        {"bucket": (3, 5)},
    ),
    "a short last block": (
        {"d/bucket0": np.ones((90, 3, 5)), "d/bucket1": np.ones((3, 3, 5))},
        {"train": 93},
        {"bucket": (3, 5)},
    ),
    "blocks of several widths": (
        {f"d/bucket{n}": np.ones((10, 3, 5 + n)) for n in range(3)},
        {"train": 30},
        {"bucket": (3, 7), "bucket_shape": (1,)},
    ),
    "numbered blocks": (
        {
            f"chunk_{n}/{name}": np.ones((n + 3, size))
            for n in range(3)
            for name, size in (("x", 6), ("y", 2))
        },
        {"train": 12},
        {"x": (6,), "y": (2,)},
    ),
    "blocks in lists of one": (
        {f"X{n}": np.stack([ONE_HOT] * (n + 3)) for n in range(3)}
        | {f"Y{n}": np.ones((1, n + 3, 20, 3), "i1") for n in range(3)},
        {"train": 12},
        {"X": (60, 4), "Y": (20, 3)},
    ),
    "two stations": (
        {
            f"d/{station}_{n}": np.ones((30, 3))
            for station, count in (("A", 4), ("B", 8))
            for n in range(count)
        },
        {"train": 12},
        {"d": (30, 3)},
    ),
    "conformers": (
        {f"{name}/xyz": np.ones((5 + n, 8 - n, 3)) for n, name in enumerate(IDS)}
        | {f"{name}/z": np.arange(8 - n) for n, name in enumerate(IDS)},
        {"train": 26},
        {"xyz": (None, 3), "z": (None,)},
    ),
    "one image": (
        {"image": np.ones((24, 20, 3)), "mask": np.ones((24, 20))},
        {"train": 1},
        {"image": (24, 20, 3), "mask": (24, 20)},
    ),
    "groups that also agree on their last axis": (
        {f"{name}/images": np.ones((count, 8, 8)) for name, count in (("cat", 5), ("dog", 6))},
        {"train": 2},
        {"images": (None, 8, 8)},
    ),
    "two patients": (
        {f"{name}/ecg": np.ones((50, 12)) for name in ("ann", "bob")},
        {"train": 2},
        {"ecg": (50, 12)},
    ),
    "labels that would be lost": (
        {f"{name}_{n}": np.ones((5, *shape)) for n in range(9) for name, shape in (("x", (3,)), ("y", ()))},
        {"train": 9},
        {"x": (5, 3), "y": (5,)},
    ),
    "images of several sizes": (
        {f"{n}.jpg": np.ones((4 + n, 20 - n, 3)) for n in range(9)},
        {"train": 9},
        {"jpg": (12, 20, 3), "jpg_shape": (3,)},
    ),
    "lengths in a table": ({"x": np.ones((9, 2)), "sizes": [[4, 1], [5, 1]]}, {"train": 2}, {"x": (None, 2)}),
    "counts": ({"x": np.ones((9, 2)), "n_steps": [2, 3, 4]}, {"train": 3}, {"x": (None, 2)}),
    "a field of one split": (
        {"train_in": np.ones((20, 4, 1, 60)), "train_out": np.ones((20, 5)), "test_headers": ["h"] * 6}
        | {"test_in": np.ones((6, 4, 1, 60)), "test_out": np.ones((6, 5))},
        {"train": 20, "test": 6},
        {"in": (4, 1, 60), "out": (5,)},
    ),
}


@pytest.mark.parametrize("layout", DOUBTFUL)
def test_a_doubtful_file_stops_and_shows_commands_that_work_with_the_likeliest_first(write, cli, layout):
    items, counts, shapes = DOUBTFUL[layout]
    source = write(items)
    with pytest.raises(DataError, match="ambiguous") as error:
        read(source)
    commands = [line.strip() for line in str(error.value).splitlines() if "datapipe-gen" in line]
    results = []
    for words in map(shlex.split, commands):
        values = {
            flag: [value for word, value in itertools.pairwise(words) if word == flag]
            for flag in ("-f", "--split")
        }
        results.append(read(words[1], *values["-f"], splits=values["--split"]))
    assert {split: len(records) for split, records in results[0].splits.items()} == counts
    assert {field.name: field.shape for field in results[0].schema} == shapes
    shown = cli("inspect", source)[1]
    assert "Check the command below" in shown
    assert shown.splitlines()[-1] == commands[0]


def offered(inputs, **options):
    """What each reading claims, by its fields, and the records that those fields give."""
    with pytest.raises(DataError) as error:
        read(inputs, **options)
    for claim, line in itertools.pairwise(str(error.value).splitlines()):
        if "datapipe-gen" in line:
            pairs = list(itertools.pairwise(shlex.split(line)))
            fields, splits = ([value for word, value in pairs if word == flag] for flag in ("-f", "--split"))
            yield claim, read(inputs, *fields, splits=splits, split=(splits or ["train"])[0])


def test_readings_count_all_files_and_keep_the_split(write, tmp_path):
    for n in range(3):
        write({"image": np.ones((24, 24 + n)), "mask": np.ones((24, 24 + n), "u1")}, f"slice_{n}.h5")
    readings = list(offered(tmp_path / "slice_*.h5", splits=["test"]))
    assert [len(records) for _, records in readings] == [3, 72]
    assert all(f" {len(records)} test records of" in claim for claim, records in readings)
    assert [shape.tolist() for shape in column(readings[0][1], "mask_shape")] == [[24], [25], [26]]


def test_files_that_differ_get_one_command_that_mends_every_field(write, tmp_path):
    for n in range(2):
        marks = {"t@scale_factor": 0.5, "t@add_offset": 10.0 * n}
        write({"k": np.ones((2, 4 + n, 9)), "rss": np.ones((2, 7 - n)), "t": [2, 4]} | marks, f"{n}.h5")
    ((_, records),) = offered(tmp_path / "?.h5")
    assert records.fields == ["k=k,pad=5x9", "rss=rss,pad=7", "t=t,physical"]
    assert column(records, "t") == [1, 2, 11, 12]


@pytest.mark.parametrize("count", [200, 1200])
def test_many_vectors_by_id_are_not_taken_or_offered_as_fields(write, count):
    names = map("".join, itertools.product("ABCDEFGHIJK", repeat=3))
    source = write({name: np.full(4, n) for n, name in zip(range(count), names)})
    readings = [read(source)] if count > 1000 else [records for _, records in offered(source)]
    assert [vector[0] for vector in column(readings[0], "data")] == list(range(count))
    assert all(len(records.fields) == 1 for records in readings)


def test_no_reading_is_offered_twice(write):
    claims = [claim for claim, _ in offered(write(DOUBTFUL["two stations"][0]))]
    assert len(set(claims)) == len(claims)


def test_a_huge_file_is_not_scanned_to_try_its_last_axis(tmp_path, cli):
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("x", (10**8, 10**4), "f2", chunks=(64, 10**4), fillvalue=np.nan)
        file.create_dataset("y", (10**7, 10**4), "f2", chunks=(64, 10**4), fillvalue=np.nan)
    readings = json.loads(cli("inspect", tmp_path / "huge.h5", "--json")[1])["readings"]
    assert [reading["gives"].split()[0] for reading in readings] == ["10,000", "100,000,000"]


@pytest.mark.parametrize(
    "items",
    [
        {"signal/values": np.arange(500.0), "about/station": "X1", "quality/flags": np.ones(4)},
        {"tokens": np.arange(500, dtype="u2")[:, None]},
        {"train": np.arange(500), "val": np.arange(200)},
        {"bases": np.array(list("ACGT" * 125), "S1")},
    ],
    ids=["signal", "column of tokens", "tokens by split", "letters"],
)
def test_a_lone_long_vector_is_offered_whole_as_rows_and_as_a_series(write, items):
    with pytest.raises(DataError, match=r"ambiguous: .* is one long vector"):
        read(write(items))
    whole, rows, *series = offered(write(items))
    assert (len(whole[1]), len(rows[1])) == (1, 500)
    assert ["series with 500 " in claim for claim, _ in series] == ([] if "bases" in items else [True])


@pytest.mark.parametrize("count", [2, 12])
def test_datasets_that_agree_on_their_rows_are_fields_whatever_their_groups_are_called(write, count):
    labels = {f"targets/t{n}/b": np.arange(50) + n for n in range(count)}
    records = read(write(labels | {"inputs/pt": np.ones((50, 8), "f4")}))
    assert sorted(list(records[7].values())[1:]) == [7 + n for n in range(count)]


@pytest.mark.parametrize(("count", "expected"), [(3, [50, 3]), (20, [20, 50])])
def test_a_vector_as_long_as_numbered_siblings_may_be_their_axis(write, count, expected):
    source = write({f"trial_{n}/x": np.ones((50, 2)) for n in range(count)} | {"time": np.arange(50)})
    assert [len(records) for _, records in offered(source)] == expected


def test_like_groups_are_records_at_every_level(write):
    tests = ["north/a", "north/b", "north/c", "south/a", "south/d"]
    source = write({f"{test}/x": np.ones(n + 2) for n, test in enumerate(tests)})
    _, records = next(offered(source))
    assert [len(x) for x in column(records, "x")] == [2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    "items",
    [
        {name: np.ones((30, 8, 8)) for name in ("cat", "dog", "bird")},
        {"x": np.ones((20, 3)), "dogs": np.ones((10, 5)), "centres": np.ones((4, 9))},
        {"x": np.ones((20, 3)), "x_test": np.ones((20, 3)), "names": ["a"] * 7},
        {f"{name}/{n}-9{name}": np.ones(8) for n, name in enumerate(IDS)},
        {"x": np.ones((200, 3)), "test_idx": np.arange(5)},
        {"x": np.ones((20, 3)), "is_test": np.arange(20) > 15},
    ],
    ids=["classes or fields", "unlike tables", "a test split", "slashes in keys", "test rows", "test mask"],
)
def test_where_no_rule_gives_a_reading_the_stop_shows_the_tree_and_no_command(write, items):
    with pytest.raises(DataError, match="ambiguous") as error:
        read(write(items))
    assert "datapipe-gen" not in str(error.value)
    assert all(f"  /{name}: " in str(error.value) for name in items)


def test_folds_are_not_joined(write):
    source = write({f"fold{n}/{split}/x": np.ones((4, 2)) for n in range(3) for split in ("train", "test")})
    with pytest.raises(DataError, match="may be a fold"):
        read(source)
    assert not list(offered(source))


def test_a_group_with_a_second_name_is_taken_once(write):
    with h5py.File(source := write({"data/x": np.ones((5, 2)), "data/y": np.arange(5)}), "a") as file:
        file["latest"] = h5py.SoftLink("/data")
    assert read(source).fields == ["x=data/x", "y=data/y"]


def test_a_reading_says_what_it_leaves_out(write):
    claim, _ = next(offered(write({"x": np.zeros((100, 50)), "y": np.zeros(99)})))
    assert claim == "To read it as 100 records of x float64 [50] (without y):"


def test_a_split_that_the_file_lacks_is_not_made_of_another(auto):
    assert "no split valid. It has train, val" in auto({"train/x": [1, 2], "val/x": [3]}, ["valid"])[1]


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
        (
            {"x": np.ones((9, 2)), "seqLengths": [2, 3, 4], "y": [1, 2, 3]},
            ["x=x,lengths=seqLengths", "y=y"],
            3,
        ),
        (
            {"x": np.ones((9, 2)), "seqLengths": [[4, 1], [5, 2]], "t/a": np.arange(9), "t/b": [7, 8, 9]},
            [
                "a=t/a,lengths=seqLengths[:,0]",
                "b=t/b,lengths=seqLengths[:,1]",
                "x=x,lengths=seqLengths[:,0],follows=a",
            ],
            2,
        ),
        (
            {"data": np.ones(4), "indptr": [0, 2, 2, 3, 4], "label": np.arange(4)},
            ["data=data,offsets=indptr", "label=label"],
            4,
        ),
        (
            {"t0_fields/a": np.ones((4, 9)), "t1_fields/b": np.ones((4, 9, 2))},
            ["a=t0_fields/a", "b=t1_fields/b"],
            4,
        ),
        ({"x1": np.ones((9, 2)), "x2": np.ones((9, 2)), "y": np.ones(9)}, ["x1=x1", "x2=x2", "y=y"], 9),
        ({f"g{n}/s": np.array(list("CCCCCCNCCCCS"), "S1") for n in range(3)}, ["s=g*/s"], 3),
        ({f"g{n}/s": np.array(list("ACGTTGCAACGN"), "S1") for n in range(3)}, ["s=g*/s,dna"], 3),
        ({"in/x": np.ones((9, 2)), "out/x": np.ones((9, 3))}, ["in_x=in/x", "out_x=out/x"], 9),
        ({"y": np.packbits(np.ones((3, 11), bool), axis=1), "y_length": 11}, ["y=y,bits=11"], 3),
        ({b"temp\xe9rature": [1, 2]}, ["temp_rature=temp\udce9rature"], 2),
    ],
    ids=[
        *("loom", "nwb", "categorical", "masks", "empty record", "lengths", "lengths of targets"),
        "as many values as rows",
        *(
            "numbered unlike groups",
            "numbered columns",
            "elements",
            "bases",
            "unlike groups",
            "packed bits",
            "latin-1",
        ),
    ],
)
def test_layouts_of_other_producers_are_recognised(auto, datasets, expected, count):
    assert auto(datasets)[0] == expected
    assert len(auto.records) == count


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
    np.testing.assert_array_equal(column(auto.records, "x"), np.moveaxis(x, 2, 0))
