"""The residual blocks of WGAN-GP and PixelCNN++, with dropout and the layers that only rearrange."""

import math
from typing import Any

import keras
import tensorflow as tf

from datapipe._core.checks import check_int
from datapipe.errors import UsageError
from datapipe.training.layers.activations import concat_elu
from datapipe.training.layers.masking import (
    MaskingLayer,
    real_positions,
    resize_mask,
    resize_shape,
    serializable,
    zero_padding,
)
from datapipe.training.layers.normalization import MaskedBatchNorm, WeightNormConv, WeightNormDense
from datapipe.training.noise import Noise, active_noise

_FACTORS: dict[str | None, dict[str, int]] = {None: {}, "down": {"down": 2}, "up": {"up": 2}}
_NORMS = {None: None, "batch": MaskedBatchNorm, "layer": keras.layers.LayerNormalization}


@serializable
class ReplicaDropout(MaskingLayer):
    """Dropout whose pattern follows the row of the global batch. Keras's repeats on every replica.

    Under a `Trainer` it draws from the substep's noise, so the number of replicas changes nothing, as long
    as its input has one row for each row of the batch.

    Args:
        rate: The share of values set to zero in training; the rest are scaled up to keep the mean.
        seed: Used outside a `Trainer`.
        **kwargs: What any Keras layer takes, such as `name` and `dtype`.

    Example:
        ReplicaDropout(0.1)(x, training=True)
    """

    _options = ("rate", "seed")

    def __init__(self, rate: float, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not 0 <= rate < 1:
            raise UsageError(f"The dropout rate must be at least 0 and below 1, not {rate}.")
        self.rate = rate
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        if not training or not self.rate:
            return x
        rows, *shape = keras.ops.shape(x)
        noise = active_noise(x.shape[0])
        if noise is None:
            context = tf.distribute.get_replica_context()
            replica = 0 if context is None else tf.cast(context.replica_id_in_sync_group, tf.int32)
            noise = Noise(tf.unstack(self.seed_generator.next()), replica * rows + tf.range(rows))
        return tf.where(noise.uniform(shape) >= self.rate, x / (1 - self.rate), tf.zeros((), x.dtype))

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape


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


def weight_norm_layer(
    rank: int, channels: int, kernel_size: int, init_scale: float = 1.0, **kwargs: Any
) -> Any:
    """A convolution for inputs with `rank` spatial axes, or a dense layer for vectors."""
    if rank == 0:
        return WeightNormDense(channels, init_scale, **kwargs)
    return WeightNormConv(channels, kernel_size, init_scale=init_scale, **kwargs)


@serializable
class GatedResidualBlock(MaskingLayer):
    """`x + a * sigmoid(b)` for vectors, sequences or images, with weight-normalised layers.

    With `f` the concatenated ELU, `a` and `b` are the halves of
    `second(dropout(f(first(f(x)) + from_auxiliary(f(auxiliary))))) + condition @ from_condition`.

    Call it with `x` and, if the first call had them, `auxiliary` (a feature map of the same spatial size)
    and `condition` (`[rows, size]`). Positions where `mask` is false reach no others and come out as zeros.

    Args:
        kernel_size: Of both convolutions. Vectors get dense layers.
        dropout: The rate of the dropout between them.
        **kwargs: What any Keras layer takes, such as `name` and `dtype`.

    Example:
        GatedResidualBlock(kernel_size=5)(x, condition=classes, mask=mask)
    """

    _options = ("kernel_size", "dropout")

    def __init__(self, kernel_size: int = 3, dropout: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kernel_size = check_int("kernel_size", kernel_size)
        self.dropout = dropout
        self.drop = ReplicaDropout(dropout, dtype=self.dtype_policy) if dropout else None

    def build(self, x_shape: Any, auxiliary_shape: Any = None, condition_shape: Any = None) -> None:
        rank, channels = self._spatial_rank(x_shape, allowed=(0, 1, 2)), x_shape[-1]
        self.first = weight_norm_layer(rank, channels, self.kernel_size, dtype=self.dtype_policy)
        self.second = weight_norm_layer(rank, 2 * channels, self.kernel_size, 0.1, dtype=self.dtype_policy)
        for layer in (self.first, self.second):
            layer.build((*x_shape[:-1], 2 * channels))
        if auxiliary_shape is not None:
            self.from_auxiliary = WeightNormDense(channels, dtype=self.dtype_policy)
            self.from_auxiliary.build((*auxiliary_shape[:-1], 2 * auxiliary_shape[-1]))
        if condition_shape is not None:
            self.from_condition = self.add_weight(
                name="from_condition", shape=(condition_shape[-1], 2 * channels), initializer="random_normal"
            )

    def call(
        self,
        x: tf.Tensor,
        auxiliary: tf.Tensor | None = None,
        condition: tf.Tensor | None = None,
        mask: tf.Tensor | None = None,
        training: bool = False,
        x_mask: tf.Tensor | None = None,
    ) -> tf.Tensor:
        if mask is None:
            # In a call with several tensors, Keras passes the mask that `x` carries under this name.
            mask = x_mask
        x = zero_padding(x, mask)
        hidden = self.first(concat_elu(x), mask=mask)
        if auxiliary is not None:
            hidden += self.from_auxiliary(concat_elu(auxiliary), mask=mask)
        hidden = concat_elu(hidden)
        if self.drop is not None:
            hidden = self.drop(hidden, training=training)
        hidden = self.second(hidden, mask=mask)
        if condition is not None:
            hidden += at_every_position(tf.matmul(condition, self.from_condition), hidden)
        values, gates = tf.split(hidden, 2, -1)
        return zero_padding(x + values * tf.sigmoid(gates), mask)

    def compute_output_shape(self, x_shape: Any) -> Any:
        return x_shape
