"""What is particular to `stream` on our own datasets: stored forms, long records, and files that change."""

import json
import re
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

import datapipe
from datapipe import Buckets, Field, Packing, Schema, UsageError
from datapipe.reading.stream import rounds
from datapipe.reading.stream import stored as stored_module
from datapipe.transforms import ReverseComplement
from tests.format.handmade import write_part
from tests.support import as_numpy, assert_matches_source, ids_of, pieces_in, random_reads, real_ids

pytestmark = pytest.mark.filterwarnings("ignore:.* records longer than")
on_linux = pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="it reads Linux's counters")


def reads_schema(*compressed):
    fields = [
        Field("name", "text", "uint8", (None,), compressed="name" in compressed),
        Field("x", "dna", "uint8", (None,), compressed="x" in compressed),
        Field("y", "array", "int64", (), compressed="y" in compressed),
        Field("per_base", "array", "int16", (None,), follows="x", compressed="per_base" in compressed),
        Field("binned", "array", "float32", (None,), follows="x", bin=4),
        Field("own", "array", "int32", (None,), compressed="own" in compressed),
    ]
    return Schema(tuple(fields), "x")


def write_reads(folder, values, rows, schema, shards):
    records = [{name: values[name][row] for name in values} | {"x": ids_of(values["x"][row])} for row in rows]
    return write_part(folder, schema, records, shards=shards)


def write_labels(folder, label, count=400, shards=8):
    schema = Schema.of([Field("y", "array", "int64", ())])
    return write_part(folder, schema, [{"y": label}] * count, shards=shards)


@pytest.mark.parametrize(
    ("compressed", "batching"),
    [
        (("x", "y", "own"), Buckets([24, 200], [16, 4])),
        (("name", "per_base"), Packing(256, 4)),
        (("x", "y", "name"), Buckets([16, 32], [16, 8], too_long="split")),
        (("per_base",), Packing(32, 8, gap=1, too_long="split")),
    ],
    ids=["buckets", "packed", "split", "packed and split"],
)
def test_two_hosts_read_compressed_and_appended_records_once(tf, tmp_path, compressed, batching):
    values, schema = random_reads(150), reads_schema(*compressed)
    write_reads(tmp_path, values, range(100), schema, shards=3)
    write_reads(tmp_path, values, range(100, 150), schema, shards=2)
    options = {"batching": batching, "host_count": 2, "shuffle_window": 2}
    hosts = [as_numpy(datapipe.stream(tmp_path, host_index=host, **options)) for host in range(2)]
    assert [batch["x"].shape for batch in hosts[0]] == [batch["x"].shape for batch in hosts[1]]
    assert_matches_source(hosts[0] + hosts[1], values)
    pieces = [(p["record_id"], p["start"], len(p["x"])) for b in hosts[0] + hosts[1] for p in pieces_in(b)]
    step = 32 if batching.too_long == "split" else 1000
    assert sorted(pieces) == [
        (row, start, min(step, len(x) - start))
        for row, x in enumerate(values["x"])
        for start in range(0, len(x), step)
    ]


def test_a_stream_that_inflates_to_another_size_is_refused(tf, tmp_path):
    def claim_less(columns):
        columns["x"].lengths[0] -= 1

    schema = Schema.of([Field("x", "dna", "uint8", (None,), compressed=True)])
    write_part(tmp_path, schema, [{"x": np.ones(50, np.uint8)}] * 4, forge=claim_less)
    with pytest.raises(tf.errors.InvalidArgumentError, match="x does not inflate to its stated size"):
        list(datapipe.stream(tmp_path, batching=4))


def test_each_window_gets_the_draw_that_the_planned_readers_give_it(tf, tmp_path):
    write_part(tmp_path, Schema.of([Field("x", "dna", "uint8", (None,))]), [{"x": np.ones(800, np.uint8)}])
    options = {"batching": Buckets([8], [100], too_long="split"), "transforms": [ReverseComplement()]}
    turned = []
    for read in (datapipe.stream, datapipe.numpy_batches):
        (batch,) = as_numpy(read(tmp_path, **options))
        turned.append(set(batch["record_offset"][batch["x"][:, 0] == 4].tolist()))
    assert turned[0] == turned[1] and 30 < len(turned[0]) < 70


def counter_of(file, name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self", file).read_text())[1])


@on_linux
@pytest.mark.parametrize(("too_long", "others"), [("split", 0), ("split", 300), ("crop", 0)])
def test_a_chromosome_is_read_once_and_held_once(tf, tmp_path, too_long, others):
    size, window = 80_000_000, 1 << 16
    chromosome = np.random.default_rng(0).integers(1, 5, size, np.uint8)
    records = [{"x": chromosome}, *[{"x": chromosome[:100]}] * others]
    write_part(tmp_path, Schema.of([Field("x", "dna", "uint8", (None,))]), records)
    read_before = counter_of("io", "rchar")
    dataset = datapipe.stream(tmp_path, batching=Buckets([128, window], [64, 4], too_long=too_long))
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    memory_before = counter_of("status", "VmRSS")
    positions = 0
    for batch in dataset.as_numpy_iterator():
        for x, length, start in zip(batch["x"], batch["x_length"], batch["record_offset"]):
            assert np.array_equal(x[:length], chromosome[start : start + length])
            positions += length
    assert positions == (size + 100 * others if too_long == "split" else window)
    assert (counter_of("status", "VmHWM") - memory_before) * 1024 < 1.9 * size
    assert counter_of("io", "rchar") - read_before < 1.5 * size


@on_linux
def test_a_shard_of_many_rounds_is_read_once(tf, tmp_path, monkeypatch):
    monkeypatch.setattr(stored_module, "_MOST_ROUND_BYTES", 200_000)
    schema = Schema.of([Field("x", "array", "uint8", (10_000,))])
    write_part(tmp_path, schema, [{"x": np.full(10_000, row % 256)} for row in range(400)])
    dataset = datapipe.stream(tmp_path, batching=16)
    before = counter_of("io", "rchar")
    assert sorted(real_ids(dataset)) == list(range(400))
    assert counter_of("io", "rchar") - before < 1.5 * 4_000_000


def flip_a_late_byte(path):
    data = bytearray(path.read_bytes())
    data[-20] ^= 1
    path.write_bytes(data)


def test_a_shard_that_goes_wrong_later_is_named(tf, tmp_path):
    write_labels(tmp_path, 1)
    dataset = datapipe.stream(tmp_path, batching=4)
    shard, other = sorted(tmp_path.glob("*.tfrecord"))[3:5]
    sound = shard.read_bytes()
    for harm in (
        Path.unlink,
        flip_a_late_byte,
        lambda path: path.write_bytes(sound[: len(sound) // 2]),
        lambda path: shutil.copy(other, path),
    ):
        harm(shard)
        with pytest.raises(
            tf.errors.InvalidArgumentError, match=f"{shard.name} is damaged.*cannot see this path"
        ):
            list(dataset)
        shard.write_bytes(sound)
    assert len(real_ids(dataset)) == 400
    shutil.rmtree(tmp_path)
    with pytest.raises(
        tf.errors.InvalidArgumentError, match=r"\.tfrecord is damaged, truncated or out of reach"
    ):
        list(dataset)


def test_appending_leaves_a_running_stream_alone_and_overwriting_ends_it(tf, tmp_path):
    def write(label, **options):
        datapipe.write({"y": np.full(2000, label)}, tmp_path, num_shards=20, quiet=True, **options)

    write(1)
    dataset = datapipe.stream(tmp_path, batching=4)
    write(2, append=True)
    assert np.concatenate([batch["y"] for batch in dataset]).tolist() == [1] * 2000
    batches = dataset.as_numpy_iterator()
    labels = set(next(batches)["y"])
    write(3, overwrite=True)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"of-00020.tfrecord is no longer.*overwritten"):
        for batch in batches:
            labels.update(batch["y"])
    assert labels == {1}


def test_open_records_are_read_and_a_view_is_refused_with_the_way_out(tf, reads):
    records = datapipe.open_records(reads[0])
    dataset = datapipe.stream(records, batching=Buckets([24, 200], [64, 16], top_up=True), fields=["y"])
    assert sorted(real_ids(dataset)) == list(range(600))
    for arguments in ([records.select([1, 2])], [datapipe.mix([records, records])]):
        with pytest.raises(UsageError, match=r"datapipe\.write"):
            datapipe.stream(*arguments, batching=8)


@pytest.mark.parametrize(
    ("content", "is_usable"),
    [
        ({"type": "external_account"}, False),
        ({"type": "impersonated_service_account", "source_credentials": {"refresh_token": ""}}, False),
        ({"type": "authorized_user", "refresh_token": ""}, True),
        ({"type": "service_account", "private_key": ""}, True),
    ],
)
def test_credentials_that_tensorflow_cannot_use_are_named(tmp_path, monkeypatch, content, is_usable):
    (tmp_path / "made-up.json").write_text(json.dumps(content))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "made-up.json"))
    with warnings.catch_warnings(record=True, action="always") as caught:
        rounds.warn_of_unusable_credentials("/a/local/dataset")
        rounds.warn_of_unusable_credentials("gs://bucket/reads")
    assert [content["type"] in str(warning.message) for warning in caught] == ([] if is_usable else [True])
