import contextlib
import itertools
import json
import shutil

import h5py
import numpy as np
import pytest

import datapipe
from datapipe import DataError, DatapipeError, UsageError
from tests.converting.jobs import disk_that_fails_after, run_job, stop_before, values_in
from tests.support import (
    as_numpy,
    assert_batches_equal,
    assert_matches_source,
    contents,
    random_reads,
    real_ids,
    write_h5,
)

FIELDS = [
    *("x=x,dna", "y=y", "own=own", "name=name"),
    *("per_base=per_base,follows=x", "binned=binned,follows=x,bin=4"),
]


def numbers(folder, start, stop, **others):
    return write_h5(folder / f"{start}.h5", {"y": np.arange(start, stop), **others})


def gen(source, output, fields=None, **options):
    return datapipe.convert(source, output, fields, quiet=True, **options)


@pytest.fixture(scope="module", params=[False, True], ids=["plain", "compressed"])
def appended(request, tmp_path_factory):
    """A dataset of 300 reads, added in three parts, and their values."""
    folder, values = tmp_path_factory.mktemp("appended"), random_reads(300)
    values["name"] = [name * 30 for name in values["name"]]
    for number, rows in enumerate([slice(150), slice(150, 290), slice(290, 300)]):
        source = write_h5(folder / f"{9 - number}.h5", {name: all[rows] for name, all in values.items()})
        if number:
            gen(source, folder / "out", append=True, num_shards=3)
        else:
            gen(source, folder / "out", FIELDS, num_shards=2, compress=request.param)
    assert datapipe.open_records(folder / "out").schema["name"].compressed == request.param
    return folder / "out", values


def test_ids_follow_the_order_of_adding_and_each_record_knows_its_file(appended):
    path, values = appended
    records = datapipe.open_records(path)
    assert records.column("name").tolist() == values["name"]
    assert records.source(149) == {"file": str(path.with_name("9.h5")), "row": 149}
    assert records.source(291) == {"file": str(path.with_name("7.h5")), "row": 1}


@pytest.mark.parametrize("window", [None, 2])
@pytest.mark.parametrize(
    "reader", ["numpy_batches", *(pytest.param(name, marks=pytest.mark.slow) for name in ("load", "stream"))]
)
def test_every_reader_takes_the_result(appended, request, reader, window):
    if reader != "numpy_batches":
        request.getfixturevalue("tf")
    path, values = appended
    buckets = datapipe.Buckets.fit(datapipe.open_records(path).lengths, max_shapes=2, tokens_per_batch=2048)
    batches = as_numpy(getattr(datapipe, reader)(path, batching=buckets, shuffle_window=window))
    assert sorted(real_ids(batches)) == list(range(300))
    assert_matches_source(batches, values)


def test_verify_inspect_and_export_take_the_result(appended, tmp_path, cli):
    path = shutil.copytree(appended[0], tmp_path / "copy")
    for command in (["verify", path, "--source"], ["inspect", path], ["export", path, "--to", "tfds"]):
        status, text = cli(*command)
        assert status == 0, text
    gen(write_h5(tmp_path / "more.h5", random_reads(7, seed=1)), path, append=True)
    (split,) = json.loads((path / "dataset_info.json").read_text())["splits"]
    assert sum(map(int, split["shardLengths"])) == 307


def test_old_files_and_splits_stay_and_an_open_reader_goes_on(tmp_path):
    out = tmp_path / "out"
    gen(numbers(tmp_path, 500, 600), out, ["y=y"], holdout={"valid": 0.1}, num_shards=2)
    old_files = {path: (path.stat().st_ino, path.read_bytes()) for path in out.iterdir()}
    old = {split: values_in(out, split) for split in ("train", "valid")}
    expected = list(datapipe.numpy_batches(out, batching=8))
    reader = datapipe.numpy_batches(out, batching=8)
    first = next(reader)

    summary = gen(numbers(tmp_path, 0, 50), out, append=True, holdout={"valid": 0.2})
    assert (summary["written"], summary["splits"]["valid"]["records"]) == (50, 20)
    assert_batches_equal([first, *(next(reader) for _ in expected[1:])], expected)
    del old_files[out / "manifest.json"]
    assert {path: (path.stat().st_ino, path.read_bytes()) for path in old_files} == old_files
    new = []
    for split, values in old.items():
        assert values_in(out, split)[: len(values)] == values
        new += values_in(out, split)[len(values) :]
    assert sorted(new) == list(range(50))


def test_a_group_stays_in_its_split_though_the_flags_are_not_repeated(tmp_path, cli):
    out = tmp_path / "out"
    first = numbers(tmp_path, 0, 6, c=[b"a", b"b", b"c"] * 2)
    gen(first, out, ["y=y", "c=c"], group_by="c", assign={"test": "b"})
    second = numbers(tmp_path, 6, 9, c=[b"d", b"b", b"a"])
    assert "already" in cli("gen", second, "-o", out, "--append", "--group-by", "c", "--assign", "test=a")[1]
    text = cli("gen", second, "-o", out, "--append")[1]
    assert "3 added" in text
    assert "; 1 new record\n" in text
    assert (values_in(out), values_in(out, "test")) == ([0, 2, 3, 5, 6, 8], [1, 4, 7])


def test_the_splits_of_the_first_conversion_are_repeated_and_others_can_be_added(tmp_path):
    out = tmp_path / "out"
    first, second = (write_h5(tmp_path / f"{n}.h5", {"a/y": [n], "b/y": [-n], "c/y": [0]}) for n in (1, 2))
    gen(first, out, ["y={split}/y"], splits=["a", "b"])
    gen(second, out, append=True)
    gen(numbers(tmp_path, 7, 8), out, ["y=y"], append=True, split="test")
    assert [values_in(out, split) for split in ("a", "b", "test")] == [[1, 2], [-1, -2], [7]]


def test_another_split_of_a_known_file_can_be_added(tmp_path):
    source, out = write_h5(tmp_path / "a.h5", {"train/y": [1, 2], "test/y": [3]}), tmp_path / "out"
    gen(source, out, ["y={split}/y"], split="train")
    gen(source, out, append=True, split="test")
    assert (values_in(out), values_in(out, "test")) == ([1, 2], [3])
    for split, fields in (("test", None), ("valid", ["y=test/y"])):
        with pytest.raises(UsageError, match="already in"):
            gen(source, out, fields, append=True, split=split)


def test_values_of_one_length_join_a_field_of_variable_length(tmp_path):
    for name, lengths in (("many", [1, 3]), ("one", [2])):
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            for length in lengths:
                file[f"read_{length}/y"] = np.arange(length)
        gen(tmp_path / f"{name}.h5", tmp_path / "out", ["y=read_*/y"], append=True)
    records = datapipe.open_records(tmp_path / "out")
    assert [record["y"].tolist() for record in records] == [[0], [0, 1, 2], [0, 1]]
    assert records.source(2)["group"].endswith("read_2")


def test_a_lone_record_joins_a_field_of_fixed_size_if_it_has_that_size(tmp_path):
    out = tmp_path / "out"
    gen(write_h5(tmp_path / "two.h5", {"a/y": [1, 2], "b/y": [3, 4]}), out, ["y=*/y"])
    with pytest.raises(DataError, match=r"long\.h5 row 0: y has the length 3, and is int64 \[2\]"):
        gen(write_h5(tmp_path / "long.h5", {"c/y": [5, 6, 7]}), out, append=True)
    gen(write_h5(tmp_path / "one.h5", {"c/y": [5, 6]}), out, append=True)
    assert values_in(out) == [[1, 2], [3, 4], [5, 6]]


def test_skipped_records_are_listed_for_each_part(tmp_path, cli):
    for number in range(2):
        source = write_h5(tmp_path / f"{number}.h5", {"s": [b"AC"] * (number + 1) + [b"!"]})
        text = cli("gen", source, "-o", tmp_path / "out", "-f", "s=s,dna", "--skip-bad-records", "--append")[
            1
        ]
    assert "Read 3 records: 2 added" in text
    assert "skipped.1.jsonl" in text
    assert json.loads((tmp_path / "out/skipped.1.jsonl").read_text())["row"] == 2
    assert cli("verify", tmp_path / "out", "--source")[0] == 0


def test_what_cannot_join_is_refused_and_changes_nothing(tmp_path):
    source, out = numbers(tmp_path, 0, 5), tmp_path / "out"
    gen(source, out, ["y=y"])
    before = contents(out)
    (tmp_path / "link.h5").symlink_to(source)
    copy = shutil.copy(source, tmp_path / "copy.h5")
    other = numbers(tmp_path, 5, 9, f=np.ones(4, np.float32))
    for error, message, inputs, options in [
        (UsageError, "0.h5 is already in", [other, source], {}),
        (UsageError, "is already in", tmp_path / "link.h5", {"split": "test"}),
        (UsageError, "copy.h5 is a copy of .*0.h5", copy, {}),
        (DataError, "y is int64 in .* but float32 in the new", other, {"fields": ["y=f"]}),
        (DataError, "the new records have y, f", other, {"fields": ["y=y", "f=f"]}),
        (UsageError, "No field of .* is compressed", other, {"compress": True}),
        (UsageError, "Pass one of them", other, {"overwrite": True}),
    ]:
        with pytest.raises(error, match=message):
            gen(inputs, out, append=True, **options)
        assert contents(out) == before


def test_overwrite_removes_every_part(tmp_path):
    for start in (0, 5):
        gen(numbers(tmp_path, start, start + 5), tmp_path / "out", ["y=y"], append=True)
    for folder in ("out", "fresh"):
        gen(tmp_path / "5.h5", tmp_path / folder, ["y=y"], overwrite=True)
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def test_a_dataset_that_changed_since_the_job_began_is_not_added_to_blindly(tmp_path):
    out, addition = tmp_path / "out", numbers(tmp_path, 100, 103)
    run_job(numbers(tmp_path, 0, 5), out)
    run_job(numbers(tmp_path, 10, 12), tmp_path / "other")
    stop_before("Commit", addition, out, append=True)
    shutil.copytree(tmp_path / "other", out, dirs_exist_ok=True)
    run_job(addition, out, append=True)
    assert values_in(out) == [10, 11, 100, 101, 102]


@pytest.mark.slow
def test_wherever_an_append_stops_the_dataset_is_whole_and_no_record_comes_twice(tmp_path, cli, without_beam):
    old, new = list(range(5)), list(range(9))
    run_job(numbers(tmp_path, 0, 5), tmp_path / "old")
    addition = numbers(tmp_path, 5, 9)
    unbroken = shutil.copytree(tmp_path / "old", tmp_path / "unbroken")
    run_job(addition, unbroken, append=True)
    states = []
    for changes in itertools.count():
        out = shutil.copytree(tmp_path / "old", tmp_path / f"out{changes}")
        with disk_that_fails_after(changes), contextlib.suppress(DatapipeError):
            run_job(addition, out, append=True)
            break
        states.append(values_in(out))
        assert cli("verify", out)[0] == 0
        if states[-1] == old and list(out.glob(".*/*/seal.json")):
            # Its user saw it fail, and may add the same records in another way.
            retried = shutil.copytree(out, tmp_path / f"retried{changes}")
            datapipe.write({"y": np.arange(5, 9)}, retried, append=True, quiet=True)
            assert values_in(retried) == new
        try:
            run_job(addition, out, append=True)
        except UsageError as error:  # it had only its last working files left to remove
            assert (states[-1], "already in" in str(error)) == (new, True)
        assert contents(out) == contents(unbroken)
    assert [state for state, _ in itertools.groupby(states)] == [old, new]


@pytest.mark.parametrize("compress", [False, True])
def test_a_file_that_was_moved_is_known_by_its_records(tmp_path, compress):
    values, out = np.zeros((50, 1000)), tmp_path / "out"
    gen(write_h5(tmp_path / "a.h5", {"y": values}), out, ["y=y"], compress=compress, holdout="valid=0.1")
    moved = (tmp_path / "a.h5").rename(tmp_path / "moved.h5")
    with pytest.raises(UsageError, match=r"moved\.h5 is a copy of .*a\.h5"):
        gen(moved, out, append=True)
    with h5py.File(moved, "r+") as file:
        file["y"][25, 0] = 1  # its size and its ends stay
    assert gen(moved, out, append=True)["written"] == 50


def test_verify_takes_fields_in_another_order_and_an_empty_last_input(tmp_path, cli):
    first, empty, second = (
        write_h5(tmp_path / f"{count}.h5", {"x": np.arange(count), "y": np.ones(count)})
        for count in (10, 0, 7)
    )
    gen([first, empty], tmp_path / "out", ["x=x", "y=y"])
    gen(second, tmp_path / "out", ["y=y", "x=x"], append=True)
    assert cli("verify", tmp_path / "out", "--source")[0] == 0
    shutil.copy(second, empty)
    status, text = cli("verify", tmp_path / "out", "--source")
    assert (status, text.count("/0.h5 row"), "/7.h5" in text) == (1, 7, False)


def test_verify_compares_values_and_not_the_compressors_bytes(tmp_path, cli, monkeypatch):
    values = {"x": np.arange(20_000).reshape(20, -1) % 37, "name": [b"ab" * 500] * 20}
    gen(write_h5(tmp_path / "a.h5", values), tmp_path / "out", compress=True, holdout="valid=0.5")
    monkeypatch.setattr("datapipe.format.framing._LEVEL", 0)
    assert cli("verify", tmp_path / "out", "--source")[0] == 0
    values["x"][13, 5] = -1
    write_h5(tmp_path / "a.h5", values)
    status, text = cli("verify", tmp_path / "out", "--source")
    assert (status, text.count("differs"), "row 13 differs" in text) == (1, 1, True)
