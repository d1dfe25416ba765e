"""Batch normalisation over the real positions of all replicas, and weight-normalised layers."""

import contextlib
import contextvars
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from datapipe._core.checks import check_int
from datapipe.errors import UsageError
from datapipe.training.layers.masking import (
    MaskingLayer,
    real_positions,
    resize_mask,
    resize_shape,
    serializable,
    zero_padding,
)

_initializing = contextvars.ContextVar("initializing", default=False)


def _masked_moments(x: tf.Tensor, mask: tf.Tensor | None, context: Any = None) -> tuple[Any, Any, Any]:
    """The mean and variance of each channel of float32 `x` over its real positions, and their number.

    With a replica `context`, the positions of all replicas count.
    """

    def total(values: tf.Tensor) -> tf.Tensor:
        local = tf.reduce_sum(values, list(range(len(x.shape) - 1)))
        return local if context is None else context.all_reduce(tf.distribute.ReduceOp.SUM, local)

    sums = total(tf.concat([zero_padding(x, mask), real_positions(x, mask)], -1))
    count = tf.stop_gradient(sums[-1])
    mean = sums[:-1] / tf.maximum(count, 1)
    # A second pass: E[x^2] - E[x]^2 loses every digit when the mean is large.
    variance = total(tf.square(zero_padding(x - mean, mask))) / tf.maximum(count, 1)
    return mean, variance, count


@serializable
class MaskedBatchNorm(MaskingLayer):
    """Batch norm whose statistics leave out padding and span the replicas. It computes in float32.

    Keras's `BatchNormalization(synchronized=True)` stops synchronizing when it is given a mask.
    Call it with `mask`: booleans over the leading axes, `[rows]` for filler rows or `[rows, length]` for
    padding. The output is zero where the mask is false.

    Args:
        momentum: How much of the moving statistics is kept in each training call.
        epsilon: Added to the variance.
        synchronized: Take the statistics over all replicas, so that the result does not depend on their
            number. Off a TPU, XLA cannot compile that.
        **kwargs: What any Keras layer takes, such as `name` and `dtype`.

    Example:
        MaskedBatchNorm()(x, mask=batch["row_mask"], training=True)
    """

    _options = ("momentum", "epsilon", "synchronized")

    def __init__(
        self, momentum: float = 0.9, epsilon: float = 1e-3, synchronized: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.momentum = momentum
        self.epsilon = epsilon
        self.synchronized = synchronized

    def build(self, input_shape: Any) -> None:
        shape = input_shape[-1:]
        self.gamma = self._float32_weight("gamma", shape, "ones")
        self.beta = self._float32_weight("beta", shape, "zeros")
        moving = {"shape": shape, "trainable": False, "autocast": False, "aggregation": "mean"}
        self.moving_mean = self.add_weight(name="moving_mean", initializer="zeros", **moving)
        self.moving_variance = self.add_weight(name="moving_variance", initializer="ones", **moving)

    def call(self, x: tf.Tensor, mask: tf.Tensor | None = None, training: bool = False) -> tf.Tensor:
        wide = zero_padding(tf.cast(x, tf.float32), mask)
        if training and self.trainable:
            context = tf.distribute.get_replica_context()
            across = self.synchronized and context is not None and context.num_replicas_in_sync > 1
            mean, variance, count = _masked_moments(wide, mask, context if across else None)
            rate = tf.where(count > 0, 1 - self.momentum, 0.0)
            for moving, value in ((self.moving_mean, mean), (self.moving_variance, variance)):
                old = tf.convert_to_tensor(moving)
                moving.assign(old + rate * (tf.stop_gradient(value) - old))
        else:
            mean = tf.convert_to_tensor(self.moving_mean)
            variance = tf.convert_to_tensor(self.moving_variance)
        result = (wide - mean) * (tf.math.rsqrt(variance + self.epsilon) * self.gamma) + self.beta
        return tf.cast(zero_padding(result, mask), x.dtype)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape


def initialize_from_data(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls `model` once, eagerly, and sets each weight-normalised layer in it from the values it meets.

    A layer's scale and bias are set so that every channel of its output has mean 0 and standard deviation
    `init_scale` over the real positions of this batch. A layer is set only once, and remembers that when
    saved; one that is not trainable is left alone. A `Trainer` does this by itself on its first batch.

    Args:
        model: A Keras model or layer, or any function that calls layers.
        *args: Its arguments, such as a batch of inputs.
        **kwargs: Its keywords, such as `mask`.

    Returns:
        What `model(*args, **kwargs)` returns.

    Example:
        model = keras.Sequential([WeightNormConv(16), ConcatELU(), WeightNormDense(2)])
        initialize_from_data(model, images)
    """
    with initializing():
        return model(*args, **kwargs)


@contextlib.contextmanager
def initializing() -> Iterator[None]:
    """Within this block, eager calls set the layers that have not been set."""
    token = _initializing.set(True)
    try:
        yield
    finally:
        _initializing.reset(token)


def awaiting_data(layers: Iterable[keras.Layer]) -> list[Any]:
    """Those of `layers` that can be set from data."""
    return [layer for layer in layers if isinstance(layer, _WeightNorm) and layer.built]


class _WeightNorm(MaskingLayer):
    """A linear map whose kernel is `scale * direction / |direction|` for each output channel, plus a bias."""

    _output_axis = -1

    def __init__(self, init_scale: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not init_scale >= 0:
            raise UsageError(f"init_scale must be at least 0, not {init_scale}.")
        self.init_scale = init_scale

    def _add_weights(self, kernel_shape: tuple[int, ...]) -> None:
        channels = [kernel_shape[self._output_axis]]
        self.direction = self._float32_weight("direction", kernel_shape, keras.initializers.RandomNormal())
        self.scale = self._float32_weight("scale", channels, keras.initializers.Constant(self.init_scale))
        self.bias = self._float32_weight("bias", channels, "zeros")
        self.initialized = self._float32_weight("initialized", (), "zeros", trainable=False)

    def _linear(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    def _kernel(self, scale: Any) -> tf.Tensor:
        rank = len(self.direction.shape)
        others = [axis for axis in range(rank) if axis != self._output_axis % rank]
        unit = tf.math.l2_normalize(tf.convert_to_tensor(self.direction), others)
        return unit * tf.reshape(scale, [1 if axis in others else -1 for axis in range(rank)])

    def call(self, x: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        x = zero_padding(x, mask)
        mask = self.compute_mask(x, mask)
        setting = _initializing.get() and self.trainable and tf.executing_eagerly()
        if setting and not tf.convert_to_tensor(self.initialized):
            plain = self._linear(tf.cast(x, tf.float32), self._kernel(tf.ones_like(self.scale)))
            mean, variance, _ = _masked_moments(plain, mask)
            # A channel that is constant on this batch says nothing about its scale.
            scale = self.init_scale * tf.where(variance > 1e-10, tf.math.rsqrt(variance), 1.0)
            self.scale.assign(scale)
            self.bias.assign(-mean * scale)
            self.initialized.assign(1.0)
        result = self._linear(x, tf.cast(self._kernel(self.scale), x.dtype))
        return zero_padding(result + tf.cast(tf.convert_to_tensor(self.bias), x.dtype), mask)


@serializable
class WeightNormDense(_WeightNorm):
    """A weight-normalised dense layer on the last axis. On a feature map it is a network-in-network layer.

    Args:
        units: Output channels.
        init_scale: The standard deviation of the output after `initialize_from_data`.
        **kwargs: What any Keras layer takes, such as `name` and `dtype`.

    Example:
        WeightNormDense(32)(x)  # [8, 16] to [8, 32]
    """

    _options = ("units", "init_scale")

    def __init__(self, units: int, init_scale: float = 1.0, **kwargs: Any) -> None:
        super().__init__(init_scale, **kwargs)
        self.units = check_int("units", units)

    def build(self, input_shape: Any) -> None:
        self._add_weights((input_shape[-1], self.units))

    def _linear(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return tf.tensordot(x, kernel, 1)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return (*input_shape[:-1], self.units)


class _WeightNormWindow(_WeightNorm):
    _options = ("filters", "kernel_size", "strides", "init_scale")

    def __init__(
        self, filters: int, kernel_size: int = 3, strides: int = 1, init_scale: float = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(init_scale, **kwargs)
        self.filters = check_int("filters", filters)
        self.kernel_size = check_int("kernel_size", kernel_size)
        self.strides = check_int("strides", strides)

    def _window(self, input_shape: Any) -> tuple[int, ...]:
        return (self.kernel_size,) * self._spatial_rank(input_shape)


@serializable
class WeightNormConv(_WeightNormWindow):
    """A weight-normalised 1-D or 2-D convolution with "same" padding, which keeps its mask.

    Masked positions count as zeros and come out as zeros. With `strides`, padded lengths must be multiples
    of it for the result to be the same in every bucket.

    Args:
        filters: Output channels.
        kernel_size: The window along each spatial axis.
        strides: Divides each spatial size, rounding up.
        init_scale: The standard deviation of the output after `initialize_from_data`.
        **kwargs: What any Keras layer takes, such as `name` and `dtype`.

    Example:
        WeightNormConv(32, kernel_size=5)(x, mask=mask)  # [8, 100, 4] to [8, 100, 32]
    """

    def build(self, input_shape: Any) -> None:
        self._add_weights((*self._window(input_shape), input_shape[-1], self.filters))

    def _linear(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return keras.ops.conv(x, kernel, self.strides, "same", "channels_last")

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return resize_mask(previous_mask, down=self.strides)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return resize_shape(input_shape, self.filters, down=self.strides)


@serializable
class WeightNormConvTranspose(_WeightNormWindow):
    """A weight-normalised 1-D or 2-D transposed convolution, which multiplies each spatial size by `strides`.

    Masked positions count as zeros and come out as zeros.

    Args:
        filters: Output channels.
        kernel_size: The window along each spatial axis.
        strides: Multiplies each spatial size.
        init_scale: The standard deviation of the output after `initialize_from_data`.
        **kwargs: What any Keras layer takes, such as `name` and `dtype`.

    Example:
        WeightNormConvTranspose(32, kernel_size=4, strides=2)(x)  # [8, 100, 4] to [8, 200, 32]
    """

    _output_axis = -2

    def build(self, input_shape: Any) -> None:
        self._add_weights((*self._window(input_shape), self.filters, input_shape[-1]))

    def _linear(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return keras.ops.conv_transpose(x, kernel, self.strides, "same", data_format="channels_last")

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return resize_mask(previous_mask, up=self.strides)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return resize_shape(input_shape, self.filters, up=self.strides)
