"""What a finished conversion tells its user, and `--compress`."""

import json

import numpy as np
import pytest

import datapipe
from tests.support import assert_rows_equal, column, contents, ids_of, random_reads, write_h5


@pytest.fixture(scope="module")
def tracks(tmp_path_factory):
    """A file with a sparse track, a variable-length one, noise and a label; and its values."""
    random = np.random.default_rng(0)
    values = {
        "track": (random.random((200, 2000)) < 0.01).astype(np.float32),
        "steps": [np.repeat(random.integers(0, 9, 8), n).astype(np.int32) for n in range(200)],
        "noise": random.integers(0, 256, (200, 300), np.uint8),
        "y": np.arange(200),
    }
    return write_h5(tmp_path_factory.mktemp("tracks") / "tracks.h5", values), values


def test_the_summary_suggests_compression_with_the_size_that_it_then_gives(tracks, tmp_path, cli):
    source, values = tracks
    fields = [f"{name}={name}" for name in values]
    plain = datapipe.convert(source, tmp_path / "plain", fields, quiet=True)
    small = datapipe.convert(source, tmp_path / "small", fields, compress=True, quiet=True)
    (note,) = plain["notes"]
    promised = int(note.removeprefix("With --compress the dataset would take about ").partition("%")[0])
    share = small["splits"]["train"]["bytes"] / plain["splits"]["train"]["bytes"]
    assert share < 0.1
    assert promised / 100 == pytest.approx(share, abs=0.02)
    assert small["notes"] == []

    records = datapipe.open_records(tmp_path / "small")
    assert [field.name for field in records.schema if field.compressed] == ["track", "steps"]
    for name, rows in values.items():
        assert_rows_equal(column(records, name), rows)
    assert cli("verify", tmp_path / "small", "--source")[0] == 0


def test_what_does_not_shrink_keeps_the_plain_bytes(tracks, tmp_path):
    plain = datapipe.convert(tracks[0], tmp_path / "plain", ["noise=noise"], quiet=True)
    asked = datapipe.convert(tracks[0], tmp_path / "asked", ["noise=noise"], compress=True, quiet=True)
    assert plain["notes"] == []
    assert asked["notes"] == ["No field would shrink by a tenth, so none is compressed."]
    assert contents(tmp_path / "asked") == contents(tmp_path / "plain")


def test_compression_goes_with_a_holdout_and_skipped_records(tmp_path):
    reads = [text * 20 for text in random_reads(100)["x"]]
    source = write_h5(tmp_path / "a.h5", {"x": [b"A!", *reads], "y": np.arange(-1, 100)})
    options = {"compress": True, "skip_bad_records": True, "holdout": {"valid": 0.2}, "quiet": True}
    assert datapipe.convert(source, tmp_path / "out", ["x=x,dna", "y=y"], **options)["skipped"] == 1
    records = datapipe.open_records(tmp_path / "out", ["train", "valid"])
    assert records.schema["x"].compressed
    assert sorted(column(records, "y")) == list(range(100))
    assert_rows_equal(column(records, "x"), [ids_of(reads[y]) for y in column(records, "y")])


def test_nan_and_infinity_are_counted_once_over_all_tasks_and_splits(tmp_path, cli):
    values = np.zeros((40_000, 2), np.float32)
    values[[7, 39_000], 1] = np.nan
    values[20_000] = [np.inf, -np.inf]
    values[30_000, 0] = np.nan
    source = write_h5(tmp_path / "a.h5", {"x": values})
    status, text = cli("gen", source, "-o", tmp_path / "out", "-f", "x=x", "--holdout", "valid=0.5")
    assert status == 0
    assert "x has 3 NaN and 2 infinite values" in text
    assert f"{source} row 7." in text


def test_the_groups_of_each_split_are_named_and_stay_text(tmp_path, cli):
    names = [b"chr1", b"chr2", b"chr\x1b[2J"] * 4
    source = write_h5(tmp_path / "a.h5", {"chrom": names})
    flags = ["-f", "chrom=chrom", "--group-by", "chrom", "--assign", "test=chr2"]
    text = cli("gen", source, "-o", tmp_path / "out", *flags)[1]
    assert "test has the chrom chr2." in text
    assert "\x1b" not in text
    assert "chr\\x1b[2J" in text
    summary = json.loads(cli("gen", source, "-o", tmp_path / "json", *flags, "--json")[1])
    assert {name: split["records"] for name, split in summary["splits"].items()} == {"train": 8, "test": 4}
    assert "test has the chrom chr2." in summary["notes"]


def test_long_records_decide_whether_a_field_is_compressed(tmp_path):
    datapipe.write([{"s": "ACGT" * 300_000}, {"s": "A"}], tmp_path, dna=["s"], compress=True, quiet=True)
    assert datapipe.open_records(tmp_path).schema["s"].compressed
