"""Every release must read the very bytes in `format-1` and `format-2`. Never write them again."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import datapipe
from datapipe import dna
from datapipe.format.manifest import FORMAT_VERSION, Manifest, read_manifest
from tests.format.handmade import assert_records_equal
from tests.support import as_numpy

FORMAT_1 = Path(__file__).with_name("format-1")
FORMAT_2 = Path(__file__).with_name("format-2")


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


@pytest.mark.parametrize(("path", "version"), [(FORMAT_1, 1), (FORMAT_2, 2)], ids=["1", "2"])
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


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["load", "stream"])
def test_tensorflow_reads_both(tf, reader):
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
