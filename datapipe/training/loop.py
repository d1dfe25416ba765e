"""The training loop: batches in, checkpoints and reports out."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

import datapipe
from datapipe._core.checks import check_int
from datapipe.errors import DatapipeError, UsageError
from datapipe.storage import locate
from datapipe.training.checkpoints import Checkpoints
from datapipe.training.devices import has_workers, is_chief
from datapipe.training.progress_bar import ProgressBar
from datapipe.training.summaries import Summaries
from datapipe.training.trainer import Trainer

# Reading a value makes the host wait for the accelerator, so it is not done in every step.
_STEPS_BETWEEN_READINGS = 10
_MAX_BAD_STEPS = 20
# More than the halvings that take a loss scale from its start to its floor.
_MAX_SKIPPED_UPDATES = 50


class DivergedError(DatapipeError):
    """A loss or a gradient stayed infinite or NaN. The last good checkpoint is kept."""


def fit(
    trainer: Trainer,
    path: str | os.PathLike[str],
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
        path: A dataset.
        run: The folder for `checkpoints` and `tensorboard`. All workers must see the same one.
        steps: The global step to stop at.
        checkpoint_every: Steps between checkpoints. The last step gets one too.
        summary_every: Steps between histograms and pictures. Losses are logged every 10 steps.
        progress: Show progress on standard error.
        load_options: For `datapipe.load`, such as `split`, `batching` and `fields`. Batch sizes must be
            multiples of `trainer.batch_multiple`.

    Returns:
        The losses of the last step, or nothing if no step was left to do.

    Raises:
        DivergedError: A loss or a gradient stayed infinite or NaN.
    """
    for name, value in (
        ("steps", steps),
        ("checkpoint_every", checkpoint_every),
        ("summary_every", summary_every),
    ):
        check_int(name, value)
    for name in {"epochs", "start_step", "label"} & set(load_options):
        raise UsageError(
            f"fit reads whole batches without end, from the checkpoint's step. Leave out {name}."
        )
    run, chief = locate(run), is_chief(trainer.strategy)
    checkpoints = Checkpoints(run)
    if (arrays := checkpoints.read()) is not None:
        checkpoints.assign(trainer.state(), arrays)
    start = trainer.steps_done
    _check_workers_agree(trainer.strategy, start, run)
    if start >= steps:
        return {}

    options = {"split": "train", "seed": trainer.seed, **load_options, "epochs": None, "start_step": start}
    batches = iter(datapipe.distribute(trainer.strategy, path, **options))
    with contextlib.ExitStack() as stack:
        summaries = stack.enter_context(contextlib.closing(Summaries(run, trainer))) if chief else None
        bar = stack.enter_context(ProgressBar(start, steps, visible=progress and chief))
        # A worker cannot end its step alone: the others would wait for it in the next.
        stop = stack.enter_context(_deferred_signals(enabled=not has_workers(trainer.strategy)))
        for step in range(start + 1, steps + 1):
            tensors = trainer.step(bar.next_batch(batches))
            bar.advance()
            stopping = stop.is_set()
            last = step == steps or stopping
            save, draw = last or step % checkpoint_every == 0, step == steps or step % summary_every == 0
            if not (save or draw or step % _STEPS_BETWEEN_READINGS == 0):
                continue
            losses = {name: float(value) for name, value in tensors.items()}
            bar.show(losses)
            if summaries:
                summaries.scalars(losses, bar.rates())
            bad_steps = _check_finite(trainer, checkpoints, save, step == steps)
            if save and chief and (not bad_steps or step == steps):
                checkpoints.write(trainer.state())
            if draw and summaries:
                summaries.weights_and_samples()
            if stopping and step < steps:
                raise KeyboardInterrupt(f"Stopped after step {step:,}. Start the same run again to go on.")
    return losses


def _check_finite(trainer: Trainer, checkpoints: Checkpoints, saving: bool, at_end: bool) -> int:
    """Raises if the run has diverged. Returns for how many steps the loss has not been finite."""
    state, step = trainer.state(), trainer.steps_done
    bad_steps = int(state["bad_steps"].numpy())
    skipped, name = max((int(state[f"updates/{n}/skipped"].numpy()), n) for n in trainer.objective.updates)
    # One bad batch at the very end has changed no weight, and is no reason to fail.
    if bad_steps >= (min(2, step) if at_end else _MAX_BAD_STEPS):
        cause = f"the loss has been non-finite (NaN or infinite) since step {step - bad_steps + 1:,}"
    elif skipped >= _MAX_SKIPPED_UPDATES:
        cause = (
            f"the gradient of the update {name!r} was non-finite (NaN or infinite) {skipped} times in a row"
        )
    elif saving and not all(np.isfinite(variable.numpy()).all() for variable in state.values()):
        cause = "an update made the weights non-finite (NaN or infinite)"
    else:
        return bad_steps
    saved = checkpoints.steps()
    kept = (
        f"The last good checkpoint is {checkpoints.path(saved[-1])}."
        if saved
        else "There is no checkpoint yet."
    )
    raise DivergedError(
        f"Stopped at step {step:,}: {cause}. {kept} Look for NaNs in the data, lower the learning rate, or "
        "train in float32."
    )


def _check_workers_agree(strategy: tf.distribute.Strategy, step: int, run: str) -> None:
    if has_workers(strategy):
        mine = strategy.experimental_distribute_values_from_function(lambda _: tf.constant([step], tf.int64))
        if len(found := sorted(set(strategy.gather(mine, axis=0).numpy().tolist()))) > 1:
            raise UsageError(
                f"The workers found different steps in {run}: {found}. Put it on shared storage."
            )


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
