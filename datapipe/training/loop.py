"""The training loop: batches in, checkpoints and reports out."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from datapipe._core.checks import check_int
from datapipe._core.notices import warn
from datapipe.dataset.records import PathOrRecords
from datapipe.errors import DatapipeError, UsageError
from datapipe.planning.plan import PLAN_VERSION
from datapipe.reading.tf_data.distribute import distribute
from datapipe.storage import locate
from datapipe.training.checkpoints import Checkpoints
from datapipe.training.devices import gather_from_workers, has_workers, is_chief
from datapipe.training.objective import networks_of
from datapipe.training.progress_bar import ProgressBar
from datapipe.training.summaries import Summaries
from datapipe.training.trainer import Trainer
from datapipe.training.validation import Validation
from datapipe.training.variable_paths import state_paths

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
        batches = iter(_without_autotuning(distribute(trainer.strategy, path, **load_options)))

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


def _without_autotuning(dataset: Any) -> Any:
    """The reader sets its own parallelism. On a busy machine, closing an iterator can wait a minute for the tuner."""
    if not isinstance(dataset, tf.data.Dataset):
        return dataset
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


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
