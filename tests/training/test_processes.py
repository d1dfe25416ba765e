"""Training in processes of its own: killed, and as two workers on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose

from benchmarks.quality_data import planted_motif
from datapipe.cli import main
from datapipe.training import train
from datapipe.training.checkpoints import Checkpoints
from tests.training.datasets import stored_splits
from tests.training.formulas import normal
from tests.training.toys import untraced

pytestmark = pytest.mark.slow

FLOW = {"field": "x", "width": 2, "depth": 1, "max_shapes": 2, "steps": 5, "xla": False, "progress": False}

# The second worker's row overflows float16 at the first loss scale, and not at half of that. That part runs with XLA.
WORKER = f"""
import sys
import numpy as np
from datapipe.training import make_strategy, train
strategy = make_strategy()
from tests.training.toys import Line, trainer_on
trainer = trainer_on(strategy, lambda: Line(dtype="mixed_float16"))
for _ in range(2):
    trainer.step({{"x": np.float32([[1, 1], [6, 6]])}})
    print(trainer.objective.kernel.tolist())
train("flow", *sys.argv[1:], strategy=strategy, **{FLOW})
"""


@contextlib.contextmanager
def started(words, **variables):
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    process = subprocess.Popen(
        [sys.executable, *words], cwd=root, env=os.environ | variables, stdout=subprocess.PIPE, text=True
    )
    with process:
        try:
            yield process
        finally:
            # A worker that waits for another ignores SIGTERM.
            process.kill()


def on_two_workers(words):
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (first, second)]}
    configs = [
        json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}) for index in (0, 1)
    ]
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(started(words, TF_CONFIG=config)) for config in configs]
        outputs = [worker.communicate(timeout=240)[0] for worker in workers]
    assert [worker.returncode for worker in workers] == [0, 0]
    return outputs


def test_killed_run_resumes_to_the_weights_of_an_unbroken_one(tmp_path):
    data = stored_splits(tmp_path, {"train": {"x": normal(50, 4)}})
    words = (
        f"train flow {data} -o {tmp_path}/run --field x --width 2 --depth 1 --batch-size 8 --quiet".split()
    )
    words += ["--checkpoint-every", "7"]
    checkpoints = Checkpoints(str(tmp_path / "run"))
    with started(["-m", "datapipe", *words, "--steps", "1000000"]) as process:
        while len(checkpoints.steps()) < 2:
            assert process.poll() is None
            time.sleep(0.02)
    # The newest checkpoint is an unbroken run's. Without it, the folder is that of a run killed earlier.
    unbroken, step = checkpoints.read().arrays, checkpoints.steps()[-1]
    os.remove(checkpoints.path(step))
    assert main([*words, "--steps", str(step)]) == 0
    assert checkpoints.steps()[-2:] == [step - 7, step]
    np.testing.assert_equal(checkpoints.read().arrays, unbroken)


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    """The dataset, the run and what each worker printed."""
    folder = tmp_path_factory.mktemp("workers")
    data = stored_splits(folder, {"train": {"x": planted_motif(40, seed=0)}})
    return data, folder / "run", on_two_workers(["-c", WORKER, data, folder / "run"])


def test_two_workers_give_the_weights_of_one_process(workers, tmp_path):
    data, run, _ = workers
    with untraced():
        train("flow", data, tmp_path, **FLOW)
    found = Checkpoints(str(run)).read().arrays
    for name, expected in Checkpoints(str(tmp_path)).read().arrays.items():
        assert_allclose(found[name], expected, atol=1e-4, err_msg=name)
    assert len(list((run / "tensorboard").iterdir())) == 1


def test_overflow_on_the_second_worker_skips_the_update_on_both(workers):
    for output in workers[2]:
        assert [json.loads(line) for line in output.splitlines()] == [[0, 0], [-3.5, -3.5]]
