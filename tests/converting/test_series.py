"""Storing series. The records are compared with plain slices of the arrays that went in."""

import json

import numpy as np
import pandas as pd
import pytest

import datapipe
from datapipe import DataError, Field, UsageError
from datapipe.format.manifest import read_manifest
from datapipe.format.series import read_layout
from datapipe.sources.file_reader import FileLimits
from datapipe.sources.files import opening
from tests.support import write_h5

pytestmark = pytest.mark.usefixtures("without_beam")


def stored(folder, split, field):
    return np.concatenate([record[field] for record in datapipe.open_records(folder, split)])


def layout_of(folder):
    return read_layout(str(folder), read_manifest(str(folder)))


def write(records, folder, **options):
    return datapipe.write(records, folder, series=True, quiet=True, **options)


@pytest.mark.parametrize("compress", [False, True])
def test_a_holdout_takes_the_last_steps_of_each_series_in_the_order_given(tmp_path, compress):
    first, second = np.arange(30_000).reshape(-1, 3) // 7, -np.arange(3000).reshape(-1, 3)
    summary = write(
        [{"x": first}, {"x": second}],
        tmp_path,
        holdout={"valid": 0.1, "test": 0.2},
        compress=compress,
        num_shards=3,
    )
    for split, start, end in (("train", 0, 700), ("valid", 700, 800), ("test", 800, 1000)):
        expected = np.concatenate([first[10 * start : 10 * end], second[start:end]])
        np.testing.assert_array_equal(stored(tmp_path, split, "x"), expected)
        assert summary["splits"][split]["steps"] == len(expected)
        assert (np.diff(np.load(tmp_path / f"{split}.index.npy")["id"]) == 1).all()
    assert datapipe.open_records(tmp_path).schema["x"].compressed == compress


@pytest.mark.parametrize("seed", range(3))
def test_the_layout_says_what_each_piece_holds_across_records_splits_and_appends(tmp_path, seed, cli):
    random = np.random.default_rng(seed)
    bin = [1, 3, 50][seed]
    series = [random.random((length, 8)) for length in [*random.integers(1, 2000, 3), 0, 1500]]
    tables = [{"x": x, "y": x[::bin, 0]} for x in series]
    fields = [Field("y", "array", "float64", (None,), follows="x", bin=bin)]
    write(tables[2:], tmp_path, fields=fields, holdout={"valid": 0.3})
    datapipe.write(tables[:2], tmp_path, append=True, holdout={"test": 0.4}, quiet=True)
    layout, series = layout_of(tmp_path), series[2:] + series[:2]
    assert (layout.names, layout.lengths) == (list("01234"), list(map(len, series)))
    for split in layout.splits:
        places = layout.pieces(split).tolist()
        for piece, (number, start, end, _) in zip(
            datapipe.open_records(tmp_path, split), places, strict=True
        ):
            np.testing.assert_array_equal(piece["x"], series[number][start:end])
            np.testing.assert_array_equal(piece["y"], series[number][start:end:bin, 0])
    pieces = layout.pieces()
    assert np.bincount(pieces["series"], pieces["end"] - pieces["start"]).tolist() == layout.lengths
    assert cli("verify", tmp_path, "--leakage")[0] == 0


@pytest.mark.parametrize(
    "table",
    [
        {"x": np.zeros(300_000, np.uint8)},
        {
            "x": np.zeros((17_420, 7), np.float32),
            "hour": np.zeros(17_420, np.int8),
            "day": np.zeros(17_420, bool),
        },
        {f"a_long_name_of_a_column_{number}": np.zeros(60_000, np.int8) for number in range(30)},
        {"x": np.zeros((20, 100, 100), np.float32)},
    ],
    ids=["bytes", "matrix", "many columns", "large steps"],
)
def test_a_series_takes_at_most_a_tenth_more_than_its_values(tmp_path, table):
    write(table, tmp_path, holdout={"valid": 0.1})
    size = sum(file.stat().st_size for file in tmp_path.iterdir())
    assert size <= 1.1 * sum(values.nbytes for values in table.values())


def test_a_series_that_is_read_in_several_slices_and_tasks_keeps_its_order(tmp_path):
    steps = np.arange(1_400_000)
    write({"x": steps}, tmp_path, holdout={"valid": 0.05}, num_shards=2)
    np.testing.assert_array_equal(stored(tmp_path, ["train", "valid"], "x"), steps)


def test_tables_by_name_keep_their_names_times_and_dna(tmp_path):
    times = pd.date_range("2020-01-01", periods=5, freq="h", name="time")
    write({"north": pd.DataFrame({"t": [1.5, 2, 3, 4, np.nan]}, times)}, tmp_path / "a")
    summary = write({"north": pd.DataFrame({"t": [np.nan]}, times[:1])}, tmp_path / "a", append=True)
    assert layout_of(tmp_path / "a").names == ["north", "north#1"]
    assert "steps 0 to 0 of the series north#1" in summary["notes"][0]
    unit = datapipe.open_records(tmp_path / "a").schema["time"].time_dtype
    assert (stored(tmp_path / "a", "train", "time").view(unit)[:5] == times).all()

    write({"depth": [1, 2, 2.5, 4], "bases": "ACRT"}, tmp_path / "b", dna=["bases"])
    (record,) = records = datapipe.open_records(tmp_path / "b")
    assert (record["depth"].tolist(), record["bases"].tolist()) == ([1, 2, 2.5, 4], [1, 2, 5, 4])
    assert records.schema["depth"].follows == "bases"


def test_grouping_by_series_holds_out_whole_ones(tmp_path):
    tables = {f"s{number}": {"x": np.full(100, number)} for number in range(11)}
    write(tables, tmp_path, group_by="series", assign={"test": "s4"}, holdout={"valid": 0.2})
    found = {split: stored(tmp_path, split, "x") for split in ("train", "valid", "test")}
    assert [len(steps) for steps in found.values()] == [800, 200, 100]
    assert [len(set(steps)) for steps in found.values()] == [8, 2, 1]
    assert set(found["test"]) == {4}
    write(
        [{"x": np.full(100, number)} for number in range(20, 25)],
        tmp_path,
        append=True,
        holdout={"valid": 0.2},
    )
    assert np.unique(stored(tmp_path, "valid", "x"), return_counts=True)[1].tolist() == [100] * 3


X = {"x": np.arange(10.0)}


@pytest.mark.parametrize(
    ("records", "options", "message"),
    [
        (iter([X, X]), {}, "Join the parts of one series into one table. For several series"),
        ([{"x": 1.0}, {"x": 2.0}], {}, "x of the series 0 is a single float"),
        ([X, {"y": [1.0]}], {}, "The series 1 has the fields y"),
        ([X, {"x": np.ones((3, 2))}], {}, r"series 1, steps 0 to 2, field x: it is float64 \[3, 2\]"),
        (X | {"y": np.arange(9)}, {}, "y has 9 rows, and x has 10 steps"),
        (X | {"date": ["2020"] * 10}, {}, "date is text.*parse_dates"),
        ({"start": [1, 2]}, {}, "Windows have a field start"),
        ({"t": np.array([1, 2, 2, 1], "M8[D]")}, {}, "row 3: t goes back from 1970-01-03 to 1970-01-02"),
        ({"t": np.array([1, 2, 1, 2], "M8[D]")}, {"holdout": {"valid": 0.5}}, "row 2: t goes back"),
        ({1: X, "1": X}, {}, "the same name"),
        ({"x": []}, {}, "no steps"),
        (X, {"fields": [Field("x", "array", "float32", ())]}, r"a shape such as \(None,\)"),
        (X, {"holdout": {"valid": 0.01}}, "valid would be empty"),
        (X, {"split_by": "x"}, "divided into stretches"),
        (X, {"group_by": "series", "assign": {"test": "7"}}, "No series of train is named 7"),
        (X, {"skip_bad_records": True}, "No step of a series can be skipped"),
    ],
)
def test_what_is_no_series_is_refused_with_the_cause(tmp_path, records, options, message):
    with pytest.raises((UsageError, DataError), match=message):
        write(records, tmp_path / "out", **options)
    assert not (tmp_path / "out" / "manifest.json").exists()


def test_a_holdout_does_not_part_windows_that_overlap(tmp_path):
    write([X, X], tmp_path / "series")
    windows = datapipe.open_records(tmp_path / "series").windows(4, stride=1)
    with pytest.raises(UsageError, match="These windows overlap"):
        datapipe.write(windows, tmp_path / "out", holdout={"valid": 0.5})
    datapipe.write(windows, tmp_path / "out", holdout={"valid": 0.5}, group_by="series", quiet=True)
    assert len(set(datapipe.open_records(tmp_path / "out", "valid").column("series"))) == 1


def test_series_cannot_join_separate_records(tmp_path):
    datapipe.write([X], tmp_path, quiet=True)
    with pytest.raises(UsageError, match="holds separate records, so series cannot"):
        write(X, tmp_path, append=True)


def test_each_match_of_each_file_is_a_series_and_verify_compares_it_with_its_source(
    tmp_path, cli, monkeypatch
):
    monkeypatch.setattr(opening, "LIMITS", FileLimits(slab_rows=700, task_bytes=10_000))
    random = np.random.default_rng(0)
    nights = [random.random((length, 2)) for length in (1210, 0, 3000, 905, 600)]

    def save(name, numbers):
        items = {f"n{n}/eeg": nights[n] for n in numbers} | {f"n{n}/age": n for n in numbers}
        return write_h5(tmp_path / name, items | {f"n{n}/stage": nights[n][::30, 0] for n in numbers})

    out, fields = tmp_path / "out", ["x=n*/eeg", "y=n*/stage,follows=x,bin=30", "age=n*/age"]
    inputs = [save("a.h5", [0, 1, 2]), save("b.h5", [3])]
    datapipe.convert(inputs, out, fields, series=True, holdout={"valid": 0.25}, quiet=True)
    assert cli("gen", save("c.h5", [4]), "-o", out, "--append")[0] == 0
    assert layout_of(out).names == ["a.h5/n0", "a.h5/n1", "a.h5/n2", "b.h5/n3", "n4"]
    borders = [900, 0, 2250, 690, 600]  # three quarters, to the nearest bin
    train, valid = zip(*(np.split(x, [border]) for x, border in zip(nights, borders)))
    for split, parts in (("train", train), ("valid", valid)):
        np.testing.assert_array_equal(stored(out, split, "x"), np.concatenate(parts))
        np.testing.assert_array_equal(stored(out, split, "y"), np.concatenate([x[::30, 0] for x in parts]))
        np.testing.assert_array_equal(stored(out, split, "age"), np.repeat(range(5), list(map(len, parts))))

    assert "is already in" in cli("gen", inputs[1], "-o", out, "--append")[1]
    assert cli("verify", out, "--source")[0] == 0
    nights[3][800, 1] = 7
    save("b.h5", [3])
    status, printed = cli("verify", out, "--source")
    assert status == 1
    assert "steps 690 to 904 of the series" in printed


def test_the_command_that_is_offered_for_a_long_vector_stores_it_as_a_series(tmp_path, cli):
    path = write_h5(tmp_path / "strain.h5", {"strain": np.arange(3000.0)})
    status, printed = cli("gen", path, "-o", tmp_path / "out")
    (offer,) = (line.split()[1:] for line in printed.splitlines() if line.endswith("--series"))
    assert (status, cli("gen", *offer)[0]) == (1, 0)
    np.testing.assert_array_equal(stored(tmp_path / "out", "train", "strain"), np.arange(3000.0))
    assert json.loads(cli("inspect", tmp_path / "out", "--json")[1])["splits"]["train"]["steps"] == 3000


def test_fields_of_series_are_chosen_and_the_inputs_keep_their_splits(tmp_path):
    for split, size in (("train", 50), ("test", 20)):
        items = {f"r{n}/signal": np.arange(size + n) for n in range(12)} | {
            f"r{n}/id": "a" for n in range(12)
        }
        write_h5(tmp_path / f"{split}.h5", items)
    summary = datapipe.convert(
        tmp_path / "{split}.h5", tmp_path / "out", splits=["train", "test"], series=True, quiet=True
    )
    assert datapipe.open_records(tmp_path / "out").schema.names == ["signal"]
    assert {name: split["steps"] for name, split in summary["splits"].items()} == {"train": 666, "test": 306}


@pytest.mark.parametrize("count", [4, 40])
def test_like_vectors_may_be_series_or_the_channels_of_one(tmp_path, count):
    path = write_h5(tmp_path / "a.h5", {f"ch{number}": np.arange(200) for number in range(count)})
    with pytest.raises(DataError, match="ambiguous") as error:
        datapipe.convert(path, tmp_path / "out", series=True, quiet=True)
    assert f"as {count} series with {200 * count:,} steps" in str(error.value)
    assert "as 1 series with 200 steps" in str(error.value)


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("x=x,whole", "Leave out whole"),
        ("x=names", "x is text. Leave it out"),
        ("x=x,dtype=int8", r"x row 128: .*[^s]\.$"),
    ],
)
def test_rows_that_are_no_steps_are_refused(tmp_path, field, message):
    path = write_h5(tmp_path / "a.h5", {"x": np.arange(200), "names": ["a", "bc"]})
    with pytest.raises((UsageError, DataError), match=message) as error:
        datapipe.convert(path, tmp_path / "out", [field], series=True, quiet=True)
    assert "skip" not in str(error.value).rpartition("a.h5")[2]


def test_a_changed_list_of_series_is_damage(tmp_path, cli):
    write(X, tmp_path)
    path = tmp_path / "series.json"
    path.write_text(path.read_text().replace("10", "11"))
    assert "series.json is altered" in cli("verify", tmp_path)[1]


@pytest.mark.parametrize(
    "read",
    [
        lambda folder: datapipe.numpy_batches(folder, batching=2),
        lambda folder: datapipe.numpy_batches(datapipe.open_records(folder).select([0]), batching=2),
        lambda folder: datapipe.numpy_batches(datapipe.mix([folder, folder]), batching=2),
        lambda folder: datapipe.write(datapipe.open_records(folder), folder / "copy"),
    ],
    ids=["path", "view", "mixture", "write"],
)
def test_pieces_are_not_taken_for_records(tmp_path, read):
    write(X, tmp_path)
    with pytest.raises(UsageError, match=r"holds series.*\.windows\("):
        read(tmp_path)


@pytest.mark.parametrize("command", [["plan"], ["export", "--to", "tfds"]])
def test_commands_do_not_take_pieces_for_records(tmp_path, cli, command):
    write(X, tmp_path)
    assert "holds series" in cli(command[0], tmp_path, *command[1:])[1]
