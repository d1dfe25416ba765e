"""The plan that very many records of one shape get, tried on few."""

import pickle

import numpy as np
import pytest

import datapipe
from datapipe._core.hashing import shuffled
from datapipe.dataset import windows
from datapipe.planning import computed, lanes
from tests.format.handmade import MIXED, mixed_records, write_part
from tests.support import real_ids


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    folder = write_part(tmp_path_factory.mktemp("mixed"), MIXED, mixed_records(203), shards=5)
    return datapipe.open_records(folder)


@pytest.fixture(autouse=True)
def on_few_records(monkeypatch):
    monkeypatch.setattr(computed, "LEAST_RECORDS", 1)
    monkeypatch.setattr(lanes, "_SMALLEST_BLOCK_BYTES", 1)
    monkeypatch.setattr(windows, "_SHARD_BYTES", 2000)
    monkeypatch.setattr("datapipe.reading.planned.Plan", None)


@pytest.mark.parametrize("count", [1, 2, 3, 17, 1000, 4097])
def test_shuffled_places_are_a_permutation(count):
    for group in range(3):
        places = shuffled(np.arange(count), np.full(count, count), 5, np.full(count, group))
        assert sorted(places) == list(range(count))


def test_shuffled_neighbours_are_as_far_apart_as_random_ones():
    count = 10**8
    places = shuffled(np.arange(20_000), np.full(20_000, count), 5, np.zeros(20_000, int))
    assert np.histogram(places, 10, (0, count))[0] == pytest.approx(2000, rel=0.1)
    assert np.abs(np.diff(places)).mean() == pytest.approx(count / 3, rel=0.03)


@pytest.mark.filterwarnings("ignore:With shuffle_window")
@pytest.mark.parametrize("seed", range(12))
def test_each_record_comes_once_an_epoch_in_a_new_order_that_hosts_share(records, seed):
    view = records.windows(16, 12) if seed % 2 else records
    size = [6, 12, 134][seed % 3]
    options = {"batching": size, "shuffle_window": [None, 2][seed // 2 % 2], "drop_remainder": seed >= 8}
    batches = datapipe.numpy_batches(view, seed=seed, epochs=2, **options)
    steps = len(view) // size if seed >= 8 else -(-len(view) // size)
    whole = list(batches)
    assert len(whole) == 2 * steps
    first, second = real_ids(whole[:steps]), real_ids(whole[steps:])
    assert first != second
    assert len(set(first)) == len(set(second)) == len(first) == min(len(view), steps * size)
    np.testing.assert_array_equal(whole[0]["y"], view.column("y")[whole[0]["record_id"]])
    for host in range(2):
        share = datapipe.numpy_batches(view, seed=seed, epochs=2, host_index=host, host_count=2, **options)
        ids = pickle.loads(pickle.dumps(share))[2 * steps - 1]["record_id"]
        assert ids.tolist() == whole[2 * steps - 1]["record_id"].reshape(2, -1)[host].tolist()


def test_without_shuffling_records_come_by_id(records):
    assert real_ids(datapipe.numpy_batches(records, batching=8, shuffle=False)) == list(range(203))
