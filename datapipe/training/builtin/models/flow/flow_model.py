"""A coupling flow for vectors, images, signals and DNA."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from datapipe.training.builtin.data.data_spec import SEQUENCE, DataSpec
from datapipe.training.builtin.data.preprocessor import Preprocessor
from datapipe.training.builtin.models.flow.couplings import CouplingStack, sum_rows
from datapipe.training.builtin.models.flow.dequantize import Bases, Levels, Numbers
from datapipe.training.builtin.models.model import Model
from datapipe.training.layers.masking import zero_padding
from datapipe.training.noise import Noise, normal_log_density
from datapipe.training.objective import Batch, Update
from datapipe.training.schedule import GENERATOR

_PREPARING_NOISE = -3
# A spline flow's learning rate is divided by `1 + step / this`. It does not depend on the last step, so a run
# that is taken further is the run that was asked to go so far at once.
_DECAY_STEPS = 1000


class Flow(Model):
    """Trained by maximum likelihood. Its loss is in bits for each value of a record, or for each base."""

    def __init__(self, spec: DataSpec, options: Mapping[str, Any]) -> None:
        self.spec, self.options = spec, options
        self._coder = _coder_of(spec)
        self.noisy_typicality = self._coder.uses_noise
        self._shape = [None, 2] if spec.dna else spec.network_shape
        kind, rate = options["coupling"], options["learning_rate"]
        scale_by_context = spec.condition is not None or (kind == "spline" and spec.label is not None)
        stack = CouplingStack(
            self._shape, kind, options["depth"], options["width"], options["dropout"], scale_by_context
        )
        stack(tf.zeros([1, *[size or 8 for size in self._shape]]), tf.zeros([1, spec.context_size]))
        if kind == "spline":
            rate = keras.optimizers.schedules.InverseTimeDecay(rate, _DECAY_STEPS, 1.0)
        update = Update(GENERATOR, self.adam(rate, 0.9), {GENERATOR: "bits_per_dim"})
        super().__init__(stack, None, {"likelihood": update})

    def prepare(self, examples: np.ndarray) -> None:
        if self.spec.layout == SEQUENCE:
            return
        noise = Noise([self.options["seed"], _PREPARING_NOISE], np.arange(len(examples)))
        x = self._coder.encode(self.from_records(examples), noise)[0].numpy().astype(np.float64)
        deviation = x.std(0)
        self.generator.mean.assign(x.mean(0))
        # A constant has no scale of its own, and its density has no bound.
        self.generator.deviation.assign(np.where(deviation > 0, deviation, 0.01 * (deviation.max() or 1)))

    def losses(self, batch: Batch, noise: Noise, substep: str) -> Mapping[str, tf.Tensor]:
        return {"bits_per_dim": self._bits(batch, noise, training=True)}

    def metrics(self, batch: Batch, noise: Noise) -> Mapping[str, tf.Tensor]:
        return {"bits_per_dim": self._bits(batch, noise, training=False)}

    def typicality(self, batch: Batch, noise: Noise) -> tf.Tensor:
        return -self._bits(batch, noise, training=False)

    def sample(self, noise: Noise, context: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        shape = self._shape
        if self.spec.layout == SEQUENCE:
            shape = [keras.ops.shape(real)[1], shape[1]]
        values = self._coder.decode(self.generator.invert(noise.normal(shape), context, real))
        values = zero_padding(values, real)
        return values if self.spec.dna else self.to_records(values)

    def _bits(self, batch: Batch, noise: Noise, training: bool) -> tf.Tensor:
        values, real = batch[self.spec.field], self.real_of(batch)
        dimensions = tf.maximum(self.positions(batch), 1)
        if not self.spec.dna:
            values = self.from_records(values)
            dimensions *= math.prod(size or 1 for size in self._shape)
        x, terms = self._coder.encode(values, noise)
        z, log_determinant = self.generator(
            zero_padding(x, real), self.context_of(batch), real=real, training=training
        )
        nats = sum_rows(normal_log_density(z) + terms, real) + log_determinant
        return -nats / (dimensions * math.log(2))


def _coder_of(spec: DataSpec) -> Bases | Numbers | Preprocessor:
    if spec.dna:
        return Bases(spec.base_counts)
    if spec.columns is not None:
        return Preprocessor(spec.columns)
    return Levels(spec.low, spec.high) if spec.few_levels else Numbers(spec.whole_numbers)
