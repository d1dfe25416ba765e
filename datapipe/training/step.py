"""What a training step is made of: gradients, updates, and the programs that run them.

A substep's gradients are a pure function, which XLA can compile on any device. `StepParts` holds the variables, and the
parts that read and change them. `OneProgram` joins those parts for a TPU, and `SeparatePrograms` for other devices.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from datapipe.errors import UsageError
from datapipe.training.checkpoints import weights_by_name
from datapipe.training.noise import Noise, activate
from datapipe.training.objective import (
    Batch,
    Objective,
    Update,
    layers_of,
    networks_of,
    row_weights,
    weighted_sum,
)
from datapipe.training.schedule import Schedule, roles

_INITIAL_SCALE = 2.0**15
_MAX_SCALE = 2.0**24
GROWTH_INTERVAL = 1000
_SUM = tf.distribute.ReduceOp.SUM


class SubstepInputs(NamedTuple):
    """All that one replica's substep depends on."""

    batch: Batch
    weights: Mapping[str, list[tf.Tensor]]  # by role, in the order of `network.weights`
    scales: Mapping[str, tf.Tensor]  # the loss scale, by update
    positions: tf.Tensor  # real positions in this substep, over all replicas
    seed: tf.Tensor  # int64: the run's seed, the step and the substep
    replica: tf.Tensor


class SubstepOutputs(NamedTuple):
    """One replica's shares, which sum over replicas to the values of the global slice."""

    losses: Mapping[str, tf.Tensor]
    gradients: Mapping[str, tf.Tensor]  # by update: flat and unscaled
    faults: Mapping[str, tf.Tensor]  # by update: 1.0 if its loss or gradient is not finite
    statistics: Mapping[str, Mapping[int, tf.Tensor]]  # new values, by role and index in `network.weights`
    positions: tf.Tensor


def _compute_gradients(
    objective: Objective, substep: str, replicas: int, inputs: SubstepInputs
) -> SubstepOutputs:
    """Runs the objective on given values of its weights, and changes no variable."""
    networks = networks_of(objective)
    updates = {name: update for name, update in objective.updates.items() if update.substep in roles(substep)}
    given: list[tf.Tensor] = []
    for role, network in networks.items():
        given += zip(network.weights, inputs.weights[role])
    values = {id(weight): value for weight, value in given}

    weights = row_weights(objective, inputs.batch)
    rows = weights.shape[0]
    noise = Noise(tf.unstack(inputs.seed), inputs.replica * rows + tf.range(rows))
    scope = keras.StatelessScope(given + _fresh_seeds(networks, inputs), collect_losses=True)
    with tf.GradientTape(persistent=True) as tape, scope, activate(noise):
        tape.watch([value for weight, value in given if weight.trainable])
        losses_by_row = objective.losses(inputs.batch, noise, substep)
        losses = _mean_losses(losses_by_row, weights / tf.maximum(inputs.positions, 1e-30))
        targets = {}
        for name, update in updates.items():
            for role, loss in update.losses.items():
                if loss not in losses:
                    raise UsageError(
                        f"The update {name!r} follows the loss {loss!r}, but a {substep} substep returned "
                        f"only {sorted(losses)}. Return it from losses()."
                    )
                penalties = sum(tf.cast(term, tf.float32) for term in networks[role].losses)
                targets[name, role] = (losses[loss] + penalties / replicas) * inputs.scales[name]

    gradients, faults = {}, {}
    for name, update in updates.items():
        pieces: list[tf.Tensor] = []
        for role, loss in update.losses.items():
            sources = [values[id(weight)] for weight in networks[role].trainable_weights]
            found = tape.gradient(targets[name, role], sources)
            if all(piece is None for piece in found):
                raise UsageError(
                    f"The loss {loss!r} does not depend on the {role}'s weights. Check the losses of the "
                    f"update {name!r}."
                )
            pieces += map(_flat_gradient, found, sources)
        gradients[name] = tf.concat(pieces, 0) / inputs.scales[name]
        # The square also catches a gradient so large that the sum over replicas or Adam would overflow.
        probe = tf.reduce_sum(tf.square(gradients[name]))
        probe += sum(losses[loss] for loss in update.losses.values())
        faults[name] = tf.cast(~tf.math.is_finite(probe), tf.float32)

    statistics: dict[str, dict[int, tf.Tensor]] = {role: {} for role in roles(substep)}
    for role, moved in statistics.items():
        for index, weight in enumerate(networks[role].weights):
            before, after = values[id(weight)], scope.get_current_value(weight)
            if after is not before and before.dtype.is_floating:
                moved[index] = after / replicas
    return SubstepOutputs(losses, gradients, faults, statistics, tf.reduce_sum(weights))


def _mean_losses(losses_by_row: Mapping[str, tf.Tensor], shares: tf.Tensor) -> dict[str, tf.Tensor]:
    for name, loss in losses_by_row.items():
        if loss.shape != shares.shape:
            raise UsageError(
                f"The loss {name!r} has shape {loss.shape}. Return one value for each of the "
                f"{shares.shape[0]} rows; the trainer takes the mean."
            )
    return {name: weighted_sum(loss, shares) for name, loss in losses_by_row.items()}


def _flat_gradient(gradient: tf.Tensor | tf.IndexedSlices | None, source: tf.Tensor) -> tf.Tensor:
    dense = tf.zeros_like(source) if gradient is None else tf.convert_to_tensor(gradient)
    return tf.reshape(dense, [-1])


def _fresh_seeds(networks: Mapping[str, keras.Layer], inputs: SubstepInputs) -> list[tuple[Any, tf.Tensor]]:
    """New states for Keras's seed generators, which would otherwise draw the same on every replica."""
    states = []
    for network in networks.values():
        others = {id(variable) for variable in network.weights + network.metrics_variables}
        states += [variable for variable in network.variables if id(variable) not in others]
    if not states:
        return []
    noise = Noise([*tf.unstack(inputs.seed), -1], inputs.replica[None])
    return [(state, tf.cast(noise.uniform([2], high=2.0**23)[0], state.dtype)) for state in states]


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
        self.scale = tf.Variable(_INITIAL_SCALE if dynamic else 1.0, trainable=False)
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
            total = context.all_reduce(_SUM, tf.identity(gradient))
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
        self.scale.assign(tf.clip_by_value(self.scale * factor, 1 / _MAX_SCALE, _MAX_SCALE))
        self._since_change.assign(tf.where(overflowed | grow, zero, since_change))


class SubstepLosses(NamedTuple):
    """The mean losses of a substep, and the number of real positions that they are the means of."""

    means: Mapping[str, tf.Tensor]
    positions: tf.Tensor


class StepParts:
    """Gradients, updates and averaging, for a program to put together. Make it in the strategy's scope.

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
            positions=context.all_reduce(_SUM, tf.reduce_sum(row_weights(self._objective, rows))),
            seed=tf.stack([tf.constant(self._seed, tf.int64), self.step, tf.cast(index, tf.int64)]),
            replica=tf.cast(context.replica_id_in_sync_group, tf.int32),
        )
        compute = functools.partial(
            _compute_gradients, self._objective, substep, context.num_replicas_in_sync
        )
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


class OneProgram:
    """Runs a whole step inside one `strategy.run`, so that the host decides and waits for nothing.

    `TPUStrategy` compiles whatever it runs, once for each shape of batch.
    """

    def __init__(self, parts: StepParts, strategy: tf.distribute.Strategy) -> None:
        self._parts = parts
        self._strategy = strategy
        self._run = _TracedByShape(self._run_on_replicas, strategy)

    def __call__(self, batch: Batch) -> dict[str, tf.Tensor]:
        return self._run(batch)

    def replica_step(self, batch: Batch) -> dict[str, tf.Tensor]:
        """The program: gradients, updates and averaging, on one replica's rows."""
        results: list[SubstepLosses] = []
        for substep, repeats in itertools.groupby(self._parts.substeps):
            first, count = len(results), len(list(repeats))
            if count == 1:
                results.append(self._substep(substep, batch, tf.constant(first)))
            else:
                results += self._loop(substep, batch, first, count)
        return self._parts.finish(results)

    def _run_on_replicas(self, batch: Batch) -> dict[str, tf.Tensor]:
        losses = self._strategy.run(self.replica_step, args=(batch,))
        return {name: self._strategy.experimental_local_results(loss)[0] for name, loss in losses.items()}

    def _substep(self, substep: str, batch: Batch, index: tf.Tensor) -> SubstepLosses:
        sum_replicas = functools.partial(tf.distribute.get_replica_context().all_reduce, _SUM)
        outputs = self._parts.gradients(substep, batch, index)
        return self._parts.apply(outputs, sum_replicas, _update_or_undo)

    def _loop(self, substep: str, batch: Batch, first: int, count: int) -> list[SubstepLosses]:
        """Substeps of one kind as a loop on the device, so that their code is compiled once."""
        names: list[str] = []

        def body(turn: tf.Tensor, table: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
            result = self._substep(substep, batch, first + turn)
            names[:] = result.means
            return turn + 1, table.write(turn, tf.stack([result.positions, *result.means.values()]))

        start = (tf.constant(0), tf.TensorArray(tf.float32, size=count))
        _, table = tf.while_loop(
            lambda turn, _: turn < count, body, start, parallel_iterations=1, maximum_iterations=count
        )
        results = []
        for row in tf.unstack(tf.ensure_shape(table.stack(), [count, 1 + len(names)])):
            positions, *means = tf.unstack(row)
            results.append(SubstepLosses(dict(zip(names, means)), positions))
        return results


def _update_or_undo(condition: tf.Tensor, updater: Updater, gradient: tf.Tensor) -> None:
    """An update without a branch: it always runs, and the old values are put back unless `condition` holds."""
    variables = [*updater.weights, *updater.optimizer_state()]
    old_values = [tf.identity(variable) for variable in variables]
    updater.step(gradient)
    for variable, old_value in zip(variables, old_values):
        variable.assign(tf.where(condition, variable, old_value))


class SeparatePrograms:
    """Runs each substep's gradients, its updates and the averaging as programs of their own.

    Off a TPU, XLA cannot hold `strategy.run` over several devices. The updates are the same for every
    bucket, so apart from the gradients they are traced and compiled only once.
    """

    def __init__(self, parts: StepParts, strategy: tf.distribute.Strategy, xla: bool) -> None:
        self._parts = parts
        self._strategy = strategy
        self._xla = xla
        compile_all = xla and strategy.num_replicas_in_sync == 1
        self._gradients, self._apply = {}, {}
        for substep in set(parts.substeps):
            self._gradients[substep] = _TracedByShape(
                functools.partial(self._run_gradients, substep), strategy
            )
            self._apply[substep] = _traced(self._apply_across_replicas, compile_all)
        self._finish = _traced(parts.finish, compile_all)
        self._indexes = [tf.constant(index) for index in range(len(parts.substeps))]

    def __call__(self, batch: Batch) -> dict[str, tf.Tensor]:
        results = []
        for index, substep in zip(self._indexes, self._parts.substeps):
            outputs = self._gradients[substep](batch, index)
            results.append(self._apply[substep](outputs))
        return self._finish(results)

    def _run_gradients(self, substep: str, batch: Batch, index: tf.Tensor) -> Any:
        on_replica = functools.partial(self._parts.gradients, substep, xla=self._xla)
        return self._strategy.run(on_replica, args=(batch, index))

    def _apply_across_replicas(self, outputs: Any) -> SubstepLosses:
        sum_replicas = functools.partial(self._strategy.reduce, _SUM, axis=None)
        return self._parts.apply(outputs, sum_replicas, self._update_if)

    def _update_if(self, condition: tf.Tensor, updater: Updater, gradient: Any) -> None:
        def update() -> bool:
            self._strategy.run(updater.step, args=(gradient,))
            return True

        tf.cond(condition, update, lambda: False)


class _TracedByShape:
    """A function of a batch, with one `tf.function` for each shape of batch.

    A single `tf.function` would take the traces of a few buckets in a row for a mistake, and warn.
    """

    def __init__(self, function: Callable[..., Any], strategy: tf.distribute.Strategy) -> None:
        self._function = function
        self._strategy = strategy
        self._traced: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def __call__(self, batch: Batch, *arguments: Any) -> Any:
        local_parts = map(self._strategy.experimental_local_results, batch.values())
        shapes = tuple(tuple(parts[0].shape) for parts in local_parts)
        if shapes not in self._traced:
            self._traced[shapes] = _traced(self._function, xla=False)
        return self._traced[shapes](batch, *arguments)


def _traced(function: Callable[..., Any], xla: bool) -> Callable[..., Any]:
    # TensorFlow counts traces by a function's code. Each partial has a count of its own.
    return tf.function(functools.partial(function), autograph=False, jit_compile=xla)
