"""Keras's convolutions with a 4 x 4 window and a stride of 2, computed as one matrix product.

Weights and results are Keras's. XLA has no fast CPU kernel for a transposed convolution, which is also the
gradient of a strided one; with Keras's own arithmetic, those take most of an acgan's step. GPUs and
TPUs have such kernels, and use them.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

_WINDOW = {"kernel_size": 4, "strides": 2, "padding": "same", "data_format": "channels_last"}
# A window is four blocks of 2 x 2 pixels, and neighbouring windows are one block apart.
_BLOCKS = [(0, 0), (0, 1), (1, 0), (1, 1)]

_assumed = contextvars.ContextVar("assumed_accelerator", default=False)


@contextlib.contextmanager
def as_on_accelerator() -> Iterator[None]:
    """Within this block the layers compute as they do on a GPU or TPU, whether or not there is one."""
    token = _assumed.set(True)
    try:
        yield
    finally:
        _assumed.reset(token)


def _has_accelerator() -> bool:
    return _assumed.get() or any(device.device_type != "CPU" for device in tf.config.list_logical_devices())


class Halving(keras.layers.Conv2D):
    """Halves height and width, rounding up."""

    def __init__(self, filters: int, **kwargs: Any) -> None:
        super().__init__(filters, **_WINDOW, **kwargs)

    def convolution_op(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        if _has_accelerator():
            return super().convolution_op(inputs, kernel)
        height, width = inputs.shape[1:3]
        padded = tf.pad(inputs, [[0, 0], [1, 1 + height % 2], [1, 1 + width % 2], [0, 0]])
        blocks = tf.nn.space_to_depth(padded, 2)
        height, width = blocks.shape[1] - 1, blocks.shape[2] - 1
        windows = tf.concat([blocks[:, y : y + height, x : x + width] for y, x in _BLOCKS], -1)
        result = tf.matmul(tf.reshape(windows, [-1, windows.shape[-1]]), _by_block(kernel))
        return tf.reshape(result, [-1, height, width, self.filters])


class Doubling(keras.layers.Conv2DTranspose):
    """Doubles height and width."""

    def __init__(self, filters: int, **kwargs: Any) -> None:
        super().__init__(filters, **_WINDOW, **kwargs)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        if _has_accelerator():
            return super().call(inputs)
        _, height, width, channels = inputs.shape
        windows = tf.matmul(tf.reshape(inputs, [-1, channels]), _by_block(self.kernel), transpose_b=True)
        parts = tf.split(tf.reshape(windows, [-1, height, width, 16 * self.filters]), 4, -1)
        blocks = tf.add_n(
            [tf.pad(part, [[0, 0], [y, 1 - y], [x, 1 - x], [0, 0]]) for part, (y, x) in zip(parts, _BLOCKS)]
        )
        result = tf.nn.depth_to_space(blocks, 2)[:, 1:-1, 1:-1]
        return result + tf.convert_to_tensor(self.bias) if self.use_bias else result


def _by_block(kernel: Any) -> tf.Tensor:
    """`[4, 4, a, b]` as `[16 * a, b]`, ordered by block and then by the pixel within it."""
    kernel = tf.convert_to_tensor(kernel)
    blocks = tf.transpose(tf.reshape(kernel, [2, 2, 2, 2, -1]), [0, 2, 1, 3, 4])
    return tf.reshape(blocks, [-1, kernel.shape[-1]])
