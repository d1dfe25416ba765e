"""What the built-in models share: labels, conditions, masks, optimizers, and drawing samples from a seed."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from datapipe.training.data.preprocessor import Preprocessor
from datapipe.training.data.spec import IMAGE, SEQUENCE, DataSpec, picture
from datapipe.training.noise import Noise
from datapipe.training.objective import Batch, Objective

_PREVIEW_ROWS = 8
_PREVIEW_LENGTH = 256
_PREVIEW_NOISE = -2
# Keeps these streams of noise apart from each other and from the training steps', which count from 0.
_SAMPLES, _LENGTHS, _CONDITIONS = -4, -5, -9


class Model(Objective):
    """An objective that can also be sampled from and scored.

    Its methods share two arguments. `context`, `float32 [rows, spec.context_size]`, is each row's one-hot class
    followed by its scaled condition. `real` is false on filler and padding: `[rows]`, or `[rows, length]` for
    sequences.

    Attributes:
        noisy_typicality: Whether `typicality` depends on its noise.
    """

    spec: DataSpec
    options: Mapping[str, Any]
    noisy_typicality = False

    @abc.abstractmethod
    def sample(self, noise: Noise, context: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        """Records of the field's own shape: base ids, or floats in the data's own units. Padding is 0."""

    @abc.abstractmethod
    def metrics(self, batch: Batch, noise: Noise) -> Mapping[str, tf.Tensor]:
        """What `evaluate` reports: by name, `[rows]` means over each row's positions."""

    @abc.abstractmethod
    def typicality(self, batch: Batch, noise: Noise) -> tf.Tensor:
        """What `score` reports: `[rows]` means over each row's positions, higher for more typical records."""

    def prepare(self, examples: np.ndarray) -> None:
        """Sets the weights that are measured on some of the training records, not learnt."""

    def positions(self, batch: Batch) -> tf.Tensor:
        if self.spec.layout == SEQUENCE:
            return tf.reduce_sum(tf.cast(self.real_of(batch), tf.float32), 1)
        return super().positions(batch)

    def real_of(self, batch: Batch) -> tf.Tensor:
        spec, real_rows = self.spec, batch["row_mask"]
        if spec.layout != SEQUENCE:
            return real_rows
        values = batch[spec.field]
        if spec.dna:
            return (tf.cast(values, tf.int32) > 0) & real_rows[:, None]
        lengths = batch[f"{spec.field}_length"] if spec.variable else values.shape[1]
        return tf.sequence_mask(tf.where(real_rows, lengths, 0), values.shape[1])

    def context_of(self, batch: Batch) -> tf.Tensor:
        spec = self.spec
        labels = conditions = None
        if spec.label is not None:
            labels = tf.cast(batch[spec.label], tf.int64)
            if math.prod(labels.shape[1:]) > 1:
                labels = tf.argmax(labels, 1)
        if spec.condition is not None:
            conditions = batch[spec.condition.field]
        context = self.context(batch["row_mask"].shape[0], labels, conditions)
        # The condition of a filler row is 0, which may be far outside the range of the real ones.
        return tf.where(batch["row_mask"][:, None], context, 0.0)

    def context(self, rows: Any, labels: tf.Tensor | None, conditions: tf.Tensor | None) -> tf.Tensor:
        """From `int64` labels, and conditions in their own units. Each is None if the model has none."""
        parts = [tf.zeros([rows, 0])]
        if labels is not None:
            matches = tf.reshape(labels, [-1, 1]) == tf.constant(self.spec.classes, tf.int64)
            parts.append(tf.cast(matches, tf.float32))
        if self.spec.condition is not None:
            parts.append(self.spec.condition.scaled(conditions))
        return tf.concat(parts, 1)

    def from_records(self, records: Any) -> tf.Tensor:
        """Records of numbers in `spec.network_shape`."""
        spec = self.spec
        if spec.layout == SEQUENCE:
            return tf.reshape(records, [-1, records.shape[1], spec.network_shape[1]])
        if spec.layout == IMAGE and spec.channels_first:
            return tf.transpose(records, [0, 2, 3, 1])
        return tf.reshape(records, [-1, *spec.network_shape])

    def to_records(self, values: tf.Tensor) -> tf.Tensor:
        """The inverse of `from_records`."""
        spec = self.spec
        if spec.variable:
            return tf.reshape(values, [*keras.ops.shape(values)[:2], *spec.sizes])
        if spec.layout == IMAGE and spec.channels_first:
            return tf.transpose(values, [0, 3, 1, 2])
        return tf.reshape(values, [-1, *spec.sizes])

    def latent(self, noise: Noise, shape: Sequence[Any]) -> tf.Tensor:
        """A GAN's input noise: standard normal, or uniform from -1 to 1."""
        return noise.normal(shape) if self.options["noise"] == "normal" else noise.uniform(shape, -1.0, 1.0)

    @property
    def latent_size(self) -> int:
        """The noise values that a GAN's generator gets for a vector or an image."""
        direct = math.prod(self.spec.sizes) if self.options["direct_noise"] else 0
        return direct + self.options["noise_size"]

    def fakes_from(self, noise: Noise, generator: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        """A GAN's vectors or images. `generator` takes `[rows, latent_size]`.

        With direct noise it corrects a noise value for each column, which it sees. So each column starts out
        spread as widely as its preprocessed values are, and the fakes fill all dimensions, as real records do.
        """
        latent = self.latent(noise, [self.latent_size])
        fakes = generator(latent)
        if scale := self.options["direct_noise"]:
            direct = latent[:, : math.prod(self.spec.sizes)]
            fakes += scale * tf.reshape(direct, [-1, *self.spec.network_shape])
        return fakes

    def adam(self, learning_rate: Any, beta_1: float, beta_2: float = 0.999) -> keras.optimizers.Optimizer:
        clip = self.options["clip_norm"] or None
        return keras.optimizers.Adam(learning_rate, beta_1, beta_2, global_clipnorm=clip)

    def preview(self) -> tf.Tensor | None:
        spec = self.spec
        columns = min(len(spec.classes), 16) or 8
        numbers = np.arange(_PREVIEW_ROWS * columns)
        labels = conditions = None
        if spec.label is not None:
            labels = tf.constant(np.array(spec.classes, np.int64)[numbers % columns])
        if spec.condition is not None:
            conditions = np.resize(spec.condition.examples, (len(numbers), spec.condition.size))
        real = tf.ones(len(numbers), tf.bool)
        if spec.layout == SEQUENCE:
            length = min(int(np.median(spec.lengths)), _PREVIEW_LENGTH) if spec.has_lengths else spec.sizes[0]
            real = tf.ones([len(numbers), length], tf.bool)
        noise = Noise([self.options["seed"], _PREVIEW_NOISE], numbers)
        samples = self.sample(noise, self.context(len(numbers), labels, conditions), real)
        return tf.constant(picture(samples.numpy(), spec, columns))


class PixelScale:
    """Maps a range of pixel values to the -1 to 1 of a generator's tanh, and back, as a `Preprocessor` would."""

    uses_noise = False

    def __init__(self, spec: DataSpec, pixel_range: Sequence[float] | None) -> None:
        low, high = pixel_range or (spec.low, spec.high)
        self._middle, self._radius = (high + low) / 2, (high - low) / 2 or 1.0
        self._whole_numbers = spec.whole_numbers

    def encode(self, pixels: tf.Tensor, noise: Noise) -> tuple[tf.Tensor, None]:
        return tf.clip_by_value((tf.cast(pixels, tf.float32) - self._middle) / self._radius, -1, 1), None

    def decode(self, unit: tf.Tensor) -> tf.Tensor:
        pixels = self._middle + self._radius * unit
        return tf.round(pixels) if self._whole_numbers else pixels


def gan_coder(spec: DataSpec, options: Mapping[str, Any]) -> Preprocessor | PixelScale:
    """What makes a GAN's records into the values that its networks work on, and its fakes into records."""
    return PixelScale(spec, options["pixel_range"]) if spec.columns is None else Preprocessor(spec.columns)


class SampleDrawer:
    """Sample number `n` depends on the seed, on `n`, and on its own label, condition and length; on no other sample.

    Its methods take `numbers`, an integer for each row, and `seed`, an integer or an integer scalar tensor.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._spec = model.spec

    def complete(self, numbers: tf.Tensor, seed: Any, given: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Adds those of `labels`, `conditions` and `lengths` that the model needs and `given` lacks.

        Classes come in turn. Conditions are those of training records of the class, and lengths are like theirs.
        """
        spec, inputs = self._spec, dict(given)
        if spec.label is not None and "labels" not in inputs:
            inputs["labels"] = tf.gather(tf.constant(spec.classes, tf.int64), numbers % len(spec.classes))
        if spec.condition is not None and "conditions" not in inputs:
            inputs["conditions"] = self._conditions(numbers, seed, inputs.get("labels"))
        if spec.has_lengths and "lengths" not in inputs:
            places = Noise([seed, _LENGTHS], numbers).uniform() * len(spec.lengths)
            inputs["lengths"] = tf.gather(tf.constant(spec.lengths, tf.int32), tf.cast(places, tf.int32))
        return inputs

    def draw(self, numbers: tf.Tensor, seed: Any, inputs: dict[str, tf.Tensor]) -> tf.Tensor:
        """Records in the field's dtype, padded with 0 to the longest. `inputs` is from `complete`."""
        spec, rows = self._spec, keras.ops.shape(numbers)[0]
        if spec.has_lengths:
            real = tf.sequence_mask(inputs["lengths"])
        else:
            real = tf.ones([rows, spec.sizes[0]] if spec.layout == SEQUENCE else [rows], tf.bool)
        context = self._model.context(rows, inputs.get("labels"), inputs.get("conditions"))
        return as_stored(self._model.sample(Noise([seed, _SAMPLES], numbers), context, real), spec)

    def _conditions(self, numbers: tf.Tensor, seed: Any, labels: tf.Tensor | None) -> tf.Tensor:
        condition = self._spec.condition
        assert condition is not None
        classes = tf.zeros_like(numbers, tf.int32)
        if labels is not None:
            classes = tf.searchsorted(tf.constant(self._spec.classes, tf.int64), labels)
        counts = np.array(condition.example_counts, np.int32)
        within = Noise([seed, _CONDITIONS], numbers).uniform() * tf.gather(counts.astype(np.float32), classes)
        places = tf.gather((np.cumsum(counts) - counts).astype(np.int32), classes) + tf.cast(within, tf.int32)
        return tf.gather(np.array(condition.examples, np.float32).reshape(-1, *condition.shape), places)


def as_stored(values: tf.Tensor, spec: DataSpec) -> tf.Tensor:
    """`values` in the field's dtype, clipped to what that can hold."""
    dtype = np.dtype(spec.dtype)
    values = tf.cast(values, tf.float64)
    if dtype.kind == "b":
        return values > 0.5
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    # The largest 64-bit integers round up as floats, past the limit.
    top = np.nextafter(float(limits.max), 0) if dtype.itemsize == 8 else float(limits.max)
    return tf.cast(tf.clip_by_value(values, np.float64(limits.min), np.float64(top)), dtype)
