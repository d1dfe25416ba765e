"""The invertible network of the flow: affine couplings with an exact log-determinant."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from datapipe.training.layers.activations import concat_elu
from datapipe.training.layers.gated import GatedResidualBlock, weight_norm_layer
from datapipe.training.layers.masks import zero_padding

# Each coupling's log-scale stays within this, so that neither direction can overflow.
_MAX_LOG_SCALE = 2.0
# Up to this many values, a record's couplings are dense: faster than convolutions, and they see all of it.
_MAX_DENSE = 256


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


class Coupling(keras.layers.Layer):
    """Gives the float32 log-scale and shift of the changed values from the kept ones. Both start at zero."""

    def __init__(self, shape: list[Any], number: int, width: int, dropout: float) -> None:
        super().__init__(autocast=False)
        self.number = number
        self.dense = len(shape) == 1 or (len(shape) == 3 and math.prod(shape) <= _MAX_DENSE)
        # A large image is worked on at half its resolution, with each 2 x 2 patch as channels.
        self.patches = len(shape) == 3 and not self.dense
        rank, kernel_size = (0 if self.dense else len(shape) - 1), (5 if len(shape) == 2 else 3)
        channels = math.prod(shape) if self.dense else shape[-1] * (4 if self.patches else 1)
        self.first = weight_norm_layer(rank, width * (4 if self.dense else 1), kernel_size)
        self.block = GatedResidualBlock(3, dropout)
        self.last = weight_norm_layer(rank, 2 * channels, 1, init_scale=0.0)

    def call(self, x: tf.Tensor, classes: tf.Tensor, real: Any = None, training: bool = False) -> Any:
        shape = x.shape[1:].as_list()
        kept = _kept(shape, self.number)
        hidden = zero_padding(tf.where(kept, x, 0.0), real)
        if self.dense:
            hidden = tf.reshape(hidden, [-1, math.prod(shape)])
        elif self.patches:
            hidden = tf.nn.space_to_depth(
                tf.pad(hidden, [[0, 0], [0, shape[0] % 2], [0, shape[1] % 2], [0, 0]]), 2
            )
        else:
            # A convolution cannot tell from the values alone which positions were kept.
            hidden = tf.concat([hidden, tf.ones_like(hidden) * kept], -1)
        condition = {"condition": classes} if classes.shape[1] else {}
        hidden = self.block(self.first(hidden, mask=real), mask=real, training=training, **condition)
        halves = tf.split(tf.cast(self.last(concat_elu(hidden), mask=real), tf.float32), 2, -1)
        if self.dense:
            halves = [tf.reshape(half, [-1, *shape]) for half in halves]
        elif self.patches:
            halves = [tf.nn.depth_to_space(half, 2)[:, : shape[0], : shape[1]] for half in halves]
        log_scale, shift = (tf.where(kept, 0.0, half) for half in halves)
        return _MAX_LOG_SCALE * tf.tanh(log_scale / _MAX_LOG_SCALE), shift


class CouplingStack(keras.Model):
    """A bijection on float32 `[rows, *shape]`: a fixed standardisation, then affine couplings.

    Args:
        shape: `[values]`, `[None, channels]` for sequences, or `[height, width, channels]`.
        depth: The number of couplings.
        width: Channels of their networks; dense ones have four times as many units.
        dropout: The rate within those networks.
    """

    def __init__(self, shape: list[Any], depth: int, width: int, dropout: float) -> None:
        super().__init__(autocast=False)
        fixed = {"shape": [size or 1 for size in shape], "trainable": False, "autocast": False}
        self.mean = self.add_weight(name="mean", initializer="zeros", **fixed)
        self.deviation = self.add_weight(name="deviation", initializer="ones", **fixed)
        self.couplings = [Coupling(shape, number, width, dropout) for number in range(depth)]

    def call(self, x: tf.Tensor, classes: tf.Tensor, real: Any = None, training: bool = False) -> Any:
        """Returns the latent values, and `[rows]` log-determinants of the Jacobian over real positions.

        `real` marks the real rows, or for sequences the real positions.
        """
        deviation = tf.convert_to_tensor(self.deviation)
        x = (x - self.mean) / deviation
        log_scales = tf.zeros_like(x) - tf.math.log(deviation)
        for coupling in self.couplings:
            log_scale, shift = coupling(x, classes, real=real, training=training)
            x = (x + shift) * tf.exp(log_scale)
            log_scales += log_scale
        return zero_padding(x, real), sum_rows(log_scales, real)

    def invert(self, z: tf.Tensor, classes: tf.Tensor, real: Any = None) -> tf.Tensor:
        """The values whose latent values are `z`."""
        for coupling in reversed(self.couplings):
            log_scale, shift = coupling(z, classes, real=real, training=False)
            z = z * tf.exp(-log_scale) - shift
        return zero_padding(z * self.deviation + self.mean, real)
