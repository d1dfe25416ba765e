"""The script of the PyTorch guide, in two processes on loopback."""

import os
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest

import datapipe
from datapipe import Field
from datapipe.transforms import Normalize
from tests.reading.small_datasets import stored
from tests.support import ROOT

pytestmark = pytest.mark.slow
KILLED_AT = 3


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The folder of the finished runs, and the steps that each made."""
    pytest.importorskip("torch")
    folder, random = tmp_path_factory.mktemp("ddp"), np.random.default_rng(0)
    guide = (ROOT / "docs/guides/pytorch.md").read_text()
    (folder / "train.py").write_text(re.search(r"test_ddp.py.*\n```python\n((?s:.*?))```", guide)[1])
    fields = [Field("particles", "array", "float32", (None, 3)), Field("label", "array", "int64", ())]
    jets = [random.normal(2, 3, (length, 3)).astype(np.float32) for length in random.integers(1, 100, 200)]
    stored(folder / "jets", fields, {"particles": jets, "label": random.integers(0, 3, 200)})
    for run in ("whole", "resumed"):
        (folder / run).mkdir()
        (folder / run / "jets").symlink_to(folder / "jets")
    command = [sys.executable, "-m", "tests.reading.frameworks.ddp_runs", str(KILLED_AT)]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return folder, {run: int(steps) for run, steps in map(str.split, done.stdout.splitlines())}


def weights_of(run):
    import torch

    return [values.numpy() for values in torch.load(run / "checkpoint.pt")["model"].values()]


def test_killed_and_resumed_it_ends_with_the_same_weights(job):
    folder, steps = job
    assert steps["resumed"] == steps["whole"] - KILLED_AT
    for resumed, whole in zip(weights_of(folder / "resumed"), weights_of(folder / "whole"), strict=True):
        np.testing.assert_array_equal(resumed, whole)


def test_two_ranks_learn_what_one_process_does_from_the_real_rows_although_one_has_only_filler(job):
    import torch

    folder, _ = job
    torch.manual_seed(0)
    model = runpy.run_path(folder / "train.py")["JetClassifier"]()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    records = datapipe.open_records(folder / "jets")
    buckets = datapipe.Buckets.fit(records.lengths, max_shapes=3, tokens_per_batch=2048, batch_multiple=8)
    steps_with_an_empty_rank = 0
    for batch in datapipe.numpy_batches(
        records, batching=buckets, transforms=[Normalize("particles")], epochs=2
    ):
        steps_with_an_empty_rank += not np.split(batch["row_mask"], 2)[1].any()
        real = {key: torch.from_numpy(values[batch["row_mask"]]) for key, values in batch.items()}
        optimizer.zero_grad()
        logits = model(real["particles"], real["particles_length"])
        torch.nn.functional.cross_entropy(logits, real["label"]).backward()
        optimizer.step()
    assert steps_with_an_empty_rank > 0
    for found, expected in zip(weights_of(folder / "whole"), model.state_dict().values(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
