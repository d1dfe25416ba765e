"""Dropout that differs between replicas."""

from typing import Any

import keras
import tensorflow as tf

from datapipe.errors import UsageError
from datapipe.training.layers.masking import MaskingLayer, serializable
from datapipe.training.noise import Noise, active_noise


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
