"""A residual 1-D Wasserstein GAN with a gradient penalty, for DNA of any length."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from datapipe.training.builtin.data.data_spec import DataSpec
from datapipe.training.builtin.models.model import Model
from datapipe.training.layers import JoinCondition, ResidualBlock
from datapipe.training.layers.masks import zero_padding
from datapipe.training.noise import Noise
from datapipe.training.objective import Batch, Update
from datapipe.training.schedule import DISCRIMINATOR, GENERATOR, roles

_WINDOW = 9
# A landmark must stand out from the noise around it, or the generator ignores it.
_LANDMARK_HEIGHT = 10.0
_NOISE_SCALE = 0.3
_TEMPERATURE = 2.0


class Stack(keras.Model):
    """From `[rows, length, channels]` to float32 `[rows, length, outputs]`, which is zero on padding."""

    def __init__(self, outputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.join = JoinCondition()
        self.first = keras.layers.Conv1D(width, _WINDOW, padding="same", data_format="channels_last")
        self.blocks = [ResidualBlock(width, residual_scale=0.3) for _ in range(depth)]
        self.last = keras.layers.Dense(outputs, dtype="float32")

    def call(self, x: tf.Tensor, classes: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        x = self.first(zero_padding(self.join(x, classes), real))
        for block in self.blocks:
            x = block(x, mask=real)
        return zero_padding(self.last(x), real)


class WGAN(Model):
    """Both networks are convolutional. Fakes are real one-hot bases, drawn from the generator's logits.

    A fake takes the length, the mask and the class of the real row beside it, so padding tells the critic
    nothing. A record's score is the mean over its real positions, whichever bucket it is in.

    The generator has noise at every position, and landmarks: channels that mark one random position of each
    record. From noise alone, a convolution can only scatter a feature at some rate, which leaves over a
    third of the records without one that each should have once.
    """

    def __init__(self, subject: DataSpec, options: Mapping[str, Any]) -> None:
        self.subject, self.options = subject, options
        self._letters = 5 if subject.base_counts[4] else 4
        generator = Stack(self._letters, options["width"], options["depth"])
        critic = Stack(1, options["width"], options["depth"])
        classes, real = tf.zeros([1, len(subject.classes)]), tf.ones([1, 8], tf.bool)
        latent = tf.zeros([1, 8, options["noise_size"] + options["landmarks"]])
        critic(generator(latent, classes, real), classes, real)
        updates = {
            role: Update(role, self.adam(options[rate], 0.5, 0.9), {role: role})
            for role, rate in ((DISCRIMINATOR, "discriminator_learning_rate"), (GENERATOR, "learning_rate"))
        }
        super().__init__(generator, critic, updates)

    def losses(self, batch: Batch, noise: Noise, substep: str) -> Mapping[str, tf.Tensor]:
        real, classes = self.real_bases(batch), self.classes(batch)
        fakes = self._generate(noise, classes, real)
        fake_score = self.score(fakes, classes, real)
        losses = {}
        if DISCRIMINATOR in roles(substep):
            records = self._one_hot(batch)
            losses["distance"] = self.score(records, classes, real) - fake_score
            losses["penalty"] = self.penalty(fakes + noise.uniform([1, 1]) * (records - fakes), classes, real)
            losses[DISCRIMINATOR] = self.options["penalty_weight"] * losses["penalty"] - losses["distance"]
        if GENERATOR in roles(substep):
            losses[GENERATOR] = -fake_score
        return losses

    def score(self, letters: tf.Tensor, classes: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        """`[rows]`: the critic's mean over the real positions of `letters`, `[rows, length, letters]`."""
        return _mean_per_position(self.discriminator(letters, classes, real), real)

    def penalty(self, letters: tf.Tensor, classes: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        """`[rows]`: the squared distance from 1 of the critic's slope.

        The slope is the root mean square over positions of the gradient of the summed scores. Unlike the
        plain norm, that asks the same of short and long records, and it keeps float16 away from underflow.
        """
        with tf.GradientTape() as tape:
            tape.watch(letters)
            scores = self.discriminator(letters, classes, real)
        slope = tf.sqrt(_mean_per_position(tf.square(tape.gradient(scores, letters)), real) + 1e-12)
        return tf.square(slope - 1)

    def sample(self, noise: Noise, classes: tf.Tensor, real: tf.Tensor | None) -> tf.Tensor:
        return zero_padding(tf.argmax(self._generate(noise, classes, real), -1) + 1, real)

    def scores(self, batch: Batch, noise: Noise) -> Mapping[str, tf.Tensor]:
        real, classes = self.real_bases(batch), self.classes(batch)
        fake_score = self.score(self._generate(noise, classes, real), classes, real)
        return {"critic_distance": self.score(self._one_hot(batch), classes, real) - fake_score}

    def _one_hot(self, batch: Batch) -> tf.Tensor:
        return tf.one_hot(tf.cast(batch[self.subject.field], tf.int32) - 1, self._letters)

    def _generate(self, noise: Noise, classes: tf.Tensor, real: Any) -> tf.Tensor:
        """One-hot fakes whose gradient is that of a softmax: the straight-through Gumbel estimator."""
        latent = _NOISE_SCALE * self.latent(noise, [real.shape[1], self.options["noise_size"]])
        logits = self.generator(tf.concat([latent, self._landmarks(noise, real)], -1), classes, real)
        logits -= tf.math.log(-tf.math.log(noise.uniform([real.shape[1], self._letters])))
        soft = tf.nn.softmax(logits / _TEMPERATURE)
        hard = tf.one_hot(tf.argmax(logits, -1), self._letters)
        return zero_padding(hard + (soft - tf.stop_gradient(soft)), real)

    def _landmarks(self, noise: Noise, real: Any) -> tf.Tensor:
        """`[rows, length, landmarks]`, each far enough from the ends for the first window to fit."""
        lengths = tf.reduce_sum(tf.cast(real, tf.float32), 1, keepdims=True)
        margin = tf.minimum(float(_WINDOW // 2), lengths // 2)
        places = margin + noise.uniform([self.options["landmarks"]]) * (lengths - 2 * margin)
        return _LANDMARK_HEIGHT * tf.one_hot(tf.cast(places, tf.int32), real.shape[1], axis=1)


def _mean_per_position(values: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(values, [1, 2]) / tf.maximum(tf.reduce_sum(tf.cast(real, tf.float32), 1), 1)
