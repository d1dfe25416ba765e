"""The invertible maps of numbers, and what is chosen from the data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from datapipe import UsageError
from datapipe.training import Noise
from datapipe.training.data.columns import choose_columns, describe_columns
from datapipe.training.data.preprocessor import Preprocessor, standardized
from datapipe.training.data.spec import ConditionSpec
from datapipe.training.data.survey import looks_like_signal

COUNT = 4000


def _with_zeros(rng, values):
    return values * (rng.random(len(values)) < 0.6)


# By name: how to draw a column, the kind that suits it, and the limits that it keeps.
COLUMNS = {
    "normal": (lambda rng: rng.normal(3, 2, COUNT), "none", -np.inf, np.inf),
    "far from zero": (lambda rng: rng.normal(100, 10, COUNT), "none", 1e-9, np.inf),
    "student": (lambda rng: rng.standard_t(2, COUNT), "heavy-tailed", -np.inf, np.inf),
    "lognormal": (lambda rng: rng.lognormal(-9, 2, COUNT), "positive", 1e-30, np.inf),
    "above a cut": (lambda rng: 20 + rng.exponential(5, COUNT), "positive", 20, np.inf),
    "share": (lambda rng: rng.beta(2, 2, COUNT), "bounded", 0, 1),
    "angle": (lambda rng: rng.uniform(-np.pi, np.pi, COUNT), "bounded", -np.pi, np.pi),
    "hits": (lambda rng: _with_zeros(rng, 0.5 + rng.lognormal(0, 2, COUNT)), "sparse", 0, np.inf),
    "counted hits": (
        lambda rng: rng.poisson(0.7, COUNT) * rng.lognormal(0, 0.05, COUNT),
        "sparse",
        0,
        np.inf,
    ),
    "saturated hits": (lambda rng: _with_zeros(rng, rng.lognormal(0, 1, COUNT).clip(max=3)), "sparse", 0, 3),
    "padded": (lambda rng: _with_zeros(rng, rng.normal(0, 1, COUNT)), "signed-sparse", -np.inf, np.inf),
    "scaled counts": (lambda rng: 0.37 * rng.poisson(rng.lognormal(0, 1, COUNT)), "sparse", 0, np.inf),
    "dead cell": (lambda rng: np.zeros(COUNT), "constant", 0, 0),
}


def drawn(*names):
    rng = np.random.default_rng(0)
    return np.column_stack([COLUMNS[name][0](rng) for name in names]).astype(np.float32)


def fitted(values, lengths=None, **choices):
    return Preprocessor(standardized(choose_columns(values, "x", **choices), values, lengths))


def noise(rows):
    return Noise([1], np.arange(rows))


@pytest.mark.parametrize("name", COLUMNS)
def test_a_column_gets_its_kind_comes_back_and_keeps_its_limits(tf, name):
    _, kind, low, high = COLUMNS[name]
    values = drawn(name)
    assert choose_columns(values, "x")[0].kind == kind
    preprocessor = fitted(values)
    mapped, _ = preprocessor.encode(values, noise(COUNT))
    assert_allclose([np.mean(mapped), np.std(mapped)], [0, 1], atol=0.06)
    back = preprocessor.decode(mapped).numpy()
    assert_allclose(back, values, rtol=1e-4, atol=1e-6 * np.abs(values).max())
    assert_array_equal(back == 0, values == 0)
    wild = preprocessor.decode(tf.linspace([-12.0], [12.0], 500)).numpy()
    assert low <= wild.min() <= wild.max() <= high
    assert np.isfinite(wild).all()


@pytest.mark.parametrize("name", COLUMNS)
def test_a_normal_density_carried_back_has_a_total_probability_of_one(tf, name):
    """The terms are right only if this holds, zeros and grids included."""
    values = drawn(name)
    preprocessor = fitted(values)

    def densities(points, draws):
        x = np.repeat(points, draws).astype(np.float32)[:, None]
        mapped, terms = (part.numpy()[:, 0] for part in preprocessor.encode(x, noise(len(x))))
        return np.exp(terms - mapped.astype(float) ** 2 / 2).reshape(-1, draws).mean(1) / np.sqrt(2 * np.pi)

    # The points are placed by `decode`, to be close where the density is high. It adds nothing to the sum.
    points = np.unique(preprocessor.decode(tf.linspace([-7.0], [7.0], 8000)))
    total = densities([0], 50_000)[0] if (values == 0).any() else 0
    if name == "scaled counts":
        total += 0.37 * densities(points[1:], 200).sum()
    else:
        for side in (points[points < 0], points[points > 0]) if total else [points]:
            total += np.sum(densities((side[1:] + side[:-1]) / 2, 1) * np.diff(side)) if len(side) else 0
    assert total == pytest.approx(1, abs=0.02)


def test_columns_of_several_kinds_do_not_disturb_each_other(tf):
    values = drawn(*(name for name in COLUMNS if name != "scaled counts"))
    preprocessor = fitted(values)
    mapped, terms = preprocessor.encode(values, noise(COUNT))
    assert np.isfinite(terms).all()
    assert_allclose(preprocessor.decode(mapped), values, rtol=1e-3, atol=1e-4)


def test_samples_avoid_the_gap_below_a_threshold_and_the_gaps_of_a_grid(tf):
    line = tf.linspace([-5.0], [3.0], 2000)
    hits, counts = (fitted(drawn(name)).decode(line).numpy() for name in ("hits", "scaled counts"))
    assert hits[hits > 0].min() >= 0.5
    assert_allclose(counts / 0.37, np.round(counts / 0.37), atol=1e-3)


def test_blurred_hits_keep_their_peaks_and_the_gaps_between_them(tf):
    values = drawn("counted hits")
    preprocessor = fitted(values)
    mapped = preprocessor.encode(values, noise(COUNT))[0].numpy()
    # A model blurs what it learns. That must not fill the gaps, or pile hits up at the smallest.
    blurred = preprocessor.decode(
        mapped + np.random.default_rng(1).normal(0, 0.05, mapped.shape).astype("f4")
    ).numpy()
    edges = [0.5, 0.9, 1.2, 1.7, 2.4, np.inf]
    found, real = np.histogram(blurred, edges)[0], np.histogram(values, edges)[0]
    assert_allclose(found / found.sum(), real / real.sum(), atol=0.01)
    assert np.mean(blurred == 0) == pytest.approx(np.mean(values == 0), abs=0.01)


@pytest.mark.parametrize("hits", [[2.5], [2.5, 2.5, 2.5], [0.1, 7.0], np.linspace(1, 2, 300) ** 2])
def test_a_sparse_column_with_few_hits_or_no_zeros_comes_back(tf, hits):
    values = np.zeros((300, 2), np.float32)
    values[: len(hits), 0] = hits
    values[:, 1] = drawn("hits")[:300, 0]
    preprocessor = fitted(values, choice="sparse")
    mapped, terms = preprocessor.encode(values, noise(300))
    assert np.isfinite(terms).all()
    assert_allclose(preprocessor.decode(mapped), values, rtol=1e-4)


def test_a_value_beyond_the_limits_is_unlikely_and_does_not_pass_for_a_zero(tf):
    _, terms = fitted(drawn("hits")).encode(np.float32([[0], [0.6], [0.2], [-50], [np.nan]]), noise(5))
    zero, usual, in_the_gap, negative, nan = terms.numpy()[:, 0]
    assert -np.inf < negative < in_the_gap < min(zero, usual) - 5
    assert np.isnan(nan)


def autoregressive(rows, length, correlation=0.95):
    x = np.random.default_rng(0).normal(size=(rows, length))
    for place in range(1, length):
        x[:, place] = correlation * x[:, place - 1] + np.sqrt(1 - correlation**2) * x[:, place]
    return (5 * x - 3).astype(np.float32)


def test_a_whitened_signal_has_the_density_of_its_autoregressive_model(tf):
    signals = autoregressive(300, 50)[..., None]
    preprocessor = fitted(signals.reshape(-1, 1), np.full(300, 50))
    mapped, terms = preprocessor.encode(signals, noise(300))
    nats = np.mean(np.square(mapped) / 2 + np.log(2 * np.pi) / 2 - terms)
    entropy = np.log(5 * np.sqrt(2 * np.pi * np.e)) + 49 / 50 * np.log(1 - 0.95**2) / 2
    assert nats == pytest.approx(entropy, abs=0.02)
    assert_allclose(preprocessor.decode(mapped), signals, atol=1e-3)


def test_windows_of_a_signal_are_told_from_vectors_and_images():
    windows = autoregressive(200, 64)
    assert looks_like_signal(windows)
    assert looks_like_signal(np.stack([windows, -windows], -1))
    assert not looks_like_signal(windows + np.linspace(0, 20, 64))
    assert not looks_like_signal(autoregressive(200, 64, correlation=0))
    assert not looks_like_signal(windows.reshape(200, 8, 8))


def test_the_choice_can_be_overridden_and_is_checked():
    values = drawn("share", "hits")
    assert describe_columns(choose_columns(values, "x")) == "1 bounded, 1 sparse"
    assert describe_columns(choose_columns(values, "x", "none")) == "2 plain"
    (column,) = choose_columns(drawn("far from zero"), "x", bounds=[0, 200])
    assert (column.kind, column.low, column.high) == ("bounded", 0, 200)
    with pytest.raises(UsageError, match=r"holds 0, which is not positive. Use --preprocess sparse"):
        choose_columns(values, "x", "positive")
    with pytest.raises(UsageError, match="beyond --bounds 0 1"):
        choose_columns(values, "x", bounds=[0, 1])


def test_a_condition_over_decades_is_scaled_by_its_logarithm(tf):
    rng = np.random.default_rng(0)
    values = np.column_stack([10 ** rng.uniform(3, 6, COUNT), rng.uniform(0, 1, COUNT), np.full(COUNT, 7)])
    spec = ConditionSpec.fit("c", values, np.zeros(COUNT, int))
    scaled = spec.scaled(values).numpy()
    assert_allclose([scaled.mean(0), scaled.std(0)], [[0, 0, 0], [1, 1, 0]], atol=1e-3)
    assert np.corrcoef(scaled[:, 0], np.log(values[:, 0]))[0, 1] > 0.9999
    assert np.corrcoef(scaled[:, 1], values[:, 1])[0, 1] > 0.9999
    assert np.isfinite(spec.scaled(np.float32([[0, -1, 0]]))).all()
