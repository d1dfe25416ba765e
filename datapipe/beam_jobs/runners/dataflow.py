"""Submitting a job to Dataflow."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from datapipe._core.extras import require
from datapipe._core.hashing import derive
from datapipe.beam_jobs.job.lock import FolderLock
from datapipe.beam_jobs.job.state import Job, save
from datapipe.beam_jobs.job_options import RunOptions
from datapipe.beam_jobs.runners.beam_import import using_beam
from datapipe.beam_jobs.runners.dataflow_watch import SUBMITTED, DataflowJob, follow
from datapipe.beam_jobs.runners.remote_runner import RemoteRunner
from datapipe.beam_jobs.stages.sequence import Stage
from datapipe.errors import UsageError

if TYPE_CHECKING:
    from apache_beam import Pipeline


class DataflowRunner(RemoteRunner):
    def __init__(self, options: RunOptions, say: Callable[[str], None]) -> None:
        require("google.cloud.dataflow_v1beta3", "gcp")
        super().__init__("DataflowRunner", options)
        missing = [f"--{option}" for option in ("project", "region") if not self.given.get(option)]
        if missing:
            raise UsageError(f"--runner dataflow needs {' and '.join(missing)}.")
        if options.workers:
            self._flags.insert(0, f"--max_num_workers={options.workers}")
        self._say = say

    def check_paths(self, paths: Sequence[str]) -> None:
        for path in paths:
            if not path.startswith("gs://"):
                raise UsageError(
                    f"Dataflow's workers cannot reach {path}: inputs, output and scratch must be gs:// paths, "
                    "not local ones. Copy files there with `gcloud storage cp`."
                )

    def run(self, job: Job, stages: Sequence[Stage], size: int, lock: FolderLock) -> bool:
        # Dataflow refuses a name that a live job has. So even if this command dies before it has stored the
        # job's id, no second job can start on the folder. The user's flags come later, and win.
        defaults = [
            f"--job_name=datapipe-{derive(job.output):016x}",
            f"--temp_location={job.staged('dataflow')}",
        ]
        with using_beam():
            result = self._submit(job, stages, [*defaults, *self._flags])
        if self.given.get("dry_run") or self.given.get("template_location"):
            return False
        submitted = DataflowJob(
            id=result.job_id(),
            project=self.given["project"],
            region=self.given["region"],
            endpoint=self.given.get("dataflow_endpoint"),
            anonymous=bool(self.given.get("no_auth")),
            impersonate=self.given.get("impersonate_service_account"),
        )
        self._say(f"Dataflow job {submitted.id} is submitted. Waiting for it; Ctrl-C cancels it.")
        save(job.staged(SUBMITTED), submitted)
        follow(submitted, job, lock, self._say)
        return True

    def _new_pipeline(self, flags: list[str]) -> "Pipeline":
        from apache_beam.options.pipeline_options import TestOptions

        if not self.given.get("no_auth") or self.given.get("dry_run"):
            return super()._new_pipeline(flags)
        # As it checks its options, Beam looks for credentials in spite of --no_auth, but not in a dry run.
        pipeline = super()._new_pipeline([*flags, "--dry_run=True"])
        pipeline.options.view_as(TestOptions).dry_run = False
        return pipeline
