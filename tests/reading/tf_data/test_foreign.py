"""`stream` on TFRecords that others wrote."""

import json
import shutil

import numpy as np
import pytest

import datapipe
from datapipe import Buckets, dna
from datapipe.transforms import ReverseComplement
from tests.support import as_numpy, ids_of, random_reads


def write(tf, path, records, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            example = tf.train.Example()
            for name, value in record.items():
                feature = example.features.feature[name]
                if isinstance(value, bytes):
                    feature.bytes_list.value.append(value)
                else:
                    kind = feature.float_list if np.asarray(value).dtype.kind == "f" else feature.int64_list
                    kind.value.extend(np.ravel(value).tolist())
            writer.write(example.SerializeToString())


def test_a_baskerville_folder_needs_no_schema(tf, shared, tmp_path):
    (tmp_path / "tfrecords").mkdir()
    shutil.copy(shared("baskerville_test-2.tfr"), tmp_path / "tfrecords/test-2.tfr")
    shutil.copy(shared("baskerville_statistics.json"), tmp_path / "statistics.json")
    (batch,) = as_numpy(datapipe.stream(tmp_path, "test", batching=2, shuffle=False))
    assert dna.decode(batch["sequence"][:, :12]) == ["CACCCAGGTGTC", "GAAATCAGCCTG"]
    np.testing.assert_allclose(batch["target"].sum(axis=(1, 2), dtype="f8"), [4013.74, 16911.84], atol=0.01)


def test_older_basenji_files_have_one_hots_and_float_lists(tf, tmp_path):
    one_hot = dna.one_hot(dna.encode("AACN"), dtype="uint8").tobytes()
    write(tf, tmp_path / "train-0.tfr", [{"sequence": one_hot, "target": [0.5, 2.0]}], "ZLIB")
    (tmp_path / "statistics.json").write_text(
        json.dumps({"seq_length": 4, "target_length": 2, "num_targets": 1})
    )
    (batch,) = as_numpy(datapipe.stream(tmp_path, batching=1, transforms=[ReverseComplement(probability=1)]))
    assert (dna.decode(batch["sequence"]), batch["target"].tolist()) == (["NGTT"], [[[2.0], [0.5]]])


@pytest.mark.parametrize("too_long", ["truncate", "split"])
def test_hosts_agree_without_an_index_whatever_the_compression(tf, tmp_path, too_long):
    values = random_reads(200)
    records = [
        {"x": x, "p": p.tobytes(), "own": own, "row": row}
        for row, (x, p, own) in enumerate(zip(values["x"], values["per_base"], values["own"]))
    ]
    for number, (part, compression) in enumerate(
        ((slice(10), ""), (slice(10, 150), "GZIP"), (slice(150, 200), "ZLIB"))
    ):
        write(tf, tmp_path / f"{number}.tfrecord", records[part], compression)
    schema = {
        "x": datapipe.Feature("string", dna=True),
        "p": datapipe.Feature("int16", [None], follows="x"),
        "own": datapipe.Feature("int32", [None], max_length=60),
        "row": datapipe.Feature("int64"),
    }
    options = {"schema": schema, "batching": Buckets([32, 100], [16, 6], too_long=too_long), "host_count": 2}
    hosts = [
        as_numpy(datapipe.stream(tmp_path / "*.tfrecord", host_index=host, **options)) for host in range(2)
    ]
    assert [batch["x"].shape for batch in hosts[0]] == [batch["x"].shape for batch in hosts[1]]
    seen = []
    for batch in hosts[0] + hosts[1]:
        for at in np.flatnonzero(batch["row_mask"]):
            row, start = batch["row"][at], batch["record_offset"][at] if too_long == "split" else 0
            seen.append((row, start))
            for name, whole in (("x", ids_of(values["x"][row])), ("p", values["per_base"][row])):
                assert np.trim_zeros(batch[name][at]).tolist() == whole[start : start + 100].tolist()
            assert batch["own"][at, : batch["own_length"][at]].tolist() == values["own"][row].tolist()
    ends = [len(x) if too_long == "split" else 1 for x in values["x"]]
    assert sorted(seen) == [(row, start) for row, end in enumerate(ends) for start in range(0, end, 100)]


@pytest.mark.parametrize(
    ("name", "feature", "message"),
    [
        ("raw", ("int32", [3]), "does not have the shape"),
        ("raw", ("int64", [None]), "no int64 values"),
        ("numbers", ("uint8", [2]), "do not fit uint8"),
        ("numbers", ("int64", [None]), "longer than 1"),
        ("number", ("int64", []), "Did you mean numbers"),
    ],
)
def test_a_wrong_schema_never_gives_wrong_values(tf, tmp_path, name, feature, message):
    write(tf, tmp_path / "a.tfrecord", [{"raw": bytes(4), "numbers": [1, 300]}])
    with pytest.raises((tf.errors.InvalidArgumentError, datapipe.DataError), match=message):
        list(
            datapipe.stream(
                tmp_path / "a.tfrecord", schema={name: datapipe.Feature(*feature)}, batching=Buckets([1], [1])
            )
        )


def test_a_basenji_folder_and_its_schema_written_out_both_reverse_and_swap(tf, tmp_path):
    targets = np.arange(12, dtype=np.float16).reshape(4, 3)
    write(
        tf,
        tmp_path / "train-0.tfr",
        [{"sequence": bytes([0] * 15 + [1]), "target": targets.tobytes()}],
        "ZLIB",
    )
    statistics = {"seq_length": 16, "seq_1hot": True, "pool_width": 2, "crop_bp": 4}
    (tmp_path / "statistics.json").write_text(json.dumps(statistics | {"target_length": 4, "num_targets": 3}))
    (tmp_path / "targets.txt").write_text("\tidentifier\tstrand_pair\n0\tplus\t2\n1\tboth\t1\n2\tminus\t0\n")
    written_out = {
        "sequence": datapipe.Feature("uint8", [16], dna="ACGT"),
        "target": datapipe.Feature("float16", [4, 3], follows="sequence", bin=2, strand_pairs=[2, 1, 0]),
    }
    for schema in (None, tmp_path / "statistics.json", written_out):
        turn = [ReverseComplement(probability=1)]
        (batch,) = as_numpy(datapipe.stream(tmp_path, schema=schema, batching=1, transforms=turn))
        assert dna.decode(batch["sequence"]) == ["G" + "T" * 15]
        assert batch["target"][0].tolist() == targets[::-1, ::-1].tolist()


def test_the_same_place_in_each_file_gets_draws_of_its_own(tf, tmp_path):
    for number in range(40):
        write(tf, tmp_path / f"train-{number}.tfr", [{"x": b"A" * 500}])
    (batch,) = as_numpy(
        datapipe.stream(
            tmp_path,
            schema={"x": datapipe.Feature("string", dna=True)},
            batching=Buckets([8], [40], too_long="crop"),
            transforms=[ReverseComplement()],
        )
    )
    assert sorted(batch["record_id"].tolist()) == [number * 2**32 for number in range(40)]
    assert 8 < (batch["x"][:, 0] == 4).sum() < 32
    assert len(set(batch["record_offset"].tolist())) > 30
