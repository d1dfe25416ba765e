"""The quick arithmetic gives the float16 that Baskerville's plain steps give, in every bin."""

import numpy as np
import pytest

from datapipe.sources.genome.binning import Formula, bin_values, group_windows, round_like_float16
from datapipe.sources.genome.tracks import Track

VALUES = {
    "counts": lambda random, count: random.poisson(40, count),
    "normalised": lambda random, count: 0.37 * random.poisson(5, count),
    "signed": lambda random, count: random.normal(0, 3, count),
    "tiny to large": lambda random, count: 10 ** random.uniform(-8, 3.5, count),
    "too large for exact sums": lambda random, count: np.where(random.random(count) < 0.5, 6e4, 1e-3),
}


def test_rounding_equals_a_cast_for_every_float16_and_every_tie_between_two():
    exact = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (exact[:-1] + exact[1:]) / 2
    values = np.concatenate([exact, ties, np.nextafter(ties, np.inf), np.nextafter(ties, 0), [np.inf]])
    values = np.concatenate([values, -values], dtype=np.float32)
    expected = values.astype(np.float16)
    round_like_float16(values)
    np.testing.assert_array_equal(values, expected)


@pytest.mark.parametrize("kind", VALUES)
@pytest.mark.parametrize(("width", "scale"), [(32, 1.0), (32, 0.3), (10, -2.0), (128, 0.01), (200, 0.5)])
def test_sums_over_runs_round_as_sums_over_bases_do(kind, width, scale):
    random = np.random.default_rng(width)
    steps = VALUES[kind](random, 20_000).astype(np.float32)
    steps[random.random(len(steps)) < 0.2] = np.nan
    coverage = np.repeat(steps, random.integers(1, 30, len(steps)))
    starts = np.arange(0, 200_000, 12_503)
    (group,) = group_windows(np.zeros(len(starts), int), starts, 32_000)
    formula = Formula(Track("t", "t.bw", 0, "sum", scale), "baskerville", width)
    found = bin_values(coverage[: group.size].astype(np.float64), group, formula)
    bases = np.nan_to_num(coverage).astype(np.float16).astype(np.float32) * scale
    expected = [bases[start : start + 32_000].reshape(-1, width).sum(axis=1) for start in starts]
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(found.astype(np.float16), np.array(expected, np.float16))
