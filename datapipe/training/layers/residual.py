"""The residual blocks of WGAN-GP: same size, down and up."""

from typing import Any

import keras
import tensorflow as tf

from datapipe._core.checks import check_int
from datapipe.errors import UsageError
from datapipe.training.layers.batch_norm import MaskedBatchNorm
from datapipe.training.layers.masking import (
    MaskingLayer,
    real_positions,
    resize_mask,
    resize_shape,
    serializable,
    zero_padding,
)

_FACTORS: dict[str | None, dict[str, int]] = {None: {}, "down": {"down": 2}, "up": {"up": 2}}
_NORMS = {None: None, "batch": MaskedBatchNorm, "layer": keras.layers.LayerNormalization}


@serializable
class ResidualBlock(MaskingLayer):
    """`shortcut(x) + residual_scale * conv(act(norm(conv(act(norm(x))))))` for sequences or images.

    Positions where `mask` is false reach no others and come out as zeros, so a record gives the same result
    however far it is padded. The shortcut has a 1x1 convolution if the number of channels changes.

    Args:
        filters: Output channels.
        kernel_size: Of both convolutions.
        resample: "down" halves each spatial size, rounding up, by mean pooling after the second
            convolution. "up" doubles it, by repeating each position before the first.
        norm: None, "batch" (`MaskedBatchNorm`) or "layer" (over the channels of each position). Batch norm
            ties rows together, which a gradient penalty does not allow.
        activation: The name of a Keras activation.
        residual_scale: Below 1, it keeps a deep stack without norms near the identity at first.
        **kwargs: What any Keras layer takes, such as `name` and `dtype`.

    Example:
        ResidualBlock(64, resample="down")(images)  # [8, 28, 28, 3] to [8, 14, 14, 64]
    """

    _options = ("filters", "kernel_size", "resample", "norm", "activation", "residual_scale")

    def __init__(
        self,
        filters: int,
        kernel_size: int = 3,
        resample: str | None = None,
        norm: str | None = None,
        activation: str = "relu",
        residual_scale: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if resample not in _FACTORS:
            raise UsageError(f"resample must be None, 'down' or 'up', not {resample!r}.")
        if norm not in _NORMS:
            raise UsageError(f"norm must be None, 'batch' or 'layer', not {norm!r}.")
        self.filters = check_int("filters", filters)
        self.kernel_size = check_int("kernel_size", kernel_size)
        self.resample = resample
        self.norm = norm
        self.activation = activation
        self.residual_scale = residual_scale
        self._activate = keras.activations.get(activation)

    def build(self, input_shape: Any) -> None:
        rank, channels = self._spatial_rank(input_shape), input_shape[-1]

        def built(layer: keras.Layer, channels: int) -> keras.Layer:
            layer.build((*[None] * (rank + 1), channels))
            return layer

        def convolution(channels: int, size: int) -> keras.Layer:
            kind = keras.layers.Conv1D if rank == 1 else keras.layers.Conv2D
            options = {"padding": "same", "data_format": "channels_last", "dtype": self.dtype_policy}
            return built(kind(self.filters, size, **options), channels)

        self.first = convolution(channels, self.kernel_size)
        self.second = convolution(self.filters, self.kernel_size)
        self.shortcut = None if channels == self.filters else convolution(channels, 1)
        norm = _NORMS[self.norm]
        norms = []
        if norm is not None:
            norms = [built(norm(dtype=self.dtype_policy), size) for size in (channels, self.filters)]
        self.norms = norms

    def call(self, x: tf.Tensor, mask: tf.Tensor | None = None, training: bool = False) -> tf.Tensor:
        # The copy sheds Keras's implicit mask, which its convolutions would warn of.
        x = tf.identity(zero_padding(x, mask))
        hidden = self._prepare(0, x, mask, training)
        if self.resample == "up":
            x, hidden, mask = _repeat(x), _repeat(hidden), resize_mask(mask, up=2)
        hidden = self.second(self._prepare(1, self.first(hidden), mask, training))
        if self.shortcut is not None:
            x = self.shortcut(x)
        result = zero_padding(x + self.residual_scale * hidden, mask)
        return _mean_pool(result, mask) if self.resample == "down" else result

    def _prepare(self, place: int, x: tf.Tensor, mask: tf.Tensor | None, training: bool) -> tf.Tensor:
        if self.norm == "batch":
            x = self.norms[place](x, mask=mask, training=training)
        elif self.norm == "layer":
            x = self.norms[place](x)
        return zero_padding(self._activate(x), mask)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return resize_mask(previous_mask, **_FACTORS[self.resample])

    def compute_output_shape(self, input_shape: Any) -> Any:
        return resize_shape(input_shape, self.filters, **_FACTORS[self.resample])


def _repeat(x: tf.Tensor) -> tf.Tensor:
    for axis in range(1, len(x.shape) - 1):
        shape = list(keras.ops.shape(x))
        shape[axis] *= 2
        x = tf.reshape(tf.stack([x, x], axis + 1), shape)
    return x


def _mean_pool(x: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """The mean of the real positions in each window of 2. Keras's pooling would count the padding."""

    def pool(values: tf.Tensor) -> tf.Tensor:
        return keras.ops.average_pool(values, 2, 2, "same", "channels_last")

    share = pool(real_positions(x, mask))
    return tf.cast(pool(tf.cast(x, tf.float32)) / tf.maximum(share, 0.25), x.dtype)
