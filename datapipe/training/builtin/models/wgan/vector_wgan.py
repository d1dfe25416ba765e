"""A Wasserstein GAN of dense layers, for vectors."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from datapipe.training.builtin.data.data_spec import DataSpec
from datapipe.training.builtin.data.preprocessor import Preprocessor
from datapipe.training.builtin.models.wgan.wasserstein import WGAN
from datapipe.training.layers.masking import zero_padding
from datapipe.training.noise import Noise
from datapipe.training.objective import Batch


class DenseStack(keras.Model):
    """From `[rows, values]` to float32 `[rows, outputs]`. Each hidden layer sees the context."""

    def __init__(self, outputs: int, units: int, depth: int) -> None:
        super().__init__()
        self.hidden = [keras.layers.Dense(units, "leaky_relu") for _ in range(depth + 1)]
        self.last = keras.layers.Dense(outputs, dtype="float32")

    def call(self, x: tf.Tensor, context: tf.Tensor, real: tf.Tensor | None = None) -> tf.Tensor:
        for layer in self.hidden:
            x = layer(tf.concat([x, context], 1))
        return self.last(x)


class VectorWGAN(WGAN):
    """Both networks work on preprocessed values, so samples keep the data's limits and its exact zeros."""

    # In few dimensions the best critic must be flat in places, and cannot turn round if its slope is held at 1.
    two_sided = False

    def __init__(self, spec: DataSpec, options: Mapping[str, Any]) -> None:
        assert spec.columns is not None
        self.spec, self.options = spec, options
        self._preprocessor = Preprocessor(spec.columns)
        self.noisy_typicality = self._preprocessor.uses_noise
        generator = DenseStack(len(spec.columns), 4 * options["width"], options["depth"])
        critic = DenseStack(1, 4 * options["width"], options["depth"])
        context = tf.zeros([1, spec.context_size])
        critic(generator(tf.zeros([1, options["noise_size"]]), context), context)
        super().__init__(generator, critic)

    def encode(self, batch: Batch, noise: Noise) -> tf.Tensor:
        x, _ = self._preprocessor.encode(self.from_records(batch[self.spec.field]), noise)
        return zero_padding(x, batch["row_mask"])

    def generate(self, noise: Noise, context: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        return self.generator(self.latent(noise, [self.options["noise_size"]]), context)

    def sample(self, noise: Noise, context: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        return self.to_records(self._preprocessor.decode(self.generate(noise, context, real)))
