"""The variables of a training run, and the parts of a step that read and change them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from datapipe.training.gradients import SubstepInputs, SubstepOutputs, compute_gradients
from datapipe.training.objective import Batch, Objective, layers_of, networks_of, row_weights
from datapipe.training.schedule import Schedule
from datapipe.training.updater import Updater
from datapipe.training.variable_paths import weights_by_name

SUM = tf.distribute.ReduceOp.SUM


class SubstepLosses(NamedTuple):
    """The mean losses of a substep, and the number of real positions that they are the means of."""

    means: Mapping[str, tf.Tensor]
    positions: tf.Tensor


class StepParts:
    """Gradients, updates and averaging, for `step_programs` to put together. Make it in the strategy's scope.

    Attributes:
        updaters: By the name of their update.
        averages: Each float weight of the generator, with its Polyak average.
    """

    def __init__(self, objective: Objective, schedule: Schedule, seed: int, average_decay: float) -> None:
        self.substeps = schedule.substeps
        self._objective = objective
        self._networks = networks_of(objective)
        self._seed = seed
        self._average_decay = average_decay
        float16 = any(layer.compute_dtype == "float16" for layer in layers_of(objective))
        self.updaters = {
            name: Updater(update, self._networks, dynamic=float16)
            for name, update in objective.updates.items()
        }
        self.step = tf.Variable(0, dtype=tf.int64, trainable=False)
        self._bad_steps = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.averages = [
            (weight, tf.Variable(weight.numpy(), trainable=False))
            for weight in objective.generator.weights
            if tf.as_dtype(weight.dtype).is_floating
        ]

    def state(self) -> dict[str, Any]:
        """Every variable, by its name in a checkpoint."""
        state = {"step": self.step, "bad_steps": self._bad_steps, **weights_by_name(self._networks)}
        indexes = {id(weight): index for index, weight in enumerate(self._objective.generator.weights)}
        for weight, average in self.averages:
            state[f"average/{indexes[id(weight)]}"] = average
        for name, updater in self.updaters.items():
            for key, variable in updater.state().items():
                state[f"updates/{name}/{key}"] = variable
        return state

    def gradients(self, substep: str, batch: Batch, index: tf.Tensor, *, xla: bool = False) -> SubstepOutputs:
        """Runs substep number `index` on its rows of a replica's batch. Call it on each replica."""
        context = tf.distribute.get_replica_context()
        count = len(self.substeps)
        rows = {
            key: tf.gather(value, index + count * tf.range(value.shape[0] // count))
            for key, value in batch.items()
        }
        inputs = SubstepInputs(
            batch=rows,
            weights={
                role: [tf.convert_to_tensor(weight) for weight in network.weights]
                for role, network in self._networks.items()
            },
            scales={name: tf.convert_to_tensor(updater.scale) for name, updater in self.updaters.items()},
            positions=context.all_reduce(SUM, tf.reduce_sum(row_weights(self._objective, rows))),
            seed=tf.stack([tf.constant(self._seed, tf.int64), self.step, tf.cast(index, tf.int64)]),
            replica=tf.cast(context.replica_id_in_sync_group, tf.int32),
        )
        compute = functools.partial(compute_gradients, self._objective, substep, context.num_replicas_in_sync)
        if xla:
            compute = tf.function(compute, autograph=False, jit_compile=True)
        return compute(inputs)

    def apply(
        self,
        outputs: SubstepOutputs,
        sum_replicas: Callable[[Any], tf.Tensor],
        update_if: Callable[[tf.Tensor, Updater, Any], None],
    ) -> SubstepLosses:
        """Applies a substep's gradients and statistics, unless they are not finite on some replica.

        Args:
            outputs: Of `gradients`.
            sum_replicas: Sums one of the outputs over the replicas.
            update_if: Given a condition, an updater and its gradient, takes a step if the condition holds.
        """
        shares = (outputs.losses, outputs.faults, outputs.statistics, outputs.positions)
        losses, faults, statistics, positions = tf.nest.map_structure(sum_replicas, shares)
        # A slice of nothing but filler must not even move the optimizer's momentum.
        has_rows = positions > 0
        for name, updater in self.updaters.items():
            if name in faults:
                finite = tf.equal(faults[name], 0)
                update_if(has_rows & finite, updater, outputs.gradients[name])
                updater.record(applied=has_rows & finite, overflowed=has_rows & ~finite)
        sound = has_rows & tf.equal(sum(faults.values()), 0)
        for role, moved in statistics.items():
            weights = self._networks[role].weights
            for index, value in moved.items():
                weights[index].assign(tf.where(sound, value, weights[index]))
        return SubstepLosses(losses, positions)

    def finish(self, results: Sequence[SubstepLosses]) -> dict[str, tf.Tensor]:
        """Moves the averages and the step. Returns each loss's mean over the substeps that gave it."""
        means = {}
        for name in sorted({name for result in results for name in result.means}):
            parts = [result for result in results if name in result.means]
            total = sum(part.means[name] * part.positions for part in parts)
            means[name] = tf.math.divide_no_nan(total, sum(part.positions for part in parts))
        followed = {loss for update in self._objective.updates.values() for loss in update.losses.values()}
        finite = tf.math.is_finite(sum(mean for name, mean in means.items() if name in followed))
        self._bad_steps.assign(tf.where(finite, tf.zeros((), tf.int64), self._bad_steps + 1))

        done = tf.cast(self.step, tf.float32)
        decay = tf.minimum(self._average_decay, done / (done + 9))
        for weight, average in self.averages:
            current = tf.convert_to_tensor(weight)
            average.assign(current + tf.cast(decay, current.dtype) * (average - current))
        self.step.assign_add(1)
        return means
