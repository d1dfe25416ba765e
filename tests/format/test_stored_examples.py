"""Every release must read the very bytes in the folders `format-*`. Never write them again."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import datapipe
from datapipe import dna
from datapipe.format.framing import crc32c
from datapipe.format.manifest import FORMAT_VERSION, Manifest, read_manifest
from tests.format.handmade import assert_records_equal
from tests.support import as_numpy, write_h5

FORMAT_1 = Path(__file__).with_name("format-1")
FORMAT_2 = Path(__file__).with_name("format-2")
FORMAT_3 = Path(__file__).with_name("format-3")
SERIES = Path(__file__).with_name("format-3-series")
EXTRACTS = Path(__file__).with_name("format-3-extracts")
GENOME = Path(__file__).with_name("format-3-genome")


def format_2_record(number):
    """Records 0 to 2 were written to train, 3 and 4 were appended to it, and 5 was appended as test."""
    return {
        "sequence": ((np.arange(16) + number) % 5 + 1).astype(np.uint8),
        "targets": (np.arange(12).reshape(4, 3) / 2 + number).astype(np.float16),
        "protein": (np.arange(number) % 3 + 1).astype(np.uint8),
        "scores": np.arange(-2, number, dtype=np.int16),
        "label": np.int32(10 * number),
        "name": "é".encode() * number,
    }


def format_3_record(number):
    """Records 0 to 2 were written to train, and 3 and 4 were appended to it."""
    image = np.zeros((4, 3), np.int16)
    image[:number, :2] = number
    return {
        "image": image,
        "image_shape": np.array([number, 2], np.int32),
        "targets": np.array([[number, 0.5]], np.float32),
        "time": np.int64(86400 * number),
    }


@pytest.mark.parametrize(
    ("path", "version"),
    [(FORMAT_1, 1), (FORMAT_2, 2), (FORMAT_3, 3), (SERIES, 3), (GENOME, 3), (EXTRACTS, 3)],
    ids=["1", "2", "3", "series", "genome", "extracts"],
)
def test_it_is_sound_and_its_manifest_survives_being_written_in_the_newest_version(path, version, cli):
    manifest = read_manifest(str(path))
    assert manifest.version == version
    assert Manifest.decode(manifest.encode(), "rewritten") == replace(manifest, version=FORMAT_VERSION)
    assert cli("verify", path)[0] == 0


def test_format_1_opens_whole():
    records = datapipe.open_records(FORMAT_1)
    assert [(dna.decode(r["x"]), r["y"].tolist(), r["q"].tolist(), r["name"]) for r in records] == [
        ("ACGTN", [0.5, 1.0], [1, 2, 3, 4, 5], b"a"),
        ("", [1.5, 2.0], [], "é".encode()),
        ("GG", [3.5, 4.0], [-1, -2], b""),
    ]
    assert records.source(2) == {"file": "/tmp/train.h5", "row": 3}
    assert len(datapipe.open_records(FORMAT_1, "test")) == 1


def test_format_2_opens_whole():
    records = datapipe.open_records(FORMAT_2)
    assert_records_equal(records, [format_2_record(number) for number in range(5)])
    assert_records_equal(datapipe.open_records(FORMAT_2, "test"), [format_2_record(5)])
    targets = records.schema["targets"]
    assert (targets.crop, targets.margin, targets.compressed) == (4, 2, True)
    assert (targets.tracks, targets.strand_pairs) == (("a+", "a-", "b"), (1, 0, 2))
    assert records.schema["protein"].alphabet == "ACD"


def test_format_3_opens_whole():
    records = datapipe.open_records(FORMAT_3)
    assert_records_equal(records, [format_3_record(number) for number in range(5)])
    schema = records.schema
    assert (schema["image"].sizes, schema["targets"].scaling) == ("image_shape", ("sum", "mean"))
    assert schema["time"].time_dtype == "datetime64[s]"
    assert [part.made.seed for part in read_manifest(str(FORMAT_3)).parts] == [1, 2]


def test_the_extracts_of_format_3_serve_without_the_shards(tmp_path):
    """Record `n` has `40 * (n + 1)` rows of `[n, 2.5]`. Record 3 was appended."""
    shutil.copytree(EXTRACTS, tmp_path / "copy", ignore=shutil.ignore_patterns("*.tfrecord"))
    records = datapipe.open_records(tmp_path / "copy")
    assert records.column("label").tolist() == [0, 1, 2, 3]
    assert records.column("name").tolist() == ["", "é", "éé", "ééé"]
    found = records.statistics("x")
    np.testing.assert_allclose([found.mean, found.std, found.max], [[2, 2.5], [1, 0], [3, 2.5]])


def test_series_of_format_3_open_whole():
    """north has 1,500 steps, of which the last 300 are held out. south has 6, and was appended."""
    x = (np.arange(1500) // 100).astype(np.int64)
    train, valid = (datapipe.open_records(SERIES, split) for split in ("train", "valid"))
    assert train.lengths.tolist() == [768, 432, 6]
    assert np.concatenate(train.column("x")).tolist() == [*x[:1200], *range(6)]
    windows = valid.windows(150)
    assert windows.column("start").tolist() == [1200, 1350]
    assert windows.column("x").tolist() == x[1200:].reshape(2, 150).tolist()
    assert windows.column("y").tolist() == (-x[1200::3]).reshape(2, 50).tolist()


def test_a_genome_of_format_3_opens_whole():
    """chr1 has 12 N from 8 on, and a track of 1 from 2 to 6. chr2 forms test."""
    windows = datapipe.open_records(GENOME).windows(8, crop=2)
    assert windows.column("start").tolist() == [0, 4, 20]
    assert dna.decode(windows.column("sequence")) == ["NNACGTAC", "GTACGTNN", "NNTTGGCN"]
    assert windows.column("targets").tolist() == [[[2]], [[2]], [[0]]]
    assert dna.decode(datapipe.open_records(GENOME, "test")[0]["sequence"]) == "GATTACA"


def write_manifest_of_version_2(folder, made):
    """For a dataset of one part, as docs/format.md describes that version."""
    new = json.loads((folder / "manifest.json").read_text())
    for field in new["schema"]["fields"]:
        del field["sizes"], field["scaling"], field["time_dtype"]
    for split in new["splits"].values():
        (split["index"],) = split.pop("indexes")
    body = {key: new[key] for key in ("format", "schema", "counts", "splits")}
    body |= {"format_version": 2, "sources": new["parts"][0]["sources"], "skipped": None, "made": made}
    checksum = crc32c(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())
    (folder / "manifest.json").write_text(json.dumps(body | {"checksum": checksum}))


def test_a_padded_field_of_format_2_gets_its_sizes_and_takes_an_append(tmp_path, cli):
    first, second = (
        str(
            write_h5(tmp_path / f"{rows}.h5", {"a/x": np.ones((rows, 2), "i2"), "b/x": np.ones((1, 3), "i2")})
        )
        for rows in (2, 3)
    )
    out, fields = tmp_path / "out", ["x=*/x,pad=4x4"]
    datapipe.convert(first, out, fields, quiet=True)
    settings = {
        "datapipe": "0.1.0",
        "num_shards": None,
        "seed": 0,
        "shuffle": True,
        "holdout": {},
        "group_by": None,
    }
    write_manifest_of_version_2(out, settings | {"fields": fields, "inputs": [[first, "train"]]})
    assert datapipe.open_records(out).schema["x"].sizes == "x_shape"
    assert cli("verify", out, "--source")[0] == 0
    with pytest.raises(datapipe.UsageError, match="is already in"):
        datapipe.convert(first, out, append=True, quiet=True)
    datapipe.convert(second, out, append=True, quiet=True)
    assert datapipe.open_records(out).column("x_shape").tolist() == [[2, 2], [1, 3], [3, 2], [1, 3]]
    assert cli("verify", out, "--source")[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["load", "stream"])
def test_tensorflow_reads_the_earlier_formats(tf, reader):
    read = getattr(datapipe, reader)
    (batch,) = as_numpy(read(FORMAT_1, batching=3))
    assert sorted(dna.decode(batch["x"])) == ["", "ACGTN", "GG"]
    (batch,) = as_numpy(read(FORMAT_2, batching=5))
    assert sorted(batch["record_id"]) == [0, 1, 2, 3, 4]
    for row, number in enumerate(batch["record_id"]):
        record = format_2_record(number)
        assert batch["sequence"][row].tolist() == record["sequence"][2:-2].tolist()
        assert batch["targets"][row].tolist() == record["targets"][1:-1].tolist()
        assert batch["protein"][row, :number].tolist() == record["protein"].tolist()
        assert batch["name"][row] == record["name"]
