"""A Wasserstein GAN of residual up and down blocks, for small images."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from datapipe.training.builtin.data.data_spec import DataSpec
from datapipe.training.builtin.models.model import PixelScale
from datapipe.training.builtin.models.wgan.wasserstein import WGAN
from datapipe.training.layers import JoinCondition, ResidualBlock
from datapipe.training.noise import Noise
from datapipe.training.objective import Batch

_FINEST_GRID = 8
_LARGEST_PATCH = 4
_COARSEST_GRID = 4
_RESIDUAL_SCALE = 0.5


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
    """Noise and context to a float32 image from -1 to 1."""

    def __init__(self, pyramid: Pyramid, width: int) -> None:
        super().__init__()
        self.pyramid = pyramid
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
        return tf.tanh(tf.cast(self.pyramid.to_images(self.last(tf.nn.relu(x))), tf.float32))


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
    """Pixels are scaled from the data's range to that of a tanh."""

    def __init__(self, spec: DataSpec, options: Mapping[str, Any]) -> None:
        self.spec, self.options = spec, options
        self._pixels = PixelScale(spec, options["pixel_range"])
        pyramid = Pyramid(spec.network_shape, options["depth"])
        generator, critic = ImageGenerator(pyramid, options["width"]), ImageCritic(pyramid, options["width"])
        context = tf.zeros([1, spec.context_size])
        critic(generator(tf.zeros([1, options["noise_size"]]), context), context)
        super().__init__(generator, critic)

    def encode(self, batch: Batch, noise: Noise) -> tf.Tensor:
        return self._pixels.to_unit(self.from_records(batch[self.spec.field]))

    def generate(self, noise: Noise, context: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        return self.generator(self.latent(noise, [self.options["noise_size"]]), context)

    def sample(self, noise: Noise, context: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        return self.to_records(self._pixels.from_unit(self.generate(noise, context, real)))
