"""The devices that `train` names, and the step as the single program that a TPU gets."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from datapipe.training import Schedule, Trainer, devices
from datapipe.training.step import OneProgram, StepParts
from tests.training.formulas import normal
from tests.training.toys import Duel, Line, sgd, snapshot

pytestmark = pytest.mark.slow


def one_program(tf, objective, schedule):
    parts = StepParts(objective, schedule, seed=0, average_decay=0.99)
    return parts, OneProgram(parts, tf.distribute.get_strategy())


@pytest.mark.parametrize(
    ("make", "schedule"),
    [(Duel, Schedule(3, 1)), (lambda: Line(sgd(momentum=0.9), "mixed_float16"), Schedule(0, 2))],
    ids=["a loop of substeps", "momentum and a loss scale"],
)
def test_one_program_gives_the_state_of_separate_ones_even_after_a_bad_batch(tf, make, schedule):
    trainer, (parts, program) = Trainer(make(), schedule, xla=False), one_program(tf, make(), schedule)
    for seed in range(3):
        batch = {"x": normal(8, 2, seed=seed), "row_mask": np.arange(8) < (8, 8, 1)[seed]}
        if seed == 1:
            batch["x"][0] = np.nan
        expected, found = (
            trainer.step(batch),
            program({key: tf.constant(value) for key, value in batch.items()}),
        )
        assert_allclose([found[name] for name in expected], list(expected.values()), rtol=1e-3)
    for name, value in snapshot(trainer).items():
        assert np.isfinite(value).all()
        assert_allclose(parts.state()[name].numpy(), value, rtol=1e-5, err_msg=name)


def test_devices_are_named(tf, two):
    assert devices.describe_devices(tf.distribute.get_strategy()) == "the CPU"
    assert devices.describe_devices(two) == "2 logical CPUs"


@pytest.mark.parametrize(
    ("device_file", "replicas", "words"),
    [
        ("/dev/nvidia", 1, "install the gpu extra"),
        ("/dev/accel", 1, "--tpu local"),
        ("none", 2, "2 logical CPUs"),
    ],
)
def test_falling_back_to_cpus_is_warned_of(tf, two, monkeypatch, device_file, replicas, words):
    monkeypatch.delenv("TPU_ACCELERATOR_TYPE", raising=False)
    monkeypatch.setattr(devices.glob, "glob", lambda pattern: [pattern] * pattern.startswith(device_file))
    with pytest.warns(UserWarning, match=words):
        devices.warn_of_cpu_fallback(two if replicas == 2 else tf.distribute.get_strategy())


@pytest.mark.filterwarnings("error")
def test_a_machine_without_an_accelerator_gets_no_warning(tf, monkeypatch):
    monkeypatch.delenv("TPU_ACCELERATOR_TYPE", raising=False)
    monkeypatch.setattr(devices.glob, "glob", lambda pattern: [])
    assert devices.warn_of_cpu_fallback(tf.distribute.get_strategy()) is None
