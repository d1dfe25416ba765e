"""Importing a Basenji or Baskerville folder."""

import json
import zlib
from dataclasses import replace

import numpy as np
import pytest

import datapipe
from datapipe.format.manifest import as_stored
from datapipe.transforms import ReverseComplement
from tests.genome.basenji_files import framed, tfrecord_of, write_basenji_folder
from tests.genome.files import write_table


@pytest.mark.parametrize("one_hot", [False, True])
def test_records_keep_their_values_coordinates_and_track_names(cli, tmp_path, one_hot):
    written = write_basenji_folder(tmp_path / "in", one_hot)
    status, printed = cli("gen", tmp_path / "in", "-o", tmp_path / "out")
    assert status == 0, printed
    assert "also lists valid" in printed
    for split, (codes, targets, starts) in written.items():
        records = datapipe.open_records(tmp_path / "out", split)
        np.testing.assert_array_equal(records.column("sequence"), codes + 1)
        np.testing.assert_array_equal(records.column("targets"), targets)
        np.testing.assert_array_equal([records.column("start"), records.column("end")], [starts, starts + 32])
        assert set(records.column("chrom")) == {f"chr_{split}".encode()}
    field = records.schema["targets"]
    assert (field.tracks, field.strand_pairs, field.crop, field.bin) == (("a+", "a-", "b"), (1, 0, 2), 16, 8)
    assert cli("verify", tmp_path / "out", "--source")[0] == 0


@pytest.mark.parametrize(("statistic", "scaling"), [("avg", ("times 2, mean",) * 3), ("sum_sqrt", None)])
def test_the_schema_has_only_the_scaling_and_the_pairs_that_the_table_settles(
    cli, tmp_path, statistic, scaling
):
    write_basenji_folder(tmp_path / "in")
    rows = [{"identifier": name, "sum_stat": statistic, "scale": 2} for name in ("a+", "a-", "b")]
    write_table(tmp_path / "in" / "targets.txt", rows)
    assert cli("gen", tmp_path / "in", "-o", tmp_path / "out", "--workers", 1)[0] == 0
    field = datapipe.open_records(tmp_path / "out").schema["targets"]
    assert (field.scaling, field.strand_pairs) == (scaling, None)


def test_tracks_without_a_table_are_turned_only_once_their_pairs_are_given(cli, tmp_path):
    write_basenji_folder(tmp_path / "in")
    (tmp_path / "in" / "targets.txt").unlink()
    assert cli("gen", tmp_path / "in", "-o", tmp_path / "out")[0] == 0
    records = datapipe.open_records(tmp_path / "out")

    def first_targets(**options):
        turn = ReverseComplement(probability=1.0, **options)
        return datapipe.numpy_batches(records, batching=1, shuffle=False, transforms=[turn])[0]["targets"][0]

    with pytest.raises(datapipe.UsageError, match="any two may be strands"):
        first_targets()
    turned = first_targets(strand_pairs={"targets": [1, 0, 2]})
    np.testing.assert_array_equal(turned, records[0]["targets"][::-1, [1, 0, 2]])
    as_in_format_2 = replace(records.schema["targets"], tracks=None)
    assert as_stored(records.schema["targets"], as_in_format_2) == as_in_format_2


def test_one_split_can_be_imported_but_not_other_fields(cli, tmp_path):
    write_basenji_folder(tmp_path / "in")
    arguments = ["gen", tmp_path / "in", "-o", tmp_path / "out"]
    assert "Choose among test, train" in cli(*arguments, "--split", "valid")[1]
    assert "whose fields are fixed" in cli(*arguments, "-f", "x=sequence")[1]
    status, printed = cli(*arguments, "--split", "test", "--json")
    assert (status, list(json.loads(printed)["splits"])) == (0, ["test"])


def test_a_holdout_that_would_part_its_overlapping_windows_is_refused(cli, tmp_path):
    write_basenji_folder(tmp_path / "in")
    status, printed = cli("gen", tmp_path / "in", "-o", tmp_path / "out", "--holdout", "tuning=0.2")
    assert status == 1
    assert "chains of overlapping windows, too few for 2 splits" in printed


def test_targets_that_are_a_list_of_floats_keep_their_float32_and_another_message_is_refused(cli, tmp_path):
    (tmp_path / "in").mkdir()
    statistics = {"num_targets": 1, "seq_length": 4, "pool_width": 2, "crop_bp": 0, "target_length": 2}
    (tmp_path / "in" / "statistics.json").write_text(json.dumps(statistics))
    shard, targets = tmp_path / "in" / "train-0.tfr", np.array([0.1, 70_000], "<f4")
    shard.write_bytes(zlib.compress(tfrecord_of({"sequence": bytes([0, 1, 3, 4]), "target": targets})))
    assert cli("gen", tmp_path / "in", "-o", tmp_path / "out")[0] == 0
    record = datapipe.open_records(tmp_path / "out")[0]
    assert record["sequence"].tolist() == [1, 2, 4, 5]
    assert record["targets"].tolist() == targets[:, None].tolist()

    shard.write_bytes(zlib.compress(framed(b"\x0a\x7fcut short")))
    status, printed = cli("gen", tmp_path / "in", "-o", tmp_path / "other")
    assert status == 1
    assert "not a tf.train.Example" in printed


def test_records_that_cannot_be_placed_are_refused_and_can_be_imported_without_coordinates(cli, tmp_path):
    write_basenji_folder(tmp_path / "in")
    (tmp_path / "in" / "tfrecords" / "train-10.tfr").unlink()
    status, printed = cli("gen", tmp_path / "in", "-o", tmp_path / "out")
    assert status == 1
    assert "hold 20 records" in printed
    assert "has 21 lines" in printed
    (tmp_path / "in" / "sequences.bed").unlink()
    assert cli("gen", tmp_path / "in", "-o", tmp_path / "out")[0] == 0
    records = datapipe.open_records(tmp_path / "out")
    assert (len(records), records.schema.names) == (20, ["sequence", "targets"])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("tfrecords/train-3.tfr", None, "Shard 3 of train is missing"),
        ("tfrecords/train-3.tfr", lambda data: data[:-3], "train-3.tfr is cut short"),
        ("tfrecords/train-3.tfr", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "incorrect data check"),
        (
            "statistics.json",
            lambda data: data.replace(b'"num_targets": 3', b'"num_targets": 2'),
            "has 24 bytes",
        ),
        ("targets.txt", lambda data: data.replace(b"2\tb\t2\n", b""), "has 2 tracks, and the records have 3"),
        ("targets.txt", lambda data: data.replace(b"a-\t0", b"a-\t2"), "names this one in return"),
        ("sequences.bed", lambda data: data.replace(b"\t132\t", b"\t133\t"), "spans 33 bases"),
    ],
)
def test_a_damaged_folder_is_refused(cli, tmp_path, name, change, message):
    write_basenji_folder(tmp_path / "in")
    path = tmp_path / "in" / name
    if change:
        path.write_bytes(change(path.read_bytes()))
    else:
        path.unlink()
    status, printed = cli("gen", tmp_path / "in", "-o", tmp_path / "out")
    assert status == 1
    assert message in printed
