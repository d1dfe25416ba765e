"""One training step on any number of replicas."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from datapipe._core.checks import check_int
from datapipe._core.notices import warn
from datapipe.errors import UsageError
from datapipe.training.devices import has_workers
from datapipe.training.layers.normalization import awaiting_data, initializing
from datapipe.training.noise import Noise, activate
from datapipe.training.objective import Batch, Objective, check_objective, layers_of
from datapipe.training.schedule import GENERATOR, JOINT, Schedule, roles
from datapipe.training.step import OneProgram, SeparatePrograms, StepParts


class Trainer:
    """Runs an objective's updates, one batch at a time. `fit` adds the data, checkpoints and reports.

    Precision follows the networks' dtype policies; where a layer computes in float16, each update gets a
    dynamic loss scale. An update whose loss or gradient is not finite on some replica is skipped on all.

    Args:
        objective: The networks and losses, made under `strategy.scope()`.
        schedule: The substeps of a step. By default one for each network.
        strategy: The devices, from `make_strategy`. By default the current strategy.
        seed: Of all noise and dropout.
        average_decay: How much of the generator's Polyak average is kept in each step. The decay starts
            lower, so that the initial weights are soon forgotten.
        xla: Compile each kind of substep, once for each shape of batch. A TPU always compiles.

    Attributes:
        batch_multiple: Replicas times substeps. Every global batch size must be a multiple of it.
        xla: Whether substeps are compiled.

    Example:
        trainer = Trainer(gan, Schedule(discriminator=2))
        for batch in datapipe.load("digits", batching=32 * trainer.batch_multiple):
            losses = trainer.step(batch)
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
        check_objective(objective, self.strategy)
        for role in {role for substep in self.schedule.substeps for role in roles(substep)}:
            if all(update.substep != role for update in objective.updates.values()):
                raise UsageError(f"No update runs in the {role}'s substeps. Add one, or schedule none.")

        layers = layers_of(objective)
        self._awaiting_data = awaiting_data(layers)
        with self._scope():
            self._parts = StepParts(objective, self.schedule, self.seed, average_decay)
        self._program: OneProgram | SeparatePrograms
        if isinstance(self.strategy, tf.distribute.TPUStrategy):
            self.xla = True
            self._program = OneProgram(self._parts, self.strategy)
        else:
            self.xla = xla and self._can_compile(layers)
            self._program = SeparatePrograms(self._parts, self.strategy, self.xla)

    def __repr__(self) -> str:
        name = type(self.objective).__name__
        return f"<Trainer of {name} at step {self.steps_done:,}, {self.schedule}, replicas={self._replicas}>"

    @property
    def steps_done(self) -> int:
        """The global step, which is also the number of batches used."""
        return int(self._parts.step.numpy())

    def step(self, batch: Batch) -> dict[str, tf.Tensor]:
        """Trains on one global batch.

        Args:
            batch: A dict of arrays or tensors with rows first, or an element of `datapipe.distribute`.
                Row `i` goes to substep `i` modulo the number of substeps. With several workers, a
                tensor counts as this worker's part, and an array as the global batch. Text is left out.

        Returns:
            By name, each loss's mean over the substeps that gave it, as a float32 scalar.
        """
        batch = self._distribute(batch)
        if self._awaiting_data:
            self._initialize_from(batch)
        with self._scope():
            return self._program(batch)

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Within this block the generator computes with its averaged weights, and no variable changes."""
        values = [(weight, tf.identity(average)) for weight, average in self._parts.averages]
        with keras.StatelessScope(values):
            yield

    def state(self) -> dict[str, Any]:
        """Every variable that the next step depends on, by its name in a checkpoint."""
        return self._parts.state()

    def _scope(self) -> contextlib.AbstractContextManager[Any]:
        # The default strategy's scope must not be entered while it is merely the default.
        if self.strategy is tf.distribute.get_strategy():
            return contextlib.nullcontext()
        return self.strategy.scope()

    def _can_compile(self, layers: Sequence[keras.Layer]) -> bool:
        if self._replicas > 1 and any(getattr(layer, "synchronized", False) for layer in layers):
            warn("Training without XLA: a batch norm spans the replicas, which XLA compiles only on TPUs.")
            return False
        return True

    def _distribute(self, batch: Batch) -> dict[str, Any]:
        """The batch without text, with one equal run of rows for each replica."""
        if not isinstance(batch, Mapping):
            raise UsageError(
                f"A batch must be a dict of fields, not a {type(batch).__name__}. Load it without `label`."
            )
        result = {}
        for key, value in batch.items():
            if isinstance(value, tf.distribute.DistributedValues):
                part, is_share = self.strategy.experimental_local_results(value)[0], True
            else:
                # A worker with one device gets its share of a distributed batch as a plain tensor.
                is_share = tf.is_tensor(value) and has_workers(self.strategy)
                part = value = tf.convert_to_tensor(value)
            if part.dtype == tf.string:
                continue
            self._check_rows(part.shape[0] * self._replicas if is_share else part.shape[0])
            if not is_share and self._replicas > 1:
                share_of = functools.partial(_replicas_rows, value)
                value = self.strategy.experimental_distribute_values_from_function(share_of)
            result[key] = value
        return result

    def _check_rows(self, rows: int) -> None:
        if rows % self.batch_multiple:
            raise UsageError(
                f"A batch of {rows} rows cannot be shared among {self._replicas} replicas x "
                f"{len(self.schedule.substeps)} substeps. Make batch sizes multiples of "
                f"{self.batch_multiple}, as Buckets.fit(batch_multiple=trainer.batch_multiple) does."
            )

    def _initialize_from(self, batch: Batch) -> None:
        """Sets the scales of weight-normalised layers from the first substep's slice of the global batch."""
        layers = [layer for layer in self._awaiting_data if not layer.initialized.numpy()]
        self._awaiting_data = []
        # A layer that the first batch did not reach must not set this off again when the run resumes.
        if not layers or self.steps_done:
            return
        if has_workers(self.strategy):
            batch = tf.function(functools.partial(_global_batch, self.strategy), autograph=False)(batch)
        else:
            batch = {
                key: tf.concat(self.strategy.experimental_local_results(x), 0) for key, x in batch.items()
            }
        batch = {key: value[:: len(self.schedule.substeps)] for key, value in batch.items()}
        rows = len(next(iter(batch.values())))
        noise = Noise([self.seed, -1], tf.range(rows))
        substep = GENERATOR if self.objective.discriminator is None else JOINT
        with keras.StatelessScope() as scope, initializing(), activate(noise):
            self.objective.losses(batch, noise, substep)
        for layer in layers:
            for weight in layer.weights:
                value = scope.get_current_value(weight)
                if value is not None:
                    weight.assign(value)
        for weight, average in self._parts.averages:
            average.assign(weight.numpy())


def _replicas_rows(tensor: tf.Tensor, context: tf.distribute.experimental.ValueContext) -> tf.Tensor:
    return tf.split(tensor, context.num_replicas_in_sync)[context.replica_id_in_sync_group]


def _global_batch(strategy: tf.distribute.Strategy, batch: Batch) -> dict[str, tf.Tensor]:
    """The rows of all workers. They travel widened, as collectives take few dtypes."""
    result = {}
    for key, value in sorted(batch.items()):
        dtype = strategy.experimental_local_results(value)[0].dtype
        widen = functools.partial(tf.cast, dtype=tf.float32 if dtype.is_floating else tf.int64)
        widened = strategy.run(widen, args=(value,))
        result[key] = tf.cast(strategy.gather(widened, axis=0), dtype)
    return result
