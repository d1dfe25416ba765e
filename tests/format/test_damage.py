"""`verify`, and readers on damaged datasets."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest

import datapipe
from datapipe import DataError, Packing, UsageError
from datapipe.format.framing import crc32c, first_mismatch
from datapipe.format.manifest import _checksum, read_manifest
from datapipe.format.schema import Field, Schema
from datapipe.format.verify import find_damage
from datapipe.transforms import OneHot, ReverseComplement, Shift
from tests.format.handmade import MIXED, compressed, flip, mixed_records, write_part
from tests.support import convert, write_h5

SHARD, OTHER = "train-00001-of-00003.tfrecord", "train-00002-of-00003.tfrecord"
INDEX = "train.index.npy"
Y = Field("y", "array", "int64", ())


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    """Two datasets whose files differ only in their values, not in sizes or ids."""
    schema = Schema.of([Y, Field("x", "array", "int64", (None,))])
    folders = []
    for start in (0, 1000):
        records = [{"y": start + number, "x": np.arange(3) + start} for number in range(30)]
        folders.append(write_part(tmp_path_factory.mktemp("pristine"), schema, records, shards=3))
    return folders


@pytest.fixture
def dataset(pristine, tmp_path):
    return shutil.copytree(pristine[0], tmp_path / "dataset")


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


@pytest.fixture(params=DAMAGE)
def damaged(request, dataset, pristine):
    """The damaged file's name, the word for its damage, and a pattern for the files that a reader may name."""
    name, word, do = DAMAGE[request.param]
    do(dataset / name, pristine[1])
    return name, word, f"{name}|{OTHER}" if word == "swapped" else name


def test_verify_and_the_numpy_reader_name_the_damaged_file(dataset, pristine, damaged, cli):
    name, word, named = damaged
    assert cli("verify", pristine[0])[0] == 0
    status, text = cli("verify", dataset)
    assert (status, f"{name} is {word}" in text) == (1, True), text
    for window in (None, 1):
        with pytest.raises(DataError, match=named):
            list(datapipe.numpy_batches(dataset, batching=4, shuffle_window=window))


@pytest.mark.slow
def test_tensorflows_readers_name_the_damaged_file(tf, dataset, damaged):
    for read, window in itertools.product((datapipe.load, datapipe.stream), (None, 1)):
        with pytest.raises((DataError, tf.errors.OpError), match=damaged[2]):
            list(read(dataset, batching=4, shuffle_window=window))


@pytest.fixture
def mapped(tmp_path):
    """Batches of a whole dataset each, that have been read until its shards were mapped into memory."""
    write_part(tmp_path / "dataset", Schema.of([Y]), [{"y": y} for y in range(3000)], shards=3)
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


@pytest.mark.slow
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
    (dataset / "manifest.json").write_text('{"format_version": 4}')
    with pytest.raises(DataError, match=r"version 3.*Upgrade datapipe"):
        datapipe.open_records(dataset)


@pytest.fixture(params=[1, 2], ids=["format 1", "format 2"])
def mixed(request, tmp_path):
    """A dataset with every kind of field. In format 2 it is compressed and was appended to."""
    schema = MIXED if request.param == 1 else compressed(MIXED, "x", "image")
    for part in range(request.param):
        write_part(tmp_path, schema, mixed_records(6, seed=part, longest=24), shards=3)
    return tmp_path


def read_all(dataset):
    """Every value with its type, without the names of the fields."""
    records = datapipe.open_records(dataset)
    arrays = [np.asarray(value) for record in records for value in record.values()]
    return [(array.dtype, array.shape, array.tobytes()) for array in arrays]


def test_no_flipped_byte_gives_wrong_data(mixed):
    expected = read_all(mixed)
    random = np.random.default_rng(0)
    for name in (SHARD, INDEX, "manifest.json") * 60:
        at = random.integers((mixed / name).stat().st_size)
        flip(mixed / name, at)
        with pytest.raises(DataError):
            read_all(mixed)
        flip(mixed / name, at)
    assert read_all(mixed) == expected


def places(node, path=()):
    """The path of keys to each value in some JSON."""
    if path:
        yield path
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield from places(node[key], (*path, key))


def forgeries(manifest, index):
    """Pairs of a manifest and an index, each with one odd value, and with checksums that are right again."""
    odd = [None, -1, 0, 2**62, 1e300, "../elsewhere", "/elsewhere", [], {}, [2**40, 2**40], True, "object"]
    random = np.random.default_rng(0)
    sound = {key: value for key, value in json.loads(manifest).items() if key != "checksum"}
    options = list(places(sound))
    for trial in range(450):
        body, data = json.loads(json.dumps(sound)), bytearray(index)
        if trial % 3:
            *parents, key = options[random.integers(len(options))]
            node = body
            for parent in parents:
                node = node[parent]
            node[key] = odd[random.integers(len(odd))]
        else:
            data[random.integers(len(data))] = random.choice([0, 1, 127, 255])
            body["splits"]["train"]["indexes"][0]["crc32c"] = crc32c(data)
        yield json.dumps(body | {"checksum": _checksum(body)}), data


@pytest.mark.slow
def test_a_forged_manifest_or_index_is_refused_or_gives_the_same_values_in_little_memory(mixed):
    expected = read_all(mixed)
    refused = 0
    tracemalloc.start()
    try:
        for manifest, index in forgeries((mixed / "manifest.json").read_text(), (mixed / INDEX).read_bytes()):
            (mixed / "manifest.json").write_text(manifest)
            (mixed / INDEX).write_bytes(index)
            try:
                assert read_all(mixed) == expected, manifest
            except DataError:
                refused += 1
                with contextlib.suppress(DataError):
                    assert list(find_damage(str(mixed), read_manifest(str(mixed)))), "verify finds nothing"
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert refused > 250
    assert peak < 20 << 20


def augmented_batches(dataset):
    steps = [ReverseComplement(keep=["image"]), Shift(3), OneHot()]
    readers = [datapipe.numpy_batches(dataset, batching=b, transforms=steps) for b in (16, Packing(128, 4))]
    return [{key: values.tolist() for key, values in batch.items()} for batch in itertools.chain(*readers)]


def test_fuzzed_shards_and_indexes_give_an_error_or_the_same_batches(mixed):
    """The index has a right checksum again, so that its numbers get as far as they can."""
    expected, random, refused = augmented_batches(mixed), np.random.default_rng(0), 0
    sound = {name: (mixed / name).read_bytes() for name in (SHARD, INDEX, "manifest.json")}
    for name in (SHARD, INDEX) * 40:
        data = bytearray(sound[name])
        at = random.integers(len(data))
        data[at : at + 4] = random.choice([0, 1, 127, 255], len(data[at : at + 4])).astype(np.uint8).tobytes()
        (mixed / name).write_bytes(data[: None if random.random() < 0.8 else at])
        body = {key: value for key, value in json.loads(sound["manifest.json"]).items() if key != "checksum"}
        body["splits"]["train"]["indexes"][0]["crc32c"] = crc32c((mixed / INDEX).read_bytes())
        (mixed / "manifest.json").write_text(json.dumps(body | {"checksum": _checksum(body)}))
        try:
            assert augmented_batches(mixed) == expected
        except (DataError, UsageError):  # a forged length may not suit the batching
            refused += 1
        (mixed / name).write_bytes(sound[name])
    assert refused > 60


@pytest.mark.slow
def test_the_kernel_passes_these_tests_with_bounds_checks_and_no_folder_for_its_cache():
    """With this locator alone, Numba finds no place for a module that is not in a zip file."""
    settings = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_LOCATOR_CLASSES": "ZipCacheLocator"}
    chosen = "fuzzed_shards or while_it_is_read or numpy_reader"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", chosen]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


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
def test_many_shards_stay_within_the_limit_on_open_files(tmp_path):
    write_part(tmp_path / "dataset", Schema.of([Y]), [{"y": y} for y in range(1200)], shards=600)
    program = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)); import datapipe;"
        "print(sum(batch['y'].sum() for batch in datapipe.numpy_batches(sys.argv[1], batching=1000)))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path / "dataset"])
    assert int(printed) == sum(range(1200))
