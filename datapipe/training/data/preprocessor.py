"""The invertible preprocessing of numbers, with its exact log-determinant. `columns` chooses it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import NormalDist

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
Mapped = tuple[tf.Tensor, tf.Tensor]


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
    """A rising map of each column, from its first knot on. Beyond its last knot the slope is 1."""

    def __init__(self, knots: Sequence[Sequence[float]], scores: Sequence[Sequence[float]]) -> None:
        self._knots, self._scores = _continued(knots), _continued(scores)

    def forward(self, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The mapped values, and the log of the slope at each."""
        y, slope = _interpolate(x, self._knots, self._scores)
        return y, tf.math.log(slope)

    def inverse(self, y: tf.Tensor) -> tf.Tensor:
        return _interpolate(y, self._scores, self._knots)[0]


def _continued(points: Sequence[Sequence[float]]) -> np.ndarray:
    """`[points, columns]`: each column's points, continued in steps of 1 to one more than the longest has."""
    count = max(len(column) for column in points) + 1
    return np.array([[*column, *(column[-1] + np.arange(1, count - len(column) + 1))] for column in points]).T


def _interpolate(x: tf.Tensor, inputs: np.ndarray, outputs: np.ndarray) -> tuple[tf.Tensor, tf.Tensor]:
    """The values and the slopes. It goes through the pieces in turn, as a TPU selects better than it gathers."""
    slopes = np.diff(outputs, axis=0) / np.diff(inputs, axis=0)
    y, slope = tf.zeros_like(x) + outputs[0], tf.ones_like(x)
    for start, value, own_slope in np.stack([inputs[:-1], outputs[:-1], slopes], 1).astype(np.float32):
        reached = x >= start
        y = tf.where(reached, value + own_slope * (x - start), y)
        slope = tf.where(reached, own_slope, slope)
    return y, slope


class Preprocessor:
    """Maps float32 `[rows, ..., columns]` to values of about unit size without bounds or spikes, and back.

    Three steps: each column's own map; a standardisation; and, in a sequence, taking away what the value before
    predicts. So a model that does nothing more is, for a plain signal, an autoregressive model of order 1.

    Exact zeros and points of a grid have a probability and no density. Each is spread over an interval of its own
    by noise, and any value in that interval decodes to it.
    """

    def __init__(self, columns: Sequence[Column]) -> None:
        def gathered(name: str, missing: float = 0.0) -> np.ndarray:
            values = [getattr(column, name) for column in columns]
            return np.array([missing if value is None else value for value in values], np.float32)

        self._kinds = np.array([column.kind for column in columns])
        self._low, self._high = gathered("low", -_LARGEST), gathered("high", _LARGEST)
        self._origin, self._scale = gathered("origin"), gathered("scale")
        self._step, self._grid_point = gathered("step"), gathered("grid_point")
        self._mean, self._deviation = gathered("mean"), gathered("deviation")
        self._correlation = gathered("correlation")
        self._quantile_map = PiecewiseLinear(
            [column.knots for column in columns], [column.scores for column in columns]
        )
        self._zero_edge = np.array([column.scores[0] for column in columns], np.float32) - _MARGIN
        self._has_zeros = np.isin(self._kinds, [kinds.SPARSE, kinds.SIGNED_SPARSE])
        self.uses_noise = bool(self._has_zeros.any() or self._step.any() or kinds.CONSTANT in self._kinds)

    def encode(self, values: tf.Tensor, noise: Noise) -> Mapped:
        """Returns the mapped values, and for each a term in nats.

        The terms add up to the log-determinant of the Jacobian, less the log density of the noise that was used.
        """
        values = tf.cast(values, tf.float32)
        uniform = noise.uniform(values.shape[1:]) if self.uses_noise else tf.constant(0.5)
        zero = tf.equal(values, 0) & self._has_zeros
        inside = tf.clip_by_value(values, self._low, self._high)
        x = inside + self._step * (uniform - 0.5)
        mapped, terms = self._by_kind(lambda kind: self._map(kind, x, zero, uniform))
        # Held-out values may lie beyond the limits. They get a low density, not none.
        beyond = tf.where(zero, 0.0, tf.abs(values - inside))
        terms += tf.where(beyond > 0, _OUTSIDE - 2 * tf.math.log1p(beyond / self._scale), 0.0)
        # A NaN must not pass for the limit that it may have been clipped to.
        terms += 0 * values
        mapped = (mapped - self._mean) / self._deviation
        terms -= np.log(self._deviation)
        return self._whiten(mapped, terms) if self._correlation.any() else (mapped, terms)

    def decode(self, mapped: tf.Tensor) -> tf.Tensor:
        """The inverse of `encode`. Every result keeps its column's limits and grid."""
        if self._correlation.any():
            mapped = self._unwhiten(mapped)
        y = mapped * self._deviation + self._mean
        values, zero = self._by_kind(lambda kind: self._unmap(kind, y))
        values = tf.clip_by_value(values, self._low, self._high)
        if self._step.any():
            step = np.where(self._step > 0, self._step, 1)
            on_grid = self._grid_point + step * tf.round((values - self._grid_point) / step)
            values = tf.clip_by_value(tf.where(self._step > 0, on_grid, values), self._low, self._high)
        return tf.where(zero, 0.0, values)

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
            y, log_slope = self._quantile_map.forward(logarithm)
            normal = tf.math.ndtri(uniform * _BELOW_CUT)
            spread = self._zero_edge - _MARGIN + _ZEROS_DEVIATION * (normal - _ZEROS_CUT)
            spread_term = math.log(_BELOW_CUT * _ZEROS_DEVIATION) - normal_log_density(normal)
            return tf.where(zero, spread, y), tf.where(zero, spread_term, log_slope - logarithm - log_scale)
        if kind == kinds.SIGNED_SPARSE:
            y = tf.asinh(x / scale)
            return tf.where(zero, uniform - 0.5, y + tf.sign(x) / 2), tf.where(
                zero, 0.0, -_log_cosh(y) - log_scale
            )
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
            above_low = scale * tf.math.expm1(self._quantile_map.inverse(y))
            return self._low - self._step / 2 + above_low, y < self._zero_edge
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


def standardized(columns: Sequence[Column], values: np.ndarray, lengths: np.ndarray | None) -> list[Column]:
    """The columns with the knots and statistics of `values`, `[positions, columns]`, after their maps.

    `lengths` cuts the positions into sequences, if they are of such.
    """
    mapped = _mapped(columns, values)
    if any(column.kind == kinds.SPARSE for column in columns):
        columns = [_with_knots(*parts) for parts in zip(columns, values.T, mapped.T)]
        mapped = _mapped(columns, values)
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


def _mapped(columns: Sequence[Column], values: np.ndarray) -> np.ndarray:
    noise = Noise([0], np.arange(len(values)))
    return Preprocessor(columns).encode(tf.constant(values.astype(np.float32)), noise)[0].numpy()


def _with_knots(column: Column, values: np.ndarray, mapped: np.ndarray) -> Column:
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
