"""Layers that only rearrange: a vector beside a feature map, and a batch as one picture."""

import math
from typing import Any

import keras
import tensorflow as tf

from datapipe._core.checks import check_int
from datapipe.errors import UsageError
from datapipe.training.layers.masking import MaskingLayer, serializable


def at_every_position(vector: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """`vector`, `[rows, size]`, with an axis of 1 for each spatial axis of `x`."""
    new_axes = [tf.newaxis] * (len(x.shape) - 2)
    return vector[:, *new_axes]


@serializable
class JoinCondition(MaskingLayer):
    """Called with `(x, condition)`, appends `condition`, `[rows, size]`, to each position's channels.

    Args:
        **kwargs: What any Keras layer takes, such as `name` and `dtype`.

    Example:
        JoinCondition()(images, classes)  # [8, 28, 28, 1] and [8, 10] to [8, 28, 28, 11]
    """

    def call(self, x: tf.Tensor, condition: tf.Tensor) -> tf.Tensor:
        repeated = tf.ones_like(x[..., :1]) * at_every_position(tf.cast(condition, x.dtype), x)
        return tf.concat([x, repeated], -1)

    def compute_output_shape(self, x_shape: Any, condition_shape: Any) -> Any:
        return (*x_shape[:-1], x_shape[-1] + condition_shape[-1])


@serializable
class ImageGrid(MaskingLayer):
    """Lays `[count, height, width, channels]` out row by row as one `[height, width, channels]` picture.

    A batch of sequences, `[count, length, channels]`, counts as images of height 1.

    Args:
        columns: Images in a row. By default the grid is about square, which needs a static count.
        gap: Pixels between neighbours.
        fill: The value of the gaps, and of the cells left over in the last row.
        **kwargs: What any Keras layer takes, such as `name` and `dtype`.

    Example:
        ImageGrid(columns=4)(images)  # [8, 28, 28, 1] to [57, 115, 1]
    """

    _options = ("columns", "gap", "fill")

    def __init__(self, columns: int | None = None, gap: int = 1, fill: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.columns = None if columns is None else check_int("columns", columns)
        self.gap = check_int("gap", gap, minimum=0)
        self.fill = fill

    def call(self, images: tf.Tensor) -> tf.Tensor:
        if self._spatial_rank(images.shape) == 1:
            images = images[:, None]
        if self.columns is None and images.shape[0] is None:
            raise UsageError(f"{self.name} does not know the number of images. Pass columns.")
        columns = self.columns or math.ceil(math.sqrt(images.shape[0]))
        count, height, width, channels = keras.ops.shape(images)
        rows, height, width = (count + columns - 1) // columns, height + self.gap, width + self.gap
        margins = [[0, rows * columns - count], [0, self.gap], [0, self.gap], [0, 0]]
        cells = tf.pad(images, margins, constant_values=tf.cast(self.fill, images.dtype))
        cells = tf.transpose(tf.reshape(cells, [rows, columns, height, width, channels]), [0, 2, 1, 3, 4])
        grid = tf.reshape(cells, [rows * height, columns * width, channels])
        return grid[: rows * height - self.gap, : columns * width - self.gap]

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None
