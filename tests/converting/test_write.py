import json
import tracemalloc
from dataclasses import replace

import h5py
import numpy as np
import pytest
from scipy import sparse

import datapipe
from datapipe import DataError, Field, UsageError
from tests.converting.jobs import values_in
from tests.support import assert_rows_equal, column, contents, ids_of, random_reads, write_h5


def write(records, output, **options):
    datapipe.write(records, output, quiet=True, **options)
    return datapipe.open_records(output, options.get("split", "train"))


def as_dicts(columns):
    return (dict(zip(columns, values)) for values in zip(*columns.values()))


def shards_and_indexes(folder):
    return {name: data for name, data in contents(folder).items() if not name.endswith(".json")}


def test_dicts_arrays_and_records_give_the_shards_of_convert(reads, tmp_path, cli):
    path, values = reads
    followers = [
        Field("per_base", "array", "int16", (None,), follows="x"),
        Field("binned", "array", "float32", (None,), follows="x", bin=4),
    ]
    for name, records, options in [
        ("dicts", as_dicts(values), {"dna": ["x"], "fields": followers}),
        ("arrays", values, {"dna": "x", "fields": followers}),
        ("records", datapipe.open_records(path), {}),
    ]:
        written = write(records, tmp_path / name, num_shards=5, **options)
        assert written.schema == datapipe.open_records(path).schema
        assert shards_and_indexes(tmp_path / name) == shards_and_indexes(path)
    assert written.source(7) == {"file": "<records>", "row": 7}
    assert cli("verify", tmp_path / "dicts")[0] == 0
    assert "cannot be repeated" in cli("verify", tmp_path / "dicts", "--source")[1]


def test_the_schema_is_inferred_from_python_values(tmp_path):
    first = {"n": 1, "f": 0.5, "b": True, "t": "é", "raw": b"\xff\0", "late": [], "same": [[1, 2]], "z": 1j}
    second = {"z": 2, "same": [[3, 4]], "late": [1.5], "raw": b"", "t": "", "b": False, "f": 2, "n": 2.0}
    records = write([first, second], tmp_path / "out")
    assert {field.name: field.describe() for field in records.schema} == {
        "n": "int64",
        "f": "float64",
        "b": "bool",
        "t": "text",
        "raw": "text",
        "late": "float64 [*]",
        "same": "int64 [1, 2]",
        "z": "complex128",
    }
    assert column(records, "t") == ["é".encode(), b""]
    assert column(records, "raw") == [b"\xff\0", b""]
    for name in ("n", "f", "b", "late", "same", "z"):
        assert_rows_equal(column(records, name), [first[name], second[name]])


def test_arrays_of_any_layout_keep_their_values(tmp_path):
    random = np.random.default_rng(0)
    columns = {
        "swapped": np.arange(9000, dtype=">i4"),
        "zeros_last": np.arange(9000, dtype=np.int64) % 3,
        "fortran": np.asfortranarray(random.random((9000, 2, 3), np.float32)),
        "ids": random.integers(1, 6, (9000, 4), np.uint8),
    }
    np.save(tmp_path / "f.npy", columns["fortran"])
    with h5py.File(write_h5(tmp_path / "a.h5", {"ids": columns["ids"]})) as file:
        native = {"zeros_last": columns["zeros_last"], "ids": file["ids"]}
        native["fortran"] = np.load(tmp_path / "f.npy", mmap_mode="r")
        for name, given in (("native", native), ("all", columns)):
            records = write(given, tmp_path / name, dna=["ids"])
            assert records.schema["ids"].describe() == "DNA [4]"
            for field in given:
                np.testing.assert_array_equal(records.column(field), columns[field])


def test_a_reused_buffer_is_copied_and_a_late_change_of_length_is_kept(tmp_path):
    buffer = np.zeros(100_000, np.int32)

    def records():
        for number in range(30):
            buffer[:] = number
            yield {"x": buffer[: 7 if number == 29 else None]}

    written = write(records(), tmp_path / "out")
    assert written.lengths.tolist() == [100_000] * 29 + [7]
    assert [set(record["x"][::1000].tolist()) for record in written] == [{n} for n in range(30)]


@pytest.mark.slow
def test_memory_does_not_grow_with_the_records(tmp_path):
    write([{"x": 1}], tmp_path / "imports")
    tracemalloc.start()
    try:
        records = write(({"x": np.full(1 << 17, n)} for n in range(100)), tmp_path / "out", workers=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert records[99]["x"].nbytes * len(records) == 100 << 20
    assert peak < 40 << 20


GOOD = {"s": "ACGT", "x": np.ones((2, 3), np.float32), "y": 1}
BAD_VALUES = [
    ({"s": "AC!T"}, "s", "'!' at position 2 is not a base"),
    ({"s": [0, 1]}, "s", "neither text nor base ids"),
    ({"x": np.ones((2, 4), np.float32)}, "x", "it is float32 [2, 4]"),
    ({"x": np.full((2, 3), 0.1)}, "x", "does not fit the field's float32"),
    ({"x": [[1, 2, 3], [4]]}, "x", "rows differ in length"),
    ({"x": np.ma.masked_equal(np.eye(3, dtype=np.float32), 0)}, "x", "masked values"),
    ({"y": 1.5}, "y", "1.5, which does not fit"),
    ({"y": 2**63}, "y", "does not fit"),
    ({"y": None}, "y", "it is None"),
    ({"y": "1"}, "y", "it is text"),
    ({"y": {"a": 1}}, "y", "a dict, which cannot be stored"),
    ({"extra": 1}, "extra", "no such field"),
]


@pytest.mark.parametrize(("change", "field", "reason"), BAD_VALUES)
def test_a_bad_record_is_named_and_leaves_nothing_behind(tmp_path, change, field, reason):
    with pytest.raises(DataError, match=f"Record 2, field {field}: .*skip_bad_records=True") as caught:
        write([GOOD, GOOD, GOOD | change], tmp_path / "out", dna=["s"])
    assert reason in str(caught.value)
    assert not (tmp_path / "out").exists()


def test_bad_records_can_be_skipped_and_are_listed(tmp_path):
    given = [record for change, _, _ in BAD_VALUES for record in (GOOD, GOOD | change)]
    given += [{"s": "A", "y": 1}, GOOD | {"s": "arn"}]
    summary = datapipe.write(given, tmp_path, dna=["s"], skip_bad_records=True, quiet=True)
    assert (summary["written"], summary["skipped"]) == (13, 13)
    assert summary["changes"] == {"s": {"ambiguity codes stored as N": 1}}
    listed = [json.loads(line) for line in (tmp_path / "skipped.jsonl").read_text().splitlines()]
    assert [(entry["row"], entry["field"]) for entry in listed] == [
        *((2 * number + 1, field) for number, (_, field, _) in enumerate(BAD_VALUES)),
        (24, "x"),
    ]
    records = datapipe.open_records(tmp_path)
    assert (records[12]["s"].tolist(), records.source(12)["row"]) == ([1, 5, 5], 25)


@pytest.mark.parametrize(
    ("records", "options", "message"),
    [
        ("reads.h5", {}, "use datapipe.convert"),
        (np.ones((3, 2)), {}, "needs a name"),
        (5, {}, "holds no records"),
        ([(1, 2)], {}, "Record 0 is a tuple"),
        ([], {}, "no records to write"),
        ({"x": []}, {}, "no records to write"),
        ({"x": 1}, {}, "put its dict in a list"),
        ({"x": sparse.eye(3).tocsr()}, {}, "sparse matrix"),
        ({"x": [1], "y": [1, 2]}, {}, "x has 1, y has 2"),
        ([{"seq": "A"}], {"dna": ["sqe"]}, "Did you mean seq"),
        ([{"record_id": 1}], {}, "Give the field another name"),
        ([{"a b": 1}], {}, "cannot name a field"),
        ([{"x": None}], {"skip_bad_records": True}, "Every record was skipped"),
        ([{"x": 1}], {"fields": ["x=x"]}, "a list of Field objects"),
        ({"s": np.array([[1, 2], [0, 1]], np.uint8)}, {"dna": ["s"]}, "Record 1, field s"),
    ],
)
def test_a_wrong_call_says_what_to_do(tmp_path, records, options, message):
    with pytest.raises((UsageError, DataError), match=message):
        write(records, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_declared_fields_give_alphabets_and_alignment(tmp_path):
    fields = [
        Field("p", "array", "uint8", (None,), alphabet="XYZ"),
        Field("q", "array", "int8", (None,), follows="p", bin=2),
    ]
    given = [
        *({"p": "ZXY", "q": [7, 8]}, {"p": [2], "q": [9]}),
        *({"p": "XW", "q": [1]}, {"p": [4], "q": [1]}, {"p": "XYZ", "q": [1]}),
    ]
    records = write(given, tmp_path, fields=fields, skip_bad_records=True)
    assert list(records.schema) == fields
    assert_rows_equal(column(records, "p"), [[3, 1, 2], [2]])
    assert [json.loads(line)["reason"] for line in (tmp_path / "skipped.jsonl").read_text().splitlines()] == [
        "'W' at position 1 is not in the alphabet",
        "it has an id outside 1 to 3",
        "it has 1 rows, and needs 2 to follow the 3 positions of p",
    ]


def test_a_failing_generator_leaves_the_old_dataset_and_its_own_error(tmp_path):
    def failing():
        yield {"y": 5}
        raise FileNotFoundError("mine")

    write({"y": [1, 2]}, tmp_path)
    before = contents(tmp_path)
    with pytest.raises(UsageError, match="already exists"):
        write(failing(), tmp_path)
    for option in ("overwrite", "append"):
        with pytest.raises(FileNotFoundError, match=r"^mine$"):
            write(failing(), tmp_path, **{option: True})
        assert contents(tmp_path) == before


def test_splits_appending_and_compression_work_as_in_convert(tmp_path):
    values = random_reads(60)
    columns = {"x": [text * 10 for text in values["x"]], "y": np.arange(60), "c": np.arange(60) % 3}
    write(columns, tmp_path, dna=["x"], group_by="c", assign={"test": [2]}, compress=True)
    write([{"c": 2, "y": 60, "x": "ACGT"}, {"c": 3, "y": 61, "x": ""}], tmp_path, append=True)
    write([{"c": 4, "y": 62, "x": "T"}], tmp_path, split="valid", append=True)
    test = datapipe.open_records(tmp_path, "test")
    assert test.schema["x"].compressed
    assert_rows_equal(column(test, "x"), [ids_of(text) for text in (*columns["x"][2::3], b"ACGT")])
    assert (values_in(tmp_path)[-1], values_in(tmp_path, "valid")) == (61, [62])


def test_a_view_is_written_in_its_order_even_over_its_own_dataset(tmp_path):
    records = write({"y": np.arange(10)}, tmp_path)
    assert column(write(records.select([7, 2, 5]), tmp_path, overwrite=True), "y") == [7, 2, 5]


def test_a_field_of_stored_records_can_be_declared_anew_and_the_others_stay(tmp_path):
    follower = Field("q", "array", "int64", (None,), follows="s")
    records = write([{"s": [1, 2], "q": [7, 8]}], tmp_path / "wide", dna=["s"], fields=[follower])
    narrow = write(records, tmp_path / "narrow", fields=[replace(follower, dtype="int8")])
    assert [field.describe() for field in narrow.schema] == ["DNA [*]", "int8 [*], follows s"]
    assert narrow[0]["q"].tolist() == [7, 8]


def test_appended_records_are_split_by_the_same_field_unless_a_split_is_named(tmp_path):
    datapipe.write({"y": [0, 1], "k": ["train", "test"]}, tmp_path, split_by="k", quiet=True)
    write({"y": [2], "k": ["test"]}, tmp_path, append=True)
    write({"y": [3], "k": ["test"]}, tmp_path, append=True, split="extra")
    assert [values_in(tmp_path, split) for split in ("train", "test", "extra")] == [[0], [1, 2], [3]]


def test_weights_become_one_epoch(tmp_path):
    records = write({"y": np.arange(12), "label": [0] * 10 + [1] * 2}, tmp_path / "all")
    balanced = write(records.balanced("label"), tmp_path / "balanced")
    assert np.bincount(balanced.column("label")).tolist() == [6, 6]
    assert np.bincount(balanced.column("y"))[10:].tolist() == [3, 3]
    with pytest.raises(UsageError, match="copies of one record"):
        write(records.weighted(2), tmp_path / "leaky", holdout={"valid": 0.5})


def test_a_mixture_keeps_the_fields_that_its_parts_share(tmp_path, capsys):
    first = write({"y": [[1], [2]], "only": [0, 0]}, tmp_path / "first")
    second, wider = write({"y": [[3]]}, tmp_path / "second"), write({"y": [[4, 5]]}, tmp_path / "wider")
    datapipe.write(datapipe.mix([first, second]), tmp_path / "both")
    assert "Left out, since not all parts have them alike: only." in capsys.readouterr().out
    assert values_in(tmp_path / "both") == [[1], [2], [3]]
    with pytest.raises(UsageError, match="y has another shape"):
        write(datapipe.mix([second, wider]), tmp_path / "no")


def test_a_holdout_is_refused_for_a_mixture_whose_parts_share_records(tmp_path):
    records = write({"y": np.arange(8)}, tmp_path / "all")
    apart, sharing = ([records.select(range(4)), records.select(range(start, 8))] for start in (4, 3))
    assert len(write(datapipe.mix(apart), tmp_path / "apart", holdout="valid=0.25")) == 6
    with pytest.raises(UsageError, match="copies of one record"):
        write(datapipe.mix(sharing), tmp_path / "leaky", holdout="valid=0.25")


def test_a_thin_weight_gives_its_share_of_the_records(tmp_path):
    records = write({"y": np.arange(5000)}, tmp_path / "all")
    summary = datapipe.write(records.weighted(0.01), tmp_path / "few", quiet=True)
    assert (len(set(values_in(tmp_path / "few"))), summary["notices"]) == (50, [])


def test_case_counts_only_in_an_alphabet_that_has_both(tmp_path):
    fields = [datapipe.Field(name, "array", "uint8", (None,), alphabet=name) for name in ("AB", "Aa")]
    datapipe.write([{"AB": "bA", "Aa": "aA"}], tmp_path / "out", fields=fields)
    record = datapipe.open_records(tmp_path / "out")[0]
    assert record["AB"].tolist() == record["Aa"].tolist() == [2, 1]
