"""Runs that every later release must open, sample from and resume. Never write them again.

Those of format 1 have 20 steps on `dataset`, and those of format 2 on `dataset-2`. Each `expected.npz` holds the run's
first 4 samples; `resumed` there is the generator's weights and averages after 3 more steps.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from datapipe.training import load_run, train

STORED = Path(__file__).parent / "stored_runs"


@pytest.mark.parametrize("name", ["acgan", "wgan", "flow", "flow-dna", "flow-showers", "wgan-signal"])
def test_stored_run_gives_its_samples(name):
    expected, found = np.load(STORED / name / "expected.npz"), load_run(STORED / name).sample(4)
    assert set(found) == set(expected) - {"resumed"}
    for key, values in found.items():
        assert values.dtype == expected[key].dtype
        assert_allclose(values, expected[key], rtol=1e-4, atol=1e-5, err_msg=key)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dataset", "fields"),
    [
        ("acgan", "dataset", {"field": "image", "label": "y"}),
        ("wgan", "dataset", {"field": "bases", "label": "y"}),
        ("flow", "dataset", {"field": "pixels"}),
        ("flow-showers", "dataset-2", {"field": "cells", "label": "y", "condition": "energy"}),
    ],
)
def test_stored_run_resumes_to_the_same_weights(tmp_path, name, dataset, fields):
    run = shutil.copytree(STORED / name, tmp_path / "run")
    train(name.split("-")[0], STORED / dataset, run, steps=23, xla=False, progress=False, **fields)
    saved = np.load(run / "checkpoints" / "step-00000023.npz")
    found = [saved[name].ravel() for name in sorted(saved) if name.startswith(("generator/", "average/"))]
    assert_allclose(np.concatenate(found), np.load(run / "expected.npz")["resumed"], atol=2e-4)
