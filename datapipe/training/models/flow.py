"""A coupling flow for vectors, images, signals and DNA.

`Numbers`, `Levels` and `Bases` turn stored values into the real numbers that a flow models, and back. Their `encode`
returns, beside the real values, a term in nats for each of them. Added to the flow's log density, these terms give
the log density of floats in their own units, or a lower bound on the log probability of whole numbers and bases.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from datapipe.training.data.preprocessor import Preprocessor, in_parts
from datapipe.training.data.spec import SEQUENCE, DataSpec
from datapipe.training.layers.masking import zero_padding
from datapipe.training.models.couplings import CouplingStack, sum_rows
from datapipe.training.models.model import Model
from datapipe.training.noise import Noise, normal_log_density
from datapipe.training.objective import Batch, Update
from datapipe.training.schedule import GENERATOR

_PREPARING_NOISE = -3
# A spline flow's learning rate is divided by `1 + step / this`. It does not depend on the last step, so a run
# that is taken further is the run that was asked to go so far at once.
_DECAY_STEPS = 1000


class Numbers:
    """Floats as they are, or whole numbers with uniform noise from 0 to 1 added."""

    def __init__(self, whole_numbers: bool) -> None:
        self._whole_numbers = self.uses_noise = whole_numbers

    def encode(self, values: tf.Tensor, noise: Noise) -> tuple[tf.Tensor, tf.Tensor]:
        values = tf.cast(values, tf.float32)
        if self._whole_numbers:
            values += noise.uniform(values.shape[1:])
        return values, tf.zeros_like(values)

    def decode(self, x: tf.Tensor) -> tf.Tensor:
        return tf.floor(x) if self._whole_numbers else x


class Levels(Numbers):
    """Whole numbers of a narrow range, such as pixels: dequantised, and stretched over the line by a logit.

    Beyond the range the logit goes on straight, so that a held-out value there has a finite cost.
    """

    _MARGIN = 0.01

    def __init__(self, low: float, high: float) -> None:
        super().__init__(whole_numbers=True)
        self._low, self._high = low, high
        self._step = (1 - 2 * self._MARGIN) / (high - low + 1)

    def encode(self, values: tf.Tensor, noise: Noise) -> tuple[tf.Tensor, tf.Tensor]:
        above, _ = super().encode(tf.cast(values, tf.float32) - self._low, noise)
        unit = self._MARGIN + above * self._step
        inside = tf.clip_by_value(unit, self._MARGIN, 1 - self._MARGIN)
        slope = 1 / (inside * (1 - inside))
        return tf.math.log(inside / (1 - inside)) + (unit - inside) * slope, tf.math.log(slope * self._step)

    def decode(self, x: tf.Tensor) -> tf.Tensor:
        values = self._low + tf.floor((tf.sigmoid(x) - self._MARGIN) / self._step)
        return tf.clip_by_value(values, self._low, self._high)


class Bases:
    """Each base as a point of the plane, `[rows, length, 2]`.

    The unit square is cut into a rectangle for each letter whose area is that letter's frequency: purines on
    the left, pyrimidines on the right and N between them. A base becomes a uniform point of its rectangle,
    sent through the normal quantile function. So a flow that does nothing scores the entropy of the base
    composition, which is at most 2 bits without Ns, and whatever it learns is a gain on that.
    """

    uses_noise = True
    _RAREST = 1e-5

    def __init__(self, counts: Sequence[int]) -> None:
        shares = np.maximum(np.array(counts) / max(sum(counts), 1), self._RAREST)
        a, c, g, t, n = shares / shares.sum()
        self._has_n = counts[4] > 0
        self._cuts = (a + g, a + g + n, a / (a + g), c / (c + t))
        left, right, a_top, c_top = self._cuts
        # By base id, from padding to N: where its rectangle starts and ends on each axis.
        self._starts = np.array([[0, 0], [0, 0], [right, 0], [0, a_top], [right, c_top], [left, 0]], "f4")
        self._ends = np.array([[1, 1], [left, a_top], [1, c_top], [left, 1], [1, 1], [right, 1]], "f4")

    def encode(self, values: tf.Tensor, noise: Noise) -> tuple[tf.Tensor, tf.Tensor]:
        ids = tf.cast(values, tf.int32)
        sides = tf.gather(self._ends - self._starts, ids)
        unit = tf.gather(self._starts, ids) + sides * noise.uniform([ids.shape[1], 2])
        x = tf.math.ndtri(tf.clip_by_value(unit, 2.0**-24, 1 - 2.0**-24))
        return x, tf.math.log(sides) - normal_log_density(x)

    def decode(self, x: tf.Tensor) -> tf.Tensor:
        across, up = tf.unstack(0.5 * tf.math.erfc(-x / math.sqrt(2)), axis=-1)
        left, right, a_top, c_top = self._cuts
        ids = tf.where(across < left, tf.where(up < a_top, 1, 3), tf.where(up < c_top, 2, 4))
        return tf.where((across >= left) & (across < right) & self._has_n, 5, ids)


class Flow(Model):
    """Trained by maximum likelihood. Its loss is in bits for each value of a record, or for each base."""

    def __init__(self, spec: DataSpec, options: Mapping[str, Any]) -> None:
        self.spec, self.options = spec, options
        self._coder = _coder_of(spec)
        self.noisy_typicality = self._coder.uses_noise
        self._shape = [None, 2] if spec.dna else spec.network_shape
        kind, rate = options["coupling"], options["learning_rate"]
        scale_by_context = spec.condition is not None or (kind != "affine" and spec.label is not None)
        stack = CouplingStack(
            self._shape, kind, options["depth"], options["width"], options["dropout"], scale_by_context
        )
        stack(tf.zeros([1, *[size or 8 for size in self._shape]]), tf.zeros([1, spec.context_size]))
        if kind != "affine":
            rate = keras.optimizers.schedules.InverseTimeDecay(rate, _DECAY_STEPS, 1.0)
        update = Update(GENERATOR, self.adam(rate, 0.9), {GENERATOR: "bits_per_dim"})
        super().__init__(stack, None, {"likelihood": update})

    def prepare(self, examples: np.ndarray) -> None:
        if self.spec.layout == SEQUENCE:
            return
        parts = []
        for rows in in_parts(examples):
            noise = Noise([self.options["seed"], _PREPARING_NOISE], rows)
            parts.append(self._coder.encode(self.from_records(examples[rows]), noise)[0])
        x = np.concatenate(parts, dtype=np.float64)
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
