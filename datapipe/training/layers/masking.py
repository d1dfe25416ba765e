"""What the layers share: their saved configuration and their treatment of masks."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf

from datapipe._core.arrays import spread
from datapipe.errors import UsageError

serializable = keras.saving.register_keras_serializable(package="datapipe")


class MaskingLayer(keras.layers.Layer):
    """A layer that passes masks on, and saves the attributes named in `_options` as its configuration."""

    _options: ClassVar[tuple[str, ...]] = ()

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {name: getattr(self, name) for name in self._options}

    def _float32_weight(
        self, name: str, shape: Sequence[int], initializer: Any, trainable: bool = True
    ) -> Any:
        """A weight that reads as float32 under a mixed policy too."""
        return self.add_weight(
            name=name, shape=tuple(shape), initializer=initializer, trainable=trainable, autocast=False
        )

    def _spatial_rank(self, shape: Sequence[int | None], allowed: Sequence[int] = (1, 2)) -> int:
        if len(shape) - 2 not in allowed:
            raise UsageError(
                f"{self.name} got shape {tuple(shape)}. Give it [rows, length, channels] or "
                "[rows, height, width, channels]."
            )
        return len(shape) - 2


def zero_padding(x: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """`x` with zeros where `mask` is false, even if it held a NaN there."""
    if mask is None:
        return x
    return tf.where(spread(tf.cast(mask, tf.bool), x), x, tf.zeros((), x.dtype))


def real_positions(x: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """`float32`, shaped like `x` with one channel: 1 at real positions and 0 on padding."""
    return zero_padding(tf.ones_like(x[..., :1], tf.float32), mask)


def resize_shape(shape: Sequence[int | None], channels: int, down: int = 1, up: int = 1) -> tuple[Any, ...]:
    """The shape of a feature map after a change of resolution, which rounds up."""
    sizes = [None if size is None else math.ceil(size * up / down) for size in shape[1:-1]]
    return (shape[0], *sizes, channels)


def resize_mask(mask: tf.Tensor | None, down: int = 1, up: int = 1) -> tf.Tensor | None:
    """The mask after a change of resolution. A coarse position is real if its first fine one is."""
    if mask is None:
        return None
    spatial_axes = range(1, len(mask.shape))
    strides = [slice(None, None, down) for _ in spatial_axes]
    mask = mask[:, *strides]
    if up > 1:
        for axis in spatial_axes:
            mask = keras.ops.repeat(mask, up, axis=axis)
    return mask
