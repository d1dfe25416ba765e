import numpy as np
import pytest

from datapipe import Buckets, Packing
from datapipe._core.hashing import draw, permutation, scramble
from datapipe.batching import shapes_of
from datapipe.planning.lanes import Lanes, StoredPart
from datapipe.planning.pieces import Pieces
from datapipe.planning.plan import Plan


def plan_of(lengths, batching, **options):
    shapes = shapes_of(batching)
    return Plan(Pieces(np.atleast_2d(lengths), shapes), shapes, **options)


def random_plan(seed, **options):
    """Buckets or packing, with or without a window, on batch sizes that 1, 2 and 4 hosts divide."""
    random = np.random.default_rng(seed)
    lengths = random.integers(0, 100, random.integers(20, 400))
    batching = Packing(128, 4, gap=seed % 3) if seed % 2 else Buckets.fit(lengths, 4, 1000, 4, top_up=False)
    if seed % 4 > 1:
        part = StoredPart(np.diff(np.arange(8) * len(lengths) // 7).tolist(), 10**9)
        options["lanes"] = Lanes([part], random.permutation(len(lengths)), shapes_of(batching).batch_sizes, 2)
    return lengths, lambda: plan_of(lengths, batching, seed=seed, **options)


def step_of(plan, step, *host):
    number, within = divmod(step, plan.steps_per_epoch)
    (bucket,), tables = plan.steps(number, np.array([within]), *host)
    return bucket, tables[bucket][0]


def epoch(plan, number):
    return [step_of(plan, number * plan.steps_per_epoch + step) for step in range(plan.steps_per_epoch)]


def members(steps):
    pieces = np.concatenate([table.ravel() for _, table in steps])
    return pieces[pieces >= 0].tolist()


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("seed", range(24))
def test_each_record_comes_once_per_epoch_in_a_shape_that_holds_it(seed, shuffle):
    lengths, make = random_plan(seed, shuffle=shuffle)
    plan = make()
    orders = []
    for number in range(3):
        steps = epoch(plan, number)
        orders.append(members(steps))
        assert sorted(orders[-1]) == list(range(len(lengths)))
        for bucket, table in steps:
            rows, length = plan.shapes.batch_sizes[bucket], plan.shapes.lengths[0][bucket]
            used = (
                np.where(table >= 0, lengths[table] + seed % 2 * (seed % 3), 0).reshape(rows, -1).sum(axis=1)
            )
            assert (table >= 0).any()
            assert used.max() <= length + seed % 2 * (seed % 3)
    assert (orders[0] != orders[1] != orders[2]) if shuffle else (orders[0] == orders[1])


@pytest.mark.parametrize("seed", range(12))
def test_hosts_share_the_global_batch_of_any_step_without_replay(seed):
    _, make = random_plan(seed)
    alone = make()
    steps = epoch(alone, 0) + epoch(alone, 1)
    for hosts in (2, 4):
        plans = [make() for _ in range(hosts)]
        for step in reversed(range(len(steps))):
            parts = [step_of(plan, step, host, hosts) for host, plan in enumerate(plans)]
            assert {bucket for bucket, _ in parts} == {steps[step][0]}
            np.testing.assert_array_equal(np.concatenate([table for _, table in parts]), steps[step][1])


@pytest.mark.parametrize("seed", [0, 2, 4, 6])
def test_dropping_the_remainder_leaves_only_full_batches(seed):
    lengths, make = random_plan(seed, drop_remainder=True)
    steps = epoch(make(), 0)
    assert all((table >= 0).all() for _, table in steps)
    assert len(set(members(steps))) == len(members(steps)) < len(lengths)


def test_buckets_are_interleaved_and_records_mixed():
    lengths = np.repeat([10, 100], 5000)
    steps = epoch(plan_of(lengths, Buckets([16, 128], [50, 50])), 0)
    buckets = np.array([bucket for bucket, _ in steps])
    assert 70 < np.count_nonzero(np.diff(buckets)) < 130
    short = np.concatenate([table for bucket, table in steps if bucket == 0])
    assert abs(np.corrcoef(short, np.arange(5000))[0, 1]) < 0.05


def test_without_shuffle_one_bucket_is_in_source_order():
    assert members(epoch(plan_of(np.ones(10, int), Buckets([8], [4]), shuffle=False), 0)) == list(range(10))


def test_packed_reads_fill_their_rows_and_change_company_each_epoch():
    lengths = np.random.default_rng(0).lognormal(np.log(300), 0.8, 50_000).clip(20, 4096).astype(int)
    plan = plan_of(lengths, Packing(4096, 8))
    rows = []
    for number in (0, 1):
        table = np.concatenate([table for _, table in epoch(plan, number)])
        assert lengths.sum() / (len(table) * 4096) >= 0.99
        rows.append({frozenset(row[row >= 0]) for row in table})
    assert len(rows[0] & rows[1]) < 0.05 * len(rows[0])


def test_records_of_distinct_lengths_change_company_too():
    plan = plan_of(np.arange(1, 200), Packing(512, 16))
    first, second = ({frozenset(row) for _, table in epoch(plan, n) for row in table} for n in (0, 1))
    assert len(first & second) < len(first) / 2


def test_the_hashes_are_the_published_ones():
    # SplitMix64's first outputs from seed 0.
    assert scramble(np.array([1, 2]), 0).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
    assert sorted(permutation(1000, 5)) == list(range(1000))
    assert abs((draw(np.arange(100_000), 3, 12345) < 2**31).mean() - 0.5) < 0.01


@pytest.mark.parametrize("epoch_number", range(4))
def test_the_partial_batch_of_each_bucket_is_its_last(epoch_number):
    plan = plan_of([8] * 43 + [16] * 22, Buckets([8, 16], [4, 5], top_up=False))
    steps = epoch(plan, epoch_number)
    sizes = [[int((rows >= 0).sum()) for bucket, rows in steps if bucket == wanted] for wanted in (0, 1)]
    assert sizes == [[4] * 10 + [3], [5] * 4 + [2]]
