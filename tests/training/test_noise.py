import math

import numpy as np
from numpy.testing import assert_array_equal

from datapipe.training import Noise


def test_uniform_values_are_even_and_independent():
    noise = Noise([1, 2], np.arange(500))
    values, later = noise.uniform([400]).numpy(), noise.uniform([400]).numpy()
    next_step = Noise([1, 3], np.arange(500)).uniform([400]).numpy()
    assert 0 < values.min() < values.max() < 1
    pairs = [(values[1:], values[:-1]), (values[:, 1:], values[:, :-1]), (values, later), (values, next_step)]
    for first, second in pairs:
        counts = np.histogram2d(first.ravel(), second.ravel(), 16, [[0, 1], [0, 1]])[0]
        chi_square = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
        assert abs(chi_square - 255) < 4 * math.sqrt(2 * 255)


def test_normal_values_have_normal_moments():
    values = Noise([0], np.arange(1000)).normal([200]).numpy()
    np.testing.assert_allclose([(values**power).mean() for power in (1, 2, 3, 4)], [0, 1, 0, 3], atol=0.06)


def test_a_row_gets_the_same_values_in_any_batch_and_any_padding():
    whole = Noise([5], np.arange(8)).normal([16, 3]).numpy()
    assert_array_equal(Noise([5], np.array([6, 2])).normal([10, 3]), whole[[6, 2], :10])


def test_xla_draws_the_same_values(tf):
    def draw(step):
        return Noise([7, step], tf.range(4)).uniform([5])

    assert_array_equal(tf.function(draw, jit_compile=True)(tf.constant(3)), draw(3))


def test_seeds_that_differ_only_above_32_bits_differ():
    assert not np.array_equal(Noise([1], [0]).uniform([4]), Noise([1 + 2**32], [0]).uniform([4]))
