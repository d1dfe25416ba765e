"""One training step on any number of replicas."""

import contextlib
import functools
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from datapipe._core.checks import check_int
from datapipe.errors import UsageError
from datapipe.training.devices import has_workers
from datapipe.training.gradients import SubstepInputs, SubstepOutputs, compute_gradients
from datapipe.training.layers.weight_norm import awaiting_data, initializing
from datapipe.training.noise import Noise, activate
from datapipe.training.objective import (
    Batch,
    Objective,
    check_objective,
    layers_of,
    networks_of,
    row_weights,
)
from datapipe.training.schedule import DISCRIMINATOR, GENERATOR, JOINT, Schedule, roles
from datapipe.training.updater import Updater, run_if

_SUM = tf.distribute.ReduceOp.SUM


class Trainer:
    """Runs an objective's updates, one batch at a time. `fit` adds the data, checkpoints and reports.

    Precision follows the networks' dtype policies; where a layer computes in float16, each update gets a
    dynamic loss scale. An update whose loss or gradient is not finite on some replica is skipped on all.

    Args:
        objective: Made under `strategy.scope()`.
        schedule: By default one substep for each network.
        strategy: By default the current one.
        seed: Of all noise and dropout.
        average_decay: How much of the generator's Polyak average is kept in each step. The decay starts
            lower, so that the initial weights are soon forgotten.
        xla: Compile each kind of substep, once for each shape of batch.

    Attributes:
        batch_multiple: Replicas times substeps. Every global batch size must be a multiple of it.
        xla: Whether substeps are compiled.
    """

    def __init__(
        self,
        objective: Objective,
        schedule: Schedule | None = None,
        *,
        strategy: tf.distribute.Strategy | None = None,
        seed: int = 0,
        average_decay: float = 0.99,
        xla: bool = True,
    ) -> None:
        self.objective = objective
        self.strategy = strategy or tf.distribute.get_strategy()
        self.schedule = schedule or Schedule(discriminator=int(objective.discriminator is not None))
        self.seed = check_int("seed", seed, minimum=0)
        self._replicas = self.strategy.num_replicas_in_sync
        self.batch_multiple = self._replicas * len(self.schedule.substeps)
        if not 0 <= average_decay < 1:
            raise UsageError(f"average_decay must be at least 0 and below 1, not {average_decay}.")
        self._decay = average_decay
        self._networks = networks_of(objective)
        check_objective(objective, self.strategy)
        for role in {role for substep in self.schedule.substeps for role in roles(substep)}:
            if all(update.substep != role for update in objective.updates.values()):
                raise UsageError(f"No update runs in the {role}'s substeps. Add one, or schedule none.")

        layers = layers_of(objective)
        on_tpu = isinstance(self.strategy, tf.distribute.TPUStrategy)
        self.xla = on_tpu or (xla and self._can_compile(layers))
        with self._scope():
            float16 = any(layer.compute_dtype == "float16" for layer in layers)
            self._updaters = {n: Updater(u, self._networks, float16) for n, u in objective.updates.items()}
            self._step = tf.Variable(0, dtype=tf.int64, trainable=False)
            self._bad_steps = tf.Variable(0, dtype=tf.int64, trainable=False)
            self._averaged = [w for w in objective.generator.weights if tf.as_dtype(w.dtype).is_floating]
            self._averages = [tf.Variable(w.numpy(), trainable=False) for w in self._averaged]
        self._awaiting_data = awaiting_data(layers)

        # The updates are functions of their own because they are the same for every bucket. TPUStrategy
        # compiles whatever it runs; elsewhere XLA cannot hold `strategy.run` over several devices.
        alone = self.xla and not on_tpu and self._replicas == 1
        self._gradients, self._apply = {}, {}
        for substep in set(self.schedule.substeps):
            core = functools.partial(compute_gradients, objective, substep, self._replicas)
            if self.xla and not on_tpu:
                core = _traced(core, jit_compile=True)
            self._gradients[substep] = _traced(functools.partial(self._run_substep, core))
            self._apply[substep] = _traced(self._apply_updates, jit_compile=alone)
        self._finish = _traced(self._finish_step, jit_compile=alone)
        self._places = [tf.constant(place) for place in range(len(self.schedule.substeps))]

    @property
    def steps_done(self) -> int:
        """The global step, which is also the number of batches used."""
        return int(self._step.numpy())

    def step(self, batch: Batch) -> dict[str, tf.Tensor]:
        """Trains on one global batch, and returns each loss's mean over the substeps that gave it.

        Args:
            batch: A dict of arrays or tensors with rows first, or an element of `datapipe.distribute`.
                Row `i` goes to substep `i` modulo the number of substeps. With several workers, a
                tensor counts as this worker's part, and an array as the global batch.
        """
        batch = self._distributed(batch)
        if self._awaiting_data:
            self._initialize_from(batch)
        results = []
        with self._scope():
            for place, substep in zip(self._places, self.schedule.substeps):
                results.append(self._apply[substep](self._gradients[substep](batch, place)))
            return self._finish(results)

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Within this block the generator computes with its averaged weights, and no variable changes."""
        with keras.StatelessScope([(w, tf.identity(a)) for w, a in zip(self._averaged, self._averages)]):
            yield

    def state(self) -> dict[str, Any]:
        """Every variable that the next step depends on, by its name in a checkpoint."""
        state = {"step": self._step, "bad_steps": self._bad_steps}
        for role, network in self._networks.items():
            state |= {f"{role}/{place}": weight for place, weight in enumerate(network.weights)}
        places = {id(weight): place for place, weight in enumerate(self.objective.generator.weights)}
        state |= {f"average/{places[id(w)]}": a for w, a in zip(self._averaged, self._averages)}
        for name, updater in self._updaters.items():
            state |= {f"updates/{name}/{key}": variable for key, variable in updater.state().items()}
        return state

    def _scope(self) -> Any:
        # The default strategy's scope must not be entered while it is merely the default.
        current = self.strategy is tf.distribute.get_strategy()
        return contextlib.nullcontext() if current else self.strategy.scope()

    def _can_compile(self, layers: Any) -> bool:
        if self._replicas > 1 and any(getattr(layer, "synchronized", False) for layer in layers):
            warnings.warn(
                "Training without XLA: a batch norm spans the replicas, which XLA compiles only on TPUs.",
                stacklevel=3,
            )
            return False
        return True

    def _distributed(self, batch: Batch) -> dict[str, Any]:
        """The batch without text, with one equal run of rows for each replica."""
        if not isinstance(batch, Mapping):
            raise UsageError(
                f"A batch must be a dict of fields, not a {type(batch).__name__}. Load it without `label`."
            )
        result = {}
        for key, value in batch.items():
            spread = isinstance(value, tf.distribute.DistributedValues)
            part = (
                self.strategy.experimental_local_results(value)[0] if spread else tf.convert_to_tensor(value)
            )
            if part.dtype == tf.string:
                continue
            # A worker with one device gets its part of a distributed batch as a plain tensor.
            local = spread or (tf.is_tensor(value) and has_workers(self.strategy))
            rows = part.shape[0] * (self._replicas if local else 1)
            if rows % self.batch_multiple:
                raise UsageError(
                    f"A batch of {rows} rows cannot be shared among {self._replicas} replicas x "
                    f"{len(self.schedule.substeps)} substeps. Make batch sizes multiples of "
                    f"{self.batch_multiple}, as Buckets.fit(batch_multiple=trainer.batch_multiple) does."
                )
            if local or self._replicas == 1:
                result[key] = value if spread else part
            else:
                result[key] = self.strategy.experimental_distribute_values_from_function(
                    functools.partial(_run_of_rows, part)
                )
        return result

    def _initialize_from(self, batch: Batch) -> None:
        """Sets the scales of weight-normalised layers from the first substep's slice of the global batch."""
        layers = [layer for layer in self._awaiting_data if not layer.initialized.numpy()]
        self._awaiting_data = []
        # A layer that the first batch did not reach must not set this off again when the run resumes.
        if not layers or self.steps_done:
            return
        if self._replicas > 1:
            batch = _traced(functools.partial(_gather, self.strategy))(batch)
        batch = {key: value[:: len(self.schedule.substeps)] for key, value in batch.items()}
        noise = Noise([self.seed, -1], tf.range(len(next(iter(batch.values())))))
        with keras.StatelessScope() as scope, initializing(), activate(noise):
            self.objective.losses(batch, noise, JOINT if DISCRIMINATOR in self._networks else GENERATOR)
        for weight in (weight for layer in layers for weight in layer.weights):
            if (value := scope.get_current_value(weight)) is not None:
                weight.assign(value)
        for weight, average in zip(self._averaged, self._averages):
            average.assign(weight.numpy())

    def _run_substep(
        self, core: Callable[[SubstepInputs], SubstepOutputs], batch: Batch, place: tf.Tensor
    ) -> SubstepOutputs:
        def on_replica(batch: Batch, place: tf.Tensor) -> SubstepOutputs:
            context = tf.distribute.get_replica_context()
            count = len(self.schedule.substeps)
            mine = {k: tf.gather(v, place + count * tf.range(v.shape[0] // count)) for k, v in batch.items()}
            return core(
                SubstepInputs(
                    batch=mine,
                    weights={
                        role: [tf.convert_to_tensor(weight) for weight in network.weights]
                        for role, network in self._networks.items()
                    },
                    scales={name: tf.convert_to_tensor(u.scale) for name, u in self._updaters.items()},
                    positions=context.all_reduce(_SUM, tf.reduce_sum(row_weights(self.objective, mine))),
                    seed=tf.stack([tf.constant(self.seed, tf.int64), self._step, tf.cast(place, tf.int64)]),
                    replica=tf.cast(context.replica_id_in_sync_group, tf.int32),
                )
            )

        return self.strategy.run(on_replica, args=(batch, place))

    def _apply_updates(self, outputs: SubstepOutputs) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        """Applies a substep's gradients and statistics. Returns its losses and its count of positions."""
        shares = (outputs.losses, outputs.faults, outputs.statistics, outputs.positions)
        losses, faults, statistics, positions = tf.nest.map_structure(
            lambda share: self.strategy.reduce(_SUM, share, axis=None), shares
        )

        def update() -> None:
            for name, updater in self._updaters.items():
                if name in faults:
                    updater.apply(self.strategy, outputs.gradients[name], tf.equal(faults[name], 0))
            sound = tf.equal(sum(faults.values()), 0)
            for role, moved in statistics.items():
                weights = self._networks[role].weights
                for place, value in moved.items():
                    weights[place].assign(tf.where(sound, value, weights[place]))

        # A slice of nothing but filler must not even move the optimizer's momentum.
        run_if(positions > 0, update)
        return losses, positions

    def _finish_step(self, results: list[tuple[dict[str, tf.Tensor], tf.Tensor]]) -> dict[str, tf.Tensor]:
        means = {}
        for name in sorted({name for losses, _ in results for name in losses}):
            parts = [(losses[name], positions) for losses, positions in results if name in losses]
            means[name] = tf.math.divide_no_nan(sum(v * n for v, n in parts), sum(n for _, n in parts))
        followed = {loss for update in self.objective.updates.values() for loss in update.losses.values()}
        finite = tf.math.is_finite(sum(mean for name, mean in means.items() if name in followed))
        self._bad_steps.assign(tf.where(finite, tf.zeros((), tf.int64), self._bad_steps + 1))

        done = tf.cast(self._step, tf.float32)
        decay = tf.minimum(self._decay, done / (done + 9))
        for weight, average in zip(self._averaged, self._averages):
            current = tf.convert_to_tensor(weight)
            average.assign(current + tf.cast(decay, current.dtype) * (average - current))
        self._step.assign_add(1)
        return means


def _traced(function: Callable[..., Any], jit_compile: bool = False) -> Any:
    """A `tf.function` that is traced for each shape, and leaves Python control flow alone."""

    def per_bucket(*args: Any) -> Any:
        return function(*args)

    tf.get_logger().addFilter(_is_not_about_our_tracing)
    return tf.function(per_bucket, autograph=False, jit_compile=jit_compile)


def _is_not_about_our_tracing(record: logging.LogRecord) -> bool:
    """TensorFlow takes the traces of a few buckets in a row for a mistake, and warns."""
    return "_traced.<locals>.per_bucket" not in record.getMessage()


def _run_of_rows(tensor: tf.Tensor, context: Any) -> tf.Tensor:
    return tf.split(tensor, context.num_replicas_in_sync)[context.replica_id_in_sync_group]


def _gather(strategy: tf.distribute.Strategy, batch: Batch) -> dict[str, tf.Tensor]:
    """The global batch. It travels widened, as collectives take few dtypes."""
    result = {}
    for key, value in sorted(batch.items()):
        dtype = strategy.experimental_local_results(value)[0].dtype
        widen = functools.partial(tf.cast, dtype=tf.float32 if dtype.is_floating else tf.int64)
        result[key] = tf.cast(strategy.gather(strategy.run(widen, args=(value,)), axis=0), dtype)
    return result
