"""What the built-in models share: labels, masks, noise, optimizers and pictures."""

import abc
import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from datapipe.training.builtin.data.data_spec import DataSpec
from datapipe.training.builtin.data.pictures import picture
from datapipe.training.noise import Noise
from datapipe.training.objective import Batch, Objective


class Model(Objective):
    """An objective that can also be sampled from and scored."""

    subject: DataSpec
    options: Mapping[str, Any]

    @abc.abstractmethod
    def sample(self, noise: Noise, classes: tf.Tensor, real: tf.Tensor | None) -> tf.Tensor:
        """`float32` records in the data's own units, or base ids where `real`, `[rows, length]`, is true.

        `classes` is one-hot, `[rows, classes]`; without a label it has no columns.
        """

    @abc.abstractmethod
    def scores(self, batch: Batch, noise: Noise) -> Mapping[str, tf.Tensor]:
        """What `evaluate` reports: by name, `[rows]` means over each row's positions."""

    def prepare(self, examples: np.ndarray) -> None:
        """Sets the weights that are measured on some of the training records, not learnt."""

    def positions(self, batch: Batch) -> tf.Tensor:
        if self.subject.dna:
            return tf.reduce_sum(tf.cast(self.real_bases(batch), tf.float32), 1)
        return super().positions(batch)

    def real_bases(self, batch: Batch) -> tf.Tensor:
        """`bool [rows, length]`: false on padding, whose id is 0, and on filler rows."""
        return (tf.cast(batch[self.subject.field], tf.int32) > 0) & batch["row_mask"][:, None]

    def classes(self, batch: Batch) -> tf.Tensor:
        """`float32 [rows, classes]`, one-hot."""
        subject = self.subject
        if subject.label is None:
            return tf.zeros([tf.shape(batch["row_mask"])[0], 0])
        labels = tf.cast(batch[subject.label], tf.int64)
        if math.prod(labels.shape[1:]) > 1:
            labels = tf.argmax(labels, 1)
        return tf.cast(tf.reshape(labels, [-1, 1]) == tf.constant(subject.classes, tf.int64), tf.float32)

    def from_records(self, records: Any) -> tf.Tensor:
        """Records that are not DNA, as `[rows, height, width, channels]` or else as `[rows, values]`."""
        if self.subject.channels_first:
            return tf.transpose(records, [0, 2, 3, 1])
        return tf.reshape(records, [-1, *(self.subject.image_shape or [math.prod(self.subject.sizes)])])

    def to_records(self, values: tf.Tensor) -> tf.Tensor:
        """The inverse of `from_records`."""
        if self.subject.channels_first:
            return tf.transpose(values, [0, 3, 1, 2])
        return tf.reshape(values, [-1, *self.subject.sizes])

    def latent(self, noise: Noise, shape: Sequence[int]) -> tf.Tensor:
        """A GAN's input noise: standard normal, or uniform from -1 to 1."""
        return noise.normal(shape) if self.options["noise"] == "normal" else noise.uniform(shape, -1.0, 1.0)

    def adam(self, learning_rate: float, beta_1: float, beta_2: float = 0.999) -> keras.optimizers.Optimizer:
        clip = self.options["clip_norm"] or None
        return keras.optimizers.Adam(learning_rate, beta_1, beta_2, global_clipnorm=clip)

    def preview(self) -> tf.Tensor | None:
        subject = self.subject
        columns = min(len(subject.classes), 16) or 8
        rows = tf.range(8 * columns)
        classes = tf.one_hot(rows % columns, len(subject.classes))
        real = (
            tf.ones([8 * columns, min(int(np.median(subject.lengths)), 256)], tf.bool)
            if subject.dna
            else None
        )
        samples = self.sample(Noise([self.options["seed"], -2], rows), classes, real)
        return tf.constant(picture(samples.numpy(), subject, columns))
