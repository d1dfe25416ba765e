"""A cluster may run any step twice, late, or twice at once."""

import contextlib
import itertools
import shutil
import threading
import time
from dataclasses import replace

import numpy as np
import pytest

from datapipe.beam_jobs.job import Limits, RunOptions
from datapipe.beam_jobs.stages import STAGES
from datapipe.beam_jobs.stages.commit import commit
from datapipe.sources.source import Source
from datapipe.storage import store_for
from datapipe.storage.store import LocalStore
from tests.converting.jobs import around, run_job, stop_before, values_in
from tests.support import contents, write_h5


def test_every_step_may_run_twice_and_again_after_the_commit(tmp_path, monkeypatch):
    source = write_h5(tmp_path / "a.h5", {"y": np.arange(1000)})
    run_job(source, tmp_path / "once", num_shards=2)
    monkeypatch.setattr(Source, "task_bytes", 30_000)
    steps = []

    def twice(step, job, number):
        job = replace(job, steps_run_once=False)  # as on a cluster
        markers = set(tmp_path.glob("twice/.*/*/scratch/done/*"))
        step(job, number)
        for marker in set(tmp_path.glob("twice/.*/*/scratch/done/*")) - markers:
            marker.unlink()  # the twin began before this one had ended
        step(job, number)
        steps.append((step, job, number))

    def all_again(step, job, number):
        step(job, number)
        for earlier, *where in steps:
            earlier(*where)

    stages = STAGES
    for stage in STAGES:
        stages = around(stage.name, twice, stages)
    stages = around("Commit", all_again, stages)
    run_job(source, tmp_path / "twice", num_shards=2, stages=stages, limits=Limits(most_runs=2))
    assert {step for step, *_ in steps} == {stage.step for stage in STAGES}
    assert contents(tmp_path / "twice") == contents(tmp_path / "once")


@contextlib.contextmanager
def overtaken_after(requests, twin):
    """Runs `twin` from start to end, between two of the block's requests to the disk. Gives whether it ran."""
    countdown, ran, busy = itertools.count(requests, -1), [], []

    def pausing(method):
        def request(*arguments):
            if busy:  # one request may be made of others
                return method(*arguments)
            busy.append(method)
            try:
                if next(countdown) == 0:
                    ran.append(twin())
                return method(*arguments)
            finally:
                busy.pop()

        return request

    with pytest.MonkeyPatch.context() as patch:
        for name in ("stat", "read", "names", "create", "move", "delete_if", "delete_tree"):
            patch.setattr(LocalStore, name, pausing(getattr(LocalStore, name)))
        yield ran


@pytest.mark.parametrize("how", ["new", "overwrite", "append"])
def test_a_commit_that_its_twin_overtakes_at_any_point_never_harms_the_dataset(tmp_path, monkeypatch, how):
    out, options = tmp_path / "out", {} if how == "new" else {how: True}
    if how != "new":
        run_job(write_h5(tmp_path / "old.h5", {"y": [7, 8, 9]}), out, num_shards=2)
    job = stop_before("Commit", write_h5(tmp_path / "new.h5", {"y": [1, 2]}), out, num_shards=2, **options)
    staged = shutil.copytree(out, tmp_path / "staged")
    write = LocalStore.write

    def twin():
        commit(job, 0)
        # From here on the late one may be killed at any moment, so the dataset must stay readable.
        monkeypatch.setattr(LocalStore, "write", checked_write)

    def checked_write(store, path, data):
        assert (out / "manifest.json").exists()
        write(store, path, data)

    for requests in itertools.count():
        monkeypatch.undo()
        shutil.rmtree(out)
        shutil.copytree(staged, out)
        with overtaken_after(requests, twin) as ran:
            commit(job, 0)
        assert values_in(out) == ([7, 8, 9, 1, 2] if how == "append" else [1, 2])
        if not ran:
            break
    assert requests > 20


@pytest.mark.slow
def test_shards_are_committed_side_by_side_and_runs_have_scattered_names(gs, tmp_path, monkeypatch):
    monkeypatch.setattr(Source, "task_bytes", 30_000)
    source, out = write_h5(tmp_path / "a.h5", {"y": np.arange(1000)}), f"{gs.url}/out"
    running = RunOptions(workers=1, scratch=f"{gs.url}/scratch", quiet=True)
    job = stop_before("Commit", source, out, num_shards=6, running=running)
    runs = store_for(out).names(job.spilled("runs"))
    assert len({name[:3] for name in runs}) >= len(runs) - 1 >= 4
    lock, waiting, most_at_once = threading.Lock(), [], {}

    def slowly(request):
        kind = next((word for word in ("done", "rows") if word in request.path), "shards")
        if ".tfrecord" in request.path:
            with lock:
                waiting.append(kind)
                most_at_once[kind] = max(most_at_once.get(kind, 0), waiting.count(kind))
            time.sleep(0.2)
            waiting.remove(kind)

    gs.intercept = slowly
    commit(job, 0)
    gs.intercept = None
    assert min(most_at_once[kind] for kind in ("done", "rows", "shards")) >= 4
    assert values_in(out) == list(range(1000))
