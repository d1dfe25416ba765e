"""The fit and the plan, of records that have several lengths."""

import itertools

import numpy as np
import pytest

import datapipe
from datapipe import Buckets, Field, Packing, UsageError
from datapipe.batching import shapes_of
from datapipe.planning.fit import Fitter
from datapipe.planning.lanes import Lanes, StoredPart
from datapipe.planning.sampler import Weights
from tests.planning.test_plan import epoch, members, plan_of
from tests.reading.small_datasets import stored


def of_lengths(folder, split="train", **lengths):
    fields = [Field(name, "array", "int8", (None,)) for name in lengths]
    columns = {name: [np.ones(n, np.int8) for n in values] for name, values in lengths.items()}
    return datapipe.open_records(stored(folder, fields, columns, split), split)


def related(random, count, fields=2, spread=0.3):
    sizes = random.lognormal(3, 0.5, count) * random.lognormal(0, spread, (fields, count))
    return sizes.astype(int).clip(0, 100)


def costs(lengths, corners):
    """`[corners, records]`: a row's positions, relative to each field's real ones. Infinite if it is too short."""
    holds = (corners[:, :, None] >= lengths).all(axis=1)
    return np.where(holds, (corners / lengths.sum(axis=1)).sum(axis=1)[:, None], np.inf)


@pytest.mark.parametrize("seed", range(9))
def test_the_fit_is_within_one_percent_of_brute_force(seed):
    random = np.random.default_rng(seed)
    fields, records, most = [(2, 9, 60), (2, 40, 9), (3, 12, 5)][seed % 3]
    lengths = random.integers(1, most, (fields, records))
    of_all = costs(lengths, np.array(list(itertools.product(*map(np.unique, lengths)))))
    best = min(np.minimum(np.minimum(one, of_all)[:, None], of_all).sum(axis=2).min() for one in of_all)
    fit = Fitter(lengths, None, 3, 1, None, 1).fit(1000, top_up=False)
    assert costs(lengths, fit.lengths.T).min(axis=0).sum() <= 1.01 * best


def test_one_length_and_its_copies_are_fitted_as_an_array_is(tmp_path):
    lengths = related(np.random.default_rng(0), 200)[0]
    plain = Buckets.fit(lengths, 4, 512)
    assert Buckets.fit(of_lengths(tmp_path / "one", a=lengths), 4, 512) == plain
    twice = Buckets.fit(of_lengths(tmp_path / "two", a=lengths, b=lengths), 4, 512)
    assert (twice.lengths, twice.batch_sizes) == ({"a": plain.lengths, "b": plain.lengths}, plain.batch_sizes)


def test_records_that_are_long_in_different_fields_get_no_bucket_for_both(tmp_path):
    records = of_lengths(tmp_path, a=[8, 80] * 10, b=[80, 8] * 10)
    buckets = Buckets.fit(records, 2, 800)
    assert sorted(zip(*buckets.lengths.values())) == [(8, 80), (80, 8)]
    valid = of_lengths(tmp_path, "valid", a=[8, 40], b=[8, 40])
    with pytest.raises(UsageError, match=r"every bucket: record 1 has 40 of a and 40 of b.*all splits"):
        datapipe.numpy_batches(valid, batching=buckets)
    with pytest.raises(UsageError, match=r"record 1 has 40 of a.*max_length=100.*Fit on"):
        datapipe.numpy_batches(valid, batching=Buckets.fit(records, 2, 800, max_length=100, too_long="drop"))


def test_the_weights_of_a_view_count(tmp_path):
    records = of_lengths(tmp_path, a=[8, 40, 80, 800])
    options = {"max_shapes": 2, "tokens_per_batch": 800, "top_up": False}
    assert Buckets.fit(records.weighted([9, 1, 1, 0]), **options).lengths == [8, 80]
    assert Buckets.fit(records.weighted([1, 9, 1, 0]), **options).lengths == [40, 80]


def test_max_length_holds_for_every_field_or_for_those_that_it_names(tmp_path):
    records = of_lengths(tmp_path, a=[8, 8, 200], b=[8, 100, 8])
    options = {"max_shapes": 1, "too_long": "drop"}
    assert Buckets.fit(records, max_length={"a": 50}, **options).lengths == {"a": [8], "b": [104]}
    buckets = Buckets.fit(records, max_length=50, **options)
    with pytest.warns(UserWarning, match="2 records longer than 8 of a or 8 of b are dropped"):
        (batch,) = datapipe.numpy_batches(records, batching=buckets)
    assert batch["record_id"][batch["row_mask"]].tolist() == [0]


@pytest.mark.parametrize(("shapes", "most"), [(8, [0.13, 0.16]), (30, [0.08, 0.08])])
@pytest.mark.parametrize("order", [1, -1], ids=["frames first", "letters first"])
def test_librispeech_pads_no_more_than_documented(shared, shapes, most, order):
    lines = [line.split("\t") for line in shared("librispeech_pairs.lst").read_text().splitlines()]
    utterances = {
        line[at]: (round(float(line[at + 1]) * 100), len(line[at + 2])) for line in lines for at in (0, 3)
    }
    lengths = np.array(list(utterances.values())).T[::order]
    fitter = Fitter(lengths, None, shapes, 8, None, 1)
    fit = fitter.fit(fitter.tokens_within(65536, top_up=True), top_up=True)
    buckets = Buckets(dict(zip("ab", fit.lengths)), fit.batch_sizes, top_up=True)
    steps = epoch(plan_of(lengths, buckets), 0)
    positions = sum(fit.lengths[:, bucket] * len(table) for bucket, table in steps)
    assert (1 - lengths.sum(axis=1) / positions <= most[::order]).all()


def random_plan(seed, **options):
    """Buckets or packing of two or three lengths, with or without top-up, weights and lanes."""
    random = np.random.default_rng(seed)
    lengths = related(random, random.integers(200, 500), 2 + seed % 2, random.choice([0.1, 0.6]))
    batching = Packing(dict(zip("abc", [200, 160, 300][: len(lengths)])), 4)
    if seed % 3:
        corners = np.sort(random.integers(15, 60, (len(lengths), 4)), axis=1) + np.array([0, 1, 2, 99])
        corners[0, :2] = corners[0, 1::-1]
        batching = Buckets(dict(zip("abc", corners)), [12, 8, 8, 4], top_up=seed % 3 == 1)
    times = np.ones(lengths.shape[1])
    if seed % 5 > 1:
        times = random.choice([0, 0.25, 1, 1.5], len(times))
        options["weights"] = Weights(times, np.zeros(len(times), int))
    if seed % 4 > 1:
        part = StoredPart(np.diff(np.arange(8) * len(times) // 7).tolist(), 10**9)
        options["lanes"] = Lanes(
            [part], random.permutation(len(times)), shapes_of(batching).batch_sizes, 2, times
        )
    return lengths, times, plan_of(lengths, batching, seed=seed, **options)


def check_room(plan, lengths, steps):
    for bucket, table in steps:
        used = np.where(table >= 0, lengths[:, plan.visits.piece(table)], 0).reshape(
            len(lengths), len(table), -1
        )
        assert (used.sum(axis=2).max(axis=1) <= np.array(plan.shapes.lengths)[:, bucket]).all()


@pytest.mark.parametrize("seed", range(30))
def test_each_record_comes_as_often_as_it_should_in_a_shape_that_holds_it(seed):
    lengths, times, plan = random_plan(seed)
    counts = []
    for number in range(4):
        steps = epoch(plan, number)
        check_room(plan, lengths, steps)
        counts.append(np.bincount(plan.visits.piece(np.array(members(steps))), minlength=len(times)))
    assert (np.abs(counts - times) < 1).all()
    assert np.sum(counts, axis=0).tolist() == (4 * times).tolist()


@pytest.mark.parametrize("seed", range(1, 30, 3))
def test_topped_up_batches_without_the_remainder_are_all_full(seed):
    lengths, _, plan = random_plan(seed, drop_remainder=True)
    for number in range(3):
        steps = epoch(plan, number)
        check_room(plan, lengths, steps)
        assert all((table >= 0).all() for _, table in steps)
        assert len(set(members(steps))) == len(members(steps))


@pytest.mark.parametrize("seed", range(4))
def test_a_fit_tops_up_all_batches_but_one(tmp_path, seed):
    random = np.random.default_rng(seed)
    lengths = related(random, random.integers(50, 500), spread=0.1 + 0.3 * seed)
    buckets = Buckets.fit(of_lengths(tmp_path, a=lengths[0], b=lengths[1]), 5, 1024, 2)
    steps = epoch(plan_of(lengths, buckets), 1)
    assert sorted(members(steps)) == list(range(lengths.shape[1]))
    assert sum((table < 0).any() for _, table in steps) <= 1
    assert all(
        size % 2 == 0 and size * max(shape) <= 1024
        for size, *shape in zip(buckets.batch_sizes, *buckets.lengths.values())
    )


def test_without_top_up_a_record_is_in_the_cheapest_bucket_that_holds_it(tmp_path):
    lengths = related(np.random.default_rng(0), 300) * [[4], [1]]
    buckets = Buckets.fit(of_lengths(tmp_path, a=lengths[0], b=lengths[1]), 6, 2048, top_up=False)
    cheapest = costs(lengths, np.array(list(buckets.lengths.values())).T).argmin(axis=0)
    assert all(
        (cheapest[table[table >= 0]] == bucket).all() for bucket, table in epoch(plan_of(lengths, buckets), 0)
    )


def filled(lengths, row):
    plan = plan_of(lengths, Packing(dict(zip("ab", row)), 1))
    assert sorted(members(epoch(plan, 0))) == list(range(lengths.shape[1]))
    return lengths.sum(axis=1) / (plan.steps_per_epoch * np.array(row))


def test_pairs_of_similar_lengths_fill_their_rows():
    random = np.random.default_rng(0)
    source = random.lognormal(3, 0.5, 3000).clip(3, 150)
    lengths = np.rint([source, source * random.lognormal(0, 0.15, 3000)]).astype(int)
    assert (filled(lengths, [256, 256]) >= 0.97).all()


def test_small_molecules_fill_both_nodes_and_edges():
    random = np.random.default_rng(0)
    atoms = random.normal(18, 3, 3000).astype(int)
    bonds = atoms - 1 + random.integers(0, 4, 3000)
    assert (filled(np.array([atoms, 2 * bonds]), [512, 1024]) >= 0.93).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: Buckets.fit(r, by=["audio", "txt"]), "no field 'txt'. Did you mean text"),
        (lambda r: Buckets.fit(r, by="voiced"), "follows audio.*Name audio"),
        (lambda r: Buckets.fit(r, by="speaker"), "no length to batch by.*audio, text"),
        (lambda r: Buckets.fit(r, by=[]), "names no field"),
        (lambda r: Buckets.fit(r.lengths, by="text"), "Pass the records"),
        (lambda r: Buckets.fit(r, max_length={"txt": 4}), "names 'txt'.*audio, text"),
        (lambda r: Buckets.fit(r, max_length=8), "record 1 has 9 of audio and 2 of text"),
        (lambda r: Buckets.fit(r, max_length=8, too_long="crop"), "which part of text.*by='audio'"),
        (lambda r: Buckets({"a": [8, 8], "b": [16, 8]}, [1, 1]), "would stay empty"),
        (lambda r: Buckets({"a": [8, 16], "b": [8]}, [1, 1]), "one batch size for each"),
        (lambda r: Packing({}, 1), "one or more fields"),
        (lambda r: Packing(8, 1, indexes={"text": "audio"}, too_long="truncate"), "cut away positions"),
        (lambda r: Packing({"audio": 16, "txt": 8}, 1), "no field 'txt'"),
        (lambda r: Packing({"audio": 16, "text": 2}, 1), "record 0 has 4 of audio and 3 of text"),
        (lambda r: Packing(16, 1, indexes={"txt": "audio"}), "no field 'txt'"),
        (lambda r: Packing(16, 1, indexes={"speaker": "text"}), "give Packing a length for text"),
        (lambda r: Packing(16, 1, indexes={"voiced": "audio"}), "Store it as whole numbers"),
        (lambda r: Packing(9, 1, indexes={"text": "audio"}), "record 1 has 9.*keeps the end of audio free"),
    ],
)
def test_what_cannot_be_met_is_named(tmp_path, call, message):
    fields = [
        Field("audio", "array", "float32", (None,)),
        Field("voiced", "array", "bool", (None,), follows="audio"),
        Field("text", "array", "uint8", (None,)),
        Field("speaker", "array", "int64", ()),
    ]
    audio, text = [np.ones(4, "f4"), np.ones(9, "f4")], [np.ones(3, "u1"), np.ones(2, "u1")]
    columns = {"audio": audio, "voiced": [a > 0 for a in audio], "text": text, "speaker": np.arange(2)}
    records = datapipe.open_records(stored(tmp_path, fields, columns))
    with pytest.raises(UsageError, match=message):
        datapipe.numpy_batches(records, batching=call(records))
