"""The scripts of the guides to PyTorch, Lightning and Transformers, in one process and in two on loopback."""

import importlib.util
import json
import os
import re
import runpy
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest

import datapipe
from datapipe import Field
from datapipe.transforms import Normalize
from tests.reading.small_datasets import stored
from tests.support import ROOT

pytestmark = pytest.mark.slow
RECORDS = {"train": 196, "valid": 45}


class Guide(NamedTuple):
    script: str
    library: str
    saves_every: int


GUIDES = {
    "pytorch": Guide("train.py", "torch", 1),
    "lightning": Guide("train_lightning.py", "lightning", 2),
    "transformers": Guide("train_transformers.py", "transformers.trainer", 2),
}


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def batches_in(folder, split, **options):
    """Those of the guides' `reader`, for one host and with filler."""
    lengths = datapipe.open_records(folder / "jets", ["train", "valid"]).lengths
    buckets = datapipe.Buckets.fit(lengths, max_shapes=3, tokens_per_batch=2048, batch_multiple=8)
    return datapipe.numpy_batches(
        folder / "jets", split, batching=buckets, transforms=[Normalize("particles")], **options
    )


@pytest.fixture(scope="module", params=GUIDES)
def job(request, tmp_path_factory):
    """The guide, the folder of its finished runs, and the step of the second epoch at which they were killed."""
    guide = GUIDES[request.param]
    if not importlib.util.find_spec(guide.library.partition(".")[0]):
        pytest.skip(f"{guide.library} is not installed")
    folder, random = tmp_path_factory.mktemp(request.param), np.random.default_rng(0)
    pages = "".join((ROOT / f"docs/guides/{page}.md").read_text() for page in ("pytorch", "transformers"))
    for name, code in re.findall(r'runs it as "(\w+)".*\n```python\n((?s:.*?))```', pages):
        (folder / GUIDES[name].script).write_text(code)
    fields = [Field("particles", "array", "float32", (None, 3)), Field("label", "array", "int64", ())]
    for split, count in RECORDS.items():
        jets = [
            random.normal(2, 3, (length, 3)).astype(np.float32) for length in random.integers(1, 100, count)
        ]
        stored(folder / "jets", fields, {"particles": jets, "label": random.integers(0, 3, count)}, split)
    for ranks in "12":
        (folder / ranks).mkdir()
        (folder / ranks / "jets").symlink_to(folder / "jets")
    killed_at = len(batches_in(folder, "train")) + 3
    command = [sys.executable, "-m", "tests.reading.frameworks.guide_runs", *guide[:2], str(killed_at)]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1", "USE_TF": "0"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return guide, folder, killed_at


def steps_of(folder, ranks, run):
    """For each step, the ids of each rank."""
    by_rank = [(folder / f"{ranks}/{run}-{rank}.ids").read_text().splitlines() for rank in range(ranks)]
    return [list(map(json.loads, step)) for step in zip(*by_rank, strict=True)]


def model_in(torch, folder, ranks=None):
    torch.manual_seed(0)
    model = runpy.run_path(folder / "train.py")["JetClassifier"]()
    if ranks:
        model.load_state_dict(torch.load(folder / f"{ranks}/model-0.pt"))
    return model


def losses_of(torch, model, batch):
    real = {key: torch.from_numpy(values[batch["row_mask"]]) for key, values in batch.items()}
    return torch.nn.functional.cross_entropy(model(real), real["label"], reduction="none")


@pytest.mark.parametrize("ranks", [1, 2])
def test_killed_and_resumed_each_record_comes_once_in_each_of_three_different_epochs(job, ranks):
    guide, folder, killed_at = job
    before, after = steps_of(folder, ranks, "killed"), steps_of(folder, ranks, "resumed")
    assert len(before) == killed_at
    steps = before[: killed_at // guide.saves_every * guide.saves_every] + after
    assert ranks == 1 or any(step[1] == [-1] for step in steps), "no rank was ever without a record"
    ids = [[record for rank in step for record in rank if record >= 0] for step in steps]
    planned = batches_in(folder, "train", epochs=3)
    assert ids == [batch["record_id"][batch["row_mask"]].tolist() for batch in planned]
    epochs = np.concatenate(ids).reshape(3, -1)
    assert (np.sort(epochs) == np.arange(RECORDS["train"])).all() and len(np.unique(epochs, axis=0)) == 3


def test_two_ranks_learn_what_one_does_from_the_real_rows(torch, job):
    guide, folder, _ = job
    expected = model_in(torch, folder, 1)
    if guide.library != "transformers.trainer":  # which brings its own optimizer and schedule
        expected = model_in(torch, folder)
        optimizer = torch.optim.SGD(expected.parameters(), lr=0.05, momentum=0.9)
        for batch in batches_in(folder, "train", epochs=3):
            optimizer.zero_grad()
            losses_of(torch, expected, batch).mean().backward()
            optimizer.step()
    torch.testing.assert_close(
        model_in(torch, folder, 2).state_dict(), expected.state_dict(), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("job", ["lightning", "transformers"], indirect=True)
def test_the_validation_loss_is_the_mean_over_the_records(torch, job, ranks):
    _, folder, _ = job
    model = model_in(torch, folder, ranks)
    losses = torch.cat([losses_of(torch, model, batch) for batch in batches_in(folder, "valid")])
    printed = re.search(r"valid loss: (\S+)", (folder / f"{ranks}/resumed-0.out").read_text())[1]
    assert len(losses) == RECORDS["valid"]
    assert float(printed) == pytest.approx(losses.mean().item(), rel=1e-6)
