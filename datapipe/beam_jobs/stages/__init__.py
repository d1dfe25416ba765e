"""A conversion as one list of stages, which every runner runs. Their steps are plain functions that import no Beam."""

from collections.abc import Callable
from dataclasses import dataclass

from datapipe.beam_jobs.job import Job, StepCounts
from datapipe.beam_jobs.stages import commit, shards, spill


@dataclass(frozen=True)
class Stage:
    """Numbered steps that may run in any order, side by side and more than once.

    A stage begins when all steps of the one before have ended.

    Attributes:
        name: as a runner's page shows it.
        step: does the work of one step, given the job and the step's number.
        count: gives the number of steps. None for a stage of one step.
        counted_as: the stage's counters are `records_<counted_as>` and `bytes_<counted_as>`.
    """

    name: str
    step: Callable[[Job, int], StepCounts | None]
    count: Callable[[Job], int] | None = None
    counted_as: str | None = None

    def count_steps(self, job: Job) -> int:
        if self.count is None:
            return 1
        return 0 if job.sealed else self.count(job)


STAGES = (
    Stage("Spill", spill.spill_task, spill.count_tasks, counted_as="read"),
    Stage("LayOut", shards.lay_out),
    Stage("Regroup", shards.regroup, shards.count_regroupings, counted_as="regrouped"),
    Stage("WriteShards", shards.write_shard, shards.count_shards, counted_as="written"),
    Stage("Commit", commit.commit),
)
