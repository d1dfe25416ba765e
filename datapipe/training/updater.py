"""One update's optimizer across replicas: loss scaling, clipping after the sum, and skipping together."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from datapipe.training.objective import Update

INITIAL_SCALE = 2.0**15
MAX_SCALE = 2.0**24
GROWTH_INTERVAL = 1000


class Updater:
    """Applies an `Update`. Make it under the strategy's scope.

    Attributes:
        weights: Those that the update changes, in the order of its flat gradient.
        scale: What the loss is multiplied by. When `dynamic`, it halves after an overflow and doubles after
            `GROWTH_INTERVAL` updates without one.
        skipped: How many updates in a row were skipped.
    """

    def __init__(self, update: Update, networks: Mapping[str, keras.Layer], dynamic: bool) -> None:
        self.optimizer = update.optimizer
        self.weights = [weight for role in update.losses for weight in networks[role].trainable_weights]
        self.scale = tf.Variable(INITIAL_SCALE if dynamic else 1.0, trainable=False)
        self.skipped = tf.Variable(0, dtype=tf.int64, trainable=False)
        self._since_change = tf.Variable(0, dtype=tf.int64, trainable=False)
        self._dynamic = dynamic
        if not self.optimizer.built:
            self.optimizer.build(self.weights)

    def state(self) -> dict[str, Any]:
        """The variables that a checkpoint must hold, by name."""
        state = {"scale": self.scale, "skipped": self.skipped, "since_change": self._since_change}
        for index, variable in enumerate(self.optimizer_state()):
            state[f"optimizer/{index}"] = variable
        return state

    def optimizer_state(self) -> list[keras.Variable]:
        """All but the learning rate, so that a run that diverged can go on with a lower one."""
        learning_rate = self.optimizer.learning_rate
        return [variable for variable in self.optimizer.variables if variable is not learning_rate]

    def step(self, gradient: tf.Tensor) -> None:
        """Changes the weights. Call it on each replica, with its share of the flat, unscaled gradient."""
        optimizer = self.optimizer
        context = tf.distribute.get_replica_context()
        clips = optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue
        if clips and context.num_replicas_in_sync > 1:
            # Keras clips on each replica and then sums. With the whole gradient on the first replica and
            # zeros on the others, that is clipping after the sum.
            # The copy gives the tensor a device, which a sum over workers asks for.
            total = context.all_reduce(tf.distribute.ReduceOp.SUM, tf.identity(gradient))
            gradient = total * tf.cast(tf.equal(context.replica_id_in_sync_group, 0), total.dtype)
        pieces = tf.split(gradient, [weight.shape.num_elements() for weight in self.weights])
        gradients = [tf.reshape(piece, weight.shape) for piece, weight in zip(pieces, self.weights)]
        optimizer.apply(gradients, self.weights)

    def record(self, applied: tf.Tensor, overflowed: tf.Tensor) -> None:
        """Counts an update and adapts the loss scale. A substep of filler rows is neither of the two."""
        zero = tf.zeros((), tf.int64)
        self.skipped.assign(tf.where(applied, zero, self.skipped + tf.cast(overflowed, tf.int64)))
        if not self._dynamic:
            return
        since_change = self._since_change + tf.cast(applied, tf.int64)
        grow = since_change >= GROWTH_INTERVAL
        factor = tf.where(overflowed, 0.5, tf.where(grow, 2.0, 1.0))
        self.scale.assign(tf.clip_by_value(self.scale * factor, 1 / MAX_SCALE, MAX_SCALE))
        self._since_change.assign(tf.where(overflowed | grow, zero, since_change))
