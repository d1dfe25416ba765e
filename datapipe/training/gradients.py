"""A substep's forward pass and gradients as a pure function, which XLA can compile on any device."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from datapipe.errors import UsageError
from datapipe.training.noise import Noise, activate
from datapipe.training.objective import Batch, Objective, networks_of, row_weights, weighted_sum
from datapipe.training.schedule import roles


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


def compute_gradients(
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
