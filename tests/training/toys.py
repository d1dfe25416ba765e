"""Objectives small enough to follow by hand."""

import contextlib
import warnings

import keras
import numpy as np
import tensorflow as tf

from datapipe.training import Objective, Trainer, Update, layers
from datapipe.training.schedule import roles
from tests.training.formulas import normal


@contextlib.contextmanager
def untraced():
    """Steps run op by op, which for a few steps of a large graph is several times as quick as tracing it.

    It is for tests of something else than the step's program. `test_learning` traces that of each model.
    """
    tf.config.run_functions_eagerly(True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Even though the `tf.config")  # of tf.data's functions
            yield
    finally:
        tf.config.run_functions_eagerly(False)


def dense(kernel, **options):
    layer = keras.layers.Dense(1, use_bias=False, name="same_name", **options)
    layer.build((None, len(kernel)))
    layer.kernel.assign(np.array(kernel, np.float32)[:, None])
    return layer


def sgd(rate=0.1, **options):
    return keras.optimizers.SGD(rate, **options)


class Duel(Objective):
    """Two scalars, g and d, whose gradients depend on each other and on the rows."""

    def __init__(self):
        updates = {role: Update(role, sgd(), {role: role}) for role in ("discriminator", "generator")}
        super().__init__(dense([0.5]), dense([-0.3]), updates)
        self.traces = []

    def losses(self, batch, noise, substep):
        compiled = tf.__internal__.get_enclosing_xla_context() is not None
        self.traces.append((substep, *batch["x"].shape, compiled))
        g, d = self.generator(batch["x"][:, :1])[:, 0], self.discriminator(batch["x"][:, :1])[:, 0]
        both = {"discriminator": (d - g) ** 2, "generator": (g + d - 1) ** 2}
        return {role: both[role] for role in roles(substep)}


class Line(Objective):
    """The loss is `x @ kernel`, so a row's gradient is the row."""

    def __init__(self, optimizer=None, dtype="float32"):
        update = Update("generator", optimizer or sgd(1.0), {"generator": "loss"})
        super().__init__(dense([0, 0], dtype=dtype), None, {"only": update})

    def losses(self, batch, noise, substep):
        return {"loss": self.generator(batch["x"])[:, 0]}

    def positions(self, batch):
        return batch["length"] if "length" in batch else super().positions(batch)

    @property
    def kernel(self):
        return self.generator.kernel.numpy()[:, 0]


class Normed(Objective):
    """A GAN with batch norm in both networks, dropout, and a layer that is initialised from data."""

    def __init__(self):
        def network(units):
            x, mask = keras.Input([3]), keras.Input([], dtype="bool")
            hidden = layers.MaskedBatchNorm()(layers.WeightNormDense(4)(x, mask=mask), mask=mask)
            hidden = layers.ReplicaDropout(0.2)(keras.layers.Activation("tanh")(hidden))
            return keras.Model([x, mask], keras.layers.Dense(units)(hidden))

        keras.utils.set_random_seed(1)
        updates = {r: Update(r, sgd(momentum=0.5), {r: r}) for r in ("discriminator", "generator")}
        super().__init__(network(3), network(1), updates)

    def losses(self, batch, noise, substep):
        mask = batch["row_mask"]
        fakes = tf.tanh(self.generator([noise.normal([3]), mask], training=True))
        real, fake = (self.discriminator([x, mask], training=True)[:, 0] for x in (batch["x"], fakes))
        return {
            "discriminator": tf.nn.softplus(-real) + tf.nn.softplus(fake),
            "generator": tf.nn.softplus(-fake),
        }


def rows(count, real=None, seed=0):
    return {
        "x": normal(count, 3, seed=seed),
        "row_mask": np.arange(count) < (count if real is None else real),
    }


def trainer_on(strategy, make, *args, **options):
    with strategy.scope():
        objective = make()
    return Trainer(objective, *args, strategy=strategy, **options)


def snapshot(trainer):
    return {name: variable.numpy() for name, variable in trainer.state().items()}
