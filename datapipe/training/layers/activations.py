"""Activations that Keras lacks. Each works on the last axis of a tensor of any rank."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from datapipe._core.checks import check_int
from datapipe.errors import UsageError
from datapipe.training.layers.masking import MaskingLayer, serializable


def concat_elu(x: tf.Tensor) -> tf.Tensor:
    """`elu(x)` joined with `elu(-x)`."""
    return tf.nn.elu(tf.concat([x, -x], -1))


class _ChannelDoubling(MaskingLayer):
    def compute_output_shape(self, input_shape: Any) -> Any:
        return (*input_shape[:-1], 2 * input_shape[-1])


class _Grouping(MaskingLayer):
    """Makes one channel of each `pieces`."""

    pieces = 2

    def build(self, input_shape: Any) -> None:
        if input_shape[-1] % self.pieces:
            raise UsageError(
                f"{self.name} got {input_shape[-1]} channels. Give it a multiple of {self.pieces}."
            )

    def compute_output_shape(self, input_shape: Any) -> Any:
        return (*input_shape[:-1], input_shape[-1] // self.pieces)


@serializable
class ConcatReLU(_ChannelDoubling):
    """`relu(x)` joined with `relu(-x)`: twice the channels, and no sign lost.

    Args:
        **kwargs: What any Keras layer takes, such as `name` and `dtype`.

    Example:
        ConcatReLU()(x)  # [8, 16] to [8, 32]
    """

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.relu(tf.concat([x, -x], -1))


@serializable
class ConcatELU(_ChannelDoubling):
    """`elu(x)` joined with `elu(-x)`: twice the channels.

    Args:
        **kwargs: What any Keras layer takes, such as `name` and `dtype`.

    Example:
        ConcatELU()(x)  # [8, 16] to [8, 32]
    """

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return concat_elu(x)


@serializable
class SinCos(_ChannelDoubling):
    """`sin(x)` joined with `cos(x)`: twice the channels.

    Args:
        **kwargs: What any Keras layer takes, such as `name` and `dtype`.

    Example:
        SinCos()(x)  # [8, 16] to [8, 32]
    """

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return tf.concat([tf.sin(x), tf.cos(x)], -1)


@serializable
class LeakyReLUSquare(_ChannelDoubling):
    """Leaky ReLU joined with `min(|x|, x^2)`: twice the channels.

    Args:
        negative_slope: Of the leaky ReLU.
        **kwargs: What any Keras layer takes, such as `name` and `dtype`.

    Example:
        LeakyReLUSquare()(x)  # [8, 16] to [8, 32]
    """

    _options = ("negative_slope",)

    def __init__(self, negative_slope: float = 0.2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.negative_slope = negative_slope

    def call(self, x: tf.Tensor) -> tf.Tensor:
        size = tf.abs(x)
        # Never forms x^2 for a large x, which would overflow float16 from 256 on.
        return tf.concat([tf.nn.leaky_relu(x, self.negative_slope), size * tf.minimum(size, 1)], -1)


@serializable
class MaskedReLU(_Grouping):
    """ReLU of the first half of the channels times the sigmoid of the second: half the channels.

    Args:
        **kwargs: What any Keras layer takes, such as `name` and `dtype`.

    Example:
        MaskedReLU()(x)  # [8, 16] to [8, 8]
    """

    def call(self, x: tf.Tensor) -> tf.Tensor:
        values, gates = tf.split(x, 2, -1)
        return tf.nn.relu(values) * tf.sigmoid(gates)


@serializable
class Maxout(_Grouping):
    """The largest of each run of `pieces` neighbouring channels.

    Args:
        pieces: Input channels for each output channel.
        offset: Subtract the expected maximum of `pieces` standard normals, a constant, so that standard
            normal input gives output with zero mean.
        **kwargs: What any Keras layer takes, such as `name` and `dtype`.

    Example:
        Maxout(pieces=4)(x)  # [8, 16] to [8, 4]
    """

    _options = ("pieces", "offset")

    def __init__(self, pieces: int = 2, offset: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pieces = check_int("pieces", pieces)
        self.offset = offset
        self._shift = _expected_maximum(pieces) if offset else 0.0

    def call(self, x: tf.Tensor) -> tf.Tensor:
        groups = tf.stack([x[..., piece :: self.pieces] for piece in range(self.pieces)])
        return tf.reduce_max(groups, 0) - self._shift


@serializable
class Decayer(MaskingLayer):
    """`s * r / (1 + |d| * r^2)` with `r = relu(x)` and learnt `s` and `d`: a ReLU that falls back to zero.

    Ours differs from the version in circulation, which squares `d` in place of `r` and so never decays.

    Args:
        per_channel: Learn `s` and `d` for each channel, not one pair for all. Both start at 1.
        **kwargs: What any Keras layer takes, such as `name` and `dtype`.

    Example:
        Decayer(per_channel=True)(x)
    """

    _options = ("per_channel",)

    def __init__(self, per_channel: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.per_channel = per_channel

    def build(self, input_shape: Any) -> None:
        shape = input_shape[-1:] if self.per_channel else ()
        self.scale = self._float32_weight("scale", shape, "ones")
        self.decay = self._float32_weight("decay", shape, "ones")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        r = tf.nn.relu(tf.cast(x, self.variable_dtype))
        return tf.cast(r * self.scale / (1 + tf.abs(self.decay) * tf.square(r)), x.dtype)


def _expected_maximum(count: int) -> float:
    """Integrates x against the density of the maximum, `count * pdf(x) * cdf(x)^(count - 1)`."""
    x, step = np.linspace(-10, 10, 2001, retstep=True)
    cdf = np.array([0.5 * math.erfc(-value / math.sqrt(2)) for value in x])
    pdf = np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi)
    return float(np.sum(x * count * pdf * cdf ** (count - 1)) * step)
