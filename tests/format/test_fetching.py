"""Which bytes are asked of a store, and when."""

import itertools
import os
import pickle
import subprocess
import sys
import threading
import time
from collections import Counter

import numpy as np
import pytest

import datapipe
from datapipe import storage
from datapipe._core.ragged import offsets_of
from datapipe._core.shared_memory import SharedMemory
from datapipe.dataset import block_cache, blocks, ranges
from datapipe.dataset.ranges import Ranges
from datapipe.format.schema import Field, Schema
from datapipe.reading.batches import Batches
from datapipe.reading.options import ReadOptions
from datapipe.storage.store import LocalStore, Store
from tests.format.handmade import MIXED, compressed, mixed_records, write_part
from tests.support import assert_batches_equal, wait_until

SHARDS = 12


class FolderAsBucket(LocalStore):
    """Serves `s3://` and a local path, and notes the reads of shards."""

    def __init__(self):
        self.reads = []
        self.failing = threading.Event()

    def stat(self, path):
        return super().stat(path.removeprefix("s3://"))

    def read(self, path, start=0, size=None):
        if path.endswith((".tfrecord", ".bin")):
            if self.failing.is_set():
                raise OSError(f"{path}: the connection broke.")
            self.reads.append((os.path.basename(path), start, size))
        return super().read(path.removeprefix("s3://"), start, size)

    read_into = Store.read_into

    @property
    def bytes_read(self):
        return sum(size for _, _, size in self.reads)


@pytest.fixture
def bucket(monkeypatch):
    store = FolderAsBucket()
    monkeypatch.setattr(storage, "_object_store", lambda *_: store)
    yield store
    # What a reader fetches ahead must not count in the next test.
    wait_until(lambda: all(thread.name != "datapipe" for thread in threading.enumerate()))


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """A dataset whose epoch takes many groups of steps, and the bytes of its shards."""
    schema = Schema.of([Field("x", "array", "int32", (50,))])
    folder = write_part(
        tmp_path_factory.mktemp("rows"), schema, [{"x": [n] * 50} for n in range(3000)], shards=SHARDS
    )
    return folder, sum(shard.stat().st_size for shard in folder.glob("*.tfrecord"))


def test_a_pass_fetches_each_byte_once_and_holds_only_a_few_windows(bucket, rows, monkeypatch):
    monkeypatch.setattr(block_cache, "_LEAST_HELD_BYTES", 0)
    monkeypatch.setattr(blocks, "_IDLE_READS", 0)
    monkeypatch.setattr(blocks, "_IDLE_READS_OF_WORKER", 1)
    monkeypatch.setattr("datapipe.reading.batches._MOST_THREADS", 1)
    folder, size = rows
    options = {"batching": 1, "shuffle_window": 1}
    local, batches = (datapipe.numpy_batches(path, **options) for path in (folder, f"s3://{folder}"))
    for least, epoch in ((1, 0), (0.6, 0), (0.6, 1)):
        bucket.reads.clear()
        assert_batches_equal(list(batches.epoch(epoch))[::50], list(local.epoch(epoch))[::50])
        assert least * size <= bucket.bytes_read <= size


def test_workers_that_take_turns_fetch_each_byte_once_while_blocks_give_up_their_room(
    bucket, rows, monkeypatch
):
    monkeypatch.setattr(block_cache, "_LEAST_HELD_BYTES", 0)
    first = Batches(datapipe.open_records(f"s3://{rows[0]}"), ReadOptions(1, shuffle_window=1))
    workers = [first, *(pickle.loads(pickle.dumps(first)) for _ in range(2))]
    for start in range(0, 3000, 60):
        for number, worker in enumerate(workers):
            worker.read_group(range(start + number, start + 60, 3))
    assert bucket.bytes_read == rows[1]
    first[0]  # its block is gone
    assert bucket.bytes_read > rows[1]


def test_a_small_split_is_fetched_once_for_all_epochs(bucket, rows):
    assert len(list(datapipe.numpy_batches(f"s3://{rows[0]}", batching=100, epochs=3))) == 90
    assert bucket.bytes_read == rows[1]


def test_records_whose_block_finds_no_room_or_loses_it_are_fetched_by_themselves(bucket, rows, monkeypatch):
    monkeypatch.setattr(blocks, "_HELD_WINDOWS", 1)
    monkeypatch.setattr(blocks, "_SPARE_BYTES", 0)
    wait = block_cache.BlockCache.wait

    def wait_and_lose_one(cache, numbers):
        places, tickets = wait(cache, numbers)
        cache.forget(numbers[:1])
        cache.data[places[0] :][: 1000 * bool(tickets[0])] = 0
        return places, tickets

    monkeypatch.setattr(block_cache.BlockCache, "wait", wait_and_lose_one)
    local, remote = (
        list(datapipe.numpy_batches(path, batching=300, shuffle_window=1))
        for path in (rows[0], f"s3://{rows[0]}")
    )
    assert_batches_equal(remote, local)


@pytest.mark.skipif(sys.platform != "linux", reason="only there can another program open the memory")
def test_another_program_shares_the_blocks_and_its_death_blocks_nobody():
    memory, sizes, first_two = SharedMemory(), np.array([5, 3]), np.arange(2)
    cache = block_cache.BlockCache(memory, 7, sizes, 1 << 20)
    program = """
import pickle, sys
from datapipe.dataset.block_cache import BlockCache, Room
cache = BlockCache(*pickle.load(sys.stdin.buffer))
cache.fill(0, Room(2, 1), lambda write: write(0, bytes([9] * 5)))
cache.fill(1, Room(2, 1), lambda write: print(flush=True) or sys.stdin.read())
"""
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdin.write(pickle.dumps((memory, 7, sizes, 1 << 20)))
        other.stdin.flush()
        other.stdout.readline()
        assert cache.want(first_two).tolist() == []
        other.kill()
    places, tickets = cache.wait(first_two)
    assert cache.data[places[0] :][:5].tolist() == [9] * 5
    assert (tickets > 0).tolist() == [True, False]
    assert cache.want(first_two).tolist() == [1]


def test_a_store_is_read_in_blocks_by_default_unless_records_must_come_by_id(bucket, rows):
    folder, _ = rows
    expected = list(datapipe.numpy_batches(folder, batching=3, shuffle_window=4))
    assert_batches_equal(list(datapipe.numpy_batches(f"s3://{folder}", batching=3))[::50], expected[::50])
    datapipe.predict(lambda batch: batch["record_id"], f"s3://{folder}", batching=3)
    assert len(bucket.reads) < len(expected)
    with pytest.warns(UserWarning, match="one request for every record"):
        in_order = datapipe.numpy_batches(f"s3://{folder}", batching=3, shuffle=False)
    assert in_order[1]["record_id"].tolist() == [3, 4, 5]


def test_the_next_window_is_fetched_ahead_in_parts_and_no_further(bucket, rows, monkeypatch):
    folder, size = rows
    monkeypatch.setattr(ranges, "REQUEST_BYTES", size // SHARDS // 3 + 1)
    datapipe.numpy_batches(f"s3://{folder}", batching=1, shuffle_window=2)[0]
    wait_until(lambda: len(bucket.reads) >= 12)
    time.sleep(0.05)
    assert list(Counter(name for name, _, _ in bucket.reads).values()) == [3, 3, 3, 3]


def test_hosts_that_share_a_lane_fetch_its_blocks_and_no_others(bucket, rows):
    """256 hosts on 12 shards have 64 lanes, so each is read by four hosts."""
    folder, size = rows
    with pytest.warns(UserWarning, match=r"64 lanes.*--num-shards 256"):
        list(
            datapipe.numpy_batches(
                f"s3://{folder}", batching=256, shuffle_window=2, host_index=5, host_count=256
            )
        )
    assert bucket.bytes_read == pytest.approx(size / 64, rel=0.05)


def test_buckets_of_unequal_frequency_fetch_little_twice(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(block_cache, "_LEAST_HELD_BYTES", 0)
    lengths = np.random.default_rng(0).lognormal(3, 0.8, 6000).clip(1, 400).astype(int)
    schema = Schema.of([Field("x", "array", "uint8", (None,))])
    write_part(tmp_path, schema, [{"x": np.ones(length, np.uint8)} for length in lengths], shards=20)
    buckets = datapipe.Buckets([16, 32, 64, 400], [7, 5, 3, 2])
    list(datapipe.numpy_batches(f"s3://{tmp_path}", batching=buckets, shuffle_window=2))
    size = sum(shard.stat().st_size for shard in tmp_path.glob("*.tfrecord"))
    assert size <= bucket.bytes_read <= 1.1 * size


@pytest.mark.filterwarnings("ignore:.*are cropped")
def test_cropping_a_huge_remote_record_fetches_it_once_even_with_a_window(bucket, tmp_path):
    sequence = np.random.default_rng(0).integers(1, 5, 5 << 20, np.uint8)
    write_part(tmp_path, Schema.of([Field("x", "dna", "uint8", (None,))]), [{"x": sequence}])
    buckets = datapipe.Buckets([4096], [1], too_long="crop")
    for batch in datapipe.numpy_batches(f"s3://{tmp_path}", batching=buckets, shuffle_window=4, epochs=5):
        assert batch["x"][0].tobytes() == sequence[batch["record_offset"][0] :][:4096].tobytes()
    assert len(sequence) < bucket.bytes_read < 1.01 * len(sequence)


def test_a_few_records_of_many_are_fetched_without_their_blocks(bucket, rows, monkeypatch):
    monkeypatch.setattr(blocks, "_SPARSE_BYTES", 1000)
    view = datapipe.open_records(f"s3://{rows[0]}").select([5, 1500, 2900])
    (batch,) = datapipe.numpy_batches(view, batching=3)
    assert sorted(batch["x"][:, 0]) == [5, 1500, 2900]
    assert bucket.bytes_read == 3 * rows[1] // 3000


def test_a_large_remote_record_is_fetched_in_parts(bucket, rows, monkeypatch):
    monkeypatch.setattr(ranges, "REQUEST_BYTES", 64)
    assert datapipe.open_records(f"s3://{rows[0]}")[9]["x"].tolist() == [9] * 50
    assert (len(bucket.reads), bucket.bytes_read) == (4, rows[1] // 3000)


def test_a_block_whose_request_failed_is_fetched_again(bucket, rows):
    batches = datapipe.numpy_batches(f"s3://{rows[0]}", batching=1, shuffle_window=SHARDS)
    bucket.failing.set()
    with pytest.raises(OSError, match="connection broke"):
        batches[0]
    bucket.failing.clear()
    assert batches[0]["x"][0, 0] == batches[0]["record_id"][0]


def test_a_column_of_a_remote_subset_takes_a_request_for_each_shard(bucket, rows):
    ids = np.random.default_rng(0).permutation(3000)[:700]
    view = datapipe.open_records(f"s3://{rows[0]}").select(ids)
    assert view.column("x")[:, 7].tolist() == view.column("record_id").tolist()
    assert len(bucket.reads) == SHARDS


@pytest.mark.parametrize("names", [(), ("x", "image")])
def test_columns_are_right_across_chunks(tmp_path, monkeypatch, names):
    monkeypatch.setattr("datapipe.dataset.frames._LOCAL_CHUNK_BYTES", 2000)
    monkeypatch.setattr("datapipe.dataset.frames._MOST_CHUNK_RECORDS", 17)
    records = mixed_records(60)
    stored = datapipe.open_records(write_part(tmp_path, compressed(MIXED, *names), records, shards=3))
    for name in ("y", "image", "x"):
        assert [value.tolist() for value in stored.column(name)] == [
            record[name].tolist() for record in records
        ]


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="only Linux tells what came from the disk")
@pytest.mark.parametrize("fits", [True, False])
def test_scattered_reads_of_a_cold_disk_bring_in_the_shards_if_they_fit(rows, monkeypatch, fits):
    folder, size = rows
    expected = list(datapipe.numpy_batches(folder, batching=1000))
    swept = []
    monkeypatch.setattr(ranges, "_bytes_from_disk", itertools.count(step=1 << 30).__next__)
    monkeypatch.setattr(ranges, "_MOST_SWEPT_BYTES", size if fits else size - 1)
    monkeypatch.setattr(ranges.LocalReader, "cache", lambda _, shard, *span: swept.append(shard))
    assert_batches_equal(list(datapipe.numpy_batches(folder, batching=1000, epochs=2))[:3], expected)
    assert sorted(swept) == list(range(SHARDS if fits else 0))


@pytest.mark.parametrize("gap", [0, 5])
def test_merged_ranges_hold_the_same_bytes(gap):
    random = np.random.default_rng(gap)
    shards = random.integers(0, 256, (2, 400), np.uint8)
    joined_any = False
    for count in range(40):
        sizes = random.integers(0, 4, count)
        starts = 150 + np.cumsum(random.integers(-2, 6, count))
        given = Ranges(np.sort(random.integers(0, 2, count)), starts, offsets_of(sizes))
        merged, places = given.merged(gap)
        buffer = np.zeros(merged.offsets[-1], np.uint8)
        for shard, start, target in merged.targets(buffer):
            target[:] = shards[shard, start : start + len(target)]
        for shard, start, size, place in zip(given.shards, starts, sizes, places):
            assert buffer[place : place + size].tolist() == shards[shard, start : start + size].tolist()
        assert len(buffer) <= sizes.sum() + gap * (count - len(merged.shards))
        joined_any |= len(merged.shards) < count
    assert joined_any


def test_plain_reads_give_the_batches_that_gathering_gives(bucket, rows, monkeypatch):
    def read():
        local = datapipe.numpy_batches(rows[0], batching=1500)
        return [*local, *datapipe.numpy_batches(f"s3://{rows[0]}", batching=1500, shuffle_window=2)]

    gathered = read()
    monkeypatch.setattr(ranges, "_system_call", lambda: None)
    assert_batches_equal(read(), gathered)
