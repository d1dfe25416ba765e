"""An auxiliary-classifier GAN for small images with a class or a condition.

On a CPU, `Halving` and `Doubling` compute Keras's strided convolutions as one matrix product, with the same weights
and results. XLA has no fast CPU kernel for a transposed convolution, which is also the gradient of a strided one.
A whole step then takes about a third of the time at 8 x 8 pixels, and about the same time at 28 x 28. GPUs and TPUs
have such kernels, and use them.
"""

import contextlib
import contextvars
import math
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from datapipe.training.data.spec import DataSpec
from datapipe.training.layers import JoinCondition, MaskedBatchNorm
from datapipe.training.models.model import Model, gan_coder
from datapipe.training.noise import Noise
from datapipe.training.objective import Batch, Update
from datapipe.training.schedule import DISCRIMINATOR, GENERATOR, roles

_WINDOW = {"kernel_size": 4, "strides": 2, "padding": "same", "data_format": "channels_last"}
# A window is four blocks of 2 x 2 pixels, and neighbouring windows are one block apart.
_BLOCKS = [(0, 0), (0, 1), (1, 0), (1, 1)]
_assumed = contextvars.ContextVar("assumed_accelerator", default=False)


@contextlib.contextmanager
def as_on_accelerator() -> Iterator[None]:
    """Within this block the layers compute as they do on a GPU or TPU, whether or not there is one."""
    token = _assumed.set(True)
    try:
        yield
    finally:
        _assumed.reset(token)


def _has_accelerator() -> bool:
    return _assumed.get() or any(device.device_type != "CPU" for device in tf.config.list_logical_devices())


class Halving(keras.layers.Conv2D):
    """Halves height and width, rounding up."""

    def __init__(self, filters: int, **kwargs: Any) -> None:
        super().__init__(filters, **_WINDOW, **kwargs)

    def convolution_op(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        if _has_accelerator():
            return super().convolution_op(inputs, kernel)
        height, width = inputs.shape[1:3]
        padded = tf.pad(inputs, [[0, 0], [1, 1 + height % 2], [1, 1 + width % 2], [0, 0]])
        blocks = tf.nn.space_to_depth(padded, 2)
        height, width = blocks.shape[1] - 1, blocks.shape[2] - 1
        windows = tf.concat([blocks[:, y : y + height, x : x + width] for y, x in _BLOCKS], -1)
        result = tf.matmul(tf.reshape(windows, [-1, windows.shape[-1]]), _by_block(kernel))
        return tf.reshape(result, [-1, height, width, self.filters])


class Doubling(keras.layers.Conv2DTranspose):
    """Doubles height and width."""

    def __init__(self, filters: int, **kwargs: Any) -> None:
        super().__init__(filters, **_WINDOW, **kwargs)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        if _has_accelerator():
            return super().call(inputs)
        _, height, width, channels = inputs.shape
        windows = tf.matmul(tf.reshape(inputs, [-1, channels]), _by_block(self.kernel), transpose_b=True)
        parts = tf.split(tf.reshape(windows, [-1, height, width, 16 * self.filters]), 4, -1)
        blocks = tf.add_n(
            [tf.pad(part, [[0, 0], [y, 1 - y], [x, 1 - x], [0, 0]]) for part, (y, x) in zip(parts, _BLOCKS)]
        )
        result = tf.nn.depth_to_space(blocks, 2)[:, 1:-1, 1:-1]
        return result + tf.convert_to_tensor(self.bias) if self.use_bias else result


def _by_block(kernel: Any) -> tf.Tensor:
    """`[4, 4, a, b]` as `[16 * a, b]`, ordered by block and then by the pixel within it."""
    kernel = tf.convert_to_tensor(kernel)
    blocks = tf.transpose(tf.reshape(kernel, [2, 2, 2, 2, -1]), [0, 2, 1, 3, 4])
    return tf.reshape(blocks, [-1, kernel.shape[-1]])


def _levels(height: int, width: int) -> int:
    """How many halvings bring the longer side to at most 7; at least two."""
    return max(2, math.ceil(math.log2(max(height, width) / 7)))


def _small_normal() -> keras.Initializer:
    return keras.initializers.RandomNormal(stddev=0.02)


class Normed(keras.layers.Layer):
    """A layer, batch norm over the real rows, and a ReLU."""

    def __init__(self, layer: keras.Layer, negative_slope: float = 0.0) -> None:
        super().__init__()
        self.layer = layer
        self.norm = MaskedBatchNorm()
        self.negative_slope = negative_slope

    def build(self, x_shape: Any) -> None:
        self.layer.build(x_shape)
        self.norm.build(self.layer.compute_output_shape(x_shape))

    def call(self, x: tf.Tensor, real: tf.Tensor | None, training: bool) -> tf.Tensor:
        return tf.nn.leaky_relu(self.norm(self.layer(x), mask=real, training=training), self.negative_slope)


class Generator(keras.Model):
    """Noise and context to a float32 image, which runs from -1 to 1 if it is `bounded`."""

    def __init__(self, shape: list[int], width: int, bounded: bool) -> None:
        super().__init__()
        self.image_shape, self.bounded = shape, bounded
        levels = _levels(*shape[:2])
        channels = [width * 2 ** min(level, 3) for level in range(levels, 0, -1)]
        self.seed_shape = [-(-size // 2**levels) for size in shape[:2]] + channels[:1]
        self.dense = [
            Normed(keras.layers.Dense(units, kernel_initializer=_small_normal(), use_bias=False))
            for units in (8 * width, math.prod(self.seed_shape))
        ]
        self.ups = [
            Normed(Doubling(filters, kernel_initializer=_small_normal(), use_bias=False))
            for filters in channels[1:]
        ]
        self.last = Doubling(shape[2], kernel_initializer=_small_normal())

    def call(self, x: tf.Tensor, real: tf.Tensor | None = None, training: bool = False) -> tf.Tensor:
        for layer in self.dense:
            x = layer(x, real=real, training=training)
        x = tf.reshape(x, [-1, *self.seed_shape])
        for layer in self.ups:
            x = layer(x, real=real, training=training)
        images = tf.cast(self.last(x)[:, : self.image_shape[0], : self.image_shape[1]], tf.float32)
        return tf.tanh(images) if self.bounded else images


class Discriminator(keras.Model):
    """An image and its scaled condition to float32 logits: `[rows]` that it is real, and `[rows, classes]`."""

    def __init__(self, shape: list[int], width: int, classes: int) -> None:
        super().__init__()
        self.join = JoinCondition()
        self.first = Halving(width, kernel_initializer=_small_normal())
        self.downs = [
            Normed(
                Halving(width * 2 ** min(level, 3), kernel_initializer=_small_normal(), use_bias=False), 0.2
            )
            for level in range(1, _levels(*shape[:2]))
        ]
        self.dense = Normed(
            keras.layers.Dense(8 * width, kernel_initializer=_small_normal(), use_bias=False), 0.2
        )
        self.heads = keras.layers.Dense(1 + classes, kernel_initializer=_small_normal(), dtype="float32")

    def call(
        self, x: tf.Tensor, condition: tf.Tensor, real: tf.Tensor | None = None, training: bool = False
    ) -> Any:
        x = tf.nn.leaky_relu(self.first(self.join(x, condition)), 0.2)
        for layer in self.downs:
            x = layer(x, real=real, training=training)
        x = tf.concat([tf.reshape(x, [-1, math.prod(x.shape[1:])]), condition], 1)
        logits = self.heads(self.dense(x, real=real, training=training))
        return logits[:, 0], logits[:, 1:]


class ACGAN(Model):
    """Three updates: the discriminator's, the generator's and, in the generator's substep, the classes'.

    In the last, the discriminator learns classes from real images only and the generator from its own. If
    the discriminator learnt from fakes too, the two could agree on marks that are no part of the data. Without a
    label that update is left out.

    A condition is not guessed as a class is. The discriminator is shown it, and judges whether the image fits it.
    """

    def __init__(self, spec: DataSpec, options: Mapping[str, Any]) -> None:
        self.spec, self.options = spec, options
        self._coder = gan_coder(spec, options)
        self.noisy_typicality = self._coder.uses_noise
        generator = Generator(spec.network_shape, options["width"], bounded=spec.columns is None)
        discriminator = Discriminator(spec.network_shape, options["width"], len(spec.classes))
        fakes = generator(tf.zeros([1, self.latent_size + spec.context_size]))
        discriminator(fakes, tf.zeros([1, spec.context_size - len(spec.classes)]))
        slow, fast = options["discriminator_learning_rate"], options["learning_rate"]
        updates = {
            "discriminator": Update(DISCRIMINATOR, self.adam(slow, 0.5), {DISCRIMINATOR: "discriminator"}),
            "generator": Update(GENERATOR, self.adam(fast, 0.5), {GENERATOR: "generator"}),
        }
        if spec.label is not None:
            losses = {DISCRIMINATOR: "class_of_real", GENERATOR: "class_of_fake"}
            updates["classification"] = Update(GENERATOR, self.adam(slow, 0.5), losses)
        super().__init__(generator, discriminator, updates)

    def losses(self, batch: Batch, noise: Noise, substep: str) -> Mapping[str, tf.Tensor]:
        real, context, smoothing = batch["row_mask"], self.context_of(batch), self.options["label_smoothing"]
        classes, condition = self._parts_of(context)
        both = (self._images(batch, noise), self._generate(noise, context, real, training=True))
        # One pass for both. Normalised apart, fakes could be brighter or noisier without the discriminator
        # seeing it.
        images = tf.concat([self._jitter(half, noise) for half in both], 0)
        logits, class_logits = self.discriminator(
            images, tf.concat([condition, condition], 0), real=tf.concat([real, real], 0), training=True
        )
        real_logit, fake_logit = tf.split(logits, 2)
        losses = {}
        if DISCRIMINATOR in roles(substep):
            # Only real targets are smoothed: one above 0 would reward fakes where there is no data.
            losses["discriminator"] = _logistic(real_logit, 1 - smoothing) + _logistic(fake_logit, 0)
        if GENERATOR in roles(substep):
            losses["generator"] = _logistic(fake_logit, 1)
        if GENERATOR in roles(substep) and self.spec.label is not None:
            targets = classes * (1 - smoothing) + smoothing / classes.shape[1]
            for name, half in zip(("class_of_real", "class_of_fake"), tf.split(class_logits, 2)):
                losses[name] = tf.nn.softmax_cross_entropy_with_logits(targets, half)
        return losses

    def sample(self, noise: Noise, context: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        return self.to_records(self._coder.decode(self._generate(noise, context, None, training=False)))

    def metrics(self, batch: Batch, noise: Noise) -> Mapping[str, tf.Tensor]:
        if self.spec.label is None:
            return {}
        context = self.context_of(batch)
        classes, condition = self._parts_of(context)
        fakes = self._generate(noise, context, None, training=False)
        metrics = {}
        for name, images in (("real", self._images(batch, noise)), ("fake", fakes)):
            _, class_logits = self.discriminator(images, condition)
            guesses = tf.one_hot(tf.argmax(class_logits, 1), classes.shape[1])
            metrics[f"class_accuracy_{name}"] = tf.reduce_sum(guesses * classes, 1)
        return metrics

    def typicality(self, batch: Batch, noise: Noise) -> tf.Tensor:
        _, condition = self._parts_of(self.context_of(batch))
        return self.discriminator(self._images(batch, noise), condition)[0]

    def _parts_of(self, context: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The one-hot classes and the scaled condition. Either may have no columns."""
        return context[:, : len(self.spec.classes)], context[:, len(self.spec.classes) :]

    def _images(self, batch: Batch, noise: Noise) -> tf.Tensor:
        return self._coder.encode(self.from_records(batch[self.spec.field]), noise)[0]

    def _generate(
        self, noise: Noise, context: tf.Tensor, real: tf.Tensor | None, training: bool
    ) -> tf.Tensor:
        return self.fakes_from(
            noise,
            lambda latent: self.generator(tf.concat([latent, context], 1), real=real, training=training),
        )

    def _jitter(self, images: tf.Tensor, noise: Noise) -> tf.Tensor:
        """Fakes are jittered like real images, so that the generator does not learn the jitter."""
        if contrast := self.options["contrast"]:
            mean = tf.reduce_mean(images, [1, 2], keepdims=True)
            images = mean + (images - mean) * noise.uniform([1, 1, 1], 1 - contrast, 1 + contrast)
        if brightness := self.options["brightness"]:
            images += noise.uniform([1, 1, 1], -2 * brightness, 2 * brightness)
        return images


def _logistic(logits: tf.Tensor, target: float) -> tf.Tensor:
    return tf.nn.sigmoid_cross_entropy_with_logits(target * tf.ones_like(logits), logits)
