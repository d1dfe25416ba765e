"""Validation while training: it keeps the best checkpoint, and says when to stop."""

import math
from collections.abc import Callable, Mapping

from datapipe.training.checkpoints import Checkpoints
from datapipe.training.devices import gather_from_workers, is_chief
from datapipe.training.trainer import Trainer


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
