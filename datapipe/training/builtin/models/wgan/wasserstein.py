"""The losses of a Wasserstein GAN with a gradient penalty, whatever its networks."""

import abc
from collections.abc import Mapping

import keras
import tensorflow as tf

from datapipe.training.builtin.models.model import Model
from datapipe.training.noise import Noise
from datapipe.training.objective import Batch, Update
from datapipe.training.schedule import DISCRIMINATOR, GENERATOR, roles


class WGAN(Model):
    """A subclass gives the networks, and says how records and fakes are shown to the critic.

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

    @abc.abstractmethod
    def encode(self, batch: Batch, noise: Noise) -> tf.Tensor:
        """The batch's records as the critic sees them."""

    @abc.abstractmethod
    def generate(self, noise: Noise, context: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        """Fakes as the critic sees them."""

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
