import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from datapipe import UsageError
from datapipe.training import Objective, Schedule, Trainer, Update, layers, make_strategy
from tests.training.formulas import normal
from tests.training.toys import Duel, Line, Normed, dense, rows, sgd, snapshot, trainer_on, untraced

pytestmark = pytest.mark.filterwarnings("ignore:Training without XLA")
ORDERS = [((1, 1, False), "dg"), ((3, 2, False), "dddgg"), ((3, 1, True), "jdd"), ((2, 3, True), "jjg")]


@pytest.fixture(params=["one", "two"])
def strategy(request, tf, two):
    return two if request.param == "two" else tf.distribute.get_strategy()


@pytest.mark.slow
@pytest.mark.parametrize(("counts", "order"), ORDERS)
def test_substeps_take_their_own_rows_in_order_and_see_earlier_updates(strategy, counts, order):
    trainer = trainer_on(strategy, Duel, Schedule(*counts), xla=order == "jdd")
    x = normal(4 * len(order), 1)
    trainer.step({"x": x})

    g, d = 0.5, -0.3
    for place, kind in enumerate(order):
        mine = x[place :: len(order), 0]
        d_slope, g_slope = np.mean(2 * (d - g) * mine**2), np.mean(2 * ((g + d) * mine - 1) * mine)
        d, g = d - 0.1 * d_slope * (kind in "dj"), g - 0.1 * g_slope * (kind in "gj")
    found = [
        network.kernel.numpy().item()
        for network in (trainer.objective.generator, trainer.objective.discriminator)
    ]
    assert_allclose(found, [g, d], rtol=1e-5)
    assert trainer.steps_done == 1
    assert trainer.batch_multiple == strategy.num_replicas_in_sync * len(order)


@pytest.mark.slow
def test_each_kind_of_substep_is_compiled_once_for_each_shape():
    trainer = Trainer(Duel(), Schedule(3, 2))
    for shape in [(10, 1), (5, 2), (10, 1), (5, 2)]:
        trainer.step({"x": normal(*shape), "name": np.array(["text"] * shape[0])})
    assert trainer.xla
    assert sorted(trainer.objective.traces) == [
        (kind, *shape, True) for kind in ("discriminator", "generator") for shape in ((1, 2), (2, 1))
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("schedule", "moved"),
    [
        (Schedule(1, 0), {"discriminator"}),
        (Schedule(0, 1), {"generator"}),
        (Schedule(joint=True), {"discriminator", "generator"}),
    ],
)
@untraced()
def test_statistics_move_only_in_their_own_networks_substeps(schedule, moved):
    trainer = Trainer(Normed(), schedule, xla=False)
    trainer.step(rows(8))
    for role in ("discriminator", "generator"):
        (variance,) = [w for w in getattr(trainer.objective, role).weights if w.name == "moving_variance"]
        assert (variance.numpy() != 1).any() == (role in moved)


def test_gradients_are_averaged_over_real_positions(strategy):
    trainer = trainer_on(strategy, Line)
    x, lengths = normal(4, 2), np.array([10, 5, 1, 99])
    trainer.step({"x": x, "length": lengths, "row_mask": np.array([True, True, True, False])})
    assert_allclose(trainer.objective.kernel, -np.average(x[:3], 0, lengths[:3]), rtol=1e-5)
    loss = trainer.step({"x": np.ones((4, 2), np.float32)})["loss"]
    assert_allclose(loss, -np.average(x[:3], 0, lengths[:3]).sum(), rtol=1e-5)


def test_a_slice_of_filler_changes_nothing():
    trainer = Trainer(Line(sgd(1.0, momentum=0.9)), Schedule(0, 2))
    losses = trainer.step({"x": np.float32([[1, 2], [0, 0]]), "row_mask": np.array([True, False])})
    assert_array_equal(trainer.objective.kernel, [-1, -2])
    assert np.isfinite(losses["loss"])


def three_steps(trainer):
    """The losses. In the last batch, a second replica has only filler."""
    return [list(trainer.step(rows(16, real, seed)).values()) for seed, real in enumerate([16, 11, 8])]


@pytest.fixture(scope="module")
def on_one_replica(tf):
    trainer = Trainer(Normed(), Schedule(2, 2, joint=True))
    start, losses, end = snapshot(trainer), three_steps(trainer), snapshot(trainer)
    assert trainer.xla
    assert not np.allclose(start["generator/0"], end["generator/0"], atol=1e-3)
    return trainer.schedule, losses, end


@pytest.mark.slow
@pytest.mark.parametrize("central", [False, True], ids=["mirrored", "central"])
def test_two_replicas_give_the_weights_of_one(on_one_replica, central):
    schedule, losses, expected = on_one_replica
    with pytest.warns(UserWarning, match="without XLA: a batch norm spans the replicas"):
        both = trainer_on(make_strategy(2, central_variables=central), Normed, schedule)
    assert not both.xla
    assert_allclose(three_steps(both), losses, rtol=1e-4)
    for name, value in snapshot(both).items():
        assert_allclose(value, expected[name], atol=1e-5, err_msg=name)


@pytest.mark.slow
def test_xla_runs_with_variables_on_one_device():
    trainer = trainer_on(make_strategy(2, central_variables=True), Line)
    trainer.step({"x": np.float32([[1, 2], [3, 4]])})
    assert trainer.xla
    assert_array_equal(trainer.objective.kernel, [-2, -3])


@pytest.mark.slow
def test_overflow_on_the_second_replica_skips_the_update_on_both(two):
    trainer = trainer_on(two, lambda: Line(sgd(1.0, momentum=0.5), "mixed_float16"))
    batch = {"x": np.float32([[1, 1], [6, 6]])}
    # Half of 6 x 2^15 is beyond float16, and half of 6 x 2^14 is not.
    trainer.step(batch)
    for copy in two.experimental_local_results(trainer.objective.generator.kernel.value):
        assert not copy.numpy().any()
    state = snapshot(trainer)
    assert (state["updates/only/scale"], state["updates/only/optimizer/0"], state["step"]) == (2**14, 0, 1)
    trainer.step(batch)
    for copy in two.experimental_local_results(trainer.objective.generator.kernel.value):
        assert_array_equal(copy.numpy()[:, 0], [-3.5, -3.5])


@pytest.mark.slow
def test_loss_scale_saves_tiny_gradients_and_grows(monkeypatch):
    monkeypatch.setattr("datapipe.training.step.GROWTH_INTERVAL", 3)

    class Faint(Line):
        def losses(self, batch, noise, substep):
            return {"loss": 2.0**-30 * keras.ops.cast(self.generator(batch["x"])[:, 0], "float32")}

    trainer = Trainer(Faint(dtype="mixed_float16"))
    for _ in range(4):
        trainer.step({"x": np.float32([[1, 2]])})
    assert_array_equal(trainer.objective.kernel, [-4 * 2.0**-30, -8 * 2.0**-30])
    assert snapshot(trainer)["updates/only/scale"] == 2**16


@pytest.mark.slow
def test_a_bad_batch_leaves_weights_and_statistics_alone():
    trainer = Trainer(Normed(), Schedule(joint=True), xla=False)
    trainer.step(rows(8))
    before, batch = snapshot(trainer), rows(8)
    batch["x"][3] = np.nan
    trainer.step(batch)
    for name, value in snapshot(trainer).items():
        if name.startswith("discriminator"):
            assert_array_equal(value, before[name], err_msg=name)


@pytest.mark.slow
def test_clipping_applies_to_the_sum_over_replicas(strategy):
    trainer = trainer_on(strategy, lambda: Line(sgd(1.0, global_clipnorm=1.0)))
    trainer.step({"x": np.float32([[60, 0], [0, 80]])})
    assert_allclose(trainer.objective.kernel, [-0.6, -0.8], rtol=1e-6)


@pytest.mark.slow
def test_keras_dropout_differs_between_replicas_and_steps(two):
    class Dropped(Objective):
        def __init__(self):
            network = keras.Sequential([keras.Input([400]), keras.layers.Dropout(0.5), dense([0] * 400)])
            super().__init__(network, None, {"only": Update("generator", sgd(1.0), {"generator": "loss"})})

        def losses(self, batch, noise, substep):
            return {"loss": self.generator(batch["x"], training=True)[:, 0]}

    trainer = trainer_on(two, Dropped)
    kernels = []
    for _ in range(2):
        trainer.step({"x": np.ones((2, 400), np.float32)})
        kernels.append(trainer.objective.generator.weights[0].numpy())
    # A gradient of 1 means that just one of the replicas kept that input.
    assert 0.4 < (kernels[0] == -1).mean() < 0.6
    assert (kernels[1] != 2 * kernels[0]).mean() > 0.5


@pytest.mark.slow
def test_regularizers_count_once_on_any_number_of_replicas(strategy):
    def make():
        line = Line()
        line.generator = dense([1, 2], kernel_regularizer=keras.regularizers.L2(0.1))
        return line

    trainer = trainer_on(strategy, make)
    trainer.step({"x": np.zeros((2, 2), np.float32)})
    assert_allclose(trainer.objective.kernel, [0.8, 1.6], rtol=1e-6)


def test_average_follows_the_weights_and_stands_in_only_when_asked():
    trainer = Trainer(Line(), average_decay=0.25)
    average = 0
    for step in range(6):
        trainer.step({"x": np.float32([[1, 0]])})
        decay = min(0.25, step / (step + 9))
        average = decay * average - (1 - decay) * (step + 1)
    with trainer.averaged():
        assert_allclose(trainer.objective.generator(np.float32([[1, 0]])), average, rtol=1e-6)
    assert trainer.objective.kernel[0] == -6


@pytest.mark.slow
@untraced()
def test_first_batch_initialises_weight_normed_layers():
    objective, batch = Normed(), rows(12, real=10)
    for update in objective.updates.values():
        update.optimizer.learning_rate = 0.0
    Trainer(objective, xla=False).step(batch)
    first = next(layer for layer in objective.discriminator.layers if hasattr(layer, "direction"))
    result = first(batch["x"][:10:2]).numpy()
    assert_allclose([result.mean(0), result.std(0)], [[0] * 4, [1] * 4], atol=1e-5)


def test_layer_that_is_never_called_does_not_reset_the_average_on_resuming():
    def trainer():
        line = Line()
        line.generator = keras.Sequential([keras.Input([2]), line.generator])
        line.generator.spare = layers.WeightNormDense(1)
        line.generator.spare.build((None, 2))
        return Trainer(line, xla=False)

    unbroken, resumed, batch = trainer(), trainer(), {"x": np.float32([[1, 2]])}
    for _ in range(3):
        unbroken.step(batch)
    for name, value in snapshot(unbroken).items():
        resumed.state()[name].assign(value)
    for each in (unbroken, resumed):
        each.step(batch)
    np.testing.assert_equal(snapshot(resumed), snapshot(unbroken))


def _with(objective, **attributes):
    vars(objective).update(attributes)
    return objective


def _sharing():
    duel = Duel()
    return _with(duel, discriminator=duel.generator)


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda two: Trainer(Duel(), Schedule(2, 1)).step(rows(4)), "multiples of 3"),
        (lambda two: Trainer(Line()).step((rows(2), None)), "a dict of fields"),
        (lambda two: Trainer(Line(), strategy=two), r"strategy\.scope"),
        (lambda two: Trainer(_sharing()), "Both networks own"),
        (lambda two: Trainer(Line(), Schedule(1, 1)), "No update runs in the discriminator"),
        (lambda two: Trainer(_with(Line(), generator=keras.layers.Dense(1))), "Build it"),
        (lambda two: Line(keras.optimizers.LossScaleOptimizer(sgd())), "Pass the inner optimizer"),
        (
            lambda two: Trainer(_with(Line(), losses=lambda b, *_: {"loss": b["x"]})).step(rows(2)),
            "each of the 2 rows",
        ),
        (
            lambda two: Trainer(_with(Line(), losses=lambda b, *_: {"x": b["x"][:, 0]})).step(rows(2)),
            "returned only",
        ),
        (
            lambda two: Trainer(_with(Line(), losses=lambda b, *_: {"loss": b["x"][:, 0]})).step(rows(2)),
            "does not depend",
        ),
        (lambda two: Schedule(0, 0), "at least 1"),
        (lambda two: make_strategy(64), "before any other TensorFlow op"),
    ],
)
def test_wrong_use_is_explained(two, action, words):
    with pytest.raises(UsageError, match=words):
        action(two)
