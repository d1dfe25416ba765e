"""What an epoch wastes or loses: topping up, the cost of attention, and lanes."""

import itertools
import warnings

import h5py
import numpy as np
import pytest

import datapipe
from datapipe import Buckets, Field, Packing
from datapipe.planning.lanes import Lanes, StoredPart, lane_count, why_hosts_share_lanes
from tests.planning.test_plan import epoch, members, plan_of
from tests.reading.small_datasets import stored
from tests.support import real_ids


def positions_of_epoch(lengths, buckets):
    steps = epoch(plan_of(lengths, buckets), 0)
    assert sorted(members(steps)) == list(range(len(lengths)))
    assert all(lengths[table[table >= 0]].max() <= buckets.lengths[bucket] for bucket, table in steps)
    return sum(buckets.lengths[bucket] * len(table) for bucket, table in steps)


@pytest.mark.parametrize("seed", range(20))
def test_a_topped_up_epoch_has_filler_in_one_batch_at_most_and_is_no_larger(seed):
    random = np.random.default_rng(seed)
    lengths = random.lognormal(4, 0.8, random.integers(5, 600)).clip(0, 500).astype(int)
    plain, topped_up = (Buckets.fit(lengths, 5, 4000, 2, top_up=top_up) for top_up in (False, True))
    same_shapes = Buckets(plain.lengths, plain.batch_sizes, top_up=True)
    sizes = [positions_of_epoch(lengths, buckets) for buckets in (topped_up, same_shapes, plain)]
    assert sizes == sorted(sizes)
    steps = epoch(plan_of(lengths, topped_up), 1)
    assert sum((table < 0).any() for _, table in steps) <= 1
    assert {bucket for bucket, _ in steps} == set(range(len(topped_up.lengths)))


def test_other_records_move_up_in_each_epoch():
    plan = plan_of(np.repeat([4, 16], [100, 1]), Buckets([4, 16], [16, 5], top_up=True))
    moved = [{*members([step for step in epoch(plan, n) if step[0] == 1])} for n in range(3)]
    assert set.intersection(*moved) == {100}


@pytest.mark.parametrize(
    ("fit", "plain", "least"), [((65536, 1, 8), 0.73, 0.79), ((524288, 64, 128), 0.41, 0.62)]
)
def test_topping_up_nanopore_reads_reaches_the_documented_share(shared, fit, plain, least):
    with h5py.File(shared("nanopore_reads.h5")) as file:
        lengths = np.array([len(read) for read in file["sequence"][:]])
    shares = [
        lengths.sum() / positions_of_epoch(lengths, Buckets.fit(lengths, 8, *fit, top_up=top_up))
        for top_up in (False, True)
    ]
    assert shares[0] == pytest.approx(plain, abs=0.005)
    assert shares[1] >= least


@pytest.mark.parametrize("seed", range(20))
def test_a_quadratic_fit_equals_brute_force(seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(1, 80, 14).tolist()
    quadratic = int(random.integers(2, 40))

    def cost(length):
        return length + length * length / quadratic

    def total(boundaries):
        return sum(cost(min(edge for edge in boundaries if edge >= length)) for length in lengths)

    buckets = Buckets.fit(lengths, 3, 9000, 2, 1, top_up=False, quadratic_length=quadratic)
    *others, top = sorted(set(lengths))
    best = min(total((*choice, top)) for choice in itertools.combinations(others, 2))
    assert total(buckets.lengths) == pytest.approx(best)
    for length, size in zip(buckets.lengths, buckets.batch_sizes):
        assert size % 2 == 0
        assert size * cost(length) <= 9000 < (size + 2) * cost(length)


def test_a_budget_too_small_for_attention_is_told_one_that_works():
    with pytest.raises(datapipe.UsageError, match="tokens_per_batch to 16384"):
        Buckets.fit([4096], tokens_per_batch=16383, batch_multiple=2, quadratic_length=4096)
    assert Buckets.fit([4096], 1, 16384, 2, quadratic_length=4096).batch_sizes == [2]


@pytest.fixture(scope="module")
def contigs(tmp_path_factory):
    """A folder of records whose lengths are heavy-tailed, and those lengths."""
    lengths = np.random.default_rng(0).lognormal(3, 1.5, 600).astype(int).clip(1, 4000)
    columns = {"x": [np.ones(length, np.int8) for length in lengths]}
    folder = tmp_path_factory.mktemp("contigs")
    return stored(folder, [Field("x", "array", "int8", (None,))], columns, shards=3), lengths


@pytest.mark.parametrize("drop_remainder", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
def test_lanes_of_split_records_cost_no_filler_and_lose_no_window(contigs, drop_remainder, shuffle):
    folder, lengths = contigs
    windows = {(row, start) for row, length in enumerate(lengths) for start in range(0, length, 16)}
    options = {"shuffle": shuffle, "shuffle_window": 2, "drop_remainder": drop_remainder}
    batches = datapipe.numpy_batches(folder, batching=Buckets([16], [64], too_long="split"), **options)
    seen = [pair for b in batches for pair in zip(b["record_id"], b["record_offset"]) if pair[0] >= 0]
    assert len(batches) == len(windows) // 64 + (not drop_remainder)
    assert len(seen) == len(set(seen)) == min(len(batches) * 64, len(windows))
    assert set(seen) <= windows


def test_lanes_of_packed_windows_add_a_step_or_two(contigs):
    packing = Packing(64, 16, too_long="split")
    plain, in_lanes = (
        datapipe.numpy_batches(contigs[0], batching=packing, shuffle_window=w) for w in (None, 2)
    )
    assert len(in_lanes) <= len(plain) + 2
    assert sum(np.count_nonzero(batch["x"]) for batch in in_lanes) == contigs[1].sum()


def test_a_window_drops_no_more_than_each_buckets_remainder(contigs):
    folder, lengths = contigs
    options = {"shuffle_window": 2, "drop_remainder": True}
    with warnings.catch_warnings(action="error"):
        batches = datapipe.numpy_batches(folder, batching=Buckets([20, 4000], [32, 32]), **options)
    assert len(batches) == (lengths <= 20).sum() // 32 + (lengths > 20).sum() // 32


@pytest.mark.parametrize(("count", "batch_multiple"), [(5, 1), (640, 1), (640, 8), (3000, 8)])
def test_the_default_fit_leaves_little_filler_in_a_small_split(count, batch_multiple):
    lengths = np.random.default_rng(0).integers(3, 45, count)
    buckets = Buckets.fit(lengths, batch_multiple=batch_multiple)
    steps = epoch(plan_of(lengths, buckets), 0)
    filler = sum(buckets.lengths[bucket] * (table < 0).sum() for bucket, table in steps)
    assert filler <= 0.25 * positions_of_epoch(lengths, buckets)


def test_the_default_fit_makes_room_for_a_record_above_the_usual_batch():
    assert Buckets.fit([100_000] * 9).batch_sizes == [1]


def test_the_plain_call_gives_three_different_epochs_of_nanopore_reads_that_are_mostly_real(
    cli, shared, tmp_path
):
    assert cli("gen", shared("nanopore_reads.h5"), "-o", tmp_path)[0] == 0
    records = datapipe.open_records(tmp_path)
    batches = datapipe.numpy_batches(records, batching=Buckets.fit(records.lengths))
    orders = set()
    for loop in (list(batches) for _ in range(3)):
        orders.add(tuple(real_ids(loop)))
        assert sorted(real_ids(loop)) == list(range(4000))
        assert records.lengths.sum() >= 0.79 * sum(batch["sequence"].size for batch in loop)
    assert len(orders) == 3


def test_a_host_of_even_lanes_reads_about_its_share_of_the_blocks():
    random = np.random.default_rng(0)
    lengths = random.integers(1, 100, 40_000)
    buckets = Buckets([24, 56, 104], [64, 32, 16], top_up=True)
    lanes = Lanes(
        [StoredPart([1000] * 40, 10**11)], random.permutation(40_000), [64, 32, 16], 2, np.ones(40_000)
    )
    plan = plan_of(lengths, buckets, lanes=lanes)
    for host in range(4):
        assert np.count_nonzero(plan.block_use(0, host, 4)[1]) < 1.15 * lanes.block_count / 4


def test_too_few_shards_for_the_hosts_are_named_with_a_number_that_is_enough():
    message = why_hosts_share_lanes([StoredPart([10] * 8, 1000)], [512, 256], 256)
    assert "the dataset has 8. Convert it with --num-shards 256" in message
    assert lane_count([StoredPart([10] * 256, 1000)], [512, 256]) % 256 == 0
    assert "at most 256 lanes" in why_hosts_share_lanes([StoredPart([10] * 999, 1000)], [512], 512)


def test_hosts_that_share_lanes_are_warned(contigs):
    with pytest.warns(UserWarning, match="61 lanes, which 8 hosts cannot share.*powers of two"):
        datapipe.numpy_batches(contigs[0], batching=8 * 61, shuffle_window=1, host_count=8)
