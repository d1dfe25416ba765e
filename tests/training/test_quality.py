"""Short versions of `python -m benchmarks.quality`. The flows' are too short to repay compiling."""

import numpy as np
import pytest

from benchmarks import quality, quality_data

pytestmark = pytest.mark.slow


def test_acgan_draws_varied_digits_of_the_class_asked_for(tmp_path, shared):
    pytest.importorskip("sklearn")
    found = quality.acgan(tmp_path, shared("digits.h5").parent, steps=500, precision="mixed_float16")
    assert found["agreement"] >= 0.9
    # The spread is still rising at this step, through about 0.64.
    assert found["spread"] >= 0.5
    assert found["copies"] == 0
    assert found["nearest_training_image"] > 0.75 * found["nearest_training_image_for_test"]


def test_flow_beats_a_gaussian_on_held_out_digits(tmp_path, shared):
    found = quality.flow_digits(tmp_path, shared("digits.h5").parent, steps=250, xla=False)
    assert 1.5 < found["bits_per_dim"] <= 2.25


def test_flow_learns_the_order_of_bases_and_respects_the_entropy(tmp_path):
    (train, _), (test, entropy) = (
        quality_data.sticky_chain(500, seed=0),
        quality_data.sticky_chain(200, seed=1),
    )
    found = quality.flow_on(tmp_path, 100, train, test, depth=2, width=8, max_shapes=1, xla=False)
    assert entropy < found["bits_per_dim"] < 1.9


def test_flow_stays_above_the_entropy_of_noise(tmp_path):
    noise = np.random.default_rng(0).integers(0, 4, (3000, 6), np.uint8)
    found = quality.flow_on(tmp_path, 200, noise[:2000], noise[2000:], depth=2, xla=False)
    assert 2 < found["bits_per_dim"] < 2.2


def test_wgan_plants_the_motif_where_a_markov_chain_cannot(tmp_path):
    found = quality.wgan(tmp_path, None, steps=400, max_shapes=1)
    assert found["with_motif"] >= 0.5 > found["markov_with_motif"]
    assert found["distinct"] == 1
    assert min(found["motif_places_by_quarter"]) > 50
