import pytest

from datapipe.beam_jobs.runners.local import LocalRunner


@pytest.fixture
def without_beam(monkeypatch):
    """For tests of hundreds of tiny jobs. Their steps run in a plain loop, since Beam's graph takes the longest."""

    def run_steps(_runner, steps, _workers):
        for stage in range(len(steps.stages)):
            for step in range(steps.count_steps(stage)):
                steps.start(stage, step)

    monkeypatch.setattr(LocalRunner, "_run_pipeline", run_steps)
