"""The classifier and the distance that compare samples with real records."""

import numpy as np
import pytest

from benchmarks import quality_data
from datapipe import dna
from datapipe.training.runs.evaluation import (
    Pairs,
    classifier_auc,
    energy_distance,
    kmer_shares,
    pair_features,
)
from tests.training.datasets import spec_of
from tests.training.test_preprocessing import autoregressive

COUNT = 400


def features(spec, real, generated, conditions=()):
    return pair_features(Pairs(spec, COUNT, list(real), list(generated), conditions=list(conditions)))


def real_records(kind):
    """A spec, twice `COUNT` records, and those with their order spoilt."""
    rng = np.random.default_rng(0)
    if kind == "showers":
        cells = quality_data.showers(2 * COUNT, seed=0)["x"]
        return spec_of([40], "float32"), cells, rng.permuted(cells, axis=0)
    if kind == "signals":
        spec, records = spec_of([None], "float32"), autoregressive(2 * COUNT, 40)
    else:
        spec = spec_of([None], counts=[1, 1, 1, 1, 0])
        records = [dna.encode(text) for text in quality_data.sticky_chain(2 * COUNT, seed=0)[0]]
    return spec, records, [rng.permutation(record) for record in records]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["showers", "signals", "dna"])
def test_two_halves_of_real_data_are_alike_and_a_collapsed_or_shuffled_model_is_not(kind):
    spec, records, shuffled = real_records(kind)
    first, second = records[:COUNT], records[COUNT:]
    halves = features(spec, first, second)
    assert classifier_auc(*halves) == pytest.approx(0.5, abs=0.06)
    for generated in ([second[0]] * COUNT, shuffled[COUNT:]):
        spoilt = features(spec, first, generated)
        assert classifier_auc(*spoilt) > 0.95
        assert energy_distance(*spoilt) > 4 * abs(energy_distance(*halves))


@pytest.mark.slow
def test_a_model_that_ignores_its_condition_is_found_out():
    showers = quality_data.showers(2 * COUNT, seed=0)
    real, unrelated, energy = showers["x"][:COUNT], showers["x"][COUNT:], showers["energy"][:COUNT, None]
    assert classifier_auc(*features(spec_of([40], "float32"), real, unrelated, energy)) > 0.9


@pytest.mark.slow
def test_a_condition_that_a_pair_shares_does_not_pull_the_area_below_a_half():
    rng = np.random.default_rng(0)
    conditions = rng.normal(size=(COUNT, 5))
    real, generated = (conditions[:, :1] + 0.1 * rng.normal(size=(COUNT, 1)) for _ in range(2))
    area = classifier_auc(*features(spec_of([1], "float32"), real, generated, conditions))
    assert area == pytest.approx(0.5, abs=0.06)


@pytest.mark.slow
def test_too_few_records_give_no_area_in_place_of_a_reassuring_one():
    assert classifier_auc(np.zeros((19, 1)), np.ones((19, 1))) is None
    assert classifier_auc(np.zeros((20, 1)), np.ones((20, 1))) == 1


def test_kmers_are_counted_in_alphabetical_order_without_those_that_hold_an_n():
    shares = kmer_shares(dna.encode("ACNTTAC"), 2)
    assert {place: 6 * share for place, share in enumerate(shares) if share} == {1: 2, 12: 1, 15: 1}
