"""An affine-coupling flow for vectors, images and DNA."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from datapipe.training.builtin.data.data_spec import DataSpec
from datapipe.training.builtin.models.couplings import CouplingStack, sum_rows
from datapipe.training.builtin.models.dequantize import Bases, Levels, Numbers, normal_log_density
from datapipe.training.builtin.models.model import Model
from datapipe.training.layers.masks import zero_padding
from datapipe.training.noise import Noise
from datapipe.training.objective import Batch, Update
from datapipe.training.schedule import GENERATOR

_MAX_LEVELS = 256


class Flow(Model):
    """Trained by maximum likelihood. Its loss is in bits for each value of a record, or for each base."""

    def __init__(self, subject: DataSpec, options: Mapping[str, Any]) -> None:
        self.subject, self.options = subject, options
        self._coder: Bases | Numbers
        if subject.dna:
            self._coder = Bases(subject.base_counts)
        elif subject.whole_numbers and subject.high - subject.low < _MAX_LEVELS:
            self._coder = Levels(subject.low, subject.high)
        else:
            self._coder = Numbers(subject.whole_numbers)
        self._shape: list[Any] = (
            [None, 2] if subject.dna else subject.image_shape or [math.prod(subject.sizes)]
        )
        stack = CouplingStack(self._shape, options["depth"], options["width"], options["dropout"])
        stack(tf.zeros([1, *[size or 8 for size in self._shape]]), tf.zeros([1, len(subject.classes)]))
        update = Update(GENERATOR, self.adam(options["learning_rate"], 0.9), {GENERATOR: "bits_per_dim"})
        super().__init__(stack, None, {"likelihood": update})

    def prepare(self, examples: np.ndarray) -> None:
        if self.subject.dna:
            return
        noise = Noise([self.options["seed"], -3], np.arange(len(examples)))
        x = self._coder.encode(self.from_records(examples), noise)[0].numpy().astype(np.float64)
        deviation = x.std(0)
        self.generator.mean.assign(x.mean(0))
        # A constant has no scale of its own, and its density has no bound.
        self.generator.deviation.assign(np.where(deviation > 0, deviation, 0.01 * (deviation.max() or 1)))

    def losses(self, batch: Batch, noise: Noise, substep: str) -> Mapping[str, tf.Tensor]:
        return {"bits_per_dim": self._bits(batch, noise, training=True)}

    def scores(self, batch: Batch, noise: Noise) -> Mapping[str, tf.Tensor]:
        return {"bits_per_dim": self._bits(batch, noise, training=False)}

    def sample(self, noise: Noise, classes: tf.Tensor, real: tf.Tensor | None) -> tf.Tensor:
        z = noise.normal(self._shape if real is None else [real.shape[1], 2])
        values = self._coder.decode(self.generator.invert(z, classes, real))
        return self.to_records(values) if real is None else zero_padding(values, real)

    def _bits(self, batch: Batch, noise: Noise, training: bool) -> tf.Tensor:
        values = batch[self.subject.field]
        if self.subject.dna:
            real, dimensions = self.real_bases(batch), tf.maximum(self.positions(batch), 1)
        else:
            real, dimensions = batch["row_mask"], math.prod(self._shape)
            values = self.from_records(values)
        x, terms = self._coder.encode(values, noise)
        z, log_determinant = self.generator(
            zero_padding(x, real), self.classes(batch), real=real, training=training
        )
        nats = sum_rows(normal_log_density(z) + terms, real) + log_determinant
        return -nats / (dimensions * math.log(2))
