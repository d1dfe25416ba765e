"""Runs that every later release must open, sample from and resume. Never write them again.

Those of format 1 have 20 steps on `dataset`, and those of format 2 on `dataset-2`. Of format 3, `wgan-vectors` has
20 on `dataset-2`, and `flow-table` and `wgan-table` on the table of `test_tables.py`.
Each `expected.npz` holds the run's first 4 samples. Some also hold `resumed`, which no test reads, since
it depends on the order of the batches.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from datapipe.planning.plan import PLAN_VERSION
from datapipe.training import load_run, train
from tests.training.toys import untraced

pytestmark = pytest.mark.slow

STORED = Path(__file__).parent / "stored_runs"


@pytest.mark.parametrize("name", sorted(file.parent.name for file in STORED.glob("*/expected.npz")))
def test_stored_run_gives_its_samples(name):
    expected, found = np.load(STORED / name / "expected.npz"), load_run(STORED / name).sample(4)
    assert set(found) == set(expected) - {"resumed"}
    for key, values in found.items():
        assert values.dtype == expected[key].dtype
        assert_allclose(values, expected[key], rtol=1e-4, atol=1e-5, err_msg=key)


@pytest.mark.parametrize(
    ("name", "dataset", "fields"),
    [
        ("acgan", "dataset", {"field": "image", "label": "y"}),
        ("wgan", "dataset", {"field": "bases", "label": "y"}),
        ("flow", "dataset", {"field": "pixels"}),
        ("flow-showers", "dataset-2", {"field": "cells", "label": "y", "condition": "energy"}),
        ("wgan-vectors", "dataset-2", {"field": "cells", "condition": "energy"}),
    ],
)
@untraced()
def test_stored_run_resumes_and_warns_only_of_another_plan(tmp_path, recwarn, name, dataset, fields):
    run = shutil.copytree(STORED / name, tmp_path / "run")
    train(name.split("-")[0], STORED / dataset, run, steps=21, xla=False, progress=False, **fields)
    before, after = (np.load(run / "checkpoints" / f"step-{step:08}.npz") for step in (20, 21))
    # One step of Adam moves a weight by at most about three times its learning rate.
    rate = json.loads((run / "run.json").read_text())["options"]["learning_rate"]
    weights = [name for name in before if name.startswith("generator/") and before[name].ndim > 1]
    assert 0 < max(np.abs(after[name] - before[name]).max() for name in weights) < 4 * rate
    messages = [str(warning.message) for warning in recwarn if warning.category is UserWarning]
    assert len(messages) == (before.get("plan") != PLAN_VERSION), messages
    assert all("another version of datapipe's plan" in message for message in messages)
