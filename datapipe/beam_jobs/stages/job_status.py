"""How far a job has come, read off its working files, since runners report nothing that is common to all."""

from datapipe.beam_jobs.job.job_progress import JobStatus
from datapipe.beam_jobs.job.state import Job, exists
from datapipe.beam_jobs.stages.layout import LAYOUT, count_shards
from datapipe.beam_jobs.stages.spill import count_tasks
from datapipe.storage import store_for


def first_status(job: Job) -> JobStatus:
    return JobStatus("Reading", 0, count_tasks(job))


def poll_status(job: Job) -> JobStatus:
    if job.sealed:
        waiting = _count_shard_names(store_for(job.output).names(job.staged()))
        return JobStatus("Moving shards", count_shards(job) - waiting, count_shards(job))
    done = store_for(job.scratch).names(job.spilled("done"))
    if exists(job.spilled(LAYOUT)):
        return JobStatus("Writing shards", _count_shard_names(done), count_shards(job))
    return JobStatus("Reading", sum(name.startswith("task-") for name in done), count_tasks(job))


def _count_shard_names(names: list[str]) -> int:
    return sum(name.endswith(".tfrecord") for name in names)
