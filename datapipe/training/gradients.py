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
    statistics: Mapping[str, Mapping[int, tf.Tensor]]  # new values, by role and place in `network.weights`
    positions: tf.Tensor


def compute_gradients(
    objective: Objective, substep: str, replicas: int, inputs: SubstepInputs
) -> SubstepOutputs:
    """Runs the objective on given values of its weights, and changes no variable."""
    networks = networks_of(objective)
    updates = {name: u for name, u in objective.updates.items() if u.substep in roles(substep)}
    weights = row_weights(objective, inputs.batch)
    shares = weights / tf.maximum(inputs.positions, 1e-30)
    rows = weights.shape[0]
    noise = Noise(tf.unstack(inputs.seed), inputs.replica * rows + tf.range(rows))

    given = [pair for role, net in networks.items() for pair in zip(net.weights, inputs.weights[role])]
    values = {id(weight): value for weight, value in given}
    scope = keras.StatelessScope(given + _fresh_seeds(networks, inputs), collect_losses=True)
    with tf.GradientTape(persistent=True) as tape, scope, activate(noise):
        tape.watch([value for weight, value in given if weight.trainable])
        losses = {}
        for name, per_row in objective.losses(inputs.batch, noise, substep).items():
            if per_row.shape != weights.shape:
                raise UsageError(
                    f"The loss {name!r} has shape {per_row.shape}. Return one value for each of the {rows} "
                    "rows; the trainer takes the mean."
                )
            losses[name] = weighted_sum(per_row, shares)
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
        pieces = []
        for role in update.losses:
            sources = [values[id(weight)] for weight in networks[role].trainable_weights]
            found = tape.gradient(targets[name, role], sources)
            if all(piece is None for piece in found):
                raise UsageError(
                    f"The loss {update.losses[role]!r} does not depend on the {role}'s weights. Check the "
                    f"losses of the update {name!r}."
                )
            pieces += [
                tf.zeros_like(s) if g is None else tf.convert_to_tensor(g) for g, s in zip(found, sources)
            ]
        gradients[name] = tf.concat([tf.reshape(piece, [-1]) for piece in pieces], 0) / inputs.scales[name]
        # The square also catches a gradient so large that the sum over replicas or Adam would overflow.
        probe = tf.reduce_sum(tf.square(gradients[name])) + sum(
            losses[loss] for loss in update.losses.values()
        )
        faults[name] = tf.cast(~tf.math.is_finite(probe), tf.float32)

    statistics = {
        role: {
            place: scope.get_current_value(weight) / replicas
            for place, weight in enumerate(networks[role].weights)
            if scope.get_current_value(weight) is not values[id(weight)]
            and values[id(weight)].dtype.is_floating
        }
        for role in roles(substep)
    }
    return SubstepOutputs(losses, gradients, faults, statistics, tf.reduce_sum(weights))


def _fresh_seeds(networks: Mapping[str, keras.Layer], inputs: SubstepInputs) -> list[tuple[Any, tf.Tensor]]:
    """New states for Keras's seed generators, which would otherwise draw the same on every replica."""
    states = []
    for network in networks.values():
        others = {id(variable) for variable in network.weights + network.metrics_variables}
        states += [variable for variable in network.variables if id(variable) not in others]
    noise = Noise([*tf.unstack(inputs.seed), -1], inputs.replica[None])
    return [(state, tf.cast(noise.uniform([2], high=2.0**23)[0], state.dtype)) for state in states]
