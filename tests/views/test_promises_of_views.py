"""Random views, read with random options, against a plain list of what each view should hold."""

import pickle
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest

import datapipe
from datapipe import Buckets, Packing
from tests.support import assert_batches_equal

pytestmark = pytest.mark.filterwarnings("ignore:.*(longer than|drop_remainder)")

EPOCHS = 4
LIMIT = 24


def seeds(first, count):
    """The first third are quick tests."""
    marks = [() if number < count // 3 else pytest.mark.slow for number in range(count)]
    return [pytest.param(first + number, marks=mark) for number, mark in enumerate(marks)]


class Entry(NamedTuple):
    dataset: int
    id: int
    weight: float
    values: dict


def apply_random_step(view, entries, random):
    """One operation on a view, and the same on the list."""
    kind = random.choice(["mask", "ids", "few weights", "any weights", "balanced"])
    if kind == "mask":
        mask = random.random(len(entries)) < 0.7
        return view.select(mask), [entry for entry, kept in zip(entries, mask) if kept]
    if kind == "ids":
        ids = random.permutation(len(entries))[: len(entries) * 3 // 4]
        return view.select(ids), [entries[i] for i in ids]
    if kind == "balanced":
        sizes = Counter()
        for entry in entries:
            sizes[entry.values["label"]] += entry.weight
        share = sum(sizes.values()) / len(+sizes)
        factors = [share / (sizes[entry.values["label"]] or 1) for entry in entries]
        view = view.balanced("label")
    else:
        few = random.choice([0, 0.1, 0.5, 1, 2.5], len(entries))
        factors = few if kind == "few weights" else random.uniform(0, 2, len(entries))
        view = view.weighted(factors)
    return view, [entry._replace(weight=entry.weight * factor) for entry, factor in zip(entries, factors)]


def random_view(jets, random):
    views, lists = [], []
    for number in range(random.integers(1, 3)):
        view = datapipe.open_records(jets[0][number])
        entries = [Entry(number, row, 1.0, values) for row, values in enumerate(jets[1][number])]
        for _ in range(random.integers(0, 2)):
            view, entries = apply_random_step(view, entries, random)
        views.append(view)
        lists.append(entries)
    view, entries = views[0], lists[0]
    if len(views) > 1 and random.random() < 0.5:
        view, entries = datapipe.mix(views), lists[0] + lists[1]
    elif len(views) > 1:
        view = datapipe.mix(views, shares=[0.6, 0.4])
        sizes = [sum(entry.weight for entry in part) for part in lists]
        entries = [
            entry._replace(weight=entry.weight * share * sum(sizes) / size)
            for part, share, size in zip(lists, [0.6, 0.4], sizes)
            for entry in part
        ]
    return apply_random_step(view, entries, random)


def random_options(random):
    too_long = str(random.choice(["error", "drop", "truncate", "crop", "split"]))
    longest = 64 if too_long == "error" else LIMIT
    if random.random() < 0.4:
        batching = Packing(
            longest, 4, gap=random.integers(3), too_long=too_long, slots=random.choice([None, 3])
        )
    else:
        batching = Buckets([6, 14, longest], [16, 8, 4], too_long=too_long, top_up=random.random() < 0.4)
    return {
        "batching": batching,
        "shuffle": random.random() < 0.8,
        "shuffle_window": random.choice([None, 1]),
        "seed": random.integers(100),
        "epochs": EPOCHS,
    }


def random_case(jets, seed):
    random = np.random.default_rng(seed)
    return *random_view(jets, random), random_options(random)


def windows_in(batches, by_key):
    """How often each `(dataset, id, start)` comes. Each must hold its record's values."""
    seen = Counter()
    for batch in batches:
        ids = batch["record_id"]
        assert np.count_nonzero(batch["particles"][..., 0]) == batch["particles_length"].sum()
        if "dataset_id" in batch:
            np.testing.assert_array_equal(batch["dataset_id"] == -1, ids == -1)
        for place in map(tuple, np.argwhere(ids >= 0)):
            key = (batch["dataset_id"][place] if "dataset_id" in batch else 0, ids[place])
            start = batch["record_offset"][place] if "record_offset" in batch else 0
            values = by_key[key].values
            row = batch["particles"][place[0]]
            length = batch["particles_length"][place]
            found = row[batch["segment_ids"][place[0]] == place[1] + 1] if len(place) > 1 else row[:length]
            assert found.tobytes() == values["particles"][start : start + length].tobytes()
            assert batch["tags"][place][: batch["tags_length"][place]].tolist() == values["tags"].tolist()
            assert (batch["pt"][place], batch["run"][place]) == (values["pt"], values["run"])
            seen[(*key, start)] += 1
    return seen


def times_of_records(seen, by_key, too_long):
    """How often each record comes. A split one must come with all its windows."""
    times = Counter()
    for (dataset, row, start), count in seen.items():
        if too_long != "split" or start == 0:
            times[dataset, row] += count
    if too_long == "split":
        assert seen == {
            (*key, start): count
            for key, count in times.items()
            for start in range(0, len(by_key[key].values["particles"]), LIMIT)
        }
    return times


@pytest.mark.parametrize("seed", seeds(0, 60))
def test_each_record_comes_as_often_as_its_weight_says_in_every_epoch(jets, seed):
    view, entries, options = random_case(jets, seed)
    too_long = options["batching"].too_long
    by_key = {(entry.dataset, entry.id): entry for entry in entries}
    batches = datapipe.numpy_batches(view, **options)
    assert len(batches) == EPOCHS * batches.steps_per_epoch
    for number in range(EPOCHS):
        epoch = list(batches.epoch(number))
        assert all(batch["row_mask"].any() for batch in epoch)
        times = times_of_records(windows_in(epoch, by_key), by_key, too_long)
        for key, entry in by_key.items():
            dropped = too_long == "drop" and len(entry.values["particles"]) > LIMIT
            assert abs(times[key] - (0 if dropped else entry.weight)) < 1 - 1e-6


@pytest.mark.parametrize("seed", seeds(100, 24))
def test_hosts_share_the_global_batch_of_any_step_without_replay(jets, seed):
    view, _, options = random_case(jets, seed)
    whole = list(datapipe.numpy_batches(view, **options))
    start = len(whole) * 5 // 8
    copy = pickle.loads(pickle.dumps(view))
    hosts = [
        datapipe.numpy_batches(copy, start_step=start, host_index=host, host_count=2, **options)
        for host in range(2)
    ]
    joined = [{key: np.concatenate([a[key], b[key]]) for key in a} for a, b in zip(*hosts, strict=True)]
    assert_batches_equal(joined, whole[start:])


@pytest.mark.parametrize("seed", seeds(200, 24))
def test_without_the_remainder_every_row_is_real_and_no_record_comes_too_often(jets, seed):
    view, entries, options = random_case(jets, seed)
    by_key = {(entry.dataset, entry.id): entry for entry in entries}
    batches = datapipe.numpy_batches(view, drop_remainder=True, **options)
    for number in range(EPOCHS):
        epoch = list(batches.epoch(number))
        assert all(batch["row_mask"].all() for batch in epoch)
        for (dataset, row, _), count in windows_in(epoch, by_key).items():
            assert count < by_key[dataset, row].weight + 1 - 1e-6


@pytest.mark.parametrize("seed", seeds(300, 9))
def test_a_view_has_the_length_columns_and_items_of_its_own_records(jets, seed):
    view, entries, _ = random_case(jets, seed)
    assert len(view) == len(entries)
    assert view.lengths.tolist() == [len(entry.values["particles"]) for entry in entries]
    assert view.column("record_id").tolist() == [entry.id for entry in entries]
    for name in ("pt", "run"):
        expected = [entry.values[name] for entry in entries]
        assert view.column(name).tolist() == [record[name] for record in view] == expected
    assert [tags.tolist() for tags in view.column("tags")] == [e.values["tags"].tolist() for e in entries]
    np.testing.assert_array_equal(view[-2]["particles"], entries[-2].values["particles"], strict=True)
