import itertools

import numpy as np
import pytest

from datapipe import Buckets, Packing, UsageError
from datapipe.batching import bucket_boundaries


def positions(lengths, boundaries):
    return sum(min(edge for edge in boundaries if edge >= length) for length in lengths)


@pytest.mark.parametrize("seed", range(60))
def test_fit_equals_brute_force(seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(0, 60, random.integers(1, 25)).tolist()
    shapes, multiple, batch_multiple = (
        random.integers(1, 6),
        int(random.choice([1, 3, 8])),
        random.integers(1, 5),
    )
    buckets = Buckets.fit(lengths, shapes, 1000, batch_multiple, multiple, top_up=False)
    *others, top = sorted({max(-(-length // multiple), 1) * multiple for length in lengths})
    choices = itertools.combinations(others, min(shapes - 1, len(others)))
    assert positions(lengths, buckets.lengths) == min(
        positions(lengths, (*choice, top)) for choice in choices
    )
    assert len(buckets.lengths) <= shapes
    for length, size in zip(buckets.lengths, buckets.batch_sizes):
        assert length % multiple == size % batch_multiple == 0
        assert size * length <= 1000 < (size + batch_multiple) * length


def test_fit_takes_100000_distinct_lengths():
    buckets = Buckets.fit(np.arange(1, 100_001), 8, 10**6, length_multiple=1, top_up=False)
    assert buckets.lengths == [12_500 * bucket for bucket in range(1, 9)]


def test_fit_sees_the_lengths_as_they_will_be_cut():
    lengths = [10, 10, 250]
    assert Buckets.fit(lengths, max_length=100, too_long="drop", top_up=False).lengths == [16]
    assert Buckets.fit(lengths, max_length=100, too_long="truncate", top_up=False).lengths == [16, 104]
    assert Buckets.fit(lengths, max_length=100, too_long="truncate", top_up=False).max_length == 100
    assert Buckets.fit(lengths, max_length=100, too_long="split", top_up=False).lengths == [16, 56, 104]


def test_boundaries_are_those_of_tensor2tensor():
    later = [22, 24, 26, 28, 30, 33, 36, 39, 42, 46, 50, 55, 60, 66, 72, 79, 86, 94, 103, 113, 124]
    assert bucket_boundaries(128) == [*range(8, 21), *later]
    assert Buckets.geometric(128, 1024, length_multiple=1).lengths == [*range(8, 21), *later, 128]
    assert Buckets.geometric(50, 1024).lengths == [8, 16, 24, 32, 40, 48, 50]


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda: Buckets.fit([5000], tokens_per_batch=8000, batch_multiple=2), "tokens_per_batch to 10000"),
        (lambda: Buckets.fit([5, 50], max_length=10), "set too_long"),
        (lambda: Buckets.fit([50], max_length=10, too_long="drop"), "Every record"),
        (lambda: Buckets.fit([5], too_long="crop"), "needs a max_length"),
        (lambda: Buckets.fit([]), "non-empty"),
        (lambda: Buckets.fit([1.5]), "whole numbers"),
        (lambda: Buckets.fit([5], max_shapes=0), "max_shapes"),
        (lambda: Buckets(16, 8), "a list of lengths"),
        (lambda: Buckets([16, 8], [1, 1]), "must rise"),
        (lambda: Buckets([8, 16], [1]), "one batch size for each"),
        (lambda: Packing(8, 1, too_long="wrap"), "truncate"),
        (lambda: bucket_boundaries(10, step=1), "above 1"),
    ],
)
def test_what_cannot_be_met_says_what_to_change(call, remedy):
    with pytest.raises(UsageError, match=remedy):
        call()
