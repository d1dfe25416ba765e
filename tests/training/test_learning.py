"""Each model learns something that it did not start with. `tests/benchmarks` has the longer checks of quality."""

import numpy as np
import pytest

from datapipe.training import load_run, train
from tests.training.datasets import stored_splits
from tests.training.formulas import normal

pytestmark = pytest.mark.slow

LABELS = np.arange(512) % 2


def trained(model, splits, folder, **options):
    data = stored_splits(folder, splits)
    train(model, data, folder / "run", field="x", xla=False, progress=False, **options)
    return load_run(folder / "run")


def test_flow_learns_a_correlation_and_does_not_pass_the_true_density(tmp_path):
    noise = normal(2500, 2)
    x = np.column_stack([noise[:, 0], noise[:, 0] + 0.1 * noise[:, 1]])
    splits = {"train": {"x": x[:2000]}, "test": {"x": x[2000:]}}
    run = trained("flow", splits, tmp_path, steps=150, depth=2, width=8, dropout=0, learning_rate=0.02)
    truth = np.mean(noise[2000:] ** 2 / 2 + np.log(2 * np.pi) / 2 + np.log([1, 0.1])) / np.log(2)
    # Taking the two values for independent costs 1.66 bits more.
    assert 0 < -run.score("test")["score"].mean() - truth < 0.2


def test_wgan_learns_where_each_class_lies(tmp_path):
    centres = np.float32([[-3, 3], [3, -3]])
    splits = {"train": {"x": centres[LABELS] + 0.5 * normal(512, 2), "y": LABELS}}
    options = {"joint": True, "discriminator_steps": 1, "learning_rate": 0.002, "batch_size": 32}
    drawn = trained("wgan", splits, tmp_path, label="y", steps=300, width=8, **options).sample(200)
    assert np.mean(np.linalg.norm(drawn["samples"] - centres[drawn["labels"]], axis=1) < 2) > 0.9


def test_acgan_learns_which_half_of_an_image_each_class_lights(tmp_path):
    halves = np.float32([[1, 1, 0, 0], [0, 0, 1, 1]])
    splits = {"train": {"x": halves[LABELS, None] + 0.1 * normal(512, 4, 4), "y": LABELS}}
    options = {"joint": True, "learning_rate": 0.005, "discriminator_learning_rate": 0.005, "batch_size": 32}
    drawn = trained("acgan", splits, tmp_path, label="y", steps=200, width=4, **options).sample(200)
    assert np.mean((drawn["samples"] > 0.5) == halves[drawn["labels"], None]) > 0.9
