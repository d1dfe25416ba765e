"""The training loop: batches in; checkpoints, validation, progress and TensorBoard files out."""

import contextlib
import datetime
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import rich.console
import rich.progress
import tensorflow as tf

from datapipe._core.checks import check_int
from datapipe._core.extras import require
from datapipe._core.notices import warn
from datapipe.dataset.records import PathOrRecords
from datapipe.errors import DatapipeError, UsageError
from datapipe.planning.plan import PLAN_VERSION
from datapipe.reading.distribute import distribute
from datapipe.storage import join, locate
from datapipe.training.checkpoints import Checkpoints, state_paths
from datapipe.training.devices import gather_from_workers, has_workers, is_chief
from datapipe.training.objective import networks_of
from datapipe.training.trainer import Trainer

_SECONDS_BETWEEN_LINES = 15
# Reading a value makes the host wait for the accelerator, so it is not done in every step.
_STEPS_BETWEEN_READINGS = 10
_MAX_BAD_STEPS = 20
# More than the halvings that take a loss scale from its start to its floor.
_MAX_SKIPPED_UPDATES = 50


class DivergedError(DatapipeError):
    """A loss or a gradient stayed infinite or NaN. The last good checkpoint is kept."""


def fit(
    trainer: Trainer,
    path: PathOrRecords,
    run: str | os.PathLike[str],
    *,
    steps: int,
    checkpoint_every: int = 100,
    summary_every: int = 250,
    progress: bool = True,
    **load_options: Any,
) -> dict[str, float]:
    """Trains on a dataset until the global step is `steps`, going on from `run`'s newest checkpoint.

    The step fixes the batch and the noise, so a run that is killed and started again ends with the weights
    of an unbroken one. Ctrl-C or SIGTERM ends the step, writes a checkpoint and raises KeyboardInterrupt.

    Args:
        trainer: It gives the strategy and, unless `seed` is passed, the seed of the order.
        path: A dataset's folder, or records or a view of them.
        run: The folder for `checkpoints` and `tensorboard`. All workers must see the same one.
        steps: The global step to stop at.
        checkpoint_every: Steps between checkpoints. The last step gets one too.
        summary_every: Steps between histograms and pictures. Losses are logged every 10 steps.
        progress: Show progress on standard error.
        **load_options: For `datapipe.load`, such as `split`, `batching` and `fields`. Batch sizes must be
            multiples of `trainer.batch_multiple`.

    Returns:
        The losses of the last step, or nothing if no step was left to do.

    Raises:
        DivergedError: A loss or a gradient stayed infinite or NaN.

    Example:
        records = datapipe.open_records("digits").balanced("label")
        fit(trainer, records, "runs/gan", steps=2000, batching=32 * trainer.batch_multiple)
    """
    options = LoopOptions(steps, checkpoint_every, summary_every, progress)
    refused = sorted({"epochs", "start_step", "label"} & set(load_options))
    if refused:
        raise UsageError(
            f"fit reads whole batches without end, from the checkpoint's step. Leave out {', '.join(refused)}."
        )
    return TrainingLoop(trainer, locate(run), options).run(path, load_options)


@dataclass(frozen=True)
class LoopOptions:
    """How long a loop runs and how often it reports. `fit` explains each."""

    steps: int
    checkpoint_every: int
    summary_every: int
    progress: bool

    def __post_init__(self) -> None:
        check_int("steps", self.steps)
        check_int("checkpoint_every", self.checkpoint_every)
        check_int("summary_every", self.summary_every)


class Validation:
    """Measures the averaged weights, and keeps the checkpoint with the lowest loss in `RUN/best`.

    That checkpoint is all its state, so a resumed run stops where an unbroken one would.

    Args:
        run: The run's folder.
        name: Of the loss, for TensorBoard.
        measure: Gives the loss of the weights that are in place.
        patience_steps: Stop this many steps after the best checkpoint. None never stops.
    """

    def __init__(self, run: str, name: str, measure: Callable[[], float], patience_steps: int | None) -> None:
        self.name = name
        self._measure = measure
        self._patience_steps = patience_steps
        self._checkpoints = Checkpoints.best(run)
        self._best_step: int | None = None
        self._best_loss = math.inf
        best = self._checkpoints.read()
        if best is not None and best.validation_loss is not None:
            self._best_step, self._best_loss = best.step, best.validation_loss

    def validate(self, trainer: Trainer, paths: Mapping[str, str]) -> float:
        """Returns the loss at the trainer's step, and saves the step if it is the best so far."""
        chief, loss = is_chief(trainer.strategy), 0.0
        if chief:
            with trainer.averaged():
                loss = self._measure()
        # All workers must stop at the same step, so they all take the chief's figure.
        loss = sum(gather_from_workers(trainer.strategy, loss))
        if loss < self._best_loss:
            self._best_step, self._best_loss = trainer.steps_done, loss
            if chief:
                self._checkpoints.write(trainer.state(), paths, loss)
        return loss

    def out_of_patience(self, step: int) -> bool:
        if self._patience_steps is None or self._best_step is None:
            return False
        return step - self._best_step >= self._patience_steps


class TrainingLoop:
    """What `fit` does, with validation at each checkpoint if it is given one."""

    def __init__(
        self, trainer: Trainer, run: str, options: LoopOptions, validation: Validation | None = None
    ) -> None:
        self._trainer = trainer
        self._run = run
        self._options = options
        self._validation = validation
        self._chief = is_chief(trainer.strategy)
        self._checkpoints = Checkpoints(run)
        self._paths = state_paths(networks_of(trainer.objective), trainer.state())

    def run(self, path: PathOrRecords, load_options: Mapping[str, Any]) -> dict[str, float]:
        """Returns the losses of the last step, or nothing if no step was left to do."""
        trainer, options = self._trainer, self._options
        start = self._resume()
        if start >= options.steps or self._out_of_patience(start):
            return {}
        load_options = {"seed": trainer.seed, **load_options, "epochs": None, "start_step": start}
        batches = iter(distribute(trainer.strategy, path, **load_options))

        with (
            Summaries(self._run, trainer, enabled=self._chief) as summaries,
            ProgressBar(start, options.steps, visible=options.progress and self._chief) as bar,
            # A worker cannot end its step alone: the others would wait for it in the next.
            _deferred_signals(enabled=not has_workers(trainer.strategy)) as signalled,
        ):
            for step in range(start + 1, options.steps + 1):
                tensors = trainer.step(bar.next_batch(batches))
                bar.advance()
                last = step == options.steps
                interrupted = signalled.is_set() and not last
                checkpoint_due = last or step % options.checkpoint_every == 0
                summary_due = last or step % options.summary_every == 0
                if not (interrupted or checkpoint_due or summary_due or step % _STEPS_BETWEEN_READINGS == 0):
                    continue

                losses = {name: float(value) for name, value in tensors.items()}
                summaries.write_losses(losses, bar.rates())
                saving = checkpoint_due or interrupted
                bad_steps = self._check_finite(saving, last)
                if checkpoint_due and self._validation is not None:
                    validation_loss = self._validation.validate(trainer, self._paths)
                    summaries.write_scalars({f"validation/{self._validation.name}": validation_loss})
                    bar.validation_loss = validation_loss
                if saving and self._chief and (last or not bad_steps):
                    self._checkpoints.write(trainer.state(), self._paths)
                stopping_early = checkpoint_due and self._out_of_patience(step)
                bar.show(losses, final=last or stopping_early)
                if summary_due or stopping_early:
                    summaries.write_weights_and_samples()
                if stopping_early:
                    break
                if interrupted:
                    raise KeyboardInterrupt(
                        f"Stopped after step {step:,}. Start the same run again to go on."
                    )
        return losses

    def _resume(self) -> int:
        """Restores the newest checkpoint, and returns its step."""
        checkpoint = self._checkpoints.read()
        if checkpoint is not None:
            checkpoint.restore(self._trainer.state(), self._paths)
            if checkpoint.plan_version != PLAN_VERSION and checkpoint.step < self._options.steps:
                warn(
                    f"{checkpoint.file} was saved under another version of datapipe's plan, whose order may differ. "
                    "The rest of its epoch may repeat some records and miss others. Later epochs are whole."
                )
        step = self._trainer.steps_done
        found = sorted({int(value) for value in gather_from_workers(self._trainer.strategy, step)})
        if len(found) > 1:
            raise UsageError(
                f"The workers found different steps in {self._run}: {found}. Put it on shared storage."
            )
        return step

    def _out_of_patience(self, step: int) -> bool:
        return self._validation is not None and self._validation.out_of_patience(step)

    def _check_finite(self, saving: bool, last: bool) -> int:
        """Raises if the run has diverged. Returns for how many steps the loss has not been finite."""
        state, step = self._trainer.state(), self._trainer.steps_done
        bad_steps = int(state["bad_steps"].numpy())
        # One bad batch at the very end has changed no weight, and is no reason to fail.
        limit = min(2, step) if last else _MAX_BAD_STEPS
        if bad_steps >= limit:
            since = step - bad_steps + 1
            raise self._diverged(f"the loss has been non-finite (NaN or infinite) since step {since:,}")
        for name in self._trainer.objective.updates:
            skipped = int(state[f"updates/{name}/skipped"].numpy())
            if skipped >= _MAX_SKIPPED_UPDATES:
                raise self._diverged(
                    f"the gradient of the update {name!r} was non-finite (NaN or infinite) {skipped} times "
                    "in a row"
                )
        if saving and not all(np.isfinite(variable.numpy()).all() for variable in state.values()):
            raise self._diverged("an update made the weights non-finite (NaN or infinite)")
        return bad_steps

    def _diverged(self, cause: str) -> DivergedError:
        saved = self._checkpoints.steps()
        kept = "There is no checkpoint yet."
        if saved:
            kept = f"The last good checkpoint is {self._checkpoints.path(saved[-1])}."
        return DivergedError(
            f"Stopped at step {self._trainer.steps_done:,}: {cause}. {kept} Look for NaNs in the data, lower "
            "the learning rate, or train in float32."
        )


class Summaries:
    """Writes a trainer's scalars, histograms and pictures if it is `enabled`. Use it as a context manager."""

    def __init__(self, run: str, trainer: Trainer, enabled: bool) -> None:
        require("tensorboard", "train")
        self._trainer = trainer
        self._writer = None
        if enabled:
            try:
                self._writer = tf.summary.create_file_writer(join(run, "tensorboard"))
            except tf.errors.OpError as error:
                warn(f"Training without TensorBoard files: {error.message}")

    def __enter__(self) -> "Summaries":
        return self

    def __exit__(self, *_: object) -> None:
        if self._writer is not None:
            self._writer.close()

    def write_scalars(self, values: Mapping[str, float]) -> None:
        if self._writer is None:
            return
        with self._writer.as_default(step=self._trainer.steps_done):
            for name, value in values.items():
                tf.summary.scalar(name, value)

    def write_losses(self, losses: Mapping[str, float], rates: Mapping[str, float]) -> None:
        """The losses, with the speed and the loss scales."""
        values = {f"loss/{name}": value for name, value in losses.items()}
        values |= {f"speed/{name}": value for name, value in rates.items()}
        state = self._trainer.state()
        for name in self._trainer.objective.updates:
            values[f"loss_scale/{name}"] = state[f"updates/{name}/scale"].numpy()
        self.write_scalars(values)

    def write_weights_and_samples(self) -> None:
        if self._writer is None:
            return
        with self._trainer.averaged():
            picture = self._trainer.objective.preview()
        with self._writer.as_default(step=self._trainer.steps_done):
            if picture is not None:
                tf.summary.image("samples", picture[None])
            for role, network in networks_of(self._trainer.objective).items():
                for index, weight in enumerate(network.trainable_weights):
                    tf.summary.histogram(f"{role}/{index:03}_{weight.name}", weight.numpy())
        self._writer.flush()


class ProgressBar:
    """Counts steps and the time spent waiting for batches. Use it as a context manager.

    The first step is left out of the rates, as it is mostly compilation.

    Attributes:
        validation_loss: The latest one, which is shown beside the losses.
    """

    def __init__(self, done: int, total: int, visible: bool) -> None:
        self._done, self._total = done, total
        self._console = rich.console.Console(stderr=True, quiet=not visible, highlight=False)
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=16),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("compiling", total=total, completed=done)
        self._first = done + 1
        self._start = self._last_line = time.monotonic()
        self._waited = 0.0
        self.validation_loss: float | None = None

    def __enter__(self) -> "ProgressBar":
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def next_batch(self, batches: Iterator[Any]) -> Any:
        before = time.monotonic()
        batch = next(batches)
        self._waited += time.monotonic() - before
        return batch

    def advance(self) -> None:
        self._done += 1
        if self._done == self._first and self._done < self._total:
            self._start, self._waited = time.monotonic(), 0.0

    def rates(self) -> dict[str, float]:
        """Steps per second, and the share of the time that went on waiting for input."""
        seconds = time.monotonic() - self._start
        return {
            "steps_per_second": max(self._done - self._first, 1) / seconds,
            "input_wait": self._waited / seconds,
        }

    def show(self, losses: Mapping[str, float], final: bool = False) -> None:
        """Updates the bar. A file gets a line only now and then, and for the `final` step."""
        rates = self.rates()
        seconds_left = 0 if final else round((self._total - self._done) / rates["steps_per_second"])
        words = [
            f"step {self._done:,}/{self._total:,}",
            f"{datetime.timedelta(seconds=seconds_left)} left",
            f"{rates['steps_per_second']:.1f}/s",
            f"input wait {rates['input_wait']:.0%}",
        ]
        words += [f"{name} {value:.4g}" for name, value in losses.items()]
        if self.validation_loss is not None:
            words.append(f"validation {self.validation_loss:.4g}")
        line = "  ".join(words)
        self._bar.update(self._task, completed=self._done, description=line)
        due = final or time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES
        if due and not self._console.is_terminal:
            self._console.print(line, soft_wrap=True, markup=False)
            self._last_line = time.monotonic()


@contextlib.contextmanager
def _deferred_signals(enabled: bool) -> Iterator[threading.Event]:
    """Turns the first SIGINT or SIGTERM into an event. A second one acts as usual."""
    stop = threading.Event()
    previous: dict[int, Any] = {}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def request_stop(*_: Any) -> None:
        stop.set()
        restore()

    if enabled and threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) not in (None, signal.SIG_IGN):
                previous[number] = signal.signal(number, request_stop)
    try:
        yield stop
    finally:
        restore()
