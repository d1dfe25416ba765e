"""The Beam graph of a list of stages. Its elements are step numbers; the records travel through files.

It is one linear chain without side inputs, which is the only form that Beam's Dask runner runs correctly. Each
GroupByKey either spreads the steps of a stage over the workers, or waits for them all.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import apache_beam as beam
from apache_beam.metrics import Metrics

from datapipe.beam_jobs.job.state import Job
from datapipe.beam_jobs.stages.sequence import Stage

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


@dataclass(frozen=True)
class OnBeamWorker:
    """Runs each step in the Beam worker that receives it, and counts its records and bytes.

    Attributes:
        guard: gives the context that each step runs in, which sees its errors.
    """

    job: Job
    stages: Sequence[Stage]
    guard: Callable[[Job], contextlib.AbstractContextManager[None]]

    def count_steps(self, stage: int) -> int:
        with self.guard(self.job):
            return self.stages[stage].count_steps(self.job)

    def start(self, stage: int, step: int) -> None:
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


def run_from_start(pipeline: beam.Pipeline, runner: StepRunner) -> None:
    """Adds all stages to an empty pipeline. The first one's steps are counted here, and not by a worker."""
    name, count = runner.stages[0].name, runner.count_steps(0)
    steps = pipeline | f"Count{name}" >> beam.Create(cut_range(count, _LEAST_SEEDS))
    steps = steps | f"List{name}" >> beam.FlatMap(_steps_between)
    if count > _MOST_SEEDS:
        steps = steps | f"Spread{name}" >> beam.GroupByKey()
    finished = steps | name >> beam.ParDo(_RunSteps(runner, 0)) | f"Await{name}" >> beam.GroupByKey()
    run_after(finished, runner, first_stage=1)


def run_after(previous: beam.PCollection, runner: StepRunner, first_stage: int = 0) -> beam.PCollection:
    """Adds the stages from `first_stage` on, to begin when the one element of `previous` is there."""
    for number, stage in list(enumerate(runner.stages))[first_stage:]:
        run_steps = stage.name >> beam.ParDo(_RunSteps(runner, number))
        if stage.count is None:
            previous = previous | run_steps  # the element's key, 0, is the number of the one step
            continue
        previous = (
            previous
            | f"List{stage.name}" >> beam.ParDo(_ListSteps(runner, number))
            | f"Spread{stage.name}" >> beam.GroupByKey()
            | run_steps
            | f"Await{stage.name}" >> beam.GroupByKey()
        )
    return previous
