"""Short versions of `python -m benchmarks.quality`: smaller networks, fewer steps and wider limits."""

import numpy as np
import pytest

from benchmarks import quality_data, quality_flows, quality_gans, quality_table

pytestmark = pytest.mark.usefixtures("tf")


@pytest.fixture
def public(shared):
    return shared("digits.h5").parent


def test_acgan_draws_varied_digits_of_the_class_asked_for(tmp_path, public):
    found = quality_gans.acgan(tmp_path, public, steps=500, precision="mixed_float16")
    assert found["agreement"] >= 0.9
    # The spread is still rising at this step, through about 0.64.
    assert found["spread"] >= 0.5
    assert found["copies"] == 0
    assert found["nearest_training_image"] > 0.75 * found["nearest_training_image_for_test"]


def test_wgan_draws_every_digit_without_labels(tmp_path, public):
    found = quality_gans.wgan_digits(
        tmp_path, public, steps=300, width=12, depth=1, joint=True, discriminator_steps=2
    )
    assert found["share_of_rarest_digit"] >= 0.01
    assert found["copies"] == 0


def test_wgan_plants_the_motif_where_a_markov_chain_cannot(tmp_path):
    found = quality_gans.wgan(tmp_path, None, steps=400, max_shapes=1, width=16)
    assert found["with_motif"] >= 0.5 > found["markov_with_motif"]
    assert found["distinct"] == 1
    assert min(found["motif_places_by_quarter"]) > 50


def test_flow_keeps_the_charges_of_muons_and_beats_a_gaussian_mixture(tmp_path, public):
    found = quality_table.table_model("flow", tmp_path, public, steps=500, seeds=[0])
    assert found["unit_charges"] == found["zuko_unit_charges"] == [1]
    assert found["classifier_auc"] < found["gaussian_mixture_auc"]
    assert found["nearest_training_record"][0] > 0.9 * found["real_nearest_training_record"]


def test_flow_gets_the_response_and_the_zeros_of_showers(tmp_path):
    found = quality_flows.showers(
        tmp_path, None, steps=300, count=4000, depth=2, width=8, dropout=0, learning_rate=0.01
    )
    assert found["worst_response_error"] < 0.2
    assert found["zeros"] == pytest.approx(found["zeros_in_real"], abs=0.02)
    assert found["negative_values"] == 0


def test_flow_comes_near_a_known_density_and_never_passes_it(tmp_path):
    found = quality_flows.known_density(
        tmp_path, None, steps=400, count=4000, depth=2, width=8, learning_rate=0.01
    )
    assert 0 < found["gap"] < 0.3


def test_flow_tells_its_one_digit_from_the_others(tmp_path, public):
    assert quality_flows.one_digit(tmp_path, public, steps=60, depth=2, width=8, xla=False)["auc"] > 0.9


def test_flow_beats_an_autoregressive_model_on_nanopore_signal(tmp_path, public):
    found = quality_flows.signal(
        tmp_path, public, steps=100, depth=2, width=4, max_shapes=1, learning_rate=0.01
    )
    assert found["bits_per_dim"] < found["autoregressive"] - 0.1


def test_flow_beats_a_gaussian_on_held_out_digits(tmp_path, public):
    found = quality_flows.flow_digits(tmp_path, public, steps=250, xla=False)
    assert 1.5 < found["bits_per_dim"] <= 2.25


def test_flow_learns_the_order_of_bases_and_respects_the_entropy(tmp_path):
    train, _ = quality_data.sticky_chain(500, seed=0)
    test, entropy = quality_data.sticky_chain(200, seed=1)
    found = quality_flows.flow_on(tmp_path, 100, train, test, depth=2, width=8, max_shapes=1, xla=False)
    assert entropy < found["bits_per_dim"] < 1.9


def test_flow_stays_above_the_entropy_of_noise(tmp_path):
    noise = np.random.default_rng(0).integers(0, 4, (3000, 6), np.uint8)
    found = quality_flows.flow_on(tmp_path, 200, noise[:2000], noise[2000:], depth=2, xla=False)
    assert 2 < found["bits_per_dim"] < 2.2
