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
        scale: What the loss is multiplied by. When `dynamic`, it halves after an overflow and doubles after
            `GROWTH_INTERVAL` updates without one.
        skipped: How many updates in a row were skipped.
    """

    def __init__(self, update: Update, networks: Mapping[str, keras.Layer], dynamic: bool) -> None:
        self.update = update
        self.weights = [weight for role in update.losses for weight in networks[role].trainable_weights]
        self.scale = tf.Variable(INITIAL_SCALE if dynamic else 1.0, trainable=False)
        self.skipped = tf.Variable(0, dtype=tf.int64, trainable=False)
        self._since_change = tf.Variable(0, dtype=tf.int64, trainable=False)
        self._dynamic = dynamic
        if not update.optimizer.built:
            update.optimizer.build(self.weights)

    def state(self) -> dict[str, Any]:
        """The variables that a checkpoint must hold, by name."""
        optimizer = self.update.optimizer
        # Without the learning rate, so that a run that diverged can go on with a lower one.
        kept = [variable for variable in optimizer.variables if variable is not optimizer.learning_rate]
        slots = {f"optimizer/{place}": variable for place, variable in enumerate(kept)}
        return {"scale": self.scale, "skipped": self.skipped, "since_change": self._since_change, **slots}

    def apply(self, strategy: tf.distribute.Strategy, gradient: Any, finite: tf.Tensor) -> None:
        """Updates the weights if `finite`, which must be the same everywhere. Call it across replicas.

        Args:
            strategy: The trainer's.
            gradient: Each replica's share of the unscaled gradient, as one flat vector.
            finite: Whether the loss and the gradient were finite on every replica.
        """

        def step() -> None:
            strategy.run(self._step_on_replica, args=(gradient,))

        run_if(finite, step)
        self.skipped.assign(tf.where(finite, tf.zeros((), tf.int64), self.skipped + 1))
        if self._dynamic:
            grow = self._since_change + 1 >= GROWTH_INTERVAL
            factor = tf.where(finite, tf.where(grow, 2.0, 1.0), 0.5)
            self.scale.assign(tf.clip_by_value(self.scale * factor, 1 / MAX_SCALE, MAX_SCALE))
            self._since_change.assign(
                tf.where(finite & ~grow, self._since_change + 1, tf.zeros((), tf.int64))
            )

    def _step_on_replica(self, gradient: tf.Tensor) -> None:
        optimizer = self.update.optimizer
        context = tf.distribute.get_replica_context()
        if context.num_replicas_in_sync > 1 and (
            optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue
        ):
            # Keras clips on each replica and then sums. With the whole gradient on the first replica and
            # zeros on the others, that is clipping after the sum.
            # The copy gives the tensor a device, which a sum over workers asks for.
            total = context.all_reduce(tf.distribute.ReduceOp.SUM, tf.identity(gradient))
            gradient = total * tf.cast(tf.equal(context.replica_id_in_sync_group, 0), total.dtype)
        pieces = tf.split(gradient, [weight.shape.num_elements() for weight in self.weights])
        optimizer.apply([tf.reshape(p, w.shape) for p, w in zip(pieces, self.weights)], self.weights)


def run_if(condition: tf.Tensor, action: Any) -> None:
    """Runs `action`, for its effects on variables, if the scalar `condition` is true."""

    def act() -> bool:
        action()
        return True

    tf.cond(condition, act, lambda: False)
