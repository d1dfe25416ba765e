"""The invertible preprocessing of numbers, with its exact log-determinant. `columns` chooses it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import NormalDist
from typing import Any

import numpy as np
import tensorflow as tf

from datapipe.training.data import columns as kinds
from datapipe.training.data.columns import Column
from datapipe.training.noise import Noise, normal_log_density

_MOST_PIECES, _MOST_CANDIDATES = 32, 100
# A knot must raise the log-likelihood of the values by this many nats, which chance seldom does.
_LEAST_GAIN = 3.0
# Knots lie on a grid of this many steps, so that equal values cannot make a piece too steep for float32.
_GRID = 4096
# The log of the factor by which a value beyond a column's limits is less likely than the limit itself.
_OUTSIDE = math.log(1e-4)
_LARGEST = float(np.finfo(np.float32).max)
_MAX_CORRELATION = 0.999
# `_MAX_CORRELATION ** 2 ** _DOUBLINGS` is far below float32's precision.
_DOUBLINGS = 15
# A sparse column's zeros are spread as a normal distribution that ends where the hits begin, this many deviations
# above its mean. A model blurs that edge. With more zeros near it, cells that should be empty would get hits.
_ZEROS_CUT, _ZEROS_DEVIATION = 1.5, 0.7
_BELOW_CUT = NormalDist().cdf(_ZEROS_CUT)
# Zeros and hits both keep this far from the edge, so that rounding carries none across.
_MARGIN = 1e-4
_VALUES_PER_CALL = 1 << 17
# In standard deviations: further than a model's values go.
_FAR = 30.0
Mapped = tuple[tf.Tensor, tf.Tensor]


def _quantile_knots(values: np.ndarray) -> tuple[list[float], list[float]]:
    """Quantiles from the smallest of `values` to the largest, and their normal scores. Then one far out each side."""
    last = NormalDist().inv_cdf(1 - 0.5 / len(values))
    scores = np.linspace(-last, last, min(math.isqrt(len(values)), _MOST_PIECES) + 1)
    shares = [0, *map(NormalDist().cdf, scores[1:-1]), 1]
    knots, places = np.unique(np.quantile(values, shares).astype(np.float32), return_inverse=True)
    if len(knots) == 1:
        return [0.0], [0.0]
    scores = np.bincount(places, scores) / np.bincount(places)
    beyond = _FAR * (float(knots[-1]) - float(knots[0])) / (2 * last)
    return (
        [float(knots[0]) - beyond, *knots.tolist(), float(knots[-1]) + beyond],
        [float(scores[0]) - _FAR, *scores.tolist(), float(scores[-1]) + _FAR],
    )


def _fit_knots(values: np.ndarray, share_below: float) -> tuple[list[float], list[float]]:
    """Rising knots from 0 to the largest of `values`, and the normal score of each.

    Args:
        values: None is negative.
        share_below: The probability that lies below 0, apart from `values`.
    """
    knots, counts = _histogram(values) if values.any() else (np.zeros(1), np.zeros(0))
    # Each piece gets one value more, and so does the tail beyond them: no range is impossible.
    below = np.cumsum([0, *(counts + 1)]) / (np.sum(counts + 1) + 1)
    return knots.tolist(), [NormalDist().inv_cdf(share_below + (1 - share_below) * share) for share in below]


def _histogram(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Edges and counts: those of a fine histogram, less the edges at which the density hardly changes."""
    # Quantiles find the peaks, and even steps the valleys between them.
    shares = np.linspace(0, 1, min(math.isqrt(len(values)) + 1, _MOST_CANDIDATES))
    top = float(values.max())
    candidates = np.concatenate([np.quantile(values, shares) / top, shares])
    edges = np.unique(np.round(candidates * _GRID)) / _GRID * top
    counts = np.histogram(values, edges)[0]
    while len(counts) > 1:
        widths = np.diff(edges)
        apart = _log_likelihood(counts, widths)
        gains = apart[:-1] + apart[1:] - _log_likelihood(counts[:-1] + counts[1:], widths[:-1] + widths[1:])
        weakest = int(gains.argmin())
        if len(counts) <= _MOST_PIECES and gains[weakest] > _LEAST_GAIN:
            break
        counts[weakest] += counts[weakest + 1]
        edges, counts = np.delete(edges, weakest + 1), np.delete(counts, weakest + 1)
    return edges, counts


def _log_likelihood(counts: np.ndarray, widths: np.ndarray) -> np.ndarray:
    return counts * np.log(np.maximum(counts, 1) / widths)


class PiecewiseLinear:
    """A rising map of each column. Beyond its first and its last knot the slope is 1."""

    def __init__(self, knots: Sequence[Sequence[float]], scores: Sequence[Sequence[float]]) -> None:
        self._knots, self._scores = _continued(knots), _continued(scores)

    def forward(self, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The mapped values, and the log of the slope at each."""
        y, slope = _interpolate(x, self._knots, self._scores)
        return y, tf.math.log(slope)

    def inverse(self, y: tf.Tensor) -> tf.Tensor:
        return _interpolate(y, self._scores, self._knots)[0]


def _continued(points: Sequence[Sequence[float]]) -> np.ndarray:
    """`[columns, points]`: each column's points, continued in steps of 1 at both ends until all are as many."""
    count = max(len(column) for column in points) + 1
    return np.array(
        [[column[0] - 1, *column, *(column[-1] + np.arange(1, count - len(column) + 1))] for column in points]
    )


def _interpolate(x: tf.Tensor, inputs: np.ndarray, outputs: np.ndarray) -> tuple[tf.Tensor, tf.Tensor]:
    """The values and the slopes."""
    slopes = np.diff(outputs) / np.diff(inputs)
    start, value, slope = _look_up(x, inputs[:, 1:-1], inputs[:, :-1], outputs[:, :-1], slopes)
    return value + slope * (x - start), slope


def _look_up(x: tf.Tensor, cuts: np.ndarray, *tables: np.ndarray, dtype: Any = np.float32) -> list[tf.Tensor]:
    """Each table's entry for the piece that each value of `x` falls in.

    Args:
        x: `[..., columns]`.
        cuts: `[columns, pieces - 1]`, rising: where each piece but the first begins.
        tables: `[columns, pieces]`.
        dtype: Of the results.
    """
    edges = np.pad(cuts, [(0, 0), (1, 1)], constant_values=(-np.inf, np.inf)).astype(np.float32)
    x = tf.minimum(x, _LARGEST)
    # A TPU selects better than it gathers.
    within = (x[..., None] >= edges[:, :-1]) & (x[..., None] < edges[:, 1:])
    return [tf.reduce_sum(tf.where(within, table.astype(dtype), dtype(0)), -1) for table in tables]


def _padded(rows: Sequence[Sequence[float] | np.ndarray], value: float) -> np.ndarray:
    longest = max(map(len, rows))
    return np.array([[*row, *[value] * (longest - len(row))] for row in rows], np.float64)


class LevelSpreader:
    """Spreads each level of a column over the stretch of a normal distribution that has its share.

    So a model that does nothing draws each level about as often as the data holds it.
    """

    def __init__(self, columns: Sequence[Column]) -> None:
        levels = [np.array(column.levels or [0.0]) for column in columns]
        shares = [np.array(column.shares or [1.0]) for column in columns]
        below = [np.cumsum(own) - own for own in shares]
        self._levels, self._shares, self._below = _padded(levels, 0), _padded(shares, 1), _padded(below, 0)
        self._middles = _padded([(own[1:] + own[:-1]) / 2 for own in levels], math.inf)
        self._cuts = _padded([[NormalDist().inv_cdf(share) for share in own[1:]] for own in below], math.inf)

    def nearest(self, x: tf.Tensor) -> tf.Tensor:
        return _look_up(x, self._middles, self._levels)[0]

    def forward(self, x: tf.Tensor, uniform: tf.Tensor) -> Mapped:
        below, share = _look_up(x, self._middles, self._below, self._shares)
        # A model blurs the edges between levels, so few points may lie there: `within` has the density 6 w (1 - w).
        within = 0.5 - tf.sin(tf.asin(1 - 2 * uniform) / 3)
        y = tf.math.ndtri(tf.clip_by_value(below + share * within, 2.0**-24, 1 - 2.0**-24))
        return y, tf.math.log(share / (6 * within * (1 - within))) - normal_log_density(y)

    def inverse(self, y: tf.Tensor) -> tf.Tensor:
        """`float64`, so that a level of any dtype comes back exactly."""
        return _look_up(y, self._cuts, self._levels, dtype=np.float64)[0]


class Preprocessor:
    """Maps float32 `[rows, ..., columns]` to values of about unit size without bounds or spikes, and back.

    Three steps: each column's own map; a standardisation; and, in a sequence, taking away what the value before
    predicts. So a model that does nothing more is, for a plain signal, an autoregressive model of order 1.

    Exact zeros, levels and points of a grid have a probability and no density. Each is spread over an interval of
    its own by noise, and any value in that interval decodes to it.

    An image may have a column for each channel, or one for each of its values.
    """

    def __init__(self, columns: Sequence[Column]) -> None:
        def gathered(name: str, missing: float = 0.0, dtype: Any = np.float32) -> np.ndarray:
            values = [getattr(column, name) for column in columns]
            return np.array([missing if value is None else value for value in values], dtype)

        self._kinds = np.array([column.kind for column in columns])
        self._low, self._high = gathered("low", -_LARGEST), gathered("high", _LARGEST)
        self._origin, self._scale = gathered("origin"), gathered("scale")
        self._step = gathered("step")
        self._exact_limits = gathered("low", -_LARGEST, np.float64), gathered("high", _LARGEST, np.float64)
        self._exact_grid = gathered("step", dtype=np.float64), gathered("grid_point", dtype=np.float64)
        self._mean, self._deviation = gathered("mean"), gathered("deviation")
        self._correlation = gathered("correlation")
        self._quantile_map = PiecewiseLinear(
            [column.knots for column in columns], [column.scores for column in columns]
        )
        self._has_zeros = np.isin(self._kinds, [kinds.SPARSE, kinds.SIGNED_SPARSE])
        self._has_levels = self._kinds == kinds.LEVELS
        self._spreader = LevelSpreader(columns)
        self._has_knots = np.array([column.scores != column.knots for column in columns])
        discrete = self._has_zeros | self._has_levels | (self._step > 0) | (self._kinds == kinds.CONSTANT)
        self.uses_noise = bool(discrete.any())

    def encode(self, values: tf.Tensor, noise: Noise) -> Mapped:
        """Returns the mapped values, and for each a term in nats.

        The terms add up to the log-determinant of the Jacobian, less the log density of the noise that was used.
        """
        if self._spans(values):
            mapped, terms = self.encode(tf.reshape(values, [-1, len(self._kinds)]), noise)
            return tf.reshape(mapped, [-1, *values.shape[1:]]), tf.reshape(terms, [-1, *values.shape[1:]])
        values = tf.cast(values, tf.float32)
        uniform = noise.uniform(values.shape[1:]) if self.uses_noise else tf.constant(0.5)
        zero = tf.equal(values, 0) & self._has_zeros
        inside = tf.clip_by_value(values, self._low, self._high)
        if self._has_levels.any():
            inside = tf.where(self._has_levels, self._spreader.nearest(values), inside)
        x = inside + self._step * (uniform - 0.5)
        mapped, terms = self._by_kind(lambda kind: self._map(kind, x, zero, uniform))
        if self._has_knots.any():
            stretched, log_slope = self._quantile_map.forward(mapped)
            mapped, terms = tf.where(self._has_knots, stretched, mapped), terms + log_slope
        # Held-out values may lie beyond the limits. They get a low density, not none. A grid's limits are points
        # that were computed, which a stored value may miss by its rounding.
        beyond = tf.where(zero, 0.0, tf.abs(values - inside))
        terms += tf.where(beyond > self._step / 8, _OUTSIDE - 2 * tf.math.log1p(beyond / self._scale), 0.0)
        # A NaN must not pass for the limit that it may have been clipped to.
        terms += 0 * values
        mapped = (mapped - self._mean) / self._deviation
        terms -= np.log(self._deviation)
        return self._whiten(mapped, terms) if self._correlation.any() else (mapped, terms)

    def decode(self, mapped: tf.Tensor) -> tf.Tensor:
        """The inverse of `encode`, in float64. Every result keeps its column's limits, and its grid or its levels."""
        if self._spans(mapped):
            return tf.reshape(
                self.decode(tf.reshape(mapped, [-1, len(self._kinds)])), [-1, *mapped.shape[1:]]
            )
        if self._correlation.any():
            mapped = self._unwhiten(mapped)
        y = mapped * self._deviation + self._mean
        if self._has_knots.any():
            y = tf.where(self._has_knots, self._quantile_map.inverse(y), y)
        values, zero = self._by_kind(lambda kind: self._unmap(kind, y))
        values = tf.clip_by_value(tf.cast(values, tf.float64), *self._exact_limits)
        if self._step.any():
            values = tf.clip_by_value(_on_grid(values, *self._exact_grid), *self._exact_limits)
        if self._has_levels.any():
            values = tf.where(self._has_levels, self._spreader.inverse(y), values)
        return tf.where(zero, tf.zeros_like(values), values)

    def encode_all(self, values: np.ndarray) -> np.ndarray:
        """The mapped values of any number of positions, `[positions, columns]`, with fixed noise."""
        parts = [
            self.encode(values[rows].astype(np.float32), Noise([0], rows))[0] for rows in in_parts(values)
        ]
        return np.concatenate(parts)

    def _spans(self, values: tf.Tensor) -> bool:
        """Whether the columns are those of all axes of a record, and not only of its last."""
        return values.shape[-1] != len(self._kinds)

    def _by_kind(self, function: Callable[[str], Mapped]) -> Mapped:
        """Each column's results from the function of its kind."""
        present = sorted(set(self._kinds))
        first, second = function(present[0])
        for kind in present[1:]:
            chosen, results = self._kinds == kind, function(kind)
            first, second = tf.where(chosen, results[0], first), tf.where(chosen, results[1], second)
        return first, second

    def _map(self, kind: str, x: tf.Tensor, zero: tf.Tensor, uniform: tf.Tensor) -> Mapped:
        """The formulas of `Column`, each with the log of its slope."""
        scale, log_scale = self._scale, np.log(self._scale)
        above_low = tf.nn.relu(x - self._low + self._step / 2)
        if kind == kinds.PLAIN:
            return x - self._origin, tf.zeros_like(x)
        if kind == kinds.HEAVY_TAILED:
            y = tf.asinh((x - self._origin) / scale)
            return y, -_log_cosh(y) - log_scale
        if kind == kinds.POSITIVE:
            y = tf.math.log((x - self._origin) / scale)
            return y, -y - log_scale
        if kind == kinds.BOUNDED:
            above, below = above_low + scale, tf.nn.relu(self._high - x + self._step / 2) + scale
            return tf.math.log(above / below), tf.math.log(1 / above + 1 / below)
        if kind == kinds.SPARSE:
            logarithm = tf.math.log1p(above_low / scale)
            normal = tf.math.ndtri(uniform * _BELOW_CUT)
            spread = -2 * _MARGIN + _ZEROS_DEVIATION * (normal - _ZEROS_CUT)
            spread_term = math.log(_BELOW_CUT * _ZEROS_DEVIATION) - normal_log_density(normal)
            return tf.where(zero, spread, logarithm), tf.where(zero, spread_term, -logarithm - log_scale)
        if kind == kinds.SIGNED_SPARSE:
            y = tf.asinh(x / scale)
            return tf.where(zero, uniform - 0.5, y + tf.sign(x) / 2), tf.where(
                zero, 0.0, -_log_cosh(y) - log_scale
            )
        if kind == kinds.LEVELS:
            return self._spreader.forward(x, uniform)
        spread = tf.math.ndtri(uniform)
        return spread, -normal_log_density(spread)

    def _unmap(self, kind: str, y: tf.Tensor) -> Mapped:
        """The values, and where they are exact zeros instead."""
        scale, never = self._scale, tf.zeros_like(y, tf.bool)
        if kind == kinds.HEAVY_TAILED:
            return self._origin + scale * tf.sinh(y), never
        if kind == kinds.POSITIVE:
            return self._origin + scale * tf.exp(y), never
        if kind == kinds.BOUNDED:
            margin = self._step / 2 + scale
            width = tf.constant(self._high) - self._low + 2 * margin
            return self._low + (width * tf.sigmoid(y) - margin), never
        if kind == kinds.SPARSE:
            return self._low - self._step / 2 + scale * tf.math.expm1(y), y < -_MARGIN
        if kind == kinds.SIGNED_SPARSE:
            return scale * tf.sinh(y - tf.sign(y) / 2), tf.abs(y) < 0.5
        return y + self._origin, never

    def _whiten(self, x: tf.Tensor, terms: tf.Tensor) -> Mapped:
        deviation = self._innovation_deviation(x)
        return (x - self._correlation * _delayed(x, 1)) / deviation, terms - tf.math.log(deviation)

    def _unwhiten(self, innovations: tf.Tensor) -> tf.Tensor:
        """`x[t] = r * x[t - 1] + e[t]` without a loop over positions: each turn doubles how far back `x` sums."""
        x = innovations * self._innovation_deviation(innovations)
        for turn in range(_DOUBLINGS):
            x += (self._correlation.astype(np.float64) ** 2**turn).astype(np.float32) * _delayed(x, 2**turn)
        return x

    def _innovation_deviation(self, x: tf.Tensor) -> tf.Tensor:
        """`[length, columns]`. Nothing predicts the first position."""
        first = tf.equal(tf.range(tf.shape(x)[1]), 0)[:, None]
        return tf.where(first, 1.0, np.sqrt(1 - self._correlation**2))


def in_parts(values: np.ndarray) -> list[np.ndarray]:
    """The numbers of the rows, in parts for one call each: a map takes memory for each value and each of its pieces."""
    return np.array_split(np.arange(len(values)), min(math.ceil(values.size / _VALUES_PER_CALL), len(values)))


def _on_grid(values: tf.Tensor, step: np.ndarray, point: np.ndarray) -> tf.Tensor:
    """The nearest points, in the columns that have a step."""
    safe = np.where(step > 0, step, 1)
    places = tf.round((values - point) / safe)
    # 3 / 10 is the float that 0.3 is read as, and 3 * 0.1 is not.
    return tf.where(step > 0, point + tf.where(safe < 1, places / (1 / safe), places * safe), values)


def standardized(
    columns: Sequence[Column], values: np.ndarray, lengths: np.ndarray | None, normal: bool = False
) -> list[Column]:
    """The columns with the knots and statistics of `values`, `[positions, columns]`, after their maps.

    `lengths` cuts the positions into sequences, if they are of such. With `normal`, every column is stretched until it
    is distributed normally, and not only the sparse ones. A model then has only their relations left to learn.
    """
    mapped = Preprocessor(columns).encode_all(values)
    if normal or any(column.kind == kinds.SPARSE for column in columns):
        columns = [_with_knots(*parts, normal) for parts in zip(columns, values.T, mapped.T)]
        mapped = Preprocessor(columns).encode_all(values)
    means, deviations = mapped.mean(0, np.float64), mapped.std(0, np.float64)
    deviations = np.where(deviations > 0, deviations, 1.0)
    correlations = np.zeros(len(columns))
    if lengths is not None and lengths.max() > 1:
        unit = (mapped - means) / deviations
        follows = np.ones(len(unit), bool)
        follows[np.cumsum(lengths[lengths > 0])[:-1]] = False
        steps = (unit[1:] - unit[:-1])[follows[1:]]
        correlations = np.clip(1 - np.mean(steps**2, 0) / 2, -_MAX_CORRELATION, _MAX_CORRELATION)
    return [
        replace(column, mean=mean, deviation=deviation, correlation=correlation)
        for column, mean, deviation, correlation in zip(
            columns, means.tolist(), deviations.tolist(), correlations.tolist()
        )
    ]


def _with_knots(column: Column, values: np.ndarray, mapped: np.ndarray, normal: bool) -> Column:
    if normal and column.kind not in (kinds.SPARSE, kinds.LEVELS, kinds.CONSTANT):
        knots, scores = _quantile_knots(mapped)
        return replace(column, knots=knots, scores=scores)
    if column.kind != kinds.SPARSE:
        return column
    hits = mapped[values != 0]
    # `--preprocess sparse` may be given for a column without zeros, which must still have room for them.
    zero_share = max(len(values) - len(hits), 1) / (len(values) + 1)
    knots, scores = _fit_knots(hits, zero_share)
    return replace(column, knots=knots, scores=scores)


def _log_cosh(y: tf.Tensor) -> tf.Tensor:
    return tf.abs(y) + tf.nn.softplus(-2 * tf.abs(y)) - math.log(2)


def _delayed(x: tf.Tensor, positions: int) -> tf.Tensor:
    """`x[:, t - positions]`, and 0 before the start."""
    kept = x[:, :-positions]
    missing = tf.shape(x)[1] - tf.shape(kept)[1]
    return tf.ensure_shape(tf.pad(kept, [[0, 0], [missing, 0], [0, 0]]), x.shape)
