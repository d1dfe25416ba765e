"""The invertible maps of numbers, and what is chosen from the data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import ks_2samp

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
    "charge": (lambda rng: rng.choice([-1, 1], COUNT), "levels", -1, 1),
    "codes": (
        lambda rng: rng.choice([-211, 11, 13, 22], COUNT, p=[0.6, 0.3, 0.098, 0.002]),
        "levels",
        -211,
        22,
    ),
    "dead cell": (lambda rng: np.zeros(COUNT), "constant", 0, 0),
}


def drawn(*names):
    rng = np.random.default_rng(0)
    return np.column_stack([COLUMNS[name][0](rng) for name in names]).astype(np.float32)


def fitted(values, lengths=None, normal=False, **choices):
    return Preprocessor(standardized(choose_columns(values, "x", **choices), values, lengths, normal))


def described(values, **choices):
    return describe_columns(choose_columns(values, "x", **choices), choices.get("names") or "abcdefgh")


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
    wild = preprocessor.decode(tf.linspace([-12.0], [12.0], 500)).numpy().astype(np.float32)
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
    elif COLUMNS[name][1] == "levels":
        total += densities(points, 50_000).sum()
    else:
        for side in (points[points < 0], points[points > 0]) if total else [points]:
            total += np.sum(densities((side[1:] + side[:-1]) / 2, 1) * np.diff(side)) if len(side) else 0
    assert total == pytest.approx(1, abs=0.02)


def test_columns_of_several_kinds_do_not_disturb_each_other(tf):
    values = drawn(*COLUMNS)
    preprocessor = fitted(values)
    mapped, terms = preprocessor.encode(values, noise(COUNT))
    assert np.isfinite(terms).all()
    assert_allclose(preprocessor.decode(mapped), values, rtol=1e-3, atol=1e-4)


def test_for_a_gan_every_column_becomes_normal_at_any_scale(tf):
    values = drawn("normal", "student", "lognormal", "angle", "above a cut") * np.float32(
        [1e-9, 1e6, 1, 1, 1]
    )
    preprocessor = fitted(values, normal=True)
    assert_allclose(preprocessor.decode(preprocessor.encode_all(values)), values, rtol=2e-3, atol=1e-14)
    samples = preprocessor.decode(noise(COUNT).normal([5])).numpy()
    for sampled, real in zip(samples.T, values.T):
        assert ks_2samp(sampled, real).statistic < 0.035
    assert np.abs(preprocessor.decode(tf.fill([1, 5], -6.0))[0, 0]) < 2e-8


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_each_column_of_a_table_keeps_exactly_its_own_values(tf, dtype):
    rng = np.random.default_rng(0)
    columns = {
        "plain": rng.normal(size=COUNT),
        "levels -1, 1": rng.choice([-1, 1], COUNT),
        "levels 0.1, 0.25, 3.7": rng.choice([0.1, 0.25, 3.7], COUNT),
        "plain, whole numbers, from 0": rng.poisson(6, COUNT),
        "plain, on a grid of 0.01": rng.normal(0, 9, COUNT).round(2),
        "plain, on a grid of 5": 5 * rng.normal(0, 40, COUNT).round() + 2,
        "sparse, 0 or from": np.pad([0.7, 1.9, 2.3], (0, COUNT - 3)),
    }
    values = np.column_stack(list(columns.values())).astype(dtype)
    for line, words in zip(described(values), columns, strict=True):
        assert line[3:].startswith(words)
    samples = fitted(values).decode(3 * noise(COUNT).normal([7])).numpy().astype(dtype)
    for place in (1, 2):
        assert_array_equal(np.unique(samples[:, place]), np.unique(values[:, place]))
    assert_array_equal(samples[:, 3], np.abs(samples[:, 3].round()))
    assert_array_equal(samples[:, 4], samples[:, 4].astype(float).round(2).astype(dtype))
    assert_array_equal(samples[:, 5] % 5, 2)
    assert len(np.unique(samples[:, 0])) > 0.99 * COUNT


def test_the_limits_of_a_column_on_a_grid_are_points_of_it(tf):
    rng = np.random.default_rng(0)
    prices = (0.07 + rng.lognormal(2, 1, COUNT)).round(2)
    rare_counts = np.pad(np.arange(1, 30), (0, COUNT - 29))
    values = np.column_stack([prices, rare_counts, rng.poisson(9, COUNT), 1e-4 * rng.random(COUNT)]).astype(
        "f4"
    )
    preprocessor = fitted(values, overrides={"2": "bounded:-0.05:29.95"})
    price, rare, count, _ = preprocessor.decode(tf.linspace([-12.0] * 4, [12.0] * 4, 5000)).numpy().T
    assert_array_equal(price, price.round(2))
    assert price.min() > 0
    assert np.unique(rare)[:3].tolist() == [0, 1, 2]
    assert (count.min(), count.max()) == (0, 29)
    # Also the rarest values have no term for lying beyond a limit.
    assert preprocessor.encode(values, noise(COUNT))[1].numpy().min() > -9


def test_an_untrained_model_draws_each_level_about_as_often_as_the_data_holds_it(tf):
    values = drawn("codes")
    samples = fitted(values).decode(noise(20_000).normal([1])).numpy()
    # The standardisation is of the spread levels, which are not quite normal.
    for level in (-211, 11, 13):
        assert np.mean(samples == level) == pytest.approx(np.mean(values == level), abs=0.04)
    _, terms = fitted(values).encode(np.float32([[11], [12]]), Noise([0], [0, 0]))
    assert -np.inf < terms[1, 0] < terms[0, 0] - 9


def test_one_wild_value_does_not_squeeze_the_others_together(tf):
    values = drawn("normal")
    values[0] = 1e5
    assert np.subtract(*np.quantile(fitted(values).encode_all(values), [0.75, 0.25])) > 1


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
    assert [line.split(",")[0] for line in described(values)] == ["a  bounded", "b  sparse"]
    assert described(values, choice="none") == ["a  plain", "b  plain"]
    assert described(np.tile(values, 20)[:, [*range(0, 40, 2), *range(1, 40, 2), 0]]) == [
        "21 bounded: 0-19, 40",
        "20 sparse: 20-39",
    ]
    (column,) = choose_columns(drawn("far from zero"), "x", bounds=[0, 200])
    assert (column.kind, column.low, column.high) == ("bounded", 0, 200)
    with pytest.raises(UsageError, match=r"holds 0, which is not positive. Use --preprocess sparse"):
        choose_columns(values, "x", "positive")
    with pytest.raises(UsageError, match="beyond --bounds 0 1"):
        choose_columns(values, "x", bounds=[0, 1])


def test_one_column_is_overridden_by_its_name_or_number():
    values = np.column_stack(
        [drawn("charge", "charge", "share"), np.arange(COUNT) % 100, np.arange(COUNT) % 7]
    )
    overrides = {
        "q": "none",
        "1": "grid:2",
        "share": "bounded:-1:2",
        "run": "levels",
        "day": "continuous,sparse",
    }
    assert described(values, overrides=overrides, names=["q", "q\x1b", "share", "run", "day"])[::2] == [
        "q      plain, whole numbers",
        "share  bounded, from -1 up to 2",
        "day    sparse, 0 or from 1 up to 6",
    ]
    _, second, _, fourth, _ = choose_columns(values, "x", overrides={"1": "grid:2", "x[3]": "levels"})
    assert (second.step, second.grid_point, fourth.levels) == (2, -1, list(range(100)))


@pytest.mark.parametrize(
    ("column", "how", "message"),
    [
        ("shar", "none", r"no such column. Did you mean share\? Give a name of one, or a number from 0 to 1"),
        ("2", "none", "no such column"),
        ("0", "round", "'round' is no treatment. Use levels"),
        ("0", "grid:0", "is no treatment"),
        ("0", "bounded:1:nan", "is no treatment"),
        ("0", "positive,sparse", "do not go together"),
        ("0", "levels,whole", "do not go together"),
        ("0", "whole", "not all values of share lie on that grid"),
        ("0", "levels", "different values, and the most levels are 256"),
        ("0", "bounded:0:0.5", "beyond --column 0=bounded:0:0.5"),
        ("hits", "positive", "hits holds 0, which is not positive. Use sparse"),
    ],
)
def test_a_wrong_override_is_explained(column, how, message):
    with pytest.raises(UsageError, match=message):
        choose_columns(drawn("share", "hits"), "x", overrides={column: how}, names=["share", "hits"])


def test_a_condition_over_decades_is_scaled_by_its_logarithm(tf):
    rng = np.random.default_rng(0)
    values = np.column_stack([10 ** rng.uniform(3, 6, COUNT), rng.uniform(0, 1, COUNT), np.full(COUNT, 7)])
    spec = ConditionSpec.fit("c", values, np.zeros(COUNT, int))
    scaled = spec.scaled(values).numpy()
    assert_allclose([scaled.mean(0), scaled.std(0)], [[0, 0, 0], [1, 1, 0]], atol=1e-3)
    assert np.corrcoef(scaled[:, 0], np.log(values[:, 0]))[0, 1] > 0.9999
    assert np.corrcoef(scaled[:, 1], values[:, 1])[0, 1] > 0.9999
    assert np.isfinite(spec.scaled(np.float32([[0, -1, 0]]))).all()
