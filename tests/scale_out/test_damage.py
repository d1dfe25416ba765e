"""`verify`, and readers on damaged datasets."""

import contextlib
import itertools
import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import datapipe
from datapipe import DataError, dna
from datapipe.format.framing import crc32c, first_mismatch
from datapipe.format.manifest import _checksum
from tests.support import as_numpy, convert, write_h5

SHARD, OTHER = "train-00001-of-00003.tfrecord", "train-00002-of-00003.tfrecord"
INDEX = "train.index.npy"


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    """Two datasets whose files differ only in their values, not in sizes or ids."""
    folders = []
    for start in (0, 1000):
        folder = tmp_path_factory.mktemp("pristine")
        values = {"y": np.arange(30) + start, "x": [np.arange(3) + start] * 30}
        convert(write_h5(folder / "a.h5", values), "y=y", "x=x", num_shards=3)
        folders.append(folder / "dataset")
    return folders


@pytest.fixture
def dataset(pristine, tmp_path):
    return shutil.copytree(pristine[0], tmp_path / "dataset")


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 16
    path.write_bytes(data)


def swap(first, second):
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data)


def keep(path, share):
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])


def repeat_a_record(path, _):
    data = path.read_bytes()
    size = len(data) // 10
    path.write_bytes(data[:-size] + data[-2 * size : -size])


DAMAGE = {
    "repeated record": (SHARD, "altered", repeat_a_record),
    "missing shard": (SHARD, "missing", lambda path, twin: path.unlink()),
    "cut in a record": (SHARD, "truncated", lambda path, twin: keep(path, 0.55)),
    "cut between records": (SHARD, "truncated", lambda path, twin: keep(path, 0.5)),
    "altered shard": (SHARD, "altered", lambda path, twin: flip(path, -30)),
    "swapped shards": (SHARD, "swapped", lambda path, twin: swap(path, path.with_name(OTHER))),
    "shard of another dataset": (SHARD, "altered", lambda path, twin: shutil.copy(twin / SHARD, path)),
    "missing index": (INDEX, "missing", lambda path, twin: path.unlink()),
    "altered index": (INDEX, "altered", lambda path, twin: flip(path, 300)),
    "index of another dataset": (INDEX, "altered", lambda path, twin: shutil.copy(twin / INDEX, path)),
    "altered manifest": (
        "manifest.json",
        "damaged",
        lambda path, twin: path.write_text(path.read_text().replace("int64", "float64")),
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_verify_and_every_reader_name_the_damaged_file(tf, dataset, pristine, cli, damage):
    name, word, do = DAMAGE[damage]
    assert cli("verify", dataset)[0] == 0
    do(dataset / name, pristine[1])
    status, text = cli("verify", dataset)
    assert (status, f"{name} is {word}" in text) == (1, True), text
    named = f"{name}|{OTHER}" if word == "swapped" else name
    for read in (datapipe.numpy_batches, datapipe.load, datapipe.stream):
        for window in (None, 1):
            with pytest.raises((DataError, tf.errors.OpError), match=named):
                list(read(dataset, batching=4, shuffle_window=window))


@pytest.fixture
def mapped(tmp_path):
    """Batches of a whole dataset each, that have been read until its shards were mapped into memory."""
    convert(write_h5(tmp_path / "a.h5", {"y": np.arange(3000)}), "y=y", num_shards=3)
    batches = iter(datapipe.numpy_batches(tmp_path / "dataset", batching=3000, epochs=None))
    for batch in itertools.islice(batches, 20):
        assert batch["y"].tolist() == batch["record_id"].tolist()
    if sys.platform == "linux":
        assert str(tmp_path / "dataset" / SHARD) in Path("/proc/self/maps").read_text()
    return tmp_path / "dataset" / SHARD, itertools.islice(batches, 20)


@pytest.mark.parametrize("share", [0, 0.5, 0.9999])
def test_a_shard_that_is_cut_while_it_is_read_raises(mapped, share):
    shard, batches = mapped
    os.truncate(shard, int(shard.stat().st_size * share))
    with pytest.raises(DataError, match=f"{SHARD} is truncated"):
        list(batches)


def test_a_record_that_is_altered_while_it_is_read_is_named(mapped):
    shard, batches = mapped
    row = np.load(shard.with_name(INDEX))[1500]
    with open(shard, "r+b") as file:
        file.seek(row["offset"])
        file.write(b"?")
    with pytest.raises(DataError, match=f"{SHARD} is damaged or swapped: record {row['id']},"):
        list(batches)


def test_one_pass_over_many_frames_finds_any_flipped_bit():
    random = np.random.default_rng(0)
    offsets = np.cumsum([0, 16, 40, 17, 16, 23])
    sound = random.integers(0, 256, offsets[-1], np.uint8)
    checksums = np.array([crc32c(sound[i:j].data) for i, j in itertools.pairwise(offsets)], np.uint32)
    assert first_mismatch(sound.copy(), offsets, checksums) is None
    for byte, bit in itertools.product(range(len(sound)), range(8)):
        frames = sound.copy()
        frames[byte] ^= 1 << bit
        assert first_mismatch(frames, offsets, checksums) == np.count_nonzero(offsets[1:] <= byte)


def test_readers_share_an_index_only_while_it_is_the_same(dataset, pristine):
    old = datapipe.open_records(dataset)
    assert datapipe.open_records(dataset).lengths is old.lengths
    shutil.copytree(pristine[1], dataset, dirs_exist_ok=True)
    new = datapipe.open_records(dataset)
    assert new[0]["y"] == 1000
    os.truncate(dataset / INDEX, 300)
    with pytest.raises(DataError, match=f"{INDEX} is truncated"):
        datapipe.open_records(dataset)


def test_verify_lists_every_damaged_file(dataset, cli):
    flip(dataset / SHARD, 0)
    for name in (OTHER, "sources.json"):
        (dataset / name).unlink()
    report = json.loads(cli("verify", dataset, "--json")[1].partition("error:")[0])
    assert [problem["file"] for problem in report["problems"]] == [SHARD, OTHER, "sources.json"]


def test_verify_compares_with_the_source(tmp_path, cli):
    source = write_h5(tmp_path / "a.h5", {"y": np.arange(50)}, maxshape=(None,))
    convert(source, "y=y", holdout={"valid": 0.2})
    assert cli("verify", tmp_path / "dataset", "--source")[0] == 0
    with h5py.File(source, "a") as file:
        file["y"][7] = -1
        file["y"].resize((49,))
    assert cli("verify", tmp_path / "dataset")[0] == 0
    status, text = cli("verify", tmp_path / "dataset", "--source")
    assert (status, "row 7 differs" in text, "row 49 is in the dataset" in text) == (1, True, True)


def test_a_newer_format_is_refused(dataset):
    (dataset / "manifest.json").write_text('{"format_version": 3}')
    with pytest.raises(DataError, match=r"version 3.*Upgrade datapipe"):
        datapipe.open_records(dataset)


def read_all(dataset):
    return [(record["y"], record["x"].tolist()) for record in datapipe.open_records(dataset)]


def test_no_flipped_byte_gives_wrong_data(dataset):
    expected, random, refused = read_all(dataset), np.random.default_rng(0), 0
    for name in (SHARD, INDEX, "manifest.json") * 150:
        at = random.integers((dataset / name).stat().st_size)
        flip(dataset / name, at)
        try:
            assert read_all(dataset) == expected
        except DataError:
            refused += 1
        flip(dataset / name, at)
    assert refused > 440


def places(node, path=()):
    items = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    return [path] * bool(path) + [place for key, child in items for place in places(child, (*path, key))]


def test_a_forged_manifest_or_index_is_refused_or_harmless(dataset):
    """With their checksums made right again, so that the checks behind those are reached."""
    text, index = (dataset / "manifest.json").read_text(), (dataset / INDEX).read_bytes()
    odd = [None, -1, 0, 2**62, 1e300, "../../secret", "/etc/passwd", [], {}, [2**40, 2**40], True, "object"]
    random, before, refused = np.random.default_rng(0), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, 0
    for trial in range(1200):
        body, data = json.loads(text), bytearray(index)
        del body["checksum"]
        if trial % 3:
            options = places(body)
            *parents, key = options[random.integers(len(options))]
            node = body
            for parent in parents:
                node = node[parent]
            node[key] = odd[random.integers(len(odd))]
        else:
            data[random.integers(len(data))] = random.choice([0, 1, 127, 255])
            body["splits"]["train"]["index"]["crc32c"] = crc32c(data)
        (dataset / INDEX).write_bytes(data)
        (dataset / "manifest.json").write_text(json.dumps(body | {"checksum": _checksum(body)}))
        refused += 1
        with contextlib.suppress(DataError):
            assert len(list(datapipe.open_records(dataset))) == 30
            refused -= 1
    assert refused > 600
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 200_000


def test_fuzzed_fields_parse_or_are_wrong_calls():
    from datapipe.sources.syntax import parse_field

    words = [
        *"x=,@*\\/{-1",
        "dna",
        "ACGT",
        "bin=",
        "shape=",
        "axis=",
        "follows=",
        "dtype=",
        "{split}",
        "é",
        "9" * 30,
    ]
    random, parsed = np.random.default_rng(0), 0
    for _ in range(3000):
        with contextlib.suppress(datapipe.UsageError):
            parsed += parse_field("x=" + "".join(random.choice(words, random.integers(7)))).name == "x"
    assert 500 < parsed < 3000


@pytest.mark.slow
def test_thousands_of_shards_stay_within_the_limit_on_open_files(tmp_path):
    convert(write_h5(tmp_path / "a.h5", {"y": np.arange(4000)}), "y=y", num_shards=2000)
    program = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)); import datapipe;"
        "print(sum(batch['y'].sum() for batch in datapipe.numpy_batches(sys.argv[1], batching=1000)))"
    )
    assert int(subprocess.check_output([sys.executable, "-c", program, tmp_path / "dataset"])) == sum(
        range(4000)
    )


def test_a_dataset_of_format_1_opens_whole(tf, cli):
    """Every release must read these very bytes. Never write them again."""
    path = Path(__file__).with_name("format-1")
    assert cli("verify", path)[0] == 0
    records = datapipe.open_records(path)
    assert [(dna.decode(r["x"]), r["y"].tolist(), r["q"].tolist(), r["name"]) for r in records] == [
        ("ACGTN", [0.5, 1.0], [1, 2, 3, 4, 5], b"a"),
        ("", [1.5, 2.0], [], "é".encode()),
        ("GG", [3.5, 4.0], [-1, -2], b""),
    ]
    assert (records.source(2), len(datapipe.open_records(path, "test"))) == (
        {"file": "/tmp/train.h5", "row": 3},
        1,
    )
    for read in (datapipe.load, datapipe.stream):
        (batch,) = as_numpy(read(path, batching=3))
        assert sorted(dna.decode(batch["x"])) == ["", "ACGTN", "GG"]
