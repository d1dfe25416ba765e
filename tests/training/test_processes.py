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
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.quality_data import dataset_of, planted_motif
from datapipe.cli import main
from datapipe.training.checkpoints import Checkpoints
from tests.training.formulas import normal

pytestmark = pytest.mark.slow

# The second worker's row overflows float16 at the first loss scale, and not at half of that.
OVERFLOW = """
import numpy as np
from datapipe.training import make_strategy
strategy = make_strategy()
from tests.training.toys import Line, trainer_on
trainer = trainer_on(strategy, lambda: Line(dtype="mixed_float16"))
for _ in range(2):
    trainer.step({"x": np.float32([[1, 1], [6, 6]])})
    print(trainer.objective.kernel.tolist())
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
    data = dataset_of(tmp_path, {"train": {"x": normal(50, 4)}})
    words = (
        f"train flow {data} --field x --width 2 --depth 1 --batch-size 8 --checkpoint-every 7 --quiet".split()
    )
    checkpoints = Checkpoints(str(tmp_path / "killed"))
    with started(["-m", "datapipe", *words, "-o", tmp_path / "killed", "--steps", "1000000"]) as process:
        while not checkpoints.steps():
            assert process.poll() is None
            time.sleep(0.02)
    steps = checkpoints.steps()[-1] + 10
    for name in ("killed", "unbroken"):
        assert main([*words, "-o", str(tmp_path / name), "--steps", str(steps)]) == 0
    resumed = checkpoints.read()
    for name, expected in Checkpoints(str(tmp_path / "unbroken")).read().items():
        assert_array_equal(resumed[name], expected, err_msg=name)


def test_two_workers_give_the_weights_of_one_process(tmp_path):
    data = dataset_of(tmp_path, {"train": {"x": planted_motif(40, seed=0)}})
    words = f"train flow {data} --field x --width 2 --depth 1 --max-shapes 2 --steps 5 --quiet -o".split()
    on_two_workers(["-m", "datapipe", *words, tmp_path / "two"])
    assert main([*words, str(tmp_path / "one")]) == 0
    found = Checkpoints(str(tmp_path / "two")).read()
    for name, expected in Checkpoints(str(tmp_path / "one")).read().items():
        assert_allclose(found[name], expected, atol=1e-4, err_msg=name)
    assert len(list((tmp_path / "two" / "tensorboard").iterdir())) == 1


def test_overflow_on_the_second_worker_skips_the_update_on_both():
    for output in on_two_workers(["-c", OVERFLOW]):
        assert_array_equal(
            [json.loads(line) for line in output.splitlines()], np.array([[0, 0], [-3.5, -3.5]])
        )
