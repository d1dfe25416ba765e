"""Batch normalisation over the real positions of all replicas."""

from typing import Any

import tensorflow as tf

from datapipe.training.layers.masking import MaskingLayer, real_positions, serializable, zero_padding


def masked_moments(x: tf.Tensor, mask: tf.Tensor | None, context: Any = None) -> tuple[Any, Any, Any]:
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
            mean, variance, count = masked_moments(wide, mask, context if across else None)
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
