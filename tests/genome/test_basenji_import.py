"""Importing a Basenji or Baskerville folder."""

import json
import zlib

import numpy as np
import pytest

import datapipe
from tests.genome.files import write_bed, write_table
from tests.stand_ins import tfrecord_of

COUNTS = {"train": [2] * 10 + [1], "test": [3]}


def write_folder(folder, one_hot=False):
    """Gives each split's codes, targets and starts. An older folder has one-hots, and whole inputs in its BED."""
    random = np.random.default_rng(0)
    (folder / "tfrecords").mkdir(parents=True)
    statistics = {"num_targets": 3, "seq_length": 64, "pool_width": 8, "crop_bp": 16, "target_length": 4}
    (folder / "statistics.json").write_text(json.dumps(statistics | {"seq_1hot": not one_hot}))
    tracks = [{"identifier": name, "strand_pair": pair} for name, pair in (("a+", 1), ("a-", 0), ("b", 2))]
    write_table(folder / "targets.txt", tracks)
    written, lines = {}, []
    for split, counts in COUNTS.items():
        codes = random.integers(0, 5, (sum(counts), 64), np.uint8)
        targets = random.random((sum(counts), 4, 3)).astype(np.float16)
        starts = 100 + 40 * random.permutation(sum(counts))
        stored = np.eye(5, 4, dtype=np.uint8)[codes] if one_hot else codes
        records = [
            tfrecord_of({"sequence": s.tobytes(), "target": t.tobytes()}) for s, t in zip(stored, targets)
        ]
        for number, (count, end) in enumerate(zip(counts, np.cumsum(counts))):
            shard = folder / "tfrecords" / f"{split}-{number}.tfr"
            shard.write_bytes(zlib.compress(b"".join(records[end - count : end])))
        flank = 16 if one_hot else 0
        lines += [[f"chr_{split}", start - flank, start + 32 + flank, split] for start in starts]
        written[split] = codes, targets, starts
    write_bed(folder / "sequences.bed", [*lines, ["chr9", 0, 32, "valid"]])
    return written


@pytest.mark.parametrize("one_hot", [False, True])
def test_records_keep_their_values_coordinates_and_track_names(cli, tmp_path, one_hot):
    written = write_folder(tmp_path / "in", one_hot)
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


def test_a_random_holdout_of_its_overlapping_windows_gets_a_warning(cli, tmp_path):
    write_folder(tmp_path / "in")
    status, printed = cli("gen", tmp_path / "in", "-o", tmp_path / "out", "--holdout", "tuning=0.2")
    assert status == 0, printed
    assert "21 windows of train overlap" in printed


def test_records_that_cannot_be_placed_are_refused_and_can_be_imported_without_coordinates(cli, tmp_path):
    write_folder(tmp_path / "in")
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
        ("sequences.bed", lambda data: data.replace(b"\t132\t", b"\t133\t"), "spans 33 bases"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*has 3 tracks")
def test_a_damaged_folder_is_refused(cli, tmp_path, name, change, message):
    write_folder(tmp_path / "in")
    path = tmp_path / "in" / name
    if change:
        path.write_bytes(change(path.read_bytes()))
    else:
        path.unlink()
    status, printed = cli("gen", tmp_path / "in", "-o", tmp_path / "out")
    assert status == 1
    assert message in printed
