"""The two ways to run a step: as one program, for TPUs, or as a program for each of its parts."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from datapipe.training.objective import Batch
from datapipe.training.step_parts import SUM, StepParts, SubstepLosses
from datapipe.training.updater import Updater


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
        sum_replicas = functools.partial(tf.distribute.get_replica_context().all_reduce, SUM)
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
        sum_replicas = functools.partial(self._strategy.reduce, SUM, axis=None)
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
