"""The Wasserstein GAN with a gradient penalty, with networks for vectors, images, signals and DNA."""

import abc
import math
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from datapipe.training.data.spec import DataSpec
from datapipe.training.layers import JoinCondition, ResidualBlock
from datapipe.training.layers.masking import zero_padding
from datapipe.training.models.model import Model, gan_coder
from datapipe.training.noise import Noise
from datapipe.training.objective import Batch, Update
from datapipe.training.schedule import DISCRIMINATOR, GENERATOR, roles

_FINEST_GRID = 8
_LARGEST_PATCH = 4
_COARSEST_GRID = 4
_RESIDUAL_SCALE = 0.5
_WINDOW = 9
# A landmark must stand out from the noise around it, or the generator ignores it.
_LANDMARK_HEIGHT = 10.0
_DNA_NOISE_SCALE = 0.3
_TEMPERATURE = 2.0
# Noise that is the same at every position, with which whole signals can differ in their level or their spread.
_RECORD_NOISE = 4


class WGAN(Model):
    """A subclass gives the networks. Both work on preprocessed numbers, so samples keep the data's limits and zeros.

    The critic is called with `(x, context, real)`. It gives a float32 score for each position of a sequence,
    `[rows, length, 1]` with zeros on padding, or else `[rows, 1]`.

    A fake takes the context, and the length and mask, of the real row beside it, so padding tells the critic
    nothing. A sequence's score is the mean over its real positions, whichever bucket it is in.
    """

    # Whether a slope below 1 is penalised too, and not only one above.
    two_sided = True

    def __init__(self, generator: keras.Layer, critic: keras.Layer) -> None:
        rates = {DISCRIMINATOR: "discriminator_learning_rate", GENERATOR: "learning_rate"}
        updates = {
            role: Update(role, self.adam(self.options[rate], 0.5, 0.9), {role: role})
            for role, rate in rates.items()
        }
        super().__init__(generator, critic, updates)
        self._coder = gan_coder(self.spec, self.options)
        self.noisy_typicality = self._coder.uses_noise

    def encode(self, batch: Batch, noise: Noise) -> tf.Tensor:
        """The batch's records as the critic sees them."""
        x, _ = self._coder.encode(self.from_records(batch[self.spec.field]), noise)
        return zero_padding(x, self.real_of(batch))

    @abc.abstractmethod
    def generate(self, noise: Noise, context: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        """Fakes as the critic sees them."""

    def sample(self, noise: Noise, context: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        return self.to_records(zero_padding(self._coder.decode(self.generate(noise, context, real)), real))

    def losses(self, batch: Batch, noise: Noise, substep: str) -> Mapping[str, tf.Tensor]:
        real, context = self.real_of(batch), self.context_of(batch)
        fakes = self.generate(noise, context, real)
        fake_score = self.critic_score(fakes, context, real)
        losses = {}
        if DISCRIMINATOR in roles(substep):
            records = self.encode(batch, noise)
            between = fakes + noise.uniform([1] * (len(fakes.shape) - 1)) * (records - fakes)
            losses["distance"] = self.critic_score(records, context, real) - fake_score
            losses["penalty"] = self.penalty(between, context, real)
            losses[DISCRIMINATOR] = self.options["penalty_weight"] * losses["penalty"] - losses["distance"]
        if GENERATOR in roles(substep):
            losses[GENERATOR] = -fake_score
        return losses

    def metrics(self, batch: Batch, noise: Noise) -> Mapping[str, tf.Tensor]:
        real, context = self.real_of(batch), self.context_of(batch)
        fake_score = self.critic_score(self.generate(noise, context, real), context, real)
        return {"critic_distance": self.typicality(batch, noise) - fake_score}

    def typicality(self, batch: Batch, noise: Noise) -> tf.Tensor:
        return self.critic_score(self.encode(batch, noise), self.context_of(batch), self.real_of(batch))

    def critic_score(self, x: tf.Tensor, context: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        """`[rows]`."""
        return _per_position(self.discriminator(x, context, real), real)

    def penalty(self, x: tf.Tensor, context: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        """`[rows]`: the squared distance from 1 of the critic's slope, which is the norm of its gradient.

        For a sequence the slope is the root mean square over positions of the gradient of the summed scores.
        Unlike the plain norm, that asks the same of short and long records, and it keeps float16 from underflow.
        """
        with tf.GradientTape() as tape:
            tape.watch(x)
            scores = self.discriminator(x, context, real)
        excess = tf.sqrt(_per_position(tf.square(tape.gradient(scores, x)), real) + 1e-12) - 1
        return tf.square(excess if self.two_sided else tf.nn.relu(excess))


def _per_position(values: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
    """Each row's sum, divided by its length if it is a sequence."""
    sums = tf.reduce_sum(values, list(range(1, len(values.shape))))
    if len(real.shape) == 1:
        return sums
    return sums / tf.maximum(tf.reduce_sum(tf.cast(real, tf.float32), 1), 1)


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
    """Both networks are dense."""

    # In few dimensions the best critic must be flat in places, and cannot turn round if its slope is held at 1.
    two_sided = False

    def __init__(self, spec: DataSpec, options: Mapping[str, Any]) -> None:
        self.spec, self.options = spec, options
        generator = DenseStack(spec.network_shape[0], 4 * options["width"], options["depth"])
        critic = DenseStack(1, 4 * options["width"], options["depth"])
        context = tf.zeros([1, spec.context_size])
        critic(generator(tf.zeros([1, self.latent_size]), context), context)
        super().__init__(generator, critic)

    def generate(self, noise: Noise, context: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        return self.fakes_from(noise, lambda latent: self.generator(latent, context))


class Pyramid:
    """The resolutions at which both networks work on an image.

    Their finest grid has a square patch of pixels in each cell, as channels. That makes an image of 32 x 32 about as
    cheap as one of 8 x 8.

    Attributes:
        patch: The side of a patch.
        grid: The height and width of the finest grid.
        levels: The number of up blocks, and of down blocks.
        coarsest: The height and width after that many halvings.
    """

    def __init__(self, shape: list[int], depth: int) -> None:
        self.height, self.width, self.channels = shape
        side = max(self.height, self.width)
        self.patch = min(math.ceil(side / _FINEST_GRID), _LARGEST_PATCH)
        self.grid = [math.ceil(size / self.patch) for size in shape[:2]]
        self.levels = max(depth, math.ceil(math.log2(max(self.grid) / _COARSEST_GRID)))
        self.coarsest = [math.ceil(size / 2**self.levels) for size in self.grid]

    def to_patches(self, images: tf.Tensor) -> tf.Tensor:
        if self.patch == 1:
            return images
        missing = [[0, -self.height % self.patch], [0, -self.width % self.patch]]
        return tf.nn.space_to_depth(tf.pad(images, [[0, 0], *missing, [0, 0]]), self.patch)

    def to_images(self, patches: tf.Tensor) -> tf.Tensor:
        images = patches if self.patch == 1 else tf.nn.depth_to_space(patches, self.patch)
        return images[:, : self.height, : self.width]


def _convolution(filters: int, **options: Any) -> keras.Layer:
    return keras.layers.Conv2D(filters, 3, padding="same", data_format="channels_last", **options)


class ImageGenerator(keras.Model):
    """Noise and context to a float32 image, which runs from -1 to 1 if it is `bounded`."""

    def __init__(self, pyramid: Pyramid, width: int, bounded: bool) -> None:
        super().__init__()
        self.pyramid, self.bounded = pyramid, bounded
        self.start_shape = [*pyramid.coarsest, 2 * width]
        self.first = keras.layers.Dense(math.prod(self.start_shape))
        self.blocks = [
            ResidualBlock(width, resample="up", residual_scale=_RESIDUAL_SCALE) for _ in range(pyramid.levels)
        ]
        self.last = _convolution(pyramid.patch**2 * pyramid.channels)

    def call(self, latent: tf.Tensor, context: tf.Tensor) -> tf.Tensor:
        x = tf.reshape(self.first(tf.concat([latent, context], 1)), [-1, *self.start_shape])
        for block in self.blocks:
            x = block(x)
        images = tf.cast(self.pyramid.to_images(self.last(tf.nn.relu(x))), tf.float32)
        return tf.tanh(images) if self.bounded else images


class ImageCritic(keras.Model):
    """An image and its context to a float32 score, `[rows, 1]`. It has no batch norm, which the penalty forbids."""

    def __init__(self, pyramid: Pyramid, width: int) -> None:
        super().__init__()
        self.pyramid = pyramid
        self.join = JoinCondition()
        self.first = _convolution(width)
        self.blocks = [
            ResidualBlock(width, resample="down", residual_scale=_RESIDUAL_SCALE)
            for _ in range(pyramid.levels)
        ]
        self.hidden = keras.layers.Dense(4 * width, "leaky_relu")
        self.last = keras.layers.Dense(1, dtype="float32")

    def call(self, images: tf.Tensor, context: tf.Tensor, real: tf.Tensor | None = None) -> tf.Tensor:
        x = self.first(self.join(self.pyramid.to_patches(images), context))
        for block in self.blocks:
            x = block(x)
        features = tf.reshape(tf.nn.relu(x), [-1, math.prod(x.shape[1:])])
        return self.last(self.hidden(tf.concat([features, context], 1)))


class ImageWGAN(WGAN):
    """Both networks are residual pyramids."""

    def __init__(self, spec: DataSpec, options: Mapping[str, Any]) -> None:
        self.spec, self.options = spec, options
        pyramid = Pyramid(spec.network_shape, options["depth"])
        generator = ImageGenerator(pyramid, options["width"], bounded=spec.columns is None)
        critic = ImageCritic(pyramid, options["width"])
        context = tf.zeros([1, spec.context_size])
        critic(generator(tf.zeros([1, self.latent_size]), context), context)
        super().__init__(generator, critic)

    def generate(self, noise: Noise, context: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        return self.fakes_from(noise, lambda latent: self.generator(latent, context))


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
    """The preprocessing takes the slow drift out of the records, and puts it into the samples."""

    def __init__(self, spec: DataSpec, options: Mapping[str, Any]) -> None:
        super().__init__(spec, options, spec.network_shape[1], _RECORD_NOISE)

    def generate(self, noise: Noise, context: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        inputs = self._generator_input(noise, real, noise_scale=1.0)
        return self.generator(inputs, tf.concat([context, self.latent(noise, [_RECORD_NOISE])], 1), real)
