"""What a `Trainer` trains: networks, their losses, and the updates that minimise those."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from datapipe.errors import UsageError
from datapipe.training.noise import Noise
from datapipe.training.schedule import DISCRIMINATOR, GENERATOR

Batch = Mapping[str, Any]


@dataclass(frozen=True)
class Update:
    """One optimizer, the losses that it minimises and the substeps in which it runs.

    Args:
        substep: "discriminator" or "generator". A joint substep runs the updates of both.
        optimizer: A Keras optimizer of this update's own. Its clipping applies to the gradient of the whole
            global batch. The trainer does the loss scaling.
        losses: For each network that this update changes ("discriminator", "generator"), the name of the
            loss whose gradient it follows.

    Example:
        Update("generator", keras.optimizers.Adam(2e-4), {"generator": "g_loss"})
    """

    substep: str
    optimizer: keras.optimizers.Optimizer
    losses: Mapping[str, str]

    def __post_init__(self) -> None:
        if not self.losses:
            raise UsageError("An update needs a loss. Pass losses={'generator': NAME}, for example.")
        for role in (self.substep, *self.losses):
            if role not in (DISCRIMINATOR, GENERATOR):
                raise UsageError(f"An update names {role!r}. Use 'discriminator' or 'generator'.")
        if isinstance(self.optimizer, keras.optimizers.LossScaleOptimizer):
            raise UsageError(
                "Keras's LossScaleOptimizer misses an overflow on any replica but the first. Pass the inner "
                "optimizer: the trainer scales the loss whenever a layer computes in float16."
            )


class Objective(abc.ABC):
    """Networks and losses for a `Trainer`. Subclass it, and make it under the strategy's scope.

    Args:
        generator: A built Keras model or layer: the one that is sampled from, and whose weights are
            averaged. A model with one network, such as a flow, passes it here.
        discriminator: A built Keras model or layer that shares no variable with the generator, or None.
        updates: By name, in the order in which they are applied within a substep.

    Example:
        class Regression(Objective):
            def __init__(self, network):
                update = Update("generator", keras.optimizers.Adam(), {"generator": "error"})
                super().__init__(network, None, {"fit": update})

            def losses(self, batch, noise, substep):
                return {"error": (self.generator(batch["x"], training=True)[:, 0] - batch["y"]) ** 2}
    """

    def __init__(
        self, generator: keras.Layer, discriminator: keras.Layer | None, updates: Mapping[str, Update]
    ) -> None:
        self.generator = generator
        self.discriminator: Any = discriminator
        self.updates = dict(updates)

    @abc.abstractmethod
    def losses(self, batch: Batch, noise: Noise, substep: str) -> Mapping[str, tf.Tensor]:
        """One forward pass over a substep's slice of a replica's batch.

        Call the networks with `training=True`: the trainer keeps only the statistics that may move.

        Args:
            batch: The slice, with static shapes and without text fields.
            noise: The source of random values.
            substep: "discriminator", "generator" or "joint".

        Returns:
            By name, `[rows]`: each row's mean loss over its positions. It must hold the losses of this
            substep's updates; anything else is only logged.
        """

    def positions(self, batch: Batch) -> tf.Tensor:
        """`[rows]`: each row's weight in the mean of the losses. Return the lengths for sequences.

        The trainer gives filler rows no weight, whatever is returned for them.

        Args:
            batch: The same slice that `losses` gets.
        """
        return tf.ones(tf.shape(next(iter(batch.values())))[:1])

    def preview(self) -> tf.Tensor | None:
        """A picture for TensorBoard, `[height, width, 1 or 3]` from 0 to 1, or None.

        It is called with the averaged weights in place. Draw from fixed noise, so that pictures compare.
        """
        return None


def networks_of(objective: Objective) -> dict[str, keras.Layer]:
    """The objective's networks by role."""
    both = {DISCRIMINATOR: objective.discriminator, GENERATOR: objective.generator}
    return {role: network for role, network in both.items() if network is not None}


def layers_of(objective: Objective) -> list[keras.Layer]:
    """Every layer of every network, at any depth.

    Keras lists the layers of a model but not those of a layer, so this looks through their attributes.
    """
    layers: dict[int, keras.Layer] = {}
    waiting: list[Any] = list(networks_of(objective).values())
    while waiting:
        value = waiting.pop()
        if isinstance(value, keras.Layer):
            if id(value) not in layers:
                layers[id(value)] = value
                waiting += vars(value).values()
        elif isinstance(value, dict):
            waiting += value.values()
        elif isinstance(value, list | tuple | set):
            waiting += value
    return list(layers.values())


def row_weights(objective: Objective, batch: Batch) -> tf.Tensor:
    """`float32 [rows]`: the real positions of each row, 0 for filler."""
    positions = tf.cast(objective.positions(batch), tf.float32)
    return tf.where(batch["row_mask"], positions, 0.0) if "row_mask" in batch else positions


def weighted_sum(values: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """The `float32` sum of `values * weights`, to which rows without weight add nothing, not even a NaN."""
    return tf.reduce_sum(tf.where(weights > 0, tf.cast(values, tf.float32), 0.0) * weights)


def check_objective(objective: Objective, strategy: tf.distribute.Strategy) -> None:
    """Raises unless the networks are built, apart and on the strategy's devices, and the updates fit them."""
    networks = networks_of(objective)
    owners: dict[int, str] = {}
    for role, network in networks.items():
        if not network.built or not network.trainable_weights:
            raise UsageError(f"The {role} has no weights to train. Build it, or call it once, beforehand.")
        for weight in network.weights:
            if owners.setdefault(id(weight), role) != role:
                raise UsageError(f"Both networks own {weight.path}. Give each network its own layers.")
            mirrored = strategy.extended.variable_created_in_scope(weight.value)
            if strategy.num_replicas_in_sync > 1 and not mirrored and not _keeps_one_copy(strategy):
                raise UsageError(f"The {role} was built outside the strategy. Build it in strategy.scope().")
    if len({id(update.optimizer) for update in objective.updates.values()}) < len(objective.updates):
        raise UsageError("Two updates share an optimizer. Give each its own.")
    for name, update in objective.updates.items():
        if DISCRIMINATOR in (update.substep, *update.losses) and DISCRIMINATOR not in networks:
            raise UsageError(f"The update {name!r} names the discriminator, and there is none. Remove it.")


def _keeps_one_copy(strategy: tf.distribute.Strategy) -> bool:
    return isinstance(strategy, tf.distribute.experimental.CentralStorageStrategy)
