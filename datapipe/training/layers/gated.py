"""The gated residual block of PixelCNN++."""

from typing import Any

import tensorflow as tf

from datapipe._core.checks import check_int
from datapipe.training.layers.activations import concat_elu
from datapipe.training.layers.dropout import ReplicaDropout
from datapipe.training.layers.layout_layers import at_every_position
from datapipe.training.layers.masking import MaskingLayer, serializable, zero_padding
from datapipe.training.layers.weight_norm import WeightNormConv, WeightNormDense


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
