"""The bounds on which a weighted plan rests, and the sizes at which they are hard to keep."""

import numpy as np
import pytest

from datapipe.planning.sampler import Sampler, Weights


def random_weights(random, count):
    groups = random.integers(0, random.choice([1, 3, 40]), count).astype(np.int32)
    kinds = [random.uniform(0, 3, count), random.choice([0, 0.1, 1, 2.5], count), 7 / (groups + 1)]
    return Weights(
        np.choose(random.integers(0, random.integers(1, 4), count), random.permutation(kinds)), groups
    )


@pytest.mark.parametrize("seed", range(25))
def test_every_epoch_lies_between_the_fewest_and_the_most_at_every_size(seed):
    random = np.random.default_rng(seed)
    count = random.choice([1, 30, 5000])
    weights = random_weights(random, count)
    strata = random.integers(0, 3, count).astype(np.uint8)
    sizes = random.integers(0, 20, count) * random.choice([1, 10**8])
    sampler = Sampler(weights, strata, sizes, seed)

    def at_least_each_size(times):
        return np.array(
            [[times[(strata == s) & (sizes >= size)].sum() for size in np.unique(sizes)] for s in range(3)]
        )

    fewest, most = at_least_each_size(sampler.fewest), at_least_each_size(sampler.most)
    for epoch in (0, 1, 2, 10**12):
        times = sampler.times(epoch)
        assert (np.abs(times - weights.times) < 1).all()
        found = at_least_each_size(times)
        assert (fewest <= found).all()
        assert (found <= most).all()
    assert sampler.most.sum() <= 1.07 * weights.times.sum() + 3 * 17


def test_a_large_class_keeps_its_exact_size():
    count, wanted = 200_003, 77_777
    zeros = np.zeros(count, np.int32)
    sampler = Sampler(Weights(np.full(count, wanted / count), zeros), zeros, zeros, seed=0)
    assert {int(times.sum()) for times in (sampler.most, sampler.fewest, sampler.times(3))} == {wanted}


def test_the_seed_chooses_who_comes_together_whatever_the_order_of_the_records():
    zeros = np.zeros(2000, np.int32)
    first, second = (
        Sampler(Weights(np.full(2000, 0.5), zeros), zeros, zeros, seed).times(0) for seed in (0, 1)
    )
    assert 0.4 < (first == second).mean() < 0.6
    assert 0.4 < first[::2].mean() < 0.6
    assert 0.4 < first[:1000].mean() < 0.6
