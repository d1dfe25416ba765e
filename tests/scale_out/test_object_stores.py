import json
import multiprocessing
import os
import socket
import time

import h5py
import numpy as np
import pytest

import datapipe
from datapipe import Buckets, Packing, storage
from datapipe.storage import store_for
from tests.format.handmade import MIXED, assert_records_equal, compressed, mixed_records, write_part
from tests.support import assert_batches_equal, contents, convert, real_ids, write_h5

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(300), 0.8, 20_000).clip(20, 4096).astype(int)
    letters = random.choice(np.frombuffer(b"ACGT", "u1"), lengths.sum())
    reads = [read.tobytes() for read in np.split(letters, np.cumsum(lengths)[:-1])]
    path = write_h5(tmp_path_factory.mktemp("source") / "reads.h5", {"x": reads})
    with h5py.File(path, "a") as file:
        file.create_dataset("y", data=random.random((20_000, 8)), chunks=(500, 8), compression="gzip")
    convert(path, "x=x,dna", "y=y", num_shards=16)
    return path


def upload(path, url):
    store_for(url).write(url, path.read_bytes())
    return url


def download(url):
    return {name: store_for(url).read(f"{url}/{name}") for name in store_for(url).names(url)}


def records_only(files):
    return {name: data for name, data in files.items() if not name.endswith(".json")}


@pytest.mark.parametrize(("cloud", "workers"), [("gs", 2), ("s3", None)], indirect=["cloud"])
def test_converting_fetches_the_source_about_once_and_gives_the_local_bytes(cloud, source, cli, workers):
    upload(source, f"{cloud.url}/in/reads.h5")
    out = f"{cloud.url}/out"
    datapipe.convert(
        f"{cloud.url}/in/*.h5", out, ["x=x,dna", "y=y"], num_shards=16, workers=workers, quiet=True
    )
    assert 0.95 <= sum(cloud.fetched("")) / source.stat().st_size <= 1.45
    assert records_only(download(out)) == records_only(contents(source.with_name("dataset")))
    for command in (("verify", out, "--source"), ("inspect", out), ("inspect", f"{cloud.url}/in/reads.h5")):
        assert cli(*command)[0] == 0


@pytest.mark.parametrize(("cloud", "packed"), [("gs", False), ("s3", True)], indirect=["cloud"])
def test_with_a_window_all_hosts_together_fetch_each_byte_once_in_large_reads(tf, cloud, source, packed):
    local, remote = source.with_name("dataset"), f"{cloud.url}/dataset"
    for file in local.iterdir():
        upload(file, f"{remote}/{file.name}")
    batching = (
        Packing(4096, 8)
        if packed
        else Buckets.fit(datapipe.open_records(local).lengths, batch_multiple=4, top_up=False)
    )
    options = {"batching": batching, "shuffle_window": 2, "host_count": 4}
    hosts = [list(datapipe.load(remote, host_index=host, **options).as_numpy_iterator()) for host in range(4)]
    reads = cloud.fetched(".tfrecord")
    assert sum(reads) == sum(file.stat().st_size for file in local.glob("*.tfrecord"))
    assert len(reads) <= 24
    assert sorted(real_ids([batch for host in hosts for batch in host])) == list(range(20_000))
    assert_batches_equal(hosts[1], list(datapipe.numpy_batches(local, host_index=1, **options)))
    with pytest.warns(UserWarning, match="shuffle_window"):
        assert len(real_ids([next(datapipe.numpy_batches(remote, batching=2, shuffle_window=None))])) == 2


@pytest.mark.parametrize("kind", ["records", "windows"])
@pytest.mark.parametrize("loader", ["ours", "theirs"])
def test_all_workers_of_a_host_together_download_an_epoch_once(s3, source, tmp_path, kind, loader):
    torch = pytest.importorskip("torch")
    local, remote = source.with_name("dataset"), f"{s3.url}/dataset"
    if kind == "windows":
        local = tmp_path
        datapipe.write({"x": np.arange(1 << 19, dtype=np.float32)}, local, series=True, quiet=True)
    for file in local.iterdir():
        upload(file, f"{remote}/{file.name}")
    records = datapipe.open_records(remote)
    if kind == "windows":
        records = records.windows(64, stride=32)
    batches = datapipe.torch_batches(records, batching=512, workers=2 if loader == "ours" else 0)
    if loader == "theirs":
        batches = torch.utils.data.DataLoader(batches, batch_size=None, num_workers=2)
    ids = torch.cat([batch["record_id"] for batch in batches])
    assert sorted(ids.tolist()) == list(range(len(records)))
    size = sum(file.stat().st_size for file in local.glob("*.tfrecord"))
    assert size <= sum(s3.fetched(".tfrecord")) <= 1.01 * size


def test_a_compressed_and_appended_dataset_is_read_in_a_forked_child_and_verified(cloud, tmp_path, cli):
    records, url = mixed_records(30), f"{cloud.url}/dataset"
    for part in (records[:20], records[20:]):
        write_part(tmp_path, compressed(MIXED, "x", "image"), part, shards=2)
    for file in tmp_path.iterdir():
        upload(file, f"{url}/{file.name}")
    assert_records_equal(datapipe.open_records(url), records)
    expected = list(datapipe.numpy_batches(tmp_path, batching=4, shuffle_window=1))
    batches = datapipe.numpy_batches(url, batching=4, shuffle_window=1)
    batches[0]  # the parent has connections, and requests under way
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_batches_equal(list(batches), expected), daemon=True
    )
    child.start()
    child.join(120)
    assert child.exitcode == 0
    assert cli("verify", url)[0] == cli("export", url, "--to", "tfds")[0] == 0
    shard = f"{url}/train-00002-of-00002.tfrecord"
    store_for(url).write(shard, store_for(url).read(shard)[:-1])
    assert f"{shard} is truncated" in cli("verify", url)[1]


def test_every_kind_of_request_is_retried(cloud, no_backoff):
    store, folder, large = store_for(cloud.url), f"{cloud.url}/folder", bytes(range(256)) * (9 << 12)
    cloud.fail("before")
    store.write(f"{folder}/small", b"abc")
    store.write(f"{folder}/large", large)
    assert store.write_if(f"{folder}/lease", b"1", None)
    assert store.stat(f"{folder}/small").size == 3
    assert store.read(f"{folder}/small", 1, 2) == b"bc"
    store.move(f"{folder}/small", f"{folder}/moved")
    store.move(f"{folder}/large", f"{folder}/moved-large")
    assert store.names(folder) == ["lease", "moved", "moved-large"]
    assert store.read(f"{folder}/moved-large") == large
    store.delete_tree(folder)
    assert store.names(folder) == []
    assert len(cloud.failed) >= 8


def test_an_overwrite_swaps_though_answers_are_lost(cloud, tmp_path, no_backoff):
    (tmp_path / "a.fa").write_text(">a\nACGT\n>b\nGG\n")
    url, out = upload(tmp_path / "a.fa", f"{cloud.url}/a.fa"), f"{cloud.url}/out"
    datapipe.convert(url, out, num_shards=2, quiet=True)
    storage._cache.clear()
    cloud.fail("after")
    datapipe.convert(url, out, overwrite=True, scratch=f"{cloud.url}/scratch", quiet=True)
    assert [record["name"] for record in datapipe.open_records(out)] == [b"a", b"b"]
    assert sorted(download(out)) == [
        "manifest.json",
        "sources.json",
        "train-00000-of-00001.tfrecord",
        "train.extract.bin",
        "train.index.npy",
    ]
    assert store_for(out).names(f"{cloud.url}/scratch") == []


@pytest.mark.parametrize(
    ("holder", "status"),
    [
        ({"host": "elsewhere", "age": 0}, 1),
        ({"host": "elsewhere", "age": 999}, 0),
        ({"host": socket.gethostname(), "age": 0}, 1),
    ],
)
def test_a_lease_keeps_a_second_job_out_until_it_expires(cloud, tmp_path, cli, holder, status):
    lease = {
        "token": "t",
        "host": holder["host"],
        "process": os.getpid(),
        "time": time.time() - holder["age"],
    }
    store_for(cloud.url).write(f"{cloud.url}/out/.datapipe-lock", json.dumps(lease).encode())
    found, text = cli("gen", write_h5(tmp_path / "a.h5", {"y": [1]}), "-o", f"{cloud.url}/out")
    assert (found, "Another job" in text) == (status, bool(status))


def test_a_missing_object_is_named(cloud, cli):
    assert cli("gen", f"{cloud.url}/none.h5", "-o", f"{cloud.url}/out") == (
        1,
        f"error: {cloud.url}/none.h5 does not exist. Check the path.\n",
    )
