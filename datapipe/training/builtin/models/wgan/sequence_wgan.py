"""Residual 1-D Wasserstein GANs for DNA and for signals of any length."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from datapipe.training.builtin.data.data_spec import DataSpec
from datapipe.training.builtin.data.preprocessor import Preprocessor
from datapipe.training.builtin.models.wgan.wasserstein import WGAN
from datapipe.training.layers import JoinCondition, ResidualBlock
from datapipe.training.layers.masking import zero_padding
from datapipe.training.noise import Noise
from datapipe.training.objective import Batch

_WINDOW = 9
# A landmark must stand out from the noise around it, or the generator ignores it.
_LANDMARK_HEIGHT = 10.0
_DNA_NOISE_SCALE = 0.3
_TEMPERATURE = 2.0
# Noise that is the same at every position, with which whole signals can differ in their level or their spread.
_RECORD_NOISE = 4


class Stack(keras.Model):
    """From `[rows, length, channels]` to float32 `[rows, length, outputs]`, which is zero on padding."""

    def __init__(self, outputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.join = JoinCondition()
        self.first = keras.layers.Conv1D(width, _WINDOW, padding="same", data_format="channels_last")
        self.blocks = [ResidualBlock(width, residual_scale=0.3) for _ in range(depth)]
        self.last = keras.layers.Dense(outputs, dtype="float32")

    def call(self, x: tf.Tensor, context: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        x = self.first(zero_padding(self.join(x, context), real))
        for block in self.blocks:
            x = block(x, mask=real)
        return zero_padding(self.last(x), real)


class SequenceWGAN(WGAN):
    """Both networks are convolutional.

    The generator has noise at every position, and landmarks: channels that mark one random position of each
    record. From noise alone, a convolution can only scatter a feature at some rate, which leaves over a
    third of the records without one that each should have once.
    """

    def __init__(self, spec: DataSpec, options: Mapping[str, Any], channels: int, record_noise: int) -> None:
        self.spec, self.options = spec, options
        self._channels = channels
        generator = Stack(channels, options["width"], options["depth"])
        critic = Stack(1, options["width"], options["depth"])
        real = tf.ones([1, 8], tf.bool)
        inputs = tf.zeros([1, 8, options["noise_size"] + options["landmarks"]])
        fakes = generator(inputs, tf.zeros([1, spec.context_size + record_noise]), real)
        critic(fakes, tf.zeros([1, spec.context_size]), real)
        super().__init__(generator, critic)

    def _generator_input(self, noise: Noise, real: tf.Tensor, noise_scale: float) -> tf.Tensor:
        """Noise, then the landmarks, each far enough from the ends for the first window to fit."""
        padded_length = keras.ops.shape(real)[1]
        latent = noise_scale * self.latent(noise, [padded_length, self.options["noise_size"]])
        lengths = tf.reduce_sum(tf.cast(real, tf.float32), 1, keepdims=True)
        margin = tf.minimum(float(_WINDOW // 2), lengths // 2)
        places = margin + noise.uniform([self.options["landmarks"]]) * (lengths - 2 * margin)
        landmarks = _LANDMARK_HEIGHT * tf.one_hot(tf.cast(places, tf.int32), padded_length, axis=1)
        return tf.concat([latent, landmarks], -1)


class DnaWGAN(SequenceWGAN):
    """Fakes are real one-hot bases, drawn from the generator's logits."""

    def __init__(self, spec: DataSpec, options: Mapping[str, Any]) -> None:
        super().__init__(spec, options, channels=5 if spec.base_counts[4] else 4, record_noise=0)

    def encode(self, batch: Batch, noise: Noise) -> tf.Tensor:
        return tf.one_hot(tf.cast(batch[self.spec.field], tf.int32) - 1, self._channels)

    def generate(self, noise: Noise, context: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        """One-hot fakes whose gradient is that of a softmax: the straight-through Gumbel estimator."""
        logits = self.generator(self._generator_input(noise, real, _DNA_NOISE_SCALE), context, real)
        logits -= tf.math.log(-tf.math.log(noise.uniform([keras.ops.shape(real)[1], self._channels])))
        soft = tf.nn.softmax(logits / _TEMPERATURE)
        hard = tf.one_hot(tf.argmax(logits, -1), self._channels)
        return zero_padding(hard + (soft - tf.stop_gradient(soft)), real)

    def sample(self, noise: Noise, context: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        return zero_padding(tf.argmax(self.generate(noise, context, real), -1) + 1, real)


class SignalWGAN(SequenceWGAN):
    """Both networks work on preprocessed values, so samples keep the data's limits and its slow drift."""

    def __init__(self, spec: DataSpec, options: Mapping[str, Any]) -> None:
        assert spec.columns is not None
        self._preprocessor = Preprocessor(spec.columns)
        self.noisy_typicality = self._preprocessor.uses_noise
        super().__init__(spec, options, len(spec.columns), _RECORD_NOISE)

    def encode(self, batch: Batch, noise: Noise) -> tf.Tensor:
        x, _ = self._preprocessor.encode(self.from_records(batch[self.spec.field]), noise)
        return zero_padding(x, self.real_of(batch))

    def generate(self, noise: Noise, context: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        inputs = self._generator_input(noise, real, noise_scale=1.0)
        return self.generator(inputs, tf.concat([context, self.latent(noise, [_RECORD_NOISE])], 1), real)

    def sample(self, noise: Noise, context: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        values = self._preprocessor.decode(self.generate(noise, context, real))
        return self.to_records(zero_padding(values, real))
