"""What a run writes for TensorBoard, in `RUN/tensorboard`."""

import warnings
from collections.abc import Mapping

import tensorflow as tf

from datapipe._core.extras import require
from datapipe.storage import join
from datapipe.training.objective import networks_of
from datapipe.training.trainer import Trainer


class Summaries:
    """Writes a trainer's scalars, histograms and pictures."""

    def __init__(self, run: str, trainer: Trainer) -> None:
        require("tensorboard", "train")
        self._trainer = trainer
        try:
            self._writer = tf.summary.create_file_writer(join(run, "tensorboard"))
        except tf.errors.OpError as error:
            warnings.warn(f"Training without TensorBoard files: {error.message}", stacklevel=2)
            self._writer = tf.summary.create_noop_writer()

    def scalars(self, losses: Mapping[str, float], rates: Mapping[str, float]) -> None:
        values = {f"loss/{name}": value for name, value in losses.items()}
        values |= {f"speed/{name}": value for name, value in rates.items()}
        state = self._trainer.state()
        values |= {
            f"loss_scale/{n}": state[f"updates/{n}/scale"].numpy() for n in self._trainer.objective.updates
        }
        with self._writer.as_default(step=self._trainer.steps_done):
            for name, value in values.items():
                tf.summary.scalar(name, value)

    def weights_and_samples(self) -> None:
        with self._trainer.averaged():
            picture = self._trainer.objective.preview()
        with self._writer.as_default(step=self._trainer.steps_done):
            if picture is not None:
                tf.summary.image("samples", picture[None])
            for role, network in networks_of(self._trainer.objective).items():
                for place, weight in enumerate(network.trainable_weights):
                    tf.summary.histogram(f"{role}/{place:03}_{weight.name}", weight.numpy())
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
