"""Windows of records that are far longer than a batch's rows."""

import numpy as np
import pytest

import datapipe
from datapipe import Buckets, DataError
from datapipe.dataset import long_records
from datapipe.dataset.ranges import LocalReader
from tests.format.handmade import MIXED, compressed, flip, mixed_records, write_part

pytestmark = pytest.mark.filterwarnings("ignore:.*are cropped")

RECORDS = [*mixed_records(5, longest=400_004), *mixed_records(20, seed=1, longest=3000)]
SCHEMAS = {
    "plain": MIXED,
    "compressed": compressed(MIXED, "x", "track"),
    "partly": compressed(MIXED, "track"),
}


@pytest.fixture
def bytes_read(monkeypatch):
    """The size of each read from local shards. The system does not count what is read from a map."""
    sizes = []
    read = LocalReader.read

    def counted(reader, ranges):
        sizes.append(int(ranges.offsets[-1]))
        return read(reader, ranges)

    monkeypatch.setattr(LocalReader, "read", counted)
    return sizes


def windows_in(batches, records=RECORDS):
    """The record, start and length of each window. Asserts that it holds its record's values."""
    windows = []
    for batch in batches:
        for row in np.flatnonzero(batch["row_mask"]):
            number, start, length = (
                int(batch[key][row]) for key in ("record_id", "record_offset", "x_length")
            )
            record = records[number]
            assert batch["x"][row, :length].tobytes() == record["x"][start : start + length].tobytes()
            track = record["track"][start // 4 : (start + length) // 4]
            assert batch["track"][row, : length // 4].tobytes() == track.tobytes()
            assert (batch["y"][row], batch["name"][row]) == (record["y"], record["name"])
            windows.append((number, start, length))
    return windows


def size_of(folder):
    return sum(shard.stat().st_size for shard in folder.glob("*.tfrecord"))


@pytest.mark.parametrize(("length", "window"), [(1024, None), (1000, 1), (20_000, None)])
@pytest.mark.parametrize("schema", SCHEMAS)
def test_split_gives_every_window_and_reads_each_byte_at_most_twice(
    tmp_path, bytes_read, schema, length, window
):
    write_part(tmp_path, SCHEMAS[schema], RECORDS, shards=2)
    buckets = Buckets([length], [8], too_long="split")
    windows = windows_in(datapipe.numpy_batches(tmp_path, batching=buckets, shuffle_window=window))
    sizes = [len(record["x"]) for record in RECORDS]
    assert sorted(windows) == [
        (number, start, min(length, size - start))
        for number, size in enumerate(sizes)
        for start in range(0, max(size, 1), length)
    ]
    assert size_of(tmp_path) <= sum(bytes_read) <= 2.02 * size_of(tmp_path)


def test_crop_reads_a_record_once_and_then_only_windows(tmp_path, bytes_read):
    records = RECORDS[4:5]
    write_part(tmp_path, MIXED, records)
    batches = datapipe.numpy_batches(tmp_path, batching=Buckets([1024], [1], too_long="crop"), epochs=30)
    assert len(set(windows_in(batches, records))) > 25
    assert sum(bytes_read) <= size_of(tmp_path) + 30 * 2 * 2048


@pytest.mark.parametrize("when", ["before", "after"])
def test_damage_is_caught_before_and_after_the_record_was_checked_whole(tmp_path, when):
    write_part(tmp_path, MIXED, RECORDS[4:5])
    batches = datapipe.numpy_batches(tmp_path, batching=Buckets([1024], [8], too_long="split"))
    if when == "after":
        assert batches[0]["row_mask"].all()
    flip(tmp_path / "train-00000-of-00001.tfrecord", 123_456)
    with pytest.raises(DataError, match=r"00001\.tfrecord is damaged or swapped: record 0"):
        list(batches)


def test_records_that_were_forgotten_for_want_of_memory_are_read_again(tmp_path, monkeypatch):
    monkeypatch.setattr(long_records, "_BUDGET", 1)
    write_part(tmp_path, SCHEMAS["partly"], RECORDS)
    batches = datapipe.numpy_batches(tmp_path, batching=Buckets([4096], [8], too_long="split"))
    with pytest.warns(UserWarning, match=r"with track inflated.*without --compress"):
        windows = windows_in(batches[step] for step in range(len(batches)))
    assert sum(length for _, _, length in windows) == sum(len(record["x"]) for record in RECORDS)
