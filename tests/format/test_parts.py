"""Datasets that were appended to."""

import json
import pickle

import numpy as np
import pytest

import datapipe
from datapipe import DataError, UsageError
from datapipe.format.manifest import MAX_SHARDS, NextPart, read_manifest
from datapipe.format.tfds import refresh_tfds
from tests.format.handmade import MIXED, assert_records_equal, compressed, flip, mixed_records, write_part
from tests.support import contents, real_ids

SCHEMA = compressed(MIXED, "x", "track", "image", "name")
OLD, NEW, VALID = mixed_records(12), mixed_records(9, seed=1), mixed_records(4, seed=2)


@pytest.fixture
def appended(tmp_path):
    write_part(tmp_path, SCHEMA, OLD, shards=2)
    write_part(tmp_path, SCHEMA, VALID, split="valid")
    return write_part(tmp_path, SCHEMA, NEW, shards=3)


def test_new_records_follow_the_old_ones(appended, cli):
    records = datapipe.open_records(appended)
    assert_records_equal(records, OLD + NEW)
    assert_records_equal(datapipe.open_records(appended, "valid"), VALID)
    assert [records.source(11), records.source(12)] == [
        {"file": "source-0", "row": 11},
        {"file": "source-2", "row": 0},
    ]
    for window in (None, 1):
        assert sorted(real_ids(datapipe.numpy_batches(appended, batching=4, shuffle_window=window))) == [
            *range(21)
        ]
    assert cli("verify", appended) == (0, f"{appended} is sound: 25 records in 12 files.\n")


def test_an_append_changes_only_the_manifest_and_leaves_a_reader_alone(tmp_path):
    before = contents(write_part(tmp_path, MIXED, OLD, shards=2))
    records = datapipe.open_records(tmp_path)
    after = contents(write_part(tmp_path, MIXED, NEW))
    assert [name for name in before if before[name] != after[name]] == ["manifest.json"]
    assert sorted(after.keys() - before.keys()) == [
        "sources.1.json",
        "train-00002-of-00002.tfrecord",
        "train.index.1.npy",
    ]
    assert_records_equal(records, OLD)


def test_unpickled_records_are_the_same_after_an_append_and_refused_after_an_overwrite(tmp_path):
    pickled = pickle.dumps(datapipe.open_records(write_part(tmp_path, MIXED, OLD)))
    write_part(tmp_path, MIXED, NEW)
    assert_records_equal(pickle.loads(pickled), OLD)
    (tmp_path / "manifest.json").unlink()
    write_part(tmp_path, MIXED, [record | {"y": np.int64(-1)} for record in OLD])
    with pytest.raises(DataError):
        pickle.loads(pickled)[0]


@pytest.mark.parametrize("name", ["train-00003-of-00002.tfrecord", "train.index.1.npy", "sources.2.json"])
def test_verify_names_damage_in_a_later_part(appended, cli, name):
    flip(appended / name, -9)
    report = json.loads(cli("verify", appended, "--json")[1].partition("error:")[0])
    assert [problem["file"] for problem in report["problems"]] == [name]


def test_a_part_must_have_the_datasets_fields_and_fit_its_limits(appended):
    with pytest.raises(UsageError, match="fields differ"):
        write_part(appended, MIXED, NEW)
    part = NextPart.after(read_manifest(str(appended)))
    part.check_room("train", 1, MAX_SHARDS - 5)
    with pytest.raises(UsageError, match="100,000 shards"):
        part.check_room("train", 1, MAX_SHARDS - 4)


@pytest.mark.slow
def test_tfds_reads_compressed_parts_and_follows_a_further_append(tf, appended, cli):
    import tensorflow_datasets as tfds

    assert cli("export", appended, "--to", "tfds")[0] == 0
    write_part(appended, SCHEMA, VALID)
    refresh_tfds(str(appended))
    found = tfds.as_numpy(tfds.builder_from_directory(appended).as_dataset(split="train"))
    records = sorted(found, key=lambda record: record["record_id"])
    assert_records_equal([record | {"name": bytes(record["name"])} for record in records], OLD + NEW + VALID)
