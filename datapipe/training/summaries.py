"""What a run writes for TensorBoard, in `RUN/tensorboard`."""

from collections.abc import Mapping

import tensorflow as tf

from datapipe._core.extras import require
from datapipe._core.notices import warn
from datapipe.storage import join
from datapipe.training.objective import networks_of
from datapipe.training.trainer import Trainer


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
