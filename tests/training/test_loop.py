"""`fit` with a small objective of the user's own."""

import itertools
import os
import re
import signal
import time

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import datapipe
from datapipe import DataError
from datapipe.planning.plan import PLAN_VERSION
from datapipe.training import DivergedError, Schedule, Trainer, fit
from datapipe.training.checkpoints import Checkpoints, weight_paths, weights_by_name
from datapipe.training.loop import LoopOptions, ProgressBar, TrainingLoop, Validation
from tests.training.datasets import stored_splits
from tests.training.formulas import normal
from tests.training.toys import Duel, Line, Normed, sgd, snapshot, trainer_on

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def points(tmp_path_factory):
    return stored_splits(tmp_path_factory.mktemp("points"), {"train": {"x": normal(22, 2)}})


def line():
    return Trainer(Line(sgd(0.1, momentum=0.9)), xla=False)


def run_to(steps, trainer, points, run, **options):
    fit(trainer, points, run, steps=steps, **{"batching": 4, "progress": False, **options})
    return trainer


def assert_same_state(first, second):
    expected = snapshot(second)
    for name, value in snapshot(first).items():
        assert_array_equal(value, expected[name], err_msg=name)


def test_loop_trains_on_the_planned_batches_on_two_replicas(points, tmp_path, two):
    trainer = run_to(8, trainer_on(two, Line, seed=3), points, tmp_path)
    batches = itertools.islice(datapipe.numpy_batches(points, batching=4, seed=3, epochs=None), 8)
    assert_allclose(trainer.objective.kernel, -sum(b["x"][b["row_mask"]].mean(0) for b in batches), atol=1e-5)


def test_fit_takes_a_view(points, tmp_path):
    view = datapipe.open_records(points).select([3, 8])
    trainer = run_to(1, Trainer(Line(), xla=False), view, tmp_path, batching=2)
    assert_allclose(trainer.objective.kernel, -normal(22, 2)[[3, 8]].mean(0), rtol=1e-6)


def test_validation_keeps_the_best_checkpoint_and_patience_outlasts_a_restart(points, tmp_path):
    losses = {2: 5.0, 4: 3.0, 6: 4.0, 8: np.nan, 10: 3.0, 12: 1.0}

    def steps_done(steps):
        trainer = line()
        validation = Validation(str(tmp_path), "loss", lambda: losses[trainer.steps_done], patience_steps=6)
        TrainingLoop(trainer, str(tmp_path), LoopOptions(steps, 2, 100, False), validation).run(
            points, {"batching": 4}
        )
        return trainer.steps_done

    assert [steps_done(6), steps_done(100), steps_done(100)] == [6, 10, 10]
    best = Checkpoints.best(str(tmp_path))
    assert (best.steps(), best.read().validation_loss) == ([4], 3.0)


def test_weights_of_one_shape_find_their_places_when_keras_lists_them_in_another_order(tmp_path):
    def network(*names):
        model = keras.Sequential([keras.Input([2]), *(keras.layers.Dense(2, name=name) for name in names)])
        return {"generator": model}

    saved, reordered = network("inner", "outer"), network("outer", "inner")
    Checkpoints(str(tmp_path)).write(
        {"step": keras.Variable(1), **weights_by_name(saved)}, weight_paths(saved)
    )
    Checkpoints(str(tmp_path)).read().weights_only(False).restore(
        weights_by_name(reordered), weight_paths(reordered)
    )
    for name in ("inner", "outer"):
        assert_array_equal(*(each["generator"].get_layer(name).kernel.numpy() for each in (saved, reordered)))


def test_resumed_run_has_the_state_of_an_unbroken_one(tmp_path):
    points = stored_splits(tmp_path, {"train": {"x": normal(22, 3)}})
    unbroken, resumed = (Trainer(Normed(), Schedule(joint=True), xla=False) for _ in range(2))
    run_to(9, unbroken, points, tmp_path, batching=8, checkpoint_every=5)
    (tmp_path / "checkpoints" / "step-00000009.npz").unlink()
    assert_same_state(run_to(9, resumed, points, tmp_path, batching=8), unbroken)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_step_and_leaves_a_checkpoint(points, tmp_path, number):
    trainer, before = line(), signal.getsignal(number)
    step = trainer.step

    def signalled(batch):
        if trainer.steps_done == 6:
            os.kill(os.getpid(), number)
        return step(batch)

    trainer.step = signalled
    with pytest.raises(KeyboardInterrupt, match="after step 7"):
        run_to(50, trainer, points, tmp_path)
    assert Checkpoints(str(tmp_path)).steps() == [7]
    assert signal.getsignal(number) == before


def test_newest_checkpoints_are_kept_and_a_damaged_one_is_passed_over(points, tmp_path):
    unbroken = run_to(11, line(), points, tmp_path, checkpoint_every=2)
    files = sorted((tmp_path / "checkpoints").iterdir())
    assert [file.name for file in files] == [f"step-{step:08}.npz" for step in (8, 10, 11)]
    files[-1].write_bytes(files[-1].read_bytes()[:-40])
    with pytest.warns(UserWarning, match="step-00000011.npz, which is damaged"):
        assert_same_state(run_to(11, line(), points, tmp_path), unbroken)
    for file in files:
        file.write_bytes(b"")
    with pytest.warns(UserWarning), pytest.raises(DataError, match="Every checkpoint"):
        run_to(12, line(), points, tmp_path)


def test_checkpoint_of_another_model_or_a_later_format_is_refused(points, tmp_path):
    run_to(1, line(), points, tmp_path)
    with pytest.raises(DataError, match="another model"):
        run_to(2, Trainer(Duel()), points, tmp_path)
    np.savez(tmp_path / "checkpoints" / "step-00000005.npz", format=4)
    with pytest.raises(DataError, match=r"format 4.*Upgrade"):
        run_to(9, line(), points, tmp_path)


@pytest.mark.filterwarnings("error:.*plan")
def test_resuming_warns_only_if_steps_are_left_under_another_plan(points, tmp_path):
    run_to(1, trainer := line(), points, tmp_path)
    run_to(2, trainer, points, tmp_path)
    file = tmp_path / "checkpoints" / "step-00000002.npz"
    np.savez(file, **dict(np.load(file)) | {"plan": PLAN_VERSION + 1})
    run_to(2, trainer, points, tmp_path)
    with pytest.warns(
        UserWarning, match="step-00000002.npz was saved under another version of datapipe's plan"
    ):
        run_to(3, trainer, points, tmp_path)
    assert run_to(4, trainer, points, tmp_path).steps_done == 4


def poisoned(steps):
    """A trainer whose batches are NaN in these steps."""
    trainer = line()
    step = trainer.step
    trainer.step = lambda batch: step(
        {**batch, "x": batch["x"] * (np.nan if trainer.steps_done + 1 in steps else 1)}
    )
    return trainer


@pytest.mark.parametrize(("steps", "stop"), [(1000, 35), (18, 18)])
def test_lasting_nan_stops_the_run_and_keeps_the_last_good_checkpoint(points, tmp_path, steps, stop):
    with pytest.raises(
        DivergedError, match=rf"step {stop}: .*non-finite.* since step 13.*step-00000010\.npz"
    ):
        run_to(steps, poisoned(range(13, 2000)), points, tmp_path, checkpoint_every=5)
    saved = Checkpoints(str(tmp_path)).read().arrays
    assert saved["step"] == 10
    assert all(np.isfinite(array).all() for array in saved.values())


def test_passing_nan_does_not_stop_the_run(points, tmp_path):
    trainer = run_to(40, poisoned([9, 10, 11, 40]), points, tmp_path)
    assert np.isfinite(trainer.objective.kernel).all()
    assert Checkpoints(str(tmp_path)).steps() == [40]


def test_lasting_nan_in_the_gradient_alone_stops_the_run(tf, points, tmp_path):
    class Cusp(Line):
        def losses(self, batch, noise, substep):
            return {"loss": tf.sqrt(tf.abs(self.generator(batch["x"])[:, 0]))}

    with pytest.raises(DivergedError, match="gradient of the update 'only'"):
        run_to(1000, Trainer(Cusp()), points, tmp_path)


def test_ruined_weights_are_never_saved(points, tmp_path):
    with pytest.raises(DivergedError, match=r"weights non-finite.*no checkpoint yet"):
        run_to(1, Trainer(Line(sgd(np.inf))), points, tmp_path)
    assert not Checkpoints(str(tmp_path)).steps()


def test_progress_shows_the_share_of_time_spent_waiting_and_the_time_left(monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])

    def batches():
        while True:
            clock[0] += 1
            yield None

    with ProgressBar(0, 50, visible=True) as bar:
        for compute in (100, 3, 3, 3, 3):
            bar.next_batch(batches())
            clock[0] += compute
            bar.advance()
        bar.show({"loss": 0.5})
    assert re.fullmatch(
        r"step 5/50  0:03:00 left  0.2/s  input wait 25%  loss 0.5\n", capsys.readouterr().err
    )
