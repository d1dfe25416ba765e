"""`write` with the tables and arrays of other libraries, with times, and past its limits."""

import datetime
import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import zarr

import datapipe
from datapipe import DataError, Field, UsageError
from tests.support import assert_rows_equal, column

pytestmark = pytest.mark.usefixtures("without_beam")


def write(records, output, **options):
    datapipe.write(records, output, quiet=True, **options)
    return datapipe.open_records(output)


def types_of(records):
    return {field.name: field.describe() for field in records.schema}


def test_an_arrow_table_keeps_its_types_whole_or_in_batches(tmp_path):
    jets = [[], [[1.0, 2.0, 3.0]] * 2, [[4.0, 5.0, 6.0]]]
    table = pa.table(
        {
            "small": pa.array([1, 2, 3], pa.int8()),
            "jets": pa.array(jets, pa.list_(pa.list_(pa.float32(), 3))),
            "kind": pa.array(["a", "b", "a"]).dictionary_encode(),
            "nested": pa.array([{"x": 0.5}, {"x": None}, {"x": 2.0}]),
            "day": pa.array([datetime.date(1970, 1, day) for day in (1, 2, 5)]),
            "image": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12, dtype="u1").reshape(3, 2, 2)),
        }
    )
    batches = table.to_batches(max_chunksize=2)
    reader = pa.RecordBatchReader.from_batches(table.schema, batches)
    for name, given in (("table", pa.Table.from_batches(batches)), ("batches", batches), ("reader", reader)):
        records = write(given, tmp_path / name)
        assert types_of(records) == {
            "small": "int8",
            "jets": "float32 [*, 3]",
            "kind": "text",
            "nested.x": "float64",
            "day": "int64 (datetime64[D])",
            "image": "uint8 [2, 2]",
        }
        assert [record["jets"].tolist() for record in records] == jets
        assert column(records, "kind") == [b"a", b"b", b"a"]
        np.testing.assert_array_equal(records.column("nested.x"), [0.5, np.nan, 2.0])
        assert records.column("day").tolist() == [0, 1, 4]
        assert records.column("image").reshape(-1).tolist() == list(range(12))
    with pytest.raises(DataError, match="field m: it is a dict"):
        write(pa.table({"m": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8()))}), tmp_path / "map")


@pytest.mark.parametrize(
    "values",
    [
        pa.array([2**53 + 1, None, 3]),
        pa.array([True, None, False]),
        pa.array(["a", None, "b"]),
        pa.array([[1], None, [2, 3]]),
        pa.array([[1], [2, None], [2, 3]]),
        pa.array([[[1]], [[None]], [[2]]]),
        pa.array([[1, 2], None, [3, 4]], pa.list_(pa.int8(), 2)),
        pa.array([1, None, 2], pa.timestamp("s")),
    ],
    ids=lambda values: str(values.type),
)
def test_a_null_makes_a_bad_record_and_changes_no_other(tmp_path, values):
    frame = pd.DataFrame({"x": pd.arrays.ArrowExtensionArray(values)})
    for name, given in (("arrow", pa.table({"x": values})), ("pandas", frame)):
        with pytest.raises(DataError, match="Record 1, field x"):
            write(given, tmp_path / name)
        stored = column(write(given, tmp_path / name, skip_bad_records=True), "x")
        plain = values.cast(pa.int64()) if pa.types.is_timestamp(values.type) else values
        found = [value.decode() if isinstance(value, bytes) else value.tolist() for value in stored]
        assert found == plain.to_pylist()[::2]


def test_a_dataframe_keeps_its_types_its_order_and_an_index_that_holds_values(tmp_path):
    frame = pd.DataFrame(
        {
            "f": np.array([0.5, 1.5, 2.5], np.float32),
            "id": pd.array([2**53 + 1, 2, 3], "Int64"),
            "kind": pd.Categorical(["b", "a", "b"]),
            "at": pd.to_datetime([60, 0, 1], unit="s", utc=True).tz_convert("Etc/GMT-2").as_unit("s"),
            "rows": [np.ones((n, 2), np.int16) for n in (1, 2, 3)],
        },
        index=[9, 4, 7],
    )
    types = {
        "f": "float32",
        "id": "int64",
        "kind": "text",
        "at": "int64 (datetime64[s])",
        "rows": "int16 [*, 2]",
    }
    for name, given in (("frame", frame), ("series", dict(frame)), ("chunks", [frame[:1], frame[1:]])):
        records = write(given, tmp_path / name)
        assert types_of(records) == types
        assert records.column("id").tolist() == [2**53 + 1, 2, 3]
        assert records.column("at").tolist() == [60, 0, 1]
        assert column(records, "kind") == [b"b", b"a", b"b"]
    assert write(frame.rename_axis("cell"), tmp_path / "named").column("cell").tolist() == [9, 4, 7]
    assert column(write(frame.set_axis(list("xyz")), tmp_path / "texts"), "index") == [b"x", b"y", b"z"]
    assert write({"x": pd.Series(pd.arrays.SparseArray([0, 3]))}, tmp_path / "sparse").column(
        "x"
    ).tolist() == [0, 3]
    with pytest.raises(UsageError, match="Two columns are named f"):
        write(frame[["f", "f"]], tmp_path / "twice")


def test_a_zarr_group_and_a_structured_array_are_tables(tmp_path):
    rows = np.zeros(9000, [("x", "f4", (7,)), ("y", "i2")])
    rows["x"], rows["y"] = np.random.default_rng(0).random((9000, 7)), np.arange(9000)
    group = zarr.open_group(tmp_path / "a.zarr", mode="w")
    group.create_array("x", data=np.ascontiguousarray(rows["x"]), chunks=(5000, 7))
    group["y"] = np.ascontiguousarray(rows["y"])
    for name, given in (("group", group), ("structured", rows)):
        records = write(given, tmp_path / name)
        assert types_of(records) == {"x": "float32 [7]", "y": "int16"}
        for field in "xy":
            np.testing.assert_array_equal(records.column(field), rows[field])
    with pytest.raises(UsageError, match="needs a name"):
        write(group["x"], tmp_path / "array")
    group.create_group("more")
    with pytest.raises(UsageError, match="more is a single Group"):
        write(group, tmp_path / "nested")


def test_what_hdf5_would_fill_in_is_stored_only_when_asked_for(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", (4,), "i4", chunks=(2,))
        dataset[:2] = 7
        with pytest.raises(DataError, match=r"never written.*give dataset"):
            write(file, tmp_path / "out")
        assert write({"x": dataset[:]}, tmp_path / "out").column("x").tolist() == [
            7,
            7,
            0,
            0,
        ]


def test_times_are_stored_in_the_first_unit_and_later_ones_must_fit_it(tmp_path):
    write({"t": np.array(["1970-01-02"], "M8[s]"), "d": np.array([[5, 6]], "m8[ms]")}, tmp_path)
    more = {"t": np.datetime64("1970-01-03"), "d": np.array([1, 2], "m8[s]")}
    records = write([more], tmp_path, append=True)
    assert (records.column("t").tolist(), records.column("d").tolist()) == (
        [86400, 172800],
        [[5, 6], [1000, 2000]],
    )
    assert write(records, tmp_path / "copy").schema["t"].time_dtype == "datetime64[s]"
    for value in (np.datetime64(1, "ms"), np.timedelta64(1, "s"), np.datetime64("NaT", "s")):
        with pytest.raises(DataError, match="Record 0, field t"):
            write([more | {"t": value}], tmp_path, append=True)


def test_lists_of_large_whole_numbers_are_exact_or_refused(tmp_path):
    sketches = [[2**63 + 1, 12345], [np.uint64(2**64 - 3), np.int64(2**53 + 1)], [7, 8]]
    records = write({"x": sketches}, tmp_path / "exact")
    assert records.column("x").tolist() == [[int(number) for number in row] for row in sketches]
    assert write({"x": [[2**60, 0.5, np.inf]]}, tmp_path / "fits")[0]["x"].tolist() == [2**60, 0.5, np.inf]
    for values in ([2**63 + 1, -1], [[2**53 + 1], [0.5]], [2**64, 1]):
        with pytest.raises(DataError, match="Record 0, field x"):
            write([{"x": values}], tmp_path / "refused")


def test_an_alphabet_beyond_ascii_has_one_id_for_each_letter(tmp_path):
    fields = [Field("p", "array", "uint8", (None,), alphabet="aβé中")]
    records = write({"p": ["中aβ", "é".encode()]}, tmp_path / "out", fields=fields)
    assert_rows_equal(column(records, "p"), [[4, 1, 2], [3]])
    with pytest.raises(DataError, match="'è' at position 1 is not in the alphabet"):
        write({"p": ["βè"]}, tmp_path / "bad", fields=fields)


def test_dna_takes_the_letters_that_encode_takes(tmp_path):
    letters = [*map(chr, range(128)), "é"]
    records = write({"s": letters}, tmp_path, dna="s", skip_bad_records=True)
    stored = {letters[records.source(i)["row"]]: record["s"].tolist() for i, record in enumerate(records)}
    assert set(stored) == set("ACGTUNRYSWKMBDHV" + "acgtunryswkmbdhv")
    assert stored == {letter: datapipe.dna.encode(letter).tolist() for letter in stored}


def test_dna_strings_of_one_length_are_a_fixed_field_unless_they_are_the_length_field(tmp_path):
    reads = {"s": ["ACGT", "TTGA"]}
    assert types_of(write(reads, tmp_path / "fixed", dna="s")) == {"s": "DNA [4]"}
    with pytest.raises(DataError, match="anew with fields="):
        write({"s": ["AC"]}, tmp_path / "fixed", append=True)
    write(reads, tmp_path / "grows", dna="s", length_field="s")
    assert write({"s": ["AC"]}, tmp_path / "grows", append=True).lengths.tolist() == [4, 4, 2]


PAST_LIMITS = """
import resource, h5py, numpy as np, datapipe

with open("/proc/self/statm") as file:
    in_use = int(file.read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + (512 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
ones = lambda *shape: np.broadcast_to(np.uint8(1), shape)
on_disk = h5py.File("a.h5", "w").create_dataset("x", (2, 2**34), "u1", chunks=(1, 2**20))
for records in (
    [{"x": ones(2**34)}],
    [{"x": on_disk}],
    [{"x": [ones(2**28)] * 64}],
    [{"x": range(2**34)}],
    [{name: ones(2**29) for name in "abc"}],
    {"x": on_disk},
    {"x": ones(2**33)},
    {"x": range(2**33)},
):
    try:
        datapipe.write(records, "out", quiet=True)
    except datapipe.DataError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
def test_too_large_a_record_and_too_many_are_refused_under_a_cap_on_memory(tmp_path):
    done = subprocess.run([sys.executable, "-c", PAST_LIMITS], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.count("above the limit of") == 8, done.stdout + done.stderr
    assert not (tmp_path / "out").exists()
