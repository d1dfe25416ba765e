"""The monotonic maps of one value that a coupling applies: a shift and a scale, then perhaps a spline.

The spline is the rational-quadratic one of Durkan, Bekasov, Murray and Papamakarios, "Neural Spline Flows" (2019).
Parameters are float32 `[count, *x.shape]`, so that sums over bins run along whole rows of memory. When all are 0, the
map is the identity.
"""

from typing import NamedTuple

import tensorflow as tf

_BINS = 8
# The spline maps this interval around 0 onto itself, and is the identity outside it.
_BOUND = 4.0
# Logarithms of scales, bin sizes and slopes stay within these, so that neither direction can overflow.
_MAX_LOG_SCALE = 2.0
_MAX_LOG_SIZE = 4.0

# A log-scale and a shift; and for a spline, each bin's width and height and each inner knot's slope.
PARAMETER_COUNTS = {"affine": 2, "spline": 2 + 3 * _BINS - 1}


class _Bin(NamedTuple):
    """The bin that each value falls in."""

    left: tf.Tensor
    bottom: tf.Tensor
    width: tf.Tensor
    height: tf.Tensor
    left_slope: tf.Tensor
    right_slope: tf.Tensor


def map_forward(x: tf.Tensor, parameters: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the mapped values, and the log of the map's slope at each."""
    log_scale, shift, spline = _split(parameters)
    x = (x + shift) * tf.exp(log_scale)
    if not spline.shape[0]:
        return x, log_scale
    y, log_slope = _spline(x, spline)
    return y, log_scale + log_slope


def map_inverse(y: tf.Tensor, parameters: tf.Tensor) -> tf.Tensor:
    log_scale, shift, spline = _split(parameters)
    if spline.shape[0]:
        y = _inverse_spline(y, spline)
    return y * tf.exp(-log_scale) - shift


def _split(parameters: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    log_scale, shift, spline = tf.split(parameters, [1, 1, parameters.shape[0] - 2], 0)
    return _limited(tf.squeeze(log_scale, 0), _MAX_LOG_SCALE), tf.squeeze(shift, 0), spline


def _limited(values: tf.Tensor, limit: float) -> tf.Tensor:
    return limit * tf.tanh(values / limit)


def _spline(x: tf.Tensor, parameters: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    inside = tf.abs(x) < _BOUND
    safe = tf.where(inside, x, 0.0)
    own = _bin_of(safe, parameters, by_height=False)
    mean_slope = own.height / own.width
    t = (safe - own.left) / own.width
    middle = t * (1 - t)
    denominator = mean_slope + (own.left_slope + own.right_slope - 2 * mean_slope) * middle
    y = own.bottom + own.height * (mean_slope * t * t + own.left_slope * middle) / denominator
    numerator = own.right_slope * t * t + 2 * mean_slope * middle + own.left_slope * tf.square(1 - t)
    log_slope = tf.math.log(numerator * tf.square(mean_slope / denominator))
    return tf.where(inside, y, x), tf.where(inside, log_slope, 0.0)


def _inverse_spline(y: tf.Tensor, parameters: tf.Tensor) -> tf.Tensor:
    inside = tf.abs(y) < _BOUND
    safe = tf.where(inside, y, 0.0)
    own = _bin_of(safe, parameters, by_height=True)
    mean_slope = own.height / own.width
    rise = tf.clip_by_value((safe - own.bottom) / own.height, 0.0, 1.0)
    # With r = t / (1 - t) the spline's equation is a quadratic in r. Of the two forms of its root, each is taken
    # where it subtracts no nearly equal numbers.
    linear = (1 - rise) * own.left_slope - rise * own.right_slope
    root = tf.sqrt(tf.square(linear) + 4 * tf.square(mean_slope) * rise * (1 - rise))
    above = tf.where(linear > 0, 2 * mean_slope * rise, root - linear)
    below = tf.where(linear > 0, root + linear, 2 * mean_slope * (1 - rise))
    return tf.where(inside, own.left + own.width * above / (above + below), y)


def _bin_of(values: tf.Tensor, parameters: tf.Tensor, by_height: bool) -> _Bin:
    """Picks by masks and sums, which a TPU does far better than it gathers."""
    positive = tf.exp(_limited(parameters, _MAX_LOG_SIZE))
    widths, heights, inner_slopes = tf.split(positive, [_BINS, _BINS, _BINS - 1], 0)
    widths *= 2 * _BOUND / tf.reduce_sum(widths, 0)
    heights *= 2 * _BOUND / tf.reduce_sum(heights, 0)
    inner_knots = tf.cumsum(tf.stop_gradient(heights if by_height else widths)[:-1], 0) - _BOUND
    index = tf.reduce_sum(tf.cast(values >= inner_knots, tf.int32), 0)
    bins = tf.reshape(tf.range(_BINS), [_BINS] + [1] * len(values.shape))

    def total(array: tf.Tensor, chosen: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(array * tf.cast(chosen, tf.float32), 0)

    # The outer knots have a slope of 1, where the spline meets the identity.
    excess = inner_slopes - 1
    return _Bin(
        left=total(widths, bins < index) - _BOUND,
        bottom=total(heights, bins < index) - _BOUND,
        width=total(widths, bins == index),
        height=total(heights, bins == index),
        left_slope=1 + total(excess, bins[1:] == index),
        right_slope=1 + total(excess, bins[:-1] == index),
    )
