"""The invertible network of the flow: couplings and splines with an exact log-determinant.

A coupling keeps half of the values as they are, and maps each of the others by parameters that a network makes from
the kept half and the context. An autoregressive one maps every value, given all those before it. Every coupling starts
as the identity.

The spline is the rational-quadratic one of Durkan, Bekasov, Murray and Papamakarios, "Neural Spline Flows" (2019).
Parameters are float32 `[count, *x.shape]`, so that sums over bins run along whole rows of memory. When all are 0, the
map is the identity.
"""

import math
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from datapipe._core.hashing import derive, permutation
from datapipe.training.layers.activations import concat_elu
from datapipe.training.layers.blocks import (
    GatedResidualBlock,
    ReplicaDropout,
    at_every_position,
    weight_norm_layer,
)
from datapipe.training.layers.masking import zero_padding

_BINS = 8
# The spline maps this interval around 0 onto itself, and is the identity outside it.
_BOUND = 4.0
# Logarithms of scales, bin sizes and slopes stay within these, so that neither direction can overflow.
_MAX_LOG_SCALE = 2.0
_MAX_LOG_SIZE = 4.0
# A log-scale and a shift; and for a spline, each bin's width and height and each inner knot's slope.
PARAMETER_COUNTS = {"affine": 2, "spline": 2 + 3 * _BINS - 1}
# Up to this many values, an image's couplings are dense: faster than convolutions, and they see all of it.
_MAX_DENSE = 256
# Three pairs of couplings can part any two of this many values by the bits of their places.
_MAX_SPLIT_BY_BITS = 8
# Every pattern repeats after this many positions of a sequence.
_PERIOD = 4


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


def sum_rows(values: tf.Tensor, real: tf.Tensor | None) -> tf.Tensor:
    """`[rows]`: the sum over each row's real positions."""
    return tf.reduce_sum(zero_padding(values, real), list(range(1, len(values.shape))))


def _kept(shape: list[int], number: int) -> np.ndarray:
    """Booleans of `shape`: the values that coupling `number` leaves alone and conditions on.

    Couplings come in pairs that swap halves. Pairs take turns to split like a chessboard, by channel or
    row, and in runs of two. No pattern depends on the length.
    """
    places = np.indices(shape)
    patterns = [places[:-1].sum(0), places[-1] if shape[-1] > 1 else places[0], (places[:-1] // 2).sum(0)]
    if len(shape) == 1:
        patterns = [places[0] >> bit for bit in range(max(1, (shape[0] - 1).bit_length()))]
    return (patterns[number // 2 % len(patterns)] + number) % 2 == 0


class GatedCoupling(keras.layers.Layer):
    """A coupling whose network is a gated residual block: dense for small records, or else convolutional."""

    def __init__(self, shape: list[Any], number: int, kind: str, width: int, dropout: float) -> None:
        super().__init__(autocast=False)
        self.count = PARAMETER_COUNTS[kind]
        self.pattern = _kept([size or _PERIOD for size in shape], number)
        self.sequence = len(shape) == 2
        self.dense = len(shape) == 1 or (len(shape) == 3 and math.prod(shape) <= _MAX_DENSE)
        # A large image is worked on at half its resolution, with each 2 x 2 patch as channels.
        self.patches = len(shape) == 3 and not self.dense
        rank, kernel_size = (0 if self.dense else len(shape) - 1), (5 if self.sequence else 3)
        channels = math.prod(shape) if self.dense else shape[-1] * (4 if self.patches else 1)
        self.first = weight_norm_layer(rank, width * (4 if self.dense else 1), kernel_size)
        self.block = GatedResidualBlock(3, dropout)
        self.last = weight_norm_layer(rank, self.count * channels, 1, init_scale=0.0)

    def call(self, x: tf.Tensor, context: tf.Tensor, real: Any = None, training: bool = False) -> Any:
        return map_forward(x, self._parameters(x, context, real, training))

    def invert(self, y: tf.Tensor, context: tf.Tensor, real: Any) -> tf.Tensor:
        return map_inverse(y, self._parameters(y, context, real, training=False))

    def _parameters(self, x: tf.Tensor, context: tf.Tensor, real: Any, training: bool) -> tf.Tensor:
        kept = tf.constant(self.pattern)
        if self.sequence:
            kept = tf.gather(kept, tf.range(keras.ops.shape(x)[1]) % _PERIOD)
        hidden = self._network_input(zero_padding(tf.where(kept, x, 0.0), real), kept)
        condition = {"condition": context} if context.shape[1] else {}
        hidden = self.block(self.first(hidden, mask=real), mask=real, training=training, **condition)
        outputs = tf.cast(self.last(concat_elu(hidden), mask=real), tf.float32)
        return tf.where(kept, 0.0, self._by_value(outputs, keras.ops.shape(x)))

    def _network_input(self, x: tf.Tensor, kept: tf.Tensor) -> tf.Tensor:
        if self.dense:
            return tf.reshape(x, [-1, self.pattern.size])
        if self.patches:
            height, width, _ = self.pattern.shape
            return tf.nn.space_to_depth(tf.pad(x, [[0, 0], [0, height % 2], [0, width % 2], [0, 0]]), 2)
        # A convolution cannot tell from the values alone which positions were kept.
        return tf.concat([x, tf.broadcast_to(tf.cast(kept, x.dtype), tf.shape(x))], -1)

    def _by_value(self, outputs: tf.Tensor, shape: Any) -> tf.Tensor:
        """The network's outputs as `[count, *shape]`."""
        by_parameter = tf.reshape(outputs, [-1, self.count, outputs.shape[-1] // self.count])
        by_parameter = tf.transpose(by_parameter, [1, 0, 2])
        if self.patches:
            patches = tf.reshape(by_parameter, [-1, *outputs.shape[1:3], 4 * shape[-1]])
            by_parameter = tf.nn.depth_to_space(patches, 2)[:, : shape[1], : shape[2]]
        return tf.reshape(by_parameter, [self.count, *shape])


class Perceptron(keras.layers.Layer):
    """Two hidden layers, and float32 outputs that start at zero."""

    def __init__(self, units: int, outputs: int, dropout: float) -> None:
        super().__init__()
        self.hidden = [keras.layers.Dense(units, "silu", kernel_initializer="he_uniform") for _ in range(2)]
        self.drop = ReplicaDropout(dropout) if dropout else None
        self.last = keras.layers.Dense(outputs, kernel_initializer="zeros", dtype="float32")

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        for layer in self.hidden:
            x = layer(x)
            if self.drop is not None:
                x = self.drop(x, training=training)
        return self.last(x)


class VectorCoupling(keras.layers.Layer):
    """A spline coupling for vectors. It makes parameters for the changed half alone, as they are most of its work."""

    def __init__(self, size: int, number: int, width: int, dropout: float) -> None:
        super().__init__(autocast=False)
        kept = _kept([size], number)
        if size > _MAX_SPLIT_BY_BITS:
            kept = (permutation(size, derive("coupling", number // 2)) + number) % 2 == 0
        elif size == 1:
            kept = np.zeros(1, bool)
        self.kept, self.changed = np.flatnonzero(kept), np.flatnonzero(~kept)
        self.order = np.argsort(np.concatenate([self.kept, self.changed]))
        self.network = Perceptron(4 * width, PARAMETER_COUNTS["spline"] * len(self.changed), dropout)

    def call(self, x: tf.Tensor, context: tf.Tensor, real: Any = None, training: bool = False) -> Any:
        kept, changed = tf.gather(x, self.kept, axis=1), tf.gather(x, self.changed, axis=1)
        changed, log_slopes = map_forward(tf.transpose(changed), self._parameters(kept, context, training))
        return self._joined(kept, tf.transpose(changed)), tf.transpose(log_slopes)

    def invert(self, y: tf.Tensor, context: tf.Tensor, real: Any) -> tf.Tensor:
        kept, changed = tf.gather(y, self.kept, axis=1), tf.gather(y, self.changed, axis=1)
        changed = map_inverse(tf.transpose(changed), self._parameters(kept, context, training=False))
        return self._joined(kept, tf.transpose(changed))

    def _parameters(self, kept: tf.Tensor, context: tf.Tensor, training: bool) -> tf.Tensor:
        """`[count, changed values, rows]`: with the rows last, the spline takes half the time on a CPU."""
        inputs = tf.concat([kept, context], 1)
        if not inputs.shape[1]:
            inputs = tf.ones([tf.shape(kept)[0], 1])
        outputs = self.network(inputs, training=training)
        return tf.reshape(tf.transpose(outputs), [PARAMETER_COUNTS["spline"], len(self.changed), -1])

    def _joined(self, kept: tf.Tensor, changed: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.concat([kept, changed], 1), self.order, axis=1)


class AutoregressiveCoupling(keras.layers.Layer):
    """A spline coupling for short vectors, in which each value has a small network of its own.

    That sees the context and the values before its own; in every other coupling, those after it. Two such couplings
    learn a table's relations better than six that keep a half. Drawing a sample takes a turn for each value.
    """

    def __init__(self, size: int, number: int, width: int, dropout: float) -> None:
        super().__init__(autocast=False)
        self.size, self.width, self.backwards = size, width, number % 2 == 1
        self.drop = ReplicaDropout(dropout) if dropout else None

    def build(self, x_shape: Any, context_shape: Any) -> None:
        before = np.tri(self.size, k=-1, dtype=np.float32)
        context = np.ones([self.size, context_shape[1]], np.float32)
        self.seen = np.concatenate([before.T if self.backwards else before, context], 1)[:, None]
        sizes = [self.seen.shape[2], self.width, self.width, PARAMETER_COUNTS["spline"]]
        # He's initialisation, for the inputs that a network sees on average.
        limits = [math.sqrt(6 / (self.size / 2 + context_shape[1])), math.sqrt(6 / self.width), 0.0]
        self.kernels, self.biases = [], []
        for number, (inputs, outputs, limit) in enumerate(zip(sizes, sizes[1:], limits)):
            uniform = keras.initializers.RandomUniform(-limit, limit)
            self.kernels.append(self._weight(f"kernel_{number}", [self.size, outputs, inputs], uniform))
            self.biases.append(self._weight(f"bias_{number}", [self.size, outputs, 1], "zeros"))

    def call(self, x: tf.Tensor, context: tf.Tensor, real: Any = None, training: bool = False) -> Any:
        parameters = self._parameters(x, context, self._networks(), training)
        y, log_slopes = map_forward(tf.transpose(x), parameters)
        return tf.transpose(y), tf.transpose(log_slopes)

    def invert(self, y: tf.Tensor, context: tf.Tensor, real: Any) -> tf.Tensor:
        layers = self._networks()

        def solve(turn: tf.Tensor, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            place = self.size - 1 - turn if self.backwards else turn
            own = [(kernel[place][None], bias[place][None]) for kernel, bias in layers]
            value = map_inverse(y[:, place][None], self._parameters(x, context, own, training=False))
            return turn + 1, tf.ensure_shape(
                tf.where(tf.range(self.size) == place, value[0][:, None], x), y.shape
            )

        return tf.while_loop(lambda turn, _: turn < self.size, solve, (0, tf.zeros_like(y)))[1]

    def _weight(self, name: str, shape: list[int], initializer: Any) -> keras.Variable:
        return self.add_weight(name=name, shape=shape, initializer=initializer, autocast=False)

    def _networks(self) -> list[tuple[tf.Tensor, tf.Tensor]]:
        """The kernel and the bias of each layer, with a network for each value along their first axis."""
        first, *others = map(tf.convert_to_tensor, self.kernels)
        return list(zip([first * self.seen, *others], map(tf.convert_to_tensor, self.biases)))

    def _parameters(self, x: tf.Tensor, context: tf.Tensor, layers: list[Any], training: bool) -> tf.Tensor:
        """`[count, networks, rows]`."""
        *hidden_layers, (last_kernel, last_bias) = layers
        hidden = tf.cast(tf.transpose(tf.concat([x, context], 1)), self.compute_dtype)
        for kernel, bias in hidden_layers:
            # Where all networks have the same input, `einsum` makes one matrix product of theirs.
            formula = "noi,ir->nor" if len(hidden.shape) == 2 else "noi,nir->nor"
            hidden = tf.einsum(formula, tf.cast(kernel, hidden.dtype), hidden) + tf.cast(bias, hidden.dtype)
            hidden *= tf.sigmoid(hidden)
            if self.drop is not None:
                hidden = tf.transpose(self.drop(tf.transpose(hidden), training=training))
        return tf.transpose(last_kernel @ tf.cast(hidden, tf.float32) + last_bias, [1, 0, 2])


class ContextScaling(keras.layers.Layer):
    """Shifts and scales each value of a vector, or each channel, by the context alone.

    A condition often moves all values far, as an energy does. Left to the couplings, that would use them up.
    """

    def __init__(self, channels: int, width: int) -> None:
        super().__init__(autocast=False)
        self.network = Perceptron(2 * width, 2 * channels, dropout=0.0)

    def call(self, x: tf.Tensor, context: tf.Tensor, real: Any = None, training: bool = False) -> Any:
        y, log_scale = map_forward(x, self._parameters(x, context))
        return y, tf.broadcast_to(log_scale, tf.shape(x))

    def invert(self, y: tf.Tensor, context: tf.Tensor, real: Any) -> tf.Tensor:
        return map_inverse(y, self._parameters(y, context))

    def _parameters(self, x: tf.Tensor, context: tf.Tensor) -> tf.Tensor:
        return tf.stack(tf.split(at_every_position(self.network(context), x), 2, -1))


class CouplingStack(keras.Model):
    """A bijection on float32 `[rows, *shape]`: a fixed standardisation, then couplings.

    Args:
        shape: `[values]`, `[None, channels]` for sequences, or `[height, width, channels]`.
        kind: "affine", "spline" or, for vectors, "autoregressive".
        depth: The number of couplings.
        width: Channels of their networks; dense ones have four times as many units, unless each value has its own.
        dropout: The rate within those networks.
        scale_by_context: Start with a `ContextScaling`.
    """

    def __init__(
        self, shape: list[Any], kind: str, depth: int, width: int, dropout: float, scale_by_context: bool
    ) -> None:
        super().__init__(autocast=False)
        fixed = {"shape": [size or 1 for size in shape], "trainable": False, "autocast": False}
        self.mean = self.add_weight(name="mean", initializer="zeros", **fixed)
        self.deviation = self.add_weight(name="deviation", initializer="ones", **fixed)
        couplings: list[keras.Layer] = [ContextScaling(shape[-1], width)] if scale_by_context else []
        for number in range(depth):
            if kind == "autoregressive":
                couplings.append(AutoregressiveCoupling(shape[0], number, width, dropout))
            elif kind == "spline" and len(shape) == 1:
                couplings.append(VectorCoupling(shape[0], number, width, dropout))
            else:
                couplings.append(GatedCoupling(shape, number, kind, width, dropout))
        self.couplings = couplings

    def call(self, x: tf.Tensor, context: tf.Tensor, real: Any = None, training: bool = False) -> Any:
        """Returns the latent values, and `[rows]` log-determinants of the Jacobian over real positions.

        `real` marks the real rows, or for sequences the real positions.
        """
        deviation = tf.convert_to_tensor(self.deviation)
        x = (x - self.mean) / deviation
        log_determinant = sum_rows(tf.zeros_like(x) - tf.math.log(deviation), real)
        for coupling in self.couplings:
            x, log_slopes = coupling(x, context, real=real, training=training)
            log_determinant += sum_rows(log_slopes, real)
        return zero_padding(x, real), log_determinant

    def invert(self, z: tf.Tensor, context: tf.Tensor, real: Any = None) -> tf.Tensor:
        """The values whose latent values are `z`."""
        for coupling in reversed(self.couplings):
            z = coupling.invert(z, context, real)
        return zero_padding(z * self.deviation + self.mean, real)
