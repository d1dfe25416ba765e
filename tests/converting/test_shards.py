import json
import os
import subprocess

import numpy as np
import pytest

import datapipe
from datapipe.beam_jobs.job import Limits
from datapipe.beam_jobs.stages import shards
from datapipe.sources.source import Source
from datapipe.storage.store import LocalStore
from tests.converting.jobs import around, run_job
from tests.support import DATAPIPE, column, contents, convert, ids_of, random_reads, write_h5


def stored_ids(folder, split="train"):
    return np.load(folder / f"{split}.index.npy", allow_pickle=False)["id"]


@pytest.mark.slow
def test_tensorflow_reads_the_shards_without_us(tf, reads):
    path, values = reads
    files = sorted(map(str, path.glob("train-*")))
    assert [os.path.basename(file) for file in files] == [f"train-{i:05}-of-00005.tfrecord" for i in range(5)]
    ids = []
    for serialized in tf.data.TFRecordDataset(files).as_numpy_iterator():
        features = tf.train.Example.FromString(serialized).features.feature
        (row,) = features.pop("record_id").int64_list.value
        ids.append(row)
        expected = {name: np.asarray(rows[row]).tobytes() for name, rows in values.items()}
        expected["x"] = ids_of(values["x"][row]).tobytes()
        assert {name: list(feature.bytes_list.value) for name, feature in features.items()} == {
            name: [data] for name, data in expected.items()
        }
    assert ids == stored_ids(path).tolist()
    assert sorted(ids) == list(range(600))


def test_the_shuffle_is_global_seeded_and_even(tmp_path):
    source = write_h5(tmp_path / "sorted.h5", {"y": np.arange(10_003)})
    orders = []
    for seed in (0, 1):
        assert column(convert(source, "y=y", num_shards=10, seed=seed), "y") == list(range(10_003))
        orders.append(stored_ids(tmp_path / "dataset").astype(int))
        assert abs(np.corrcoef(orders[-1], np.arange(10_003))[0, 1]) < 0.04
        assert np.diff(np.sort(orders[-1][:1000])).max() < 120
    assert abs(np.corrcoef(*orders)[0, 1]) < 0.04
    manifest = json.loads((tmp_path / "dataset/manifest.json").read_text())
    assert {shard["records"] for shard in manifest["splits"]["train"]["shards"]} == {1000, 1001}


def test_no_shard_is_empty(tmp_path):
    convert(write_h5(tmp_path / "few.h5", {"y": [1, 2, 3]}), "y=y", num_shards=8)
    assert len(list(tmp_path.glob("dataset/*.tfrecord"))) == 3
    assert [shards.shard_count(10**6, size, None) for size in (10**6, 10**8, 10**10)] == [1, 8, 80]


def test_on_one_machine_the_runs_shrink_as_the_shards_grow(tmp_path):
    out, sizes = tmp_path / "out", []

    def measuring(step, job, number):
        counts = step(job, number)
        sizes.append(sum(path.stat().st_size for path in out.rglob("*") if path.is_file()))
        return counts

    source = write_h5(tmp_path / "wide.h5", {"y": np.arange(1 << 20, dtype=np.float32).reshape(-1, 256)})
    summary = run_job(source, out, num_shards=16, stages=around("WriteShards", measuring))
    assert max(sizes) < 1.25 * summary["splits"]["train"]["bytes"]


@pytest.mark.parametrize("shuffle", [True, False])
def test_the_bytes_depend_on_neither_tasks_nor_spills_nor_blocks_nor_regrouping(
    tmp_path, monkeypatch, shuffle
):
    files = [write_h5(tmp_path / f"{seed}.h5", random_reads(100, seed)) for seed in range(5)]
    regrouped = []
    stages = around("Regroup", lambda step, *where: regrouped.append(step(*where)))

    def run(limits):
        options = {"num_shards": 3, "shuffle": shuffle, "holdout": {"valid": 0.1}, "overwrite": True}
        run_job(files, tmp_path / "out", ["x=x,dna", "own=own"], stages=stages, limits=limits, **options)
        return contents(tmp_path / "out")

    expected = run(Limits())
    assert shuffle != (stored_ids(tmp_path / "out").tolist() == list(range(450)))
    assert run(Limits(spill_bytes=1, most_block_bytes=3000)) == expected
    assert not regrouped
    monkeypatch.setattr(Source, "task_bytes", 8000)
    assert run(Limits(most_runs=4)) == expected
    assert sum(counts.records for counts in regrouped) == (500 if shuffle else 0)


def test_the_disk_is_told_in_advance_of_what_is_read_from_the_runs(tmp_path, monkeypatch):
    source = write_h5(tmp_path / "a.h5", {"y": np.arange(40_000).reshape(2000, 20)})
    announced, sizes = [], {True: 0, False: 0}
    read_into = LocalStore.read_into

    def reading(store, path, start, target):
        if start:  # a run's directory is at 0
            expected = any(start in span and start + len(target) <= span.stop for span in announced)
            sizes[expected] += len(target)
        return read_into(store, path, start, target)

    monkeypatch.setattr(LocalStore, "read_into", reading)
    monkeypatch.setattr(LocalStore, "expect", lambda _store, _path, ranges: announced.extend(ranges))
    run_job(source, tmp_path / "out", num_shards=3, limits=Limits(most_block_bytes=3000))
    assert sizes[True] > 0.8 * (sizes[True] + sizes[False]) > 0.8 * 40_000 * 8
    assert sum(map(len, announced)) <= sizes[True] + sizes[False]


@pytest.mark.slow
def test_any_number_of_workers_gives_the_same_bytes_and_no_noise(tmp_path):
    source = write_h5(tmp_path / "wide.h5", {"x": np.random.default_rng(0).random((3000, 400))})
    convert(source, "x=x", num_shards=5)
    flags = ["-f", "x=x", "--num-shards", "5", "--workers", "3"]
    command = [*DATAPIPE, "gen", source, "-o", tmp_path / "out", *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert contents(tmp_path / "out") == contents(tmp_path / "dataset")
    assert "3,000 written" in done.stdout
    assert all(
        line.startswith(("Reading: ", "Writing shards: ", "Moving shards: "))
        for line in done.stderr.splitlines()
    )


def test_files_globs_and_splits_make_one_dataset_in_natural_order(tmp_path):
    for split, number in (("a", 10), ("a", 2), ("b", 1)):
        write_h5(tmp_path / f"{split}-{number}.h5", {"y": [number] * 2})
    records = convert(tmp_path / "{split}-*.h5", "y=y", splits=["a", "b"], split="a")
    assert column(records, "y") == [2, 2, 10, 10]
    assert records.source(3) == {"file": str(tmp_path / "a-10.h5"), "row": 1}
    assert column(datapipe.open_records(tmp_path / "dataset", "b"), "y") == [1, 1]


def test_skipped_records_are_counted_listed_and_leave_no_gap(tmp_path, cli):
    source = write_h5(tmp_path / "reads.h5", {"s": [b"AC", b"AEC", b"GR", b"!", b"T"], "y": np.arange(5)})
    flags = ["-f", "s=s,dna", "-f", "y=y", "--skip-bad-records", "--json"]
    summary = json.loads(cli("gen", source, "-o", tmp_path / "out", *flags)[1])
    assert (summary["read"], summary["written"], summary["skipped"]) == (5, 3, 2)
    assert column(datapipe.open_records(tmp_path / "out"), "y") == [0, 2, 4]
    listed = [json.loads(line) for line in (tmp_path / "out/skipped.jsonl").read_text().splitlines()]
    assert [(entry["row"], entry["field"], entry["reason"]) for entry in listed] == [
        (1, "s", "'E' at position 1 is not a base"),
        (3, "s", "'!' at position 0 is not a base"),
    ]
    assert cli("verify", tmp_path / "out", "--source")[0] == 0


def test_holdout_is_exact_seeded_and_keeps_groups_together(tmp_path):
    chromosomes = [f"chr{row % 20}".encode() for row in range(1000)]
    source = write_h5(tmp_path / "all.h5", {"y": np.arange(1000), "chromosome": chromosomes})

    def splits(**options):
        convert(source, "y=y", "c=chromosome", holdout=["valid=0.05", "test=0.1"], **options)
        found = [
            column(datapipe.open_records(tmp_path / "dataset", name), "y")
            for name in ("train", "valid", "test")
        ]
        assert [len(rows) for rows in found] == [850, 50, 100]
        assert sorted(row for rows in found for row in rows) == list(range(1000))
        assert all(rows == sorted(rows) for rows in found)
        return found

    assert splits() == splits() != splits(seed=1)
    assert [len({row % 20 for row in rows}) for rows in splits(group_by="c")] == [17, 1, 2]


def test_the_length_field_can_be_named(tmp_path):
    source = write_h5(tmp_path / "two.h5", {"n": [b"name"], "a": [np.ones(3)], "b": [np.ones(5)]})
    assert convert(source, "n=n", "a=a", "b=b").lengths.tolist() == [3]
    assert convert(source, "n=n", "a=a", "b=b", length_field="b").lengths.tolist() == [5]
