"""The Beam graph of a list of stages. Its elements are step numbers; the records travel through files.

It is one linear chain without side inputs, which is the only form that Beam's Dask runner runs correctly. Each
GroupByKey either spreads the steps of a stage over the workers, or waits for them all.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import apache_beam as beam
from apache_beam.metrics import Metrics

from datapipe.beam_jobs.job import Job
from datapipe.beam_jobs.stages import Stage
from datapipe.storage import BILLING_VARIABLES

_MOST_SEEDS = 1024  # elements that the graph itself holds
_LEAST_SEEDS = 16  # on Dask, every later step has as many partitions as the first
_NO_STEP = -1  # passes through a stage, so that the next one begins even if this one has no steps


class StepRunner(Protocol):
    """Runs the steps that Beam hands it. A stage is given by its place in `stages`."""

    @property
    def stages(self) -> Sequence[Stage]: ...

    def count_steps(self, stage: int) -> int: ...

    def start(self, stage: int, step: int) -> None: ...

    def wait(self) -> None:
        """Returns when the steps that were started have ended."""


def billing_settings() -> dict[str, str]:
    """Who pays for requester-pays buckets. Workers on other machines put this into their environment."""
    return {name: os.environ[name] for name in BILLING_VARIABLES if name in os.environ}


@dataclass(frozen=True)
class OnBeamWorker:
    """Runs each step in the Beam worker that receives it, and counts its records and bytes.

    Attributes:
        guard: gives the context that each step runs in, which sees its errors.
    """

    job: Job
    stages: Sequence[Stage]
    guard: Callable[[Job], contextlib.AbstractContextManager[None]]
    billing: dict[str, str] = field(default_factory=billing_settings)

    def count_steps(self, stage: int) -> int:
        os.environ.update(self.billing)
        with self.guard(self.job):
            return self.stages[stage].count_steps(self.job)

    def start(self, stage: int, step: int) -> None:
        os.environ.update(self.billing)
        with self.guard(self.job):
            counts = self.stages[stage].step(self.job, step)
        suffix = self.stages[stage].counted_as
        if counts and suffix:
            Metrics.counter("datapipe", f"records_{suffix}").inc(counts.records)
            Metrics.counter("datapipe", f"bytes_{suffix}").inc(counts.bytes)

    def wait(self) -> None:
        pass


class _RunSteps(beam.DoFn):
    def __init__(self, runner: StepRunner, stage: int) -> None:
        self._runner, self._stage = runner, stage

    def process(self, element: tuple[int, object]) -> Iterator[tuple[int, int]]:
        step = element[0]
        if step != _NO_STEP:
            self._runner.start(self._stage, step)
        yield 0, step

    def finish_bundle(self) -> None:
        self._runner.wait()


def cut_range(count: int, least: int = 1) -> list[tuple[int, int]]:
    """`range(count)` as the starts and stops of a bounded number of ranges."""
    ranges = min(max(count, least), _MOST_SEEDS)
    return [(count * number // ranges, count * (number + 1) // ranges) for number in range(ranges)]


def _steps_between(ends: tuple[int, int]) -> Iterator[tuple[int, int]]:
    for step in (_NO_STEP, *range(*ends)):
        yield step, 0


class _ListSteps(beam.DoFn):
    def __init__(self, runner: StepRunner, stage: int) -> None:
        self._runner, self._stage = runner, stage

    def process(self, _previous: object) -> Iterator[tuple[int, int]]:
        yield from _steps_between((0, self._runner.count_steps(self._stage)))


class _RunStage(beam.DoFn):
    def __init__(self, runner: StepRunner, stage: int) -> None:
        self._runner, self._stage = runner, stage

    def process(self, previous: bytes) -> Iterator[bytes]:
        for step in range(self._runner.count_steps(self._stage)):
            self._runner.start(self._stage, step)
        self._runner.wait()
        yield previous


def run_on_one_worker(pipeline: beam.Pipeline, runner: StepRunner) -> None:
    """Adds all stages, without the transforms that spread their steps. Beam starts this graph twice as fast."""
    previous = pipeline | beam.Impulse()
    for number, stage in enumerate(runner.stages):
        previous = previous | stage.name >> beam.ParDo(_RunStage(runner, number))


def run_from_start(pipeline: beam.Pipeline, runner: StepRunner) -> None:
    """Adds all stages to an empty pipeline. The first one's steps are counted here, and not by a worker."""
    first = runner.stages[0]
    ranges = beam.Create(cut_range(runner.count_steps(0), _LEAST_SEEDS), reshuffle=False)
    steps = pipeline | f"Count{first.name}" >> ranges | f"List{first.name}" >> beam.FlatMap(_steps_between)
    run_after(_spread_and_run(steps, runner, 0), runner, first_stage=1)


def run_after(previous: beam.PCollection, runner: StepRunner, first_stage: int = 0) -> beam.PCollection:
    """Adds the stages from `first_stage` on, to begin when the one element of `previous` is there."""
    for number in range(first_stage, len(runner.stages)):
        stage = runner.stages[number]
        if stage.count is None:
            # The element's key, 0, is the number of the one step.
            previous = previous | stage.name >> beam.ParDo(_RunSteps(runner, number))
        else:
            steps = previous | f"List{stage.name}" >> beam.ParDo(_ListSteps(runner, number))
            previous = _spread_and_run(steps, runner, number)
    return previous


def _spread_and_run(steps: beam.PCollection, runner: StepRunner, stage: int) -> beam.PCollection:
    """Gives one element, when all steps have ended."""
    name = runner.stages[stage].name
    return (
        steps
        | f"Spread{name}" >> beam.GroupByKey()
        | name >> beam.ParDo(_RunSteps(runner, stage))
        | f"Await{name}" >> beam.GroupByKey()
    )
