"""Runs of format 1, which every later release must open, sample from and resume. Never write them again.

Each has 20 steps on `dataset`. Its `expected.npz` holds its first 4 samples; `resumed` there is the
generator's weights and averages after 3 more steps.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from datapipe.training import load_run, train

STORED = Path(__file__).parent / "stored_runs"


@pytest.mark.parametrize("name", ["acgan", "wgan", "flow", "flow-dna"])
def test_stored_run_gives_its_samples(name):
    expected, found = np.load(STORED / name / "expected.npz"), load_run(STORED / name).sample(4)
    assert set(found) == set(expected) - {"resumed"}
    for key, values in found.items():
        assert values.dtype == expected[key].dtype
        assert_allclose(values, expected[key], rtol=1e-4, atol=1e-5, err_msg=key)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "field", "label"), [("acgan", "image", "y"), ("wgan", "bases", "y"), ("flow", "pixels", None)]
)
def test_stored_run_resumes_to_the_same_weights(tmp_path, model, field, label):
    run = shutil.copytree(STORED / model, tmp_path / "run")
    train(model, STORED / "dataset", run, field=field, label=label, steps=23, xla=False, progress=False)
    saved = np.load(run / "checkpoints" / "step-00000023.npz")
    found = [saved[name].ravel() for name in sorted(saved) if name.startswith(("generator/", "average/"))]
    assert_allclose(np.concatenate(found), np.load(run / "expected.npz")["resumed"], atol=2e-4)
