"""Submitting a job to Dataflow, and following it through Google's client, also from a later command.

Beam can wait only for a job that it has just submitted, and gives up on the first refused request.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from datapipe._core.extras import require
from datapipe._core.hashing import derive
from datapipe._core.notices import say
from datapipe.beam_jobs import staging
from datapipe.beam_jobs.job import Job, PassingFailure, RunOptions, exists, failure_in, save
from datapipe.beam_jobs.lock import FolderLock
from datapipe.beam_jobs.runners.beam_setup import using_beam
from datapipe.beam_jobs.runners.remote import RemoteRunner
from datapipe.beam_jobs.stages import Stage
from datapipe.errors import DatapipeError, UsageError
from datapipe.storage import store_for

SUBMITTED = "dataflow.json"
_ENDED = {f"JOB_STATE_{state}" for state in ("DONE", "FAILED", "CANCELLED", "UPDATED", "DRAINED")}
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 5
_REQUEST_SECONDS = 30
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
if TYPE_CHECKING:
    from apache_beam import Pipeline


class DataflowRunner(RemoteRunner):
    def __init__(self, options: RunOptions) -> None:
        require("google.cloud.dataflow_v1beta3", "gcp")
        super().__init__("DataflowRunner", options)
        missing = [f"--{option}" for option in ("project", "region") if not self.given.get(option)]
        if missing:
            raise UsageError(f"--runner dataflow needs {' and '.join(missing)}.")
        if options.workers:
            self._flags.insert(0, f"--max_num_workers={options.workers}")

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
        say(f"Dataflow job {submitted.id} is submitted. Waiting for it; Ctrl-C cancels it.")
        save(job.staged(SUBMITTED), submitted)
        follow(submitted, job, lock)
        return True

    def _new_pipeline(self, flags: list[str]) -> "Pipeline":
        from apache_beam.options.pipeline_options import TestOptions

        if not self.given.get("no_auth") or self.given.get("dry_run"):
            return super()._new_pipeline(flags)
        # As it checks its options, Beam looks for credentials in spite of --no_auth, but not in a dry run.
        pipeline = super()._new_pipeline([*flags, "--dry_run=True"])
        pipeline.options.view_as(TestOptions).dry_run = False
        return pipeline


@dataclass(frozen=True)
class DataflowJob:
    """All that a later command needs to find a job again."""

    id: str
    project: str
    region: str
    endpoint: str | None
    anonymous: bool
    impersonate: str | None

    @property
    def cancel_command(self) -> str:
        return f"gcloud dataflow jobs cancel {self.id} --project {self.project} --region {self.region}"


class _Service:
    """The requests about one job. Each raises an OSError if it fails."""

    def __init__(self, job: DataflowJob) -> None:
        self._api = require("google.cloud.dataflow_v1beta3", "gcp")
        self._job = job
        self._clients: dict[type, Any] = {}

    def _credentials(self) -> Any:
        import google.auth
        from google.auth import credentials, impersonated_credentials

        if self._job.anonymous:
            return credentials.AnonymousCredentials()
        default = google.auth.default(scopes=_SCOPES)[0]
        if not self._job.impersonate:
            return default
        *delegates, account = self._job.impersonate.split(",")
        return impersonated_credentials.Credentials(default, account, _SCOPES, delegates)

    def _request(self, kind: type, method: str, read: Callable[[Any], Any], **fields: object) -> Any:
        from google.api_core import exceptions
        from google.auth.exceptions import GoogleAuthError

        request = {"project_id": self._job.project, "location": self._job.region, "job_id": self._job.id}
        try:
            if kind not in self._clients:
                options = {"api_endpoint": self._job.endpoint.rstrip("/")} if self._job.endpoint else None
                self._clients[kind] = kind(
                    credentials=self._credentials(), client_options=options, transport="rest"
                )
            return read(
                getattr(self._clients[kind], method)(request=request | fields, timeout=_REQUEST_SECONDS)
            )
        except exceptions.NotFound as error:
            raise FileNotFoundError(str(error)) from error
        except (exceptions.GoogleAPIError, GoogleAuthError) as error:
            raise OSError(" ".join(str(error).split())[:300].rstrip(".")) from error

    def state(self) -> str:
        return self._request(self._api.JobsV1Beta3Client, "get_job", lambda job: job.current_state.name)

    def warnings_and_errors(self) -> list[tuple[str, bool]]:
        """Each message's text, and whether it is an error."""
        levels = self._api.JobMessageImportance
        messages = self._request(
            self._api.MessagesV1Beta3Client,
            "list_job_messages",
            list,
            minimum_importance=levels.JOB_MESSAGE_WARNING,
        )
        return [
            (message.message_text, message.message_importance == levels.JOB_MESSAGE_ERROR)
            for message in messages
        ]

    def cancel(self) -> None:
        self._request(
            self._api.JobsV1Beta3Client, "update_job", bool, job={"requested_state": "JOB_STATE_CANCELLED"}
        )


def find_live_job(job: Job, endpoint: str | None) -> DataflowJob | None:
    """The Dataflow job that still runs `job`, if there is one. Raises if one runs another job on its folder.

    `endpoint` is the user's own `--dataflow_endpoint`.
    """
    for earlier in staging.earlier_jobs(job.output):
        path = earlier.staged(SUBMITTED)
        if not exists(path):
            continue
        submitted = earlier.load(DataflowJob, path)
        if not submitted.anonymous:
            # Credentials go only where the user says, and never where a file in a bucket does.
            submitted = replace(submitted, endpoint=endpoint)
        try:
            state = _patiently(_Service(submitted).state, job.limits.patience_seconds)
        except FileNotFoundError:  # Dataflow forgets a job some weeks after its end
            continue
        except OSError as error:
            raise DatapipeError(
                f"Dataflow does not say whether job {submitted.id} still writes to {job.output}: {error}. Check "
                f"your credentials and try again. If you know that the job has ended, remove {path}."
            ) from error
        if state in _ENDED:
            continue
        if earlier.key != job.key:
            raise DatapipeError(
                f"Another job is writing to {job.output}: Dataflow job {submitted.id}, with other inputs or "
                f"settings. Wait for it, or cancel it with: {submitted.cancel_command}"
            )
        return submitted
    return None


def follow(submitted: DataflowJob, job: Job, lock: FolderLock) -> None:
    """Returns when the job is done, and passes its warnings on. Ctrl-C cancels it.

    A lost lock only ends the waiting: whoever took it over finds this job, and follows it.
    """
    service = _Service(submitted)
    patience = job.limits.patience_seconds
    try:
        state, errors = _wait_for_end(service, lock, patience)
    except KeyboardInterrupt:
        try:
            service.cancel()
        except OSError as error:
            raise DatapipeError(
                f"Dataflow job {submitted.id} could not be cancelled, and goes on: {error}. "
                f"Cancel it with: {submitted.cancel_command}"
            ) from error
        raise
    except OSError as error:
        raise DatapipeError(
            f"Lost sight of Dataflow job {submitted.id}, which may still be running: {error}. Run the same "
            f"command again to follow it, or cancel it with: {submitted.cancel_command}"
        ) from error
    store_for(job.output).delete(job.staged(SUBMITTED))
    if state == "JOB_STATE_FAILED":
        # After a worker's traceback, Dataflow adds lines that only say how often the work was tried.
        raise failure_in("\n".join(sorted(errors, key=lambda text: "Traceback" in text)))
    if state != "JOB_STATE_DONE":
        raise PassingFailure(f"Dataflow job {submitted.id} was {state.removeprefix('JOB_STATE_').lower()}.")


def _wait_for_end(service: _Service, lock: FolderLock, patience: float) -> tuple[str, list[str]]:
    """The job's last state, and its error messages."""
    shown: set[str] = set()
    pause = _FIRST_PAUSE_SECONDS
    failed_at = None
    while True:
        lock.check()
        state = _patiently(service.state, patience)
        messages = _patiently(service.warnings_and_errors, patience)
        errors = [text for text, is_error in messages if is_error]
        for text, is_error in messages:
            if not is_error and text not in shown:
                shown.add(text)
                say(f"Dataflow warns: {text}")
        if state == "JOB_STATE_FAILED" and not errors:
            # The reason can arrive half a minute after the state.
            failed_at = failed_at or time.monotonic()
            if time.monotonic() - failed_at > patience:
                return state, errors
        elif state in _ENDED:
            return state, errors
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _patiently(request: Callable[[], Any], patience: float) -> Any:
    """Repeats a request that fails, for up to `patience` seconds."""
    deadline, pause = time.monotonic() + patience, _FIRST_PAUSE_SECONDS
    while True:
        try:
            return request()
        except OSError as error:
            if isinstance(error, FileNotFoundError) or time.monotonic() > deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
