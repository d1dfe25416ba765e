"""A piecewise linear map that carries a column's quantiles to those of a normal distribution."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
import tensorflow as tf

_MOST_PIECES, _MOST_CANDIDATES = 32, 100
# A knot must raise the log-likelihood of the values by this many nats, which chance seldom does.
_LEAST_GAIN = 3.0
# Knots lie on a grid of this many steps, so that equal values cannot make a piece too steep for float32.
_GRID = 4096


def fit_knots(values: np.ndarray, share_below: float) -> tuple[list[float], list[float]]:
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
